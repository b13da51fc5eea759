"""Scores a forecaster beside naive forecasts: `backtest`, and what `diagnose` gives."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError, check_number
from ss_keras.forecasting.moments import mean_change
from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.forecasting.seasons import last_season
from ss_keras.forecasting.windows import Inputs, Windows, evenly
from ss_keras.ops import distribute
from ss_keras.training.batches import specs_like

_SEQUENCES_AT_ONCE = 512
_COLUMNS = ("teacher_forced", "free_running", "last_value")


def backtest(
    model: Any,
    series: Any,
    *,
    stride: int | None = None,
    season: int | None = None,
    level: float = 0.8,
) -> Any:
    """Scores forecasts from rolling origins, beside those that repeat the last season.

    The model is not trained again, and no step that it was trained on is scored. Where a series
    begins with one that it was trained on, the origins start after that part. Given nothing but
    the training series, it scores the steps that training held back.

    >>> model = Forecaster.from_series(series[:100], context=12, horizon=6)
    >>> model.compile()
    >>> model.fit(model.make_dataset(series[:100]), epochs=20)
    >>> backtest(model, series).loc["model", "MASE"]

    Args:
        model: A trained `Forecaster`.
        series: One series or several, as for `make_dataset`.
        stride: The steps from one origin to the next. By default the horizon.
        season: The lag of the naive forecast and of MASE's unit. By default the model's.
        level: The share of values that the interval should cover.

    Returns:
        A data frame with the rows `"model"` and `"seasonal naive"`. `MASE` and `sMAPE` (in percent)
        are means over the series and targets. `coverage` is the share of values in the interval,
        and `windows` how many forecasts were scored.
    """
    import pandas as pd

    if not isinstance(getattr(model, "network", None), ForecastNetwork):
        raise InputError(f"`model` must be a Forecaster. Received: {type(model).__name__}")
    columns, options = model.columns, model.options
    stride = check_number("stride", options.horizon if stride is None else stride, 1, whole=True)
    season = options.season if season is None else season
    season = check_number("season", season, 1, options.context, whole=True)
    tail = (1 - check_number("level", level, high=0.99, above=0)) / 2
    found = columns.read_all(series, "the series")
    lengths = np.array([len(x.values) for x in found])
    trained = np.array([model.training_record.steps_of(x.values) for x in found])
    is_training = (trained == lengths).all()
    windows = Windows(found, columns, options, from_start=not is_training)
    owners, origins = windows.origins(np.arange(len(windows)))
    targets = columns.places(columns.targets)

    def units_of(ends: np.ndarray) -> np.ndarray:
        parts = (x.values[:end] for x, end in zip(found, ends, strict=True))
        return np.array([[mean_change(x[:, i], season) for i in targets] for x in parts])

    # A training part with no change, such as two zeros, begins many series and gives no unit.
    is_known = units_of(trained).any(1)
    units = units_of(np.where(is_known, trained, lengths))
    usual = np.minimum(options.context, lengths - options.horizon)
    first = np.where(is_known, trained, np.maximum(trained, usual))[owners]
    numbers = np.flatnonzero((origins >= first) & ((origins - first) % stride == 0))
    why = "Held-back steps count only for all the series of the last `fit`, in order, with stride 1"
    if is_training and model.training_record.summary == windows.summary:
        numbers, why = windows.held_back(), "They were too short for `fit` to hold steps back"
    if not len(numbers):
        raise InputError(
            f"No series has {options.horizon:,} steps beyond those that the model was trained on. "
            f"{why}. Train on an earlier part of each, and backtest on the whole."
        )
    levels = (tail, 1 - tail) if model.has_intervals else ()
    sums, covered = np.zeros((5, len(found), len(columns.targets))), 0.0
    for part, x, y, naive in _beside_naive(model.network, windows, numbers, season):
        forecast, *bounds = np.moveaxis(model.forecast_windows(x, levels), -1, 0)
        y = np.where(
            np.isnan(forecast + naive) | (x["held_back"][:, :, None] < is_training), np.nan, y
        )
        errors = abs(np.stack([forecast, naive]) - y)
        percent = 200 * errors / (abs(np.stack([forecast, naive])) + abs(y)).clip(1e-300)
        totals = np.nansum([~np.isnan(y), *errors, *percent], 2)
        np.add.at(sums.swapaxes(0, 1), owners[part], totals.swapaxes(0, 1))
        covered += np.sum((bounds[0] <= y) & (y <= bounds[1])) if levels else np.nan
    means = np.ma.divide(sums[1:], sums[0])  # It leaves out what has no values, or no unit.
    scores = {
        "MASE": np.ma.divide(means[:2], units).mean((1, 2)).filled(np.nan),
        "sMAPE": means[2:].mean((1, 2)).filled(np.nan),
        "coverage": [covered / sums[0].sum(), np.nan],
        "windows": len(numbers),
    }
    return pd.DataFrame(scores, ["model", "seasonal naive"])


def diagnose_forecasts(network: ForecastNetwork, series: Any, max_windows: int) -> dict[str, Any]:
    """The standardised squared error at each step ahead, on windows spread evenly over `series`."""
    columns, options = network.columns, network.options
    windows = Windows(columns.read_all(series, "the series"), columns, options)
    numbers = evenly(np.arange(len(windows)), max_windows)

    @tf.function(input_signature=specs_like(windows.cut(numbers[:1])), autograph=False)
    def forced_and_free(x: dict[str, tf.Tensor], y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = network.read_inputs(x)
        flags = tf.zeros([tf.shape(y)[0], options.decoder_steps], tf.int32)
        return network.unroll({**x, "truth": y, "flags": flags}), network.unroll(x)

    def errors(x: Inputs, y: np.ndarray, last: np.ndarray) -> np.ndarray:
        """For each step: how many targets are known, and each column's sum of squared errors."""
        truth, *forecasts = (
            network.standardize(values).numpy() for values in (y, *forced_and_free(x, y), last)
        )
        # A target with no value in its context has no last one, and takes the training mean.
        squares = [np.square(np.nan_to_num(forecast) - truth) for forecast in forecasts]
        return np.nansum([~np.isnan(y), *squares], axis=(1, 3))

    parts = _beside_naive(network, windows, numbers, season=1)
    sums = distribute.outside_strategy(lambda: np.sum([errors(*part[1:]) for part in parts], 0))
    return {
        "windows": len(numbers),
        **_means(sums.sum(1)),
        "by_step": [
            {"step": step, "values": int(here[0]), **_means(here)}
            for step, here in enumerate(sums.T, 1)
            if here[0]
        ],
    }


def _means(sums: np.ndarray) -> dict[str, float]:
    return dict(zip(_COLUMNS, (sums[1:] / sums[0]).tolist(), strict=True))


def _beside_naive(
    network: ForecastNetwork, windows: Windows, numbers: np.ndarray, season: int
) -> Iterator[tuple[np.ndarray, Inputs, np.ndarray, np.ndarray]]:
    """Some `numbers` at a time, with their inputs, their futures and the seasonal naive forecast.

    For a gap in the last season, that takes the known value before it, or else the last one.
    """
    options, targets = network.options, network.columns.places(network.columns.targets)
    num_parts = math.ceil(len(numbers) * network.sequences_per_window / _SEQUENCES_AT_ONCE)
    for part in np.array_split(numbers, min(len(numbers), num_parts)):
        x, y = windows.cut(part)
        context = x["history"][:, :, targets]
        steps = np.where(np.isnan(context), -1, np.arange(options.context)[:, None])
        known = np.maximum.accumulate(steps, 1)
        lags = known[:, last_season(options.context, season, options.horizon)]
        yield part, x, y, np.take_along_axis(context, np.where(lags < 0, known[:, -1:], lags), 1)
