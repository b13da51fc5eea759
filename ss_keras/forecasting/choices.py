"""What a forecaster takes from its training series: its settings, its start and its length."""

import dataclasses
import math
from typing import Any

import numpy as np

from ss_keras.errors import InputError
from ss_keras.forecasting.linear_path import input_changes, regressors, ridge
from ss_keras.forecasting.moments import statistics
from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.forecasting.options import ForecastOptions
from ss_keras.forecasting.scaling import Scaling
from ss_keras.forecasting.seasons import CYCLE_SECONDS, calendar_features, find_season, without_gaps
from ss_keras.forecasting.series import Columns, Series
from ss_keras.forecasting.windows import Windows, evenly

_DECODER_STEPS, _MOST_CONTEXT_STEPS = 8, 24
# A cycle of the calendar must leave under this share of the linear error, since it needs times.
_CALENDAR_GAIN = 0.95
_FEW_ROWS, _FEW_STEPS = 2048, 16
_LEAST_BATCHES, _BATCHES_WITHOUT_NOISE, _MOST_BATCHES = 300, 1500, 5000


class Choices:
    """Reads the training series once.

    Attributes:
        options: Those `given`, with the ones that were left out chosen from the series.
    """

    def __init__(self, series: list[Series], columns: Columns, given: dict[str, Any]) -> None:
        self._columns, options = columns, ForecastOptions(**given)
        context, horizon = options.context, options.horizon
        cycles = (
            given["calendar"] if "calendar" in given else _long_cycles(series, columns, context)
        )
        if cycles and np.isnan(columns.clock(max(series, key=lambda x: len(x.values)))).all():
            raise InputError("`calendar` needs series that have dates.")
        windows = Windows(series, columns, dataclasses.replace(options, calendar=cycles))
        self._x, y = windows.cut(windows.sample())
        targets = columns.places(columns.targets)
        history = self._x["history"][:, :, targets]
        self._scaling = scaling = Scaling(len(columns.names), is_format_1=False)
        scaling.adapt(statistics(windows.series(), columns), history, y, targets, len(windows))
        self._scale = scale = scaling.of_windows(history, targets, options.window_scaling)
        self._context, self._y = (
            _rows(scale.scale(scale.context)),
            _rows(scaling.fed(scale.scale(y))),
        )
        steps = max(math.ceil(horizon / _DECODER_STEPS), math.ceil(context / _MOST_CONTEXT_STEPS))
        chosen: dict[str, Any] = {"values_per_step": min(steps, context, horizon)}
        chosen["season"] = find_season(
            evenly(np.hstack([self._context, self._y]), _FEW_ROWS),
            context,
            sum(len(x.values) for x in series) * len(targets),
        )
        self.options = ForecastOptions(**chosen | given)
        self._context = without_gaps(self._context[..., None], self.options.season).numpy()[..., 0]
        moments = None
        if len(series) > 1 and options.window_scaling == "standardize":
            moments = windows.moments(self.options.season)[windows.origins(windows.sample())[0]]
        unit = scaling.loss_unit(targets, scale, moments)
        self._weights = _rows(scale.unit / unit)
        is_held_back = np.repeat(self._x["held_back"], len(targets), 0) > 0
        self._y = np.where(is_held_back, np.nan, self._y)
        if "calendar" not in given:
            self.options = dataclasses.replace(self.options, calendar=self._useful(cycles))

    def _useful(self, cycles: list[Any]) -> list[Any]:
        ahead = evenly(np.arange(self.options.horizon), 4)
        kept: list[Any] = []
        least = self._ridge([], ahead)[1] if cycles else 0
        for cycle in cycles:
            if (error := self._ridge([*kept, cycle], ahead)[1]) < _CALENDAR_GAIN * least:
                kept, least = [*kept, cycle], error
        return kept

    def _ridge(self, cycles: list[Any], ahead: np.ndarray) -> tuple[np.ndarray, float]:
        times = self._x["times"][:, 0] if cycles else np.zeros(len(self._x["history"]))
        changes = input_changes(self._x, self._scaling, self._columns, self.options)[0]
        known = np.hstack([calendar_features(times, cycles), changes])
        known = np.repeat(known, len(self._columns.targets), 0)
        x = regressors(self._context, _rows(self._scale.anchor), known).numpy()
        y = self._y[:, ahead.clip(0, self.options.horizon - 1)]
        is_whole = ~np.isnan(y).any(1)
        x, y = ((z * self._weights)[is_whole] for z in (x, y))
        return ridge(x, y, self.options.context, self.options.season)

    def start(self, network: ForecastNetwork) -> None:
        """Gives a network of these `options` its scaling and its linear path."""
        network.scaling.set_weights(self._scaling.get_weights())
        ahead = np.arange(self.options.values_per_step)
        network.linear.kernel.assign(self._ridge(self.options.calendar, ahead)[0])


def _long_cycles(series: list[Series], columns: Columns, context: int) -> list[Any]:
    """Those of the calendar that no context shows whole, and that a series shows twice."""
    clock = columns.clock(max(series, key=lambda x: len(x.values)))
    if len(clock) < 2:
        return []
    span = clock[-1] - clock[0]
    shown = span * (context + 0.5) / (len(clock) - 1)
    return [name for name, seconds in CYCLE_SECONDS.items() if shown < seconds <= span / 2]


def default_batches(windows: Windows, columns: Columns) -> int:
    """More for more data, and most where like contexts have like futures, and so little noise."""
    x, y = windows.cut(numbers := evenly(windows.sample(), _FEW_ROWS // len(columns.targets) + 1))
    context = _rows(x["history"][:, :, columns.places(columns.targets)])
    rows = np.ma.masked_invalid(np.hstack([context, _rows(y[:, :_FEW_STEPS])]))
    rows = ((rows - rows.mean(1)[:, None]) / rows.std(1)[:, None]).filled(0)
    past, future = np.split(rows, [context.shape[1]], 1)
    places = np.repeat(numbers, y.shape[2])
    distances = np.sum(past**2, 1) - 2 * past @ past.T
    distances[abs(places - places[:, None]) < future.shape[1]] = np.inf
    least = _LEAST_BATCHES * (2 if columns.past_inputs or columns.future_inputs else 1)
    if np.median((future[distances.argmin(1)] - future).std(1)) < 0.25:
        least = _BATCHES_WITHOUT_NOISE
    horizons = len(windows) * y.shape[2] / y.shape[1]
    return int(np.clip(horizons / 3, least, _MOST_BATCHES))


def _rows(x: Any) -> np.ndarray:
    """`[windows, time, targets]` as a row for each target of each window."""
    return np.swapaxes(np.asarray(x), 1, 2).reshape(-1, x.shape[1])
