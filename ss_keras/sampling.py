"""Where the model's own tokens are fed (the flags)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ss_keras import randomness, schedules
from ss_keras.errors import InputError, check_choice, check_number


class Counts(NamedTuple):
    """What a `SamplingFlags` layer has seen in training, over all replicas."""

    batches: int
    tokens: int
    sampled_tokens: int


def _eligible(tokens: tf.Tensor, padding_id: int | None) -> tf.Tensor:
    """The positions that take a coin: all but the start token and the padding."""
    after_start = tf.broadcast_to(tf.range(tf.shape(tokens)[1]) > 0, tf.shape(tokens))
    return after_start if padding_id is None else after_start & tf.not_equal(tokens, padding_id)


def _toss(eligible: tf.Tensor, probability: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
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
        tokens: The decoder's true inputs, `[batch, time]`, from the start token on.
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
        eligible = _eligible(tokens, self.padding_id)
        if flags is not None:
            flags = tf.cast(eligible & tf.cast(flags, tf.bool), tf.int32)
        elif training:
            flags = _toss(eligible, self.teacher_forcing_probability.value, self._step_key())
        else:
            return tf.zeros_like(tokens, tf.int32)
        if training:
            seen = (tf.equal(_replica(), 0), eligible, flags)
            self._counts.value.assign_add([tf.reduce_sum(tf.cast(x, tf.int64)) for x in seen])
        return flags

    def compute_output_spec(self, tokens: Any, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(tokens.shape, "int32")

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


def append_flags(
    dataset: tf.data.Dataset,
    schedule: Callable[[float], float],
    *,
    key: str = "decoder_input",
    seed: int = 0,
    padding_id: int | None = 0,
) -> tf.data.Dataset:
    """Adds flags to each batch of a dataset, as PaddlePaddle's reader does.

    The schedule's count goes on from one pass over the dataset to the next.

    Args:
        dataset: Batches `x`, `(x, y)` or `(x, y, weights)`. A dict `x` gains `"flags"`. A tuple
            `x` ends with the decoder's tokens, and gains the flags after them. A lone tensor
            of tokens becomes `(tokens, flags)`.
        schedule: A schedule over batches or tokens. A plain function is given tokens.
        key: Where a dict holds the decoder's tokens, `[batch, time]`.
        seed: Fixes the draws.
        padding_id: The id that pads the tokens, or None.
    """
    if not callable(schedule) or isinstance(schedule, type):
        raise InputError(
            "`schedule` must be a callable, such as schedules.Constant(0.75). "
            f"Received: {schedule!r}"
        )
    check_number("seed", seed, 0, 2**31 - 1, whole=True)
    unit = getattr(schedule, "unit", "tokens")
    check_choice("unit", unit, schedules.UNITS)
    if unit == "run":
        raise InputError(
            "A dataset does not know how long the run is. Give the schedule a `length`, or use "
            "the ScheduledSampling callback in place of `append_flags`."
        )
    seen = {"batches": 0, "tokens": 0}

    def advance(num_tokens: np.ndarray) -> tuple[np.float32, np.int64]:
        now = np.float32(schedules.probability_at(schedule, seen[unit])), np.int64(seen["batches"])
        seen["batches"] += 1
        seen["tokens"] += int(num_tokens)
        return now

    def draw(tokens: tf.Tensor) -> tf.Tensor:
        if tokens.shape.rank != 2:
            raise InputError(
                f"`append_flags` takes batches of tokens, [batch, time]. Received: {tokens.shape}"
            )
        eligible = _eligible(tokens, padding_id)
        now = tf.numpy_function(advance, [tf.math.count_nonzero(eligible)], (tf.float32, tf.int64))
        probability, batch = (tf.reshape(x, []) for x in now)
        flags = _toss(eligible, probability, randomness.fold(seed, batch))
        return tf.ensure_shape(flags, tokens.shape)

    def extend(x: Any, *rest: Any) -> Any:
        if isinstance(x, dict):
            if key not in x:
                raise InputError(f"`key` must be one of {', '.join(x)}. Received: {key!r}")
            x = {**x, "flags": draw(x[key])}
        else:
            x = x if isinstance(x, tuple) else (x,)
            x = (*x, draw(x[-1]))
        return (x, *rest) if rest else x

    return dataset.map(tf.autograph.experimental.do_not_convert(extend))
