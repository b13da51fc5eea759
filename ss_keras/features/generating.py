"""Runs an `EncoderDecoder`'s graphs on any number of rows, in batches of one length."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.serving.export_format import reason
from ss_keras.serving.row_parts import MAX_ROWS

# Bounds what an encoder holds at once: this is seven images of 224 by 224 pixels.
_BATCH_VALUES = 2**20


def for_each_row(
    function: Callable, spec: FeatureSpec, rows: Sequence[np.ndarray], indices: Any = None
) -> Iterator[tuple[int, Any]]:
    """The index of each row, or of some, with what `function` of a batch gives for it."""
    indices = range(len(rows)) if indices is None else indices
    by_length = sorted(indices, key=lambda index: len(rows[index]))
    for _, group in itertools.groupby(by_length, lambda index: len(rows[index])):
        alike = list(group)
        size = min(MAX_ROWS, max(1, _BATCH_VALUES // rows[alike[0]].size))
        for start in range(0, len(alike), size):
            yield from _run(function, spec, rows, alike[start : start + size])


def _run(function: Callable, spec: FeatureSpec, rows: Sequence, batch: list[int]) -> list[tuple]:
    try:
        results = function(tf.constant(spec.stack([rows[index] for index in batch]))).numpy()
    except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
        if len(batch) > 1:
            return [pair for index in batch for pair in _run(function, spec, rows, [index])]
        cause = error.message.rpartition("\n\n")[2]
        raise InputError(
            f"The encoder cannot take the row at index {batch[0]}, of shape "
            f"{list(rows[batch[0]].shape)}: {reason(ValueError(cause))}"
        ) from error
    return list(zip(batch, results, strict=True))


def answers(
    encode: Callable, write: Callable, spec: FeatureSpec, rows: Sequence, size: int
) -> list[dict[str, Any]]:
    """Each row's outputs of `write`, which gets the packed states of `size` rows at a time."""
    found: list[Any] = [None] * len(rows)
    encoded = for_each_row(encode, spec, rows)
    while part := dict(itertools.islice(encoded, size)):
        outputs = {name: x.numpy() for name, x in write(tf.constant(list(part.values()))).items()}
        for place, index in enumerate(part):
            if not outputs["valid"][place]:
                raise no_positions(index)
            found[index] = {name: x[place] for name, x in outputs.items()}
    return found


def no_positions(index: int) -> InputError:
    return InputError(
        f"The encoder gives no usable states for the row at index {index}. The row is too short "
        "for it or all masked, or the states are not finite."
    )
