"""Measures how much a trained forecaster suffers from being fed its own predictions."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.forecasting.windows import Windows
from ss_keras.ops import distribute
from ss_keras.training.batches import specs_like

_SEQUENCES_AT_ONCE = 512
_COLUMNS = ("teacher_forced", "free_running", "last_value")


def diagnose_forecasts(network: ForecastNetwork, series: Any, max_windows: int) -> dict[str, Any]:
    """The standardised squared error at each step ahead, on windows spread evenly over `series`."""
    columns, options = network.columns, network.options
    windows = Windows(series, columns, options.context, options.horizon)
    count = min(max_windows, len(windows))
    numbers = np.linspace(0, len(windows) - 1, count).round().astype(np.int64)
    targets = columns.places(columns.targets)
    specs = specs_like(windows.cut(numbers[:1]))

    @tf.function(input_signature=specs, autograph=False)
    def forced_and_free(x: dict[str, tf.Tensor], y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = network.read_inputs(x)
        flags = tf.zeros([tf.shape(y)[0], options.decoder_steps], tf.int32)
        return network.unroll({**x, "truth": y, "flags": flags}), network.unroll(x)

    def errors(part: np.ndarray) -> np.ndarray:
        """For each step: how many targets are known, and each column's sum of squared errors."""
        x, y = windows.cut(part)
        last = _last_known(x["history"][:, :, targets])
        truth, *forecasts = (
            network.standardize(values).numpy() for values in (y, *forced_and_free(x, y), last)
        )
        # A target with no value in its context has no last one, and takes the training mean.
        squares = [np.square(np.nan_to_num(forecast) - truth) for forecast in forecasts]
        return np.nansum([~np.isnan(y), *squares], axis=(1, 3))

    num_parts = math.ceil(count * network.sequences_per_window / _SEQUENCES_AT_ONCE)
    parts = np.array_split(numbers, min(count, num_parts))
    sums = distribute.outside_strategy(lambda: np.sum([errors(part) for part in parts], 0))
    return {
        "windows": int(count),
        **_means(sums.sum(1)),
        "by_step": [
            {"step": step, "values": int(here[0]), **_means(here)}
            for step, here in enumerate(sums.T, 1)
            if here[0]
        ],
    }


def _means(sums: np.ndarray) -> dict[str, float]:
    return dict(zip(_COLUMNS, (sums[1:] / sums[0]).tolist(), strict=True))


def _last_known(context: np.ndarray) -> np.ndarray:
    """`[batch, 1, targets]`."""
    backwards = context[:, ::-1]
    return np.take_along_axis(backwards, np.isnan(backwards).argmin(1)[:, None], 1)
