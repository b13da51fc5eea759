"""Runs an `EncoderDecoder`'s graphs on any number of rows, in batches of one length."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.serving.export_format import reason
from ss_keras.serving.inference import in_batches
from ss_keras.serving.row_parts import MAX_ROWS

# Bounds what an encoder holds at once: this is seven images of 224 by 224 pixels.
_BATCH_VALUES = 2**20


def for_each_row(
    function: Callable, spec: FeatureSpec, rows: Sequence[np.ndarray], indices: Sequence[int]
) -> list[Any]:
    """What `function` of a batch gives for the rows at `indices`."""
    row_size = math.prod(spec.shape[1:])
    return in_batches(
        lambda places: _run(function, spec, rows, [indices[place] for place in places]),
        [len(rows[index]) for index in indices],
        lambda length: min(MAX_ROWS, _BATCH_VALUES // (length * row_size)),
        may_pad=False,
    )


def _run(function: Callable, spec: FeatureSpec, rows: Sequence, batch: list[int]) -> list[Any]:
    try:
        return list(function(tf.constant(spec.stack([rows[index] for index in batch]))).numpy())
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
        if len(batch) > 1:
            return [_run(function, spec, rows, [index])[0] for index in batch]
        cause = error.message.rpartition("\n\n")[2]
        raise InputError(
            f"The encoder cannot take the row at index {batch[0]}, of shape "
            f"{list(rows[batch[0]].shape)}: {reason(ValueError(cause))}"
        ) from error


def answers(
    encode: Callable, write: Callable, spec: FeatureSpec, rows: Sequence, size: int
) -> list[dict[str, Any]]:
    """Each row's outputs of `write`, which gets the packed states of `size` rows at a time."""

    def answer(batch: list[int]) -> Iterator[dict[str, Any]]:
        packed = tf.constant(for_each_row(encode, spec, rows, batch))
        outputs = {name: x.numpy() for name, x in write(packed).items()}
        for place, index in enumerate(batch):
            if not outputs["valid"][place]:
                raise no_positions(index)
            yield {name: x[place] for name, x in outputs.items()}

    return in_batches(answer, list(map(len, rows)), lambda _: size)


def no_positions(index: int) -> InputError:
    return InputError(
        f"The encoder gives no usable states for the row at index {index}. The row is too short "
        "for it or all masked, or the states are not finite."
    )
