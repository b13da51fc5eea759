"""Cuts windows from series as they are read, so that memory follows the series alone."""

import functools
import math
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.forecasting.moments import moments
from ss_keras.forecasting.series import Columns, Series
from ss_keras.training.batches import Key, Source, permute, specs_like

Inputs = dict[str, np.ndarray]
_BLOCK = 4096
_SAMPLED_WINDOWS, _SAMPLED_VALUES = 2048, 4_000_000


def long_enough(data: Any, columns: Columns, context: int, horizon: int) -> list[Series]:
    """One series or a list, checked, and each long enough for a window."""
    why = f"for a context of {context:,} and a horizon of {horizon:,}"
    return columns.read_all(data, "the series", context + horizon, why)


class Windows:
    """Each stretch of `context + horizon` steps within one series that has a target in both parts.

    Args:
        data: One series or a list. They are copied, so a later change to them changes no batch.
        columns: Their columns.
        context: The steps that a forecast starts from.
        horizon: The steps that it predicts.
        stride: The steps from one window's start to the next.
    """

    def __init__(
        self, data: Any, columns: Columns, context: int, horizon: int, stride: int = 1
    ) -> None:
        series = long_enough(data, columns, context, horizon)
        self._context, self._steps, self._stride = context, np.arange(context + horizon), stride
        self._targets, self._future = map(columns.places, (columns.targets, columns.future_inputs))
        self._values = np.concatenate([part.values for part in series])
        self._lengths = [len(part.values) for part in series]
        self._offsets = offsets = np.cumsum([0, *self._lengths])
        self._moments = np.array(
            [moments(part.values[:, i] for i in self._targets) for part in series]
        )
        runs = [self._runs(part.values) for part in series]
        self._firsts = np.concatenate([offsets[i] + x[:, 0] * stride for i, x in enumerate(runs)])
        self._before = np.cumsum(np.concatenate([[0], *(x[:, 1] - x[:, 0] for x in runs)]))
        if not len(self):
            raise InputError(
                f"No window has a known target both in its first {context} steps and in the "
                f"{horizon} after them: too many values are missing."
            )

    def _runs(self, values: np.ndarray) -> np.ndarray:
        """The first and the end of each run of usable windows, in strides: `[runs, 2]`."""
        seen = np.zeros(len(values) + 1, np.min_scalar_type(len(values)))
        np.cumsum(~np.isnan(values)[:, self._targets].all(1), dtype=seen.dtype, out=seen[1:])
        count = len(values) - len(self._steps) + 1
        first, middle, last = (
            seen[n : n + count : self._stride] for n in (0, self._context, len(self._steps))
        )
        is_usable = (first < middle) & (middle < last)
        return np.flatnonzero(np.diff(is_usable, prepend=False, append=False)).reshape(-1, 2)

    def __len__(self) -> int:
        return int(self._before[-1])

    @property
    def summary(self) -> str:
        """What a checkpoint recognises the data by."""
        checksum = zlib.crc32(np.array(self._lengths, np.int64).tobytes())
        checksum = zlib.crc32(np.ascontiguousarray(self._values).data, checksum)
        return f"{len(self):,} windows, checksum {checksum:08x}"

    def series(self) -> list[np.ndarray]:
        """The values of each series, `[time, columns]`."""
        return np.split(self._values, self._offsets[1:-1])

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets' contexts and horizons in some windows, which are the same each time."""
        fitting = _SAMPLED_VALUES // (len(self._steps) * self._values.shape[1])
        count = min(len(self), _SAMPLED_WINDOWS, max(64, fitting))
        x, y = self.cut(permute(np.arange(count), len(self), (0, 0)))
        return x["history"][:, :, self._targets], y

    def cut(self, numbers: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """The model's inputs for these windows, and their true futures."""
        run = np.searchsorted(self._before, numbers, side="right") - 1
        starts = self._firsts[run] + (numbers - self._before[run]) * self._stride
        rows = self._values[starts[:, None] + self._steps]
        x, future = {"history": rows[:, : self._context]}, rows[:, self._context :]
        if self._future:
            x["future_inputs"] = future[:, :, self._future]
        if len(self._moments) > 1:
            x["moments"] = self._moments[np.searchsorted(self._offsets, starts, side="right") - 1]
        return x, future[:, :, self._targets]

    def source(self, batch_size: int, multiple: int = 1) -> Source:
        """Batches `(x, y)`. Shuffled ones all have one `multiple` of rows, so some are all NaN."""
        num_batches = math.ceil(len(self) / batch_size)
        size = multiple * math.ceil(math.ceil(len(self) / num_batches) / multiple)

        @functools.lru_cache(maxsize=1)
        def order(key: tuple[int, ...], block: int) -> np.ndarray:
            """A stretch of the pass. It takes little longer than one batch's would."""
            places = np.arange(block * _BLOCK, min((block + 1) * _BLOCK + size, len(self)))
            return permute(places, len(self), key)

        def padded(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x, np.full((size - len(x), *x.shape[1:]), np.nan)])

        def read(slot: int, key: Key) -> tuple:
            if key is None:
                return self.cut(
                    np.arange(slot * batch_size, min((slot + 1) * batch_size, len(self)))
                )
            # Equal shares, so that no last batch is left with a few rows.
            first, end = (n * len(self) // num_batches for n in (slot, slot + 1))
            block, offset = divmod(first, _BLOCK)
            numbers = order(key, block)[offset : offset + end - first]
            return tf.nest.map_structure(padded, self.cut(numbers))

        return Source(num_batches, read, specs_like(self.cut(np.arange(0))))
