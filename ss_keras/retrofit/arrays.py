"""Batches of the arrays that `fit` is given, in an order that a resumed run can replay."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError, check_number
from ss_keras.training import metadata
from ss_keras.training.batches import Key, Source, as_dataset, permute


def read(x: dict[str, Any], y: Any, weights: Any) -> tuple:
    """`(x, y)` or `(x, y, weights)` as NumPy arrays, which have the same number of rows."""
    if y is None:
        raise InputError("`fit` needs the targets, `y`, beside a dict of arrays.")

    def as_array(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: as_array(part) for name, part in value.items()}
        try:
            return np.asarray(value)
        except ValueError as error:
            raise InputError("The rows of an array differ in length. Pad them.") from error

    data = tuple(map(as_array, (x, y) if weights is None else (x, y, weights)))
    rows = {part.shape[:1] for part in tf.nest.flatten(data)}
    if len(rows) != 1 or rows & {(), (0,)}:
        shapes = tf.nest.map_structure(np.shape, data)
        raise InputError(f"The arrays need one row for each example. Received the shapes {shapes}.")
    return data


def split(data: tuple, share: float) -> tuple[tuple, tuple]:
    """All but the last `share` of the rows, and those, as Keras's `validation_split` cuts them."""
    size = len(tf.nest.flatten(data)[0])
    cut = math.floor(size * (1 - check_number("validation_split", share, above=0, below=1)))
    if not 0 < cut < size:
        raise InputError(f"`validation_split={share}` of {size} rows leaves one side empty.")
    return _rows(data, slice(cut)), _rows(data, slice(cut, None))


def batches(
    data: tuple, batch_size: int, seed: int | None, pass_number: Callable[[], int]
) -> tf.data.Dataset:
    """A dataset with `DatasetMetadata`. It is in order if `seed` is None."""
    parts = tf.nest.flatten(data)
    size = len(parts[0])

    def read(slot: int, key: Key) -> tuple:
        rows = np.arange(slot * batch_size, min((slot + 1) * batch_size, size))
        return _rows(data, rows if key is None else permute(rows, size, key))

    checksum = 0
    for part in parts:
        content = repr(part.tolist()).encode() if part.dtype == object else part.ravel().view("u1")
        checksum = zlib.crc32(content, checksum)
    identity = {
        "data": f"{size:,} rows, checksum {checksum:08x}",
        "batch_size": batch_size,
        "shuffle": seed is not None,
    }
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], _dtype(x)), data)
    dataset = as_dataset(Source(math.ceil(size / batch_size), read, specs), seed, pass_number)
    return metadata.attach(dataset, metadata.DatasetMetadata(data, size, identity))


def _rows(data: tuple, rows: slice | np.ndarray) -> tuple:
    return tf.nest.map_structure(lambda part: part[rows], data)


def _dtype(array: np.ndarray) -> tf.DType:
    """As Keras's `fit` converts it."""
    if array.dtype.kind in "OSU":
        return tf.string
    return tf.as_dtype(keras.config.floatx() if array.dtype.kind == "f" else array.dtype)
