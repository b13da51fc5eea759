"""The linear path: a ridge regression on the latest values, which the cell learns to correct."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ss_keras.forecasting.options import ForecastOptions
from ss_keras.forecasting.scaling import Scaling
from ss_keras.forecasting.seasons import last_season, num_calendar_features
from ss_keras.forecasting.series import Columns
from ss_keras.ops.weights import project

_FOLDS, _PENALTIES = 5, 10 ** np.arange(-2, 2.1, 0.5)
_LARGEST_PULL = 10  # in a window's units


class LinearPath(keras.layers.Layer):
    """Predicts a step's values from the last `context` that were fed, for each target alike.

    Attributes:
        correction: The share of the cell's output that a forecast adds. Calibration chooses it.
    """

    def __init__(self, columns: Columns, options: ForecastOptions, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        size = options.values_per_step
        num_known = num_calendar_features(options.calendar) + size * len(_inputs(columns))
        shape = (options.context + 2 + num_known, size)
        self.kernel = self.add_weight(shape, "zeros", trainable=False, name="kernel")
        self.correction = self.add_weight((), "ones", trainable=False, name="correction")
        self.built = True

    def predict(self, recent: tf.Tensor, anchor: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
        return project(regressors(recent, anchor, known), self.kernel)


def regressors(recent: tf.Tensor, anchor: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
    """The values `[rows, context]`, their distance to the training mean, 1, and what is known."""
    level = tf.reduce_mean(recent, 1, keepdims=True)
    pull = tf.where(tf.math.is_nan(anchor), level, anchor) - level
    pull = tf.clip_by_value(pull, -_LARGEST_PULL, _LARGEST_PULL)
    return tf.concat([recent, pull, tf.ones_like(pull), known], 1)


def input_changes(
    x: Any, scaling: Scaling, columns: Columns, options: ForecastOptions
) -> tf.Tensor:
    """The future inputs of each step less their context's mean: `[decoder_steps, batch, n]`."""
    places, size = columns.places(_inputs(columns)), options.values_per_step
    shape = [tf.shape(x["history"])[0], options.decoder_steps, size * len(places)]
    if not places:
        return tf.transpose(tf.zeros(shape, tf.float64), [1, 0, 2])
    whole = tf.concat([tf.gather(x["history"], places, axis=2), x["future_inputs"]], 1)
    values = scaling.features(whole, places)[:, :, : len(places)]
    earlier, later = tf.split(values, [options.context, options.horizon], 1)
    changes = later - tf.reduce_mean(earlier, 1, keepdims=True)
    changes = tf.pad(changes, [[0, 0], [0, -options.horizon % size], [0, 0]])
    return tf.transpose(tf.reshape(changes, shape), [1, 0, 2])


def _inputs(columns: Columns) -> tuple:
    """Targets share the kernel, and may not share an input's effect. That is left to the cell."""
    return columns.future_inputs if len(columns.targets) == 1 else ()


def ridge(x: np.ndarray, y: np.ndarray, context: int, season: int) -> tuple[np.ndarray, float]:
    """The kernel from `regressors` to the next values, and its cross-validated squared error.

    It shrinks towards the mean, the last value or the last season, whichever validates best. Each
    fold is one stretch of the rows, so that few of its windows overlap those of another.
    """
    priors = np.zeros((3, x.shape[1], y.shape[1]))
    priors[0, :context], priors[1, context - 1] = 1 / context, 1
    priors[2, last_season(context, season, y.shape[1]), np.arange(y.shape[1])] = 1
    folds = list(zip(np.array_split(x, _FOLDS), np.array_split(y, _FOLDS), strict=True))
    gram, cross = x.T @ x, x.T @ y
    penalties = _PENALTIES[:, None, None, None] * (np.trace(gram) / len(gram) or 1)

    def solve(gram: np.ndarray, cross: np.ndarray) -> np.ndarray:
        """`[penalties, priors, regressors, outputs]`."""
        sizes, axes = np.linalg.eigh(gram)
        return priors + axes @ (axes.T @ (cross - gram @ priors) / (sizes[:, None] + penalties))

    errors = np.full((len(penalties), len(priors)), np.sum(y**2))
    for rows, truth in folds:
        fold_gram, fold_cross = rows.T @ rows, rows.T @ truth
        kernels = solve(gram - fold_gram, cross - fold_cross)
        errors += np.sum(kernels * (fold_gram @ kernels - 2 * fold_cross), (2, 3))
    best = np.unravel_index(errors.argmin(), errors.shape)
    return solve(gram, cross)[best], float(errors[best])
