"""Quantiles of a forecast, from its errors on windows that it did not train on."""

from statistics import NormalDist
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ss_keras.errors import check_number
from ss_keras.forecasting.scaling import WindowScale, average, count_of, mean_and_spread
from ss_keras.ops.weights import read

_LEVELS = np.linspace(0.005, 0.995, 199)
_NUM_FEATURES = 7
_MARGIN = 1.05  # The future is less like the training steps than those in between them are.
_FEW_VALUES = 12  # Fewer say too little of a series' spread, unless they fill half the context.


class Intervals(keras.layers.Layer):
    """An error is its typical size, which is log-linear in `features`, times a common variable."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(dtype="float64", **kwargs)
        self.kernel = self.add_weight((_NUM_FEATURES,), "zeros", trainable=False, name="kernel")
        self.table = self.add_weight(_LEVELS.shape, "zeros", trainable=False, name="table")
        self.built = True

    @property
    def is_calibrated(self) -> bool:
        return bool(self.kernel.numpy().any())

    def quantiles(
        self, forecast: tf.Tensor, scale: WindowScale, season: int, levels: Any, deviation: Any
    ) -> tf.Tensor:
        """From `[batch, horizon, targets, 1]`, with a column for each level in place of the 1."""
        x = features(scale, season, forecast.shape[1])
        size = scale.unit * tf.exp(tf.reduce_sum(x * read(self.kernel.value), -1))
        shares = np.stack([np.interp(levels, _LEVELS, row) for row in np.eye(len(_LEVELS))], 1)
        errors = size[..., None] * tf.linalg.matvec(shares, read(self.table.value))
        count = count_of(tf.math.is_finite(scale.context))
        rough = _rough_size(scale.context, count, forecast.shape[1], deviation)
        normal = np.array([NormalDist().inv_cdf(level) for level in levels])
        has_few = count < min(_FEW_VALUES, scale.context.shape[1] / 2)
        errors = tf.where((has_few & (count > 0))[..., None], rough[..., None] * normal, errors)
        return tf.maximum(forecast + errors, scale.floor[..., None])

    def adapt(self, x: np.ndarray, errors: np.ndarray, num_horizons: float) -> None:
        """From `features` and errors in window units, which span that many separate horizons.

        The fewer they are, the less is learned of what makes an error large or of its sign, and
        the wider the margin.
        """
        _, steps, counts = np.unique(x[:, 1], return_inverse=True, return_counts=True)
        weights = 1 / (counts[steps] * len(counts))  # Each step ahead counts alike.
        sizes = np.log(abs(errors) + 0.1 * np.median(abs(errors)) + 1e-9)
        penalties = np.repeat([0, 0.04 / num_horizons, 300 / num_horizons**2], [1, 2, 4]) + 1e-6
        gram = x.T * weights @ x + np.diag(penalties)
        kernel = np.linalg.solve(gram, x.T @ (weights * sizes))
        ratios = errors / np.exp(x @ kernel)
        skewed = np.quantile(ratios, _LEVELS, weights=weights, method="inverted_cdf")
        symmetric = (skewed - skewed[::-1]) / 2
        table = symmetric + (skewed - symmetric) * num_horizons / (num_horizons + 20)
        self.set_weights([kernel, table * (_MARGIN + 1 / num_horizons)])


def _rough_size(context: tf.Tensor, count: tf.Tensor, horizon: int, deviation: Any) -> tf.Tensor:
    """The deviation of the errors after a few values, which may drift as a random walk does.

    Values that are all alike have only their size to go by, or else the training deviation.
    """
    mean, spread = mean_and_spread(context)
    ahead = np.arange(1.0, horizon + 1)[:, None]
    drift = spread * (count + 1) / (count - 1) * tf.sqrt(1 + ahead / count)  # near Student's t
    size = tf.where(mean == 0, deviation, tf.minimum(abs(mean), deviation))
    return tf.where(spread > 0, drift, size / count)


def features(scale: WindowScale, season: int, horizon: int) -> tf.Tensor:
    """1; how far ahead a step is; and its window's level, spread and changes at two lags."""
    ahead = np.arange(1, horizon + 1)[:, None] / horizon
    columns = [1.0, ahead, np.log(ahead), scale.level, scale.spread]
    context = scale.scale(scale.context)
    for lag in (1, season):
        change = abs(context[:, lag:] - context[:, :-lag])
        columns.append(tf.math.log(average(change, tf.math.is_finite(change)) + 0.05))
    zeros = tf.zeros_like(scale.level) * ahead
    return tf.stack([zeros + column for column in columns], -1)


def checked_levels(quantiles: Any) -> tuple[float, ...]:
    levels = () if quantiles is None else np.ravel(quantiles).tolist()
    return tuple(
        check_number("quantiles", x, float(_LEVELS[0]), float(_LEVELS[-1])) for x in levels
    )
