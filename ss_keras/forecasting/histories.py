"""Reads what a user asks a forecast for, and gives the answer the same form."""

from typing import Any

import numpy as np

from ss_keras.errors import InputError
from ss_keras.forecasting import series
from ss_keras.forecasting.series import Columns, Series
from ss_keras.forecasting.times import local_seconds


class Histories:
    """One series, a list or a table of them, or a batch `[batch, time, columns]`.

    Attributes:
        inputs: `"history"`, `[batch, context, columns]`, any `"future_inputs"`, and `"times"`.
    """

    def __init__(
        self, columns: Columns, context: int, horizon: int, history: Any, future_inputs: Any
    ) -> None:
        self._columns, self._horizon, self._given = columns, horizon, history
        self._series: list[Series] = []
        if _is_batch(history):
            values = series.as_numbers(history, "the history")
            values = _last(series.checked(values, columns.names, "the history"), context)
        else:
            self._series = columns.read_all(history, "the history")
            series.refuse_rows(self._series, context)
            values = np.stack([_last(part.values, context) for part in self._series])
        if (is_empty := np.isnan(values[:, :, columns.places(columns.targets)]).all((1, 2))).any():
            row = is_empty.argmax()
            name = self._series[row].name if self._series else f"the history at index {row}"
            raise InputError(
                f"There is no known target in the last {context:,} steps of {name}, and so "
                "nothing to forecast from."
            )
        self._times = [self._future_times(part) for part in self._series] or [None] * len(values)
        times = np.reshape([local_seconds(x, horizon) for x in self._times], (-1, horizon))
        self.inputs = {"history": values, "times": times}
        if (future_inputs is None) == bool(columns.future_inputs):
            raise InputError(
                f"Pass `future_inputs`: {list(columns.future_inputs)} for the next {horizon} steps."
                if columns.future_inputs
                else "The model was made without `future_inputs`, so it cannot take any."
            )
        if columns.future_inputs:
            self.inputs["future_inputs"] = self._read_future(future_inputs, len(values))

    def _read_future(self, given: Any, count: int) -> np.ndarray:
        names, what = self._columns.future_inputs, "`future_inputs`"
        if _is_batch(given):
            parts = list(series.checked(series.as_numbers(given, what), names, what))
        else:
            found = self._columns.read_all(given, what, names)
            if self._has_ids and found[0].id is not None:
                by_id = {part.id: part for part in found}
                if missing := [part.name for part in self._series if part.id not in by_id]:
                    raise InputError(f"There are no rows in {what} for {missing[0]}.")
                found = [by_id[part.id] for part in self._series]
            parts = [self._next_steps(index, part) for index, part in enumerate(found)]
        lengths = sorted({len(part) for part in parts})[:5]
        if len(parts) != count or set(lengths) - {self._horizon}:
            raise InputError(
                f"Wrong shape: {what} must have the next {self._horizon} steps for each of "
                f"{count} histories. Received: {len(parts)}, of {lengths} steps"
            )
        return np.reshape(parts, (count, self._horizon, len(names)))

    @property
    def _has_ids(self) -> bool:
        return series.has_ids(self._given, self._columns.id_column)

    def _next_steps(self, index: int, found: Series) -> np.ndarray:
        """Where both sides have times, the rows of the horizon are picked by them."""
        wanted = self._times[index] if index < len(self._times) else None
        if wanted is None or found.times is None:
            return found.values
        rows = self._columns.interval_of(self._series[index].times).rows_at(wanted, found.times)
        if (rows < 0).any():
            raise InputError(
                f"There is no row for {wanted[rows.argmin()]} in {found.name}, which must cover "
                f"the {self._horizon} steps after the history. NaN may stand for a value."
            )
        if len(found.times) < len(found.values):  # Skipped times have been given rows.
            rows = self._columns.interval_of(found.times).places(found.times, found.name)[rows]
        return found.values[rows]

    def _future_times(self, part: Series) -> Any:
        if part.times is None or (len(part.times) < 2 and not self._columns.interval):
            return None
        return self._columns.interval_of(part.times).after(part.times, self._horizon)

    def answer(self, forecasts: np.ndarray, levels: tuple[float, ...] = ()) -> Any:
        """`[batch, horizon, targets, 1 + levels]` in the form that the histories had."""
        plain = forecasts if levels else forecasts[..., 0]
        if not any(series.is_frame(part.given) for part in self._series):
            if _is_batch(self._given) or series.is_list(self._given):
                return plain
            return plain[0, :, 0] if np.ndim(self._given) == 1 else plain[0]
        import pandas as pd

        frames = [
            self._frame(part, times, forecast, levels) if series.is_frame(part.given) else array
            for part, times, forecast, array in zip(
                self._series, self._times, forecasts, plain, strict=True
            )
        ]
        if not self._has_ids:
            return frames if series.is_list(self._given) else frames[0]
        names = [self._columns.id_column, frames[0].index.name or "time"]
        return pd.concat(frames, keys=[part.id for part in self._series], names=names).reset_index()

    def _frame(self, part: Series, times: Any, forecast: np.ndarray, levels: tuple) -> Any:
        import pandas as pd

        given, columns = part.given, self._columns
        if times is None:  # The rows go on being counted.
            first = given.index[-1] + 1 if given.index.dtype.kind in "iu" else len(given)
            times = pd.RangeIndex(first, first + self._horizon)
        if given.ndim == 1 and not levels:
            return pd.Series(forecast[:, 0, 0], times, name=given.name)
        if given.ndim == 1:
            labels = [columns.targets[0] if given.name is None else given.name]
        else:
            labels = given.columns[columns.frame_places(given, columns.names, part.name)]
            labels = labels[columns.places(columns.targets)]
        if levels:
            labels = [x for name in labels for x in (name, *(f"{name}_q{q:g}" for q in levels))]
        return pd.DataFrame(forecast.reshape(self._horizon, -1), times, labels)


def _last(values: np.ndarray, steps: int) -> np.ndarray:
    """The last `steps` of `[..., time, columns]`, with NaN for those before its start."""
    missing = np.full(
        (*values.shape[:-2], max(0, steps - values.shape[-2]), values.shape[-1]), np.nan
    )
    return np.concatenate([missing, values[..., -steps:, :]], -2)


def _is_batch(data: Any) -> bool:
    """Lists of lists of rows are read as a list of series, to the same effect."""
    return len(getattr(data, "shape", ())) == 3
