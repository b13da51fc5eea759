"""The flags, which say at which positions a decoder is fed its prediction."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ss_keras.errors import MAX_SEED, InputError, check_number
from ss_keras.ops import private_api, randomness

_PROBABILITY = "teacher_forcing_probability"


class Counts(NamedTuple):
    """What a `SamplingFlags` layer has seen in training, over all replicas."""

    batches: int
    tokens: int
    sampled_tokens: int


def eligible_positions(tokens: tf.Tensor, padding_id: int | None) -> tf.Tensor:
    """The positions, `[batch, time]`, that may be flagged: all but the first and the padding."""
    if tokens.shape.rank in (0, 1):
        raise InputError(
            "Flags are drawn for a batch, [batch, time] or [batch, time, features]. "
            f"Received: {tokens.shape}"
        )
    eligible = tf.broadcast_to(tf.range(tf.shape(tokens)[1]) > 0, tf.shape(tokens)[:2])
    if (mask := private_api.mask_of(tokens)) is not None and mask.shape.rank == 2:
        return eligible & tf.cast(mask, tf.bool)
    if padding_id is None or tokens.shape.rank not in (2, None):
        return eligible
    return eligible & tf.not_equal(tokens, int(padding_id))


def _free_positions(values: tf.Tensor, eligible: tf.Tensor) -> tf.Tensor:
    """Where a forecast is fed its predictions, outside training.

    A row that ends in NaN says by itself where its known values end. Any other row holds the true
    future, which a forecast would not have.
    """
    is_nan = tf.math.is_nan(tf.cast(values, tf.float32))
    is_unknown = tf.reduce_any(is_nan, tf.range(2, tf.rank(values)))
    is_last = eligible & (tf.cumsum(tf.cast(eligible, tf.int32), axis=1, reverse=True) == 1)
    return eligible & ~tf.reduce_any(is_unknown & is_last, axis=1, keepdims=True)


def toss(eligible: tf.Tensor, probability: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    coins = randomness.uniform(tf.shape(eligible), key)
    return tf.cast(eligible & (coins >= probability), tf.int32)


@keras.saving.register_keras_serializable("ss_keras")
class SamplingFlags(keras.layers.Layer):
    """Draws one flag for each decoder input: 0 feeds the true token, and 1 the predicted one.

    It owns ε, which the `ScheduledSampling` callback assigns, and counts what it has seen.
    Position 0 and padding are always 0. Outside training it draws nothing. Token ids then get
    zeros. Real values get ones, so that validation runs free as a forecast does, except in a row
    that ends in NaN: there, the values that are given are fed.

    >>> flags = SamplingFlags(0.75)(tokens, training=True)  # int32 [batch, time]

    Args:
        teacher_forcing_probability: ε, until a callback changes it.
        seed: The draws follow from the seed, the number of batches seen and the replica.
        padding_id: The id that pads integer `tokens`, `[batch, time]`, or None.
        free_running: Whether it gives ones outside training. By default it does for real values:
            an input `[batch, time, features]`, or any whose flags go to the value cell's `join`.
        **kwargs: Those of any Keras layer, such as `name`.

    Call arguments:
        tokens: The decoder's true inputs: ids `[batch, time]`, from the start token on, or real
            values. Among floats, and where there are features, only a Keras mask marks padding.
        flags: Flags to count and return, in place of drawn ones.

    Returns:
        Int32 `[batch, time]`.
    """

    def __init__(
        self,
        teacher_forcing_probability: float = 1.0,
        seed: int = 0,
        padding_id: int | None = 0,
        free_running: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        first = check_number(_PROBABILITY, teacher_forcing_probability, 0, 1)
        self.seed = check_number("seed", seed, 0, MAX_SEED, whole=True)
        int32 = (-(2**31), 2**31 - 1)
        self.padding_id = check_number("padding_id", padding_id, *int32, whole=True, optional=True)
        self.free_running = None if free_running is None else bool(free_running)
        self._first_probability = first
        self._leftover_probability: float | None = None
        self.may_count_padding = self.saves_first_probability = False
        self.teacher_forcing_probability = self.add_weight(
            (), keras.initializers.Constant(first), trainable=False, name=_PROBABILITY
        )
        self._counts = self.add_weight(
            (3,), "zeros", "int64", trainable=False, aggregation="sum", name="counts"
        )
        self.built = True

    @property
    def counts(self) -> Counts:
        """The `batches`, `tokens` and `sampled_tokens` seen in training so far, each an int."""
        return Counts(*self._counts.numpy().tolist())

    def count_tensor(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._counts.value)

    def reset_counts(self) -> None:
        self._counts.assign(tf.zeros(self._counts.shape, tf.int64))

    def note_left_probability(self) -> None:
        """Notes that the present ε is left over from a run, and was not set by the user."""
        self._leftover_probability = float(self.teacher_forcing_probability.numpy())

    def drop_left_probability(self) -> None:
        """Goes back to the first ε, unless another has been assigned since that note."""
        if float(self.teacher_forcing_probability.numpy()) == self._leftover_probability:
            self.teacher_forcing_probability.assign(self._first_probability)
        self._leftover_probability = None

    def save_own_variables(self, store: Any) -> None:
        now = self.teacher_forcing_probability.numpy()
        if self.saves_first_probability:
            self.teacher_forcing_probability.assign(self._first_probability)
        super().save_own_variables(store)
        self.teacher_forcing_probability.assign(now)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        self.note_left_probability()

    def expect_values(self) -> None:
        """An input `[batch, time]` may be ids or a series, and only its cell knows which."""
        self.padding_id, self.free_running = None, self.free_running is not False

    def step_key(self) -> tf.Tensor:
        """The random key of the coming training batch, on this replica."""
        return randomness.fold(self.seed, self._counts.value[0], _replica())

    def call(
        self, tokens: tf.Tensor, flags: tf.Tensor | None = None, training: bool = False
    ) -> tf.Tensor:
        is_float, has_features = tokens.dtype.is_floating, (tokens.shape.rank or 2) > 2
        eligible = eligible_positions(tokens, None if is_float else self.padding_id)
        if training:
            is_marked = has_features or private_api.mask_of(tokens) is not None
            self.may_count_padding = is_float and not is_marked and self.padding_id is not None
        if flags is not None:
            flags = tf.cast(eligible & tf.cast(flags, tf.bool), tf.int32)
        elif training:
            flags = toss(eligible, self.teacher_forcing_probability.value, self.step_key())
        elif has_features if self.free_running is None else self.free_running:
            flags = tf.cast(_free_positions(tokens, eligible), tf.int32)
        else:
            flags = tf.zeros_like(eligible, tf.int32)
        if training:
            seen = (tf.equal(_replica(), 0), eligible, flags)
            counts = tf.stack([tf.reduce_sum(tf.cast(x, tf.int64)) for x in seen])
            self._counts.value.assign_add(counts)
        return self._tagged(flags)

    def compute_output_spec(self, tokens: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return self._tagged(keras.KerasTensor(tokens.shape[:2], "int32"))

    def _tagged(self, flags: Any) -> Any:
        flags.drawn_by = self  # So that the value cell can call `expect_values`.
        return flags

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The flags carry no mask: they are 0 where the tokens' mask is false."""

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), _PROBABILITY: self._first_probability, "seed": self.seed}
        return config | {"padding_id": self.padding_id, "free_running": self.free_running}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SamplingFlags":
        # A layer that was stored without `free_running` gave zeros outside training.
        return cls(**{"free_running": False, **config})


def _replica() -> tf.Tensor | int:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context else 0
