"""Cuts windows from series as they are read, so that memory follows the series alone."""

import dataclasses
import functools
import math
import zlib
from typing import Self

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.forecasting.moments import mean_change, moments
from ss_keras.forecasting.options import ForecastOptions
from ss_keras.forecasting.series import Columns, Series, refuse_rows
from ss_keras.training.batches import Key, Source, permute, specs_like

Inputs = dict[str, np.ndarray]
_BLOCK = 4096
_SAMPLED_WINDOWS, _SAMPLED_VALUES = 16_384, 3_000_000
_SERIES_WEIGHTS = (0.5, 3)  # Within these, each series counts alike, however few its windows.
_HELD_BACK_SHARE, _GOLDEN_RATIO = 0.09, (1 + 5**0.5) / 2


class Windows:
    """Each stretch of `context + horizon` steps within one series that has a target in both parts.

    A series that is too short for one is padded with NaN, so that forecasts start from each step
    after its first third.

    Args:
        series: They are copied, so a later change to them changes no batch.
        columns: Their columns.
        options: The context, the horizon and the season. With a calendar, windows have times.
        stride: The steps from one window's start to the next.
        from_start: Forecasts start from each series' second step on, and end within it.
    """

    def __init__(
        self,
        series: list[Series],
        columns: Columns,
        options: ForecastOptions,
        stride: int = 1,
        from_start: bool = False,
    ) -> None:
        context, horizon = options.context, options.horizon
        refuse_rows(series, context + horizon)
        if len((longest := max(series, key=lambda x: len(x.values))).values) <= horizon:
            raise InputError(
                f"Too short: {longest.name} has {len(longest.values):,} steps, and needs "
                f"{horizon + 1:,} for a horizon of {horizon:,}."
            )
        self._context, self._steps, self._stride = context, np.arange(context + horizon), stride
        self._targets, self._future = map(columns.places, (columns.targets, columns.future_inputs))
        self._lengths = lengths = np.array([len(part.values) for part in series], np.int64)
        pads = np.stack(
            [context - np.maximum(1, lengths // 3), np.full_like(lengths, horizon - 1)], 1
        )
        pads = pads.clip(0) * (lengths < context + horizon)[:, None]
        pads = np.tile([context - 1, 0], (len(series), 1)) if from_start else pads
        offsets = np.cumsum([0, *(lengths + pads.sum(1)).clip(context + horizon)])
        self._offsets, self._starts = offsets, offsets[:-1] + pads[:, 0]
        self._values = np.full((offsets[-1], len(columns.names)), np.nan)
        self._clock = np.full(offsets[-1], np.nan) if options.calendar else None
        for part, start in zip(series, self._starts, strict=True):
            self._values[start : start + len(part.values)] = part.values
            if self._clock is not None:
                self._clock[start : start + len(part.values)] = columns.clock(part)
        self._moments = self.moments(options.season) if len(series) > 1 else None
        runs = [self._runs(x) for x in np.split(self._values, offsets[1:-1])]
        self._firsts = np.concatenate([offsets[i] + x[:, 0] * stride for i, x in enumerate(runs)])
        self._before = np.cumsum(np.concatenate([[0], *(x[:, 1] - x[:, 0] for x in runs)]))
        counts = np.array([np.sum(x[:, 1] - x[:, 0]) for x in runs])
        self._weights = (counts.mean() / counts.clip(1)).clip(*_SERIES_WEIGHTS)
        if not len(self):
            raise InputError(
                f"No window has a known target both in its first {context} steps and in the "
                f"{horizon} after them: too many values are missing."
            )

    def moments(self, season: int) -> np.ndarray:
        """`[series, 3, targets]`: the mean, the deviation and the mean change over a season."""
        columns = [[x[:, i] for i in self._targets] for x in self.series()]
        return np.array([[*moments(x), [mean_change(c, season) for c in x]] for x in columns])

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
        checksum = zlib.crc32(self._values.data, zlib.crc32(self._lengths.tobytes()))
        return f"{len(self):,} windows, checksum {checksum:08x}"

    def series(self) -> list[np.ndarray]:
        """The values of each series, `[time, columns]`."""
        return [self._values[i : i + n] for i, n in zip(self._starts, self._lengths, strict=True)]

    def first_steps(self) -> list[np.ndarray]:
        """Of each series, the steps that are in no window's horizon."""
        return [
            self._values[a : b + self._context]
            for a, b in zip(self._starts, self._offsets[:-1], strict=True)
        ]

    def sample(self) -> np.ndarray:
        """The numbers of some windows, in order. They are the same each time."""
        fitting = _SAMPLED_VALUES // (len(self._steps) * self._values.shape[1])
        count = min(len(self), _SAMPLED_WINDOWS, max(64, fitting))
        return np.sort(permute(np.arange(count), len(self), (0, 0)))

    def held_back(self) -> np.ndarray:
        """The numbers of the windows whose horizon starts with a step that is held back."""
        numbers = np.arange(len(self))
        return numbers[self._is_held_back(self._first_rows(numbers) + self._context)]

    def _is_held_back(self, rows: np.ndarray) -> np.ndarray:
        """Stretches all through the data, at no regular distance. The last is always trained on."""
        horizon, total = len(self._steps) - self._context, len(self._values)
        stretch = (total - 1 - rows) // np.clip(total // 100, horizon, len(self._steps))
        return ((stretch - 1) * _GOLDEN_RATIO % 1 < _HELD_BACK_SHARE) & (len(self) > 3 * horizon)

    def _first_rows(self, numbers: np.ndarray) -> np.ndarray:
        run = np.searchsorted(self._before, numbers, side="right") - 1
        return self._firsts[run] + (numbers - self._before[run]) * self._stride

    def origins(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The series of each window, and the step of that series at which its horizon starts."""
        first = self._first_rows(numbers)
        series = np.searchsorted(self._offsets, first, side="right") - 1
        return series, first + self._context - self._starts[series]

    def cut(self, numbers: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """The model's inputs for these windows, and their true futures."""
        before, ahead = np.split(
            self._first_rows(numbers)[:, None] + self._steps, [self._context], 1
        )
        x = {"history": self._values[before], "held_back": self._is_held_back(ahead).astype(float)}
        future = self._values[ahead]
        if self._future:
            x["future_inputs"] = future[:, :, self._future]
        if self._clock is not None:
            x["times"] = self._clock[ahead]
        if self._moments is not None:
            series = self.origins(numbers)[0]
            x["moments"], x["series_weight"] = self._moments[series], self._weights[series]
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


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    """What a model knows of the series of each `fit`, so that no backtest scores them.

    Attributes:
        summary: That of the last `Windows`.
        checksums: For each length, written as text, those of the series that had it.
    """

    summary: str = ""
    checksums: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def including(self, windows: Windows) -> Self:
        checksums = {length: set(found) for length, found in self.checksums.items()}
        for values in windows.series():
            checksums.setdefault(str(len(values)), set()).add(_checksum(values))
        return type(self)(windows.summary, {k: sorted(v) for k, v in checksums.items()})

    def steps_of(self, values: np.ndarray) -> int:
        """How many of the first steps of a series were trained on."""
        lengths = [int(n) for n in self.checksums if int(n) <= len(values)]
        return max(
            (n for n in lengths if _checksum(values[:n]) in self.checksums[str(n)]), default=0
        )


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).data)


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), most)).round().astype(int)]
