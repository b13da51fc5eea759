"""Batches of features and their token ids, in a few fixed shapes."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.tokens.targets import shifted
from ss_keras.tokens.tokenizer import PADDING_ID
from ss_keras.training.batches import BATCHES_PER_BUCKET, in_passes, least_padding, pick

# A user's encoder takes longer to compile than ours.
_MAX_BUCKETS = 4
# The choice of buckets looks at this many lengths, and takes time by their square.
_MAX_RANKS = 256
_ROWS_IN_ORDER = 32


class FeatureBatches:
    """It keeps the rows as they were given, and pads each batch as it is read.

    Args:
        spec: The rows' shape and type.
        rows: The features.
        targets: Each row's ids, with any end token.
        may_pad: If false, the rows of a batch have one length, so there is a shape for each length.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        rows: list[np.ndarray],
        targets: list[np.ndarray],
        may_pad: bool = True,
    ) -> None:
        self._spec, self._rows, self._targets, self._may_pad = spec, rows, targets, may_pad
        self._lengths = np.array([list(map(len, side)) for side in (rows, targets)], np.int32)

    def dataset(
        self, batch_size: int, seed: int | None, pass_number: Callable[[], int], multiple: int = 1
    ) -> tf.data.Dataset:
        """Batches `(x, y, weights)` with a `multiple` of rows, shuffled unless `seed` is None."""
        buckets = self._buckets(len(self._rows) // batch_size)
        sizes = [(len(bucket), math.ceil(len(bucket) / batch_size)) for bucket in buckets]
        widths = [self._lengths[:, bucket].max(1) for bucket in buckets]

        def read(number: int, slot: int) -> list[np.ndarray]:
            index, places = pick(sizes, slot, None if seed is None else (seed, number))
            rows = multiple * math.ceil(math.ceil(sizes[index][0] / sizes[index][1]) / multiple)
            return self._read(buckets[index][places], rows, *widths[index])

        return self._in_passes(read, sum(count for _, count in sizes), pass_number)

    def in_order(self) -> tf.data.Dataset:
        """The same, with each row in its place and targets of one width."""
        width, count = self._lengths[1].max(), len(self._rows)
        size = _ROWS_IN_ORDER if self._may_pad else 1

        def read(_: int, slot: int) -> list[np.ndarray]:
            chosen = np.arange(slot * size, min((slot + 1) * size, count))
            return self._read(chosen, len(chosen), self._lengths[0, chosen].max(), width)

        return self._in_passes(read, math.ceil(count / size), lambda: 0)

    def _buckets(self, num_batches: int) -> list[np.ndarray]:
        """Rows of like length. A few very long texts do not widen the others' shape."""
        sources, targets = self._lengths
        if not self._may_pad:
            return [np.flatnonzero(sources == length) for length in np.unique(sources)]
        edges = np.unique(np.quantile(sources, np.linspace(0, 1, _MAX_RANKS), method="higher"))
        is_long = self._lengths > 2 * np.quantile(self._lengths, 0.98, axis=1, keepdims=True)
        places = np.where(is_long.any(0), len(edges), np.searchsorted(edges, sources))
        count = max(1, num_batches // BATCHES_PER_BUCKET) + bool(is_long.any())
        shares = np.stack([sources / sources.mean(), targets / targets.mean()])
        chosen = least_padding(places, None, shares, min(_MAX_BUCKETS, count))
        return [np.flatnonzero(chosen == bucket) for bucket in np.unique(chosen)]

    def _read(self, chosen: np.ndarray, rows: int, length: int, width: int) -> list[np.ndarray]:
        # Spare rows repeat real features, since batch normalisation would count rows of zeros.
        filled, target = np.resize(chosen, rows), np.zeros((rows, width), np.int32)
        for padded, index in zip(target, chosen, strict=False):
            padded[: self._lengths[1, index]] = self._targets[index]
        source = self._spec.stack([self._rows[index] for index in filled], length)
        weights = (target != PADDING_ID).astype(np.float32)
        return [source, self._lengths[0, filled], shifted(target), target, weights]

    def _in_passes(self, read: Callable, count: int, pass_number: Callable) -> tf.data.Dataset:
        ids, lengths = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
        specs = (self._spec.tensor(), lengths, ids, ids, tf.TensorSpec([None, None]))

        def batch(number: tf.Tensor, slot: tf.Tensor) -> tuple:
            arrays = tf.numpy_function(
                lambda *x: read(*map(int, x)), [number, slot], [x.dtype for x in specs]
            )
            *x, target, weights = map(tf.ensure_shape, arrays, (x.shape for x in specs))
            names = ("source", "source_length", "decoder_input")
            return dict(zip(names, x, strict=True)), target, weights

        return in_passes(batch, count, pass_number)
