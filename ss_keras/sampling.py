"""Where the model's own tokens are fed (the flags)."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ss_keras import randomness
from ss_keras.errors import InputError, check_number
from ss_keras.scalars import plain


class Counts(NamedTuple):
    """What a `SamplingFlags` layer has seen in training, over all replicas."""

    batches: int
    tokens: int
    sampled_tokens: int


def eligible_positions(tokens: tf.Tensor, padding_id: int | None) -> tf.Tensor:
    """The positions, `[batch, time]`, that take a coin: all but the first and the padding."""
    if tokens.shape.rank in (0, 1):
        raise InputError(
            "Flags are drawn for a batch, [batch, time] or [batch, time, features]. "
            f"Received: {tokens.shape}"
        )
    eligible = tf.broadcast_to(tf.range(tf.shape(tokens)[1]) > 0, tf.shape(tokens)[:2])
    if (mask := getattr(tokens, "_keras_mask", None)) is not None and mask.shape.rank == 2:
        return eligible & tf.cast(mask, tf.bool)
    if padding_id is None:
        return eligible
    is_filled = tf.not_equal(tokens, int(padding_id))
    feature_axes = list(range(2, tokens.shape.rank or 2))
    if not tokens.dtype.is_floating:
        return eligible & tf.reduce_any(is_filled, feature_axes)
    if feature_axes:
        return eligible
    # Keras hands ids over as floats unless an input says otherwise. Those are whole numbers, and
    # their padding ends a row. Any other zero is a value.
    are_ids = tf.reduce_all(tf.equal(tokens, tf.round(tokens)))
    before_end = tf.cumsum(tf.cast(is_filled, tf.int32), axis=1, reverse=True) > 0
    return eligible & (before_end | ~are_ids)


def toss(eligible: tf.Tensor, probability: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    coins = randomness.uniform(tf.shape(eligible), key)
    return tf.cast(eligible & (coins >= probability), tf.int32)


@keras.saving.register_keras_serializable("ss_keras")
class SamplingFlags(keras.layers.Layer):
    """Draws one flag for each decoder input: 0 feeds the true token, and 1 the model's own.

    It owns ε, which the `ScheduledSampling` callback assigns, and counts what it has seen.
    Position 0 and padding are always 0. Outside training, it draws no flags.

    >>> flags = SamplingFlags(0.75)(tokens, training=True)  # int32 [batch, time]

    Args:
        teacher_forcing_probability: ε, until a callback changes it.
        seed: The draws follow from the seed, the number of batches seen and the replica.
        padding_id: The id that pads `tokens`, or None.

    Call arguments:
        tokens: The decoder's true inputs, `[batch, time]`, from the start token on. They may also
            be real values, `[batch, time]` or `[batch, time, features]`, of which only a Keras
            mask marks any as padding. Floats `[batch, time]` that are all whole count as ids.
        flags: Flags to count and return, in place of drawn ones.
    """

    def __init__(
        self,
        teacher_forcing_probability: float = 1.0,
        seed: int = 0,
        padding_id: int | None = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        teacher_forcing_probability, seed, padding_id = plain(
            teacher_forcing_probability, seed, padding_id
        )
        if padding_id is not None:
            check_number("padding_id", padding_id, -(2**31), 2**31 - 1, whole=True)
        check_number("teacher_forcing_probability", teacher_forcing_probability, 0, 1)
        check_number("seed", seed, 0, 2**31 - 1, whole=True)
        self.seed, self.padding_id = seed, padding_id
        self._first_probability = teacher_forcing_probability
        self.teacher_forcing_probability = self.add_weight(
            shape=(),
            initializer=keras.initializers.Constant(teacher_forcing_probability),
            trainable=False,
            name="teacher_forcing_probability",
        )
        self._counts = self.add_weight(
            shape=(len(Counts._fields),),
            initializer="zeros",
            dtype="int64",
            trainable=False,
            aggregation="sum",
            name="counts",
        )
        self.built = True

    @property
    def counts(self) -> Counts:
        return Counts(*self._counts.numpy().tolist())

    def _step_key(self) -> tf.Tensor:
        """The random key of the coming training batch, on this replica."""
        return randomness.fold(self.seed, self._counts.value[0], _replica())

    def call(
        self, tokens: tf.Tensor, flags: tf.Tensor | None = None, training: bool = False
    ) -> tf.Tensor:
        eligible = eligible_positions(tokens, self.padding_id)
        if flags is not None:
            flags = tf.cast(eligible & tf.cast(flags, tf.bool), tf.int32)
        elif training:
            flags = toss(eligible, self.teacher_forcing_probability.value, self._step_key())
        else:
            return tf.zeros_like(eligible, tf.int32)
        if training:
            seen = (tf.equal(_replica(), 0), eligible, flags)
            counts = tf.stack([tf.reduce_sum(tf.cast(x, tf.int64)) for x in seen])
            self._counts.value.assign_add(counts)
        return flags

    def compute_output_spec(self, tokens: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape[:2], "int32")

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The flags carry no mask: they are 0 where the tokens' mask is false."""

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "teacher_forcing_probability": self._first_probability,
            "seed": self.seed,
            "padding_id": self.padding_id,
        }


def _replica() -> tf.Tensor | int:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context else 0
