"""Reads what a user asks a forecast for, and gives the answer the same form."""

from typing import Any

import numpy as np

from ss_keras.errors import InputError
from ss_keras.forecasting import series
from ss_keras.forecasting.series import Columns, Series


class Histories:
    """One series, a list of them or a batch `[batch, time, columns]`.

    Attributes:
        inputs: `"history"`, `[batch, context, columns]`, and any `"future_inputs"`.
    """

    def __init__(
        self, columns: Columns, context: int, horizon: int, history: Any, future_inputs: Any
    ) -> None:
        self._columns, self._horizon, self._given = columns, horizon, history
        self._series: list[Series] = []
        why = "for the model's context (NaN may stand for those that you lack)"
        if _is_batch(history):
            values = series.as_numbers(history, "the history")
            if len(columns.names) == values.shape[2] and values.shape[1] < context:
                raise InputError(
                    f"Too short: the history has {values.shape[1]:,} steps, and needs "
                    f"{context:,} {why}."
                )
            values = series.checked(values, columns.names, "the history")[:, -context:]
        else:
            self._series = columns.read_all(history, "the history", context, why)
            values = np.stack([part.values[-context:] for part in self._series])
        self.inputs = {"history": values}
        if (is_empty := np.isnan(values[:, :, columns.places(columns.targets)]).all((1, 2))).any():
            place = f" at index {is_empty.argmax()}" if len(values) > 1 else ""
            raise InputError(
                f"The history{place} has no known target in its last {context:,} steps, so there "
                "is nothing to forecast from."
            )
        if (future_inputs is None) == bool(columns.future_inputs):
            raise InputError(
                f"Pass `future_inputs`: {list(columns.future_inputs)} for the next {horizon} steps."
                if columns.future_inputs
                else "The model was made without `future_inputs`, so it cannot take any."
            )
        if columns.future_inputs:
            self.inputs["future_inputs"] = self._read_future(future_inputs, len(values))

    def rows(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: x[indices] for name, x in self.inputs.items()}

    def _read_future(self, given: Any, count: int) -> np.ndarray:
        names, what = self._columns.future_inputs, "`future_inputs`"
        if _is_batch(given):
            parts = list(series.checked(series.as_numbers(given, what), names, what))
        else:
            parts = [
                self._next_steps(index, part, name)
                for index, (name, part) in enumerate(series.split(given, what).items())
            ]
        lengths = sorted({len(part) for part in parts})[:5]
        if len(parts) != count or set(lengths) - {self._horizon}:
            raise InputError(
                f"Wrong shape: {what} must have the next {self._horizon} steps for each of "
                f"{count} histories. Received: {len(parts)}, of {lengths} steps"
            )
        return np.reshape(parts, (count, self._horizon, len(names)))

    def _next_steps(self, index: int, given: Any, what: str) -> np.ndarray:
        """Where both sides have times, the rows of the horizon are picked by them."""
        found = self._columns.read(given, what, self._columns.future_inputs)
        wanted = self._future_times(self._series[index]) if index < len(self._series) else None
        if wanted is None or found.times is None:
            return found.values
        rows = self._columns.interval_of(self._series[index].times).rows_at(wanted, found.times)
        if (rows < 0).any():
            raise InputError(
                f"There is no row for {wanted[rows.argmin()]} in {what}, which must cover the "
                f"{self._horizon} steps after the history. NaN may stand for a value."
            )
        if len(found.times) < len(found.values):  # Skipped times have been given rows.
            rows = self._columns.interval_of(found.times).places(found.times, what)[rows]
        return found.values[rows]

    def _future_times(self, part: Series) -> Any:
        if part.times is None or (len(part.times) < 2 and not self._columns.interval):
            return None
        return self._columns.interval_of(part.times).after(part.times, self._horizon)

    def answer(self, forecasts: np.ndarray) -> Any:
        """`[batch, horizon, targets]` in the form that the histories had."""
        if _is_batch(self._given):
            return forecasts
        given = series.split(self._given, "").values()
        answers = list(map(self._like, given, self._series, forecasts))
        if not series.is_list(self._given):
            return answers[0]
        return answers if any(map(series.is_frame, answers)) else forecasts

    def _like(self, given: Any, part: Series, forecast: np.ndarray) -> Any:
        if not series.is_frame(given):
            return forecast[:, 0] if np.ndim(given) == 1 else forecast
        import pandas as pd

        times = self._future_times(part)
        if times is None:  # The rows go on being counted.
            first = given.index[-1] + 1 if given.index.dtype.kind in "iu" else len(given)
            times = pd.RangeIndex(first, first + self._horizon)
        if given.ndim == 1:
            return pd.Series(forecast[:, 0], times, name=given.name)
        labels = given.columns[self._columns.frame_places(given, self._columns.names, part.name)]
        return pd.DataFrame(forecast, times, labels[self._columns.places(self._columns.targets)])


def _is_batch(data: Any) -> bool:
    """Lists of lists of rows are read as a list of series, to the same effect."""
    return len(getattr(data, "shape", ())) == 3
