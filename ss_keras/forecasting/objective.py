"""The objective of a model of real values: the error of each known target."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.flags import SamplingFlags
from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.training.step import Batch, Totals


class ValueObjective:
    """The squared error, or the user's `loss`, on values standardised by the training series.

    In a training step, each window has a unit in which it cannot drown the others, and the steps
    that are held back do not count. The default loss is then the root of each window's mean.

    Losses and metrics get each value as a position of its own, `[batch, horizon * targets, 1]`,
    so that one can be left out without its neighbours.

    Args:
        network: A `ForecastNetwork`.
        sampling_flags: The layer that draws its flags.
        loss: What `compile` was given.
    """

    score_name: str | None = None

    def __init__(
        self, network: ForecastNetwork, sampling_flags: SamplingFlags, loss: Any = None
    ) -> None:
        self._network, self._sampling_flags = network, sampling_flags
        self._takes_root = loss is None and not network.options.is_format_1
        loss = keras.losses.get(loss or "mean_squared_error")
        self._loss = loss.call if isinstance(loss, keras.losses.Loss) else loss

    def read(self, data: Any, training: bool) -> Batch:
        given, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if y is None or not isinstance(given, dict):
            raise InputError(
                "A batch is ({'history': values}, future values), with optional weights. "
                "`model.make_dataset(series)` makes them."
            )
        y, flags = self._network.read_targets(y), self._sampling_flags if training else None
        x = self._network.read_inputs({"truth": y, **given}, flags)
        is_known = tf.math.is_finite(y)
        if training and "moments" in given:
            x["moments"] = tf.cast(given["moments"], tf.float64)
        all_weights = tf.cast(is_known, tf.float32)
        if training and not self._network.options.is_format_1:
            if "held_back" in given:
                all_weights *= tf.cast(tf.equal(given["held_back"], 0), tf.float32)[:, :, None]
            if "series_weight" in given:  # It is NaN in a row of padding.
                of_series = tf.cast(given["series_weight"], tf.float32)[:, None, None]
                all_weights = tf.math.multiply_no_nan(of_series, all_weights)
        if weights is not None:
            axes = (..., *[None] * (3 - weights.shape.rank))
            all_weights *= tf.cast(weights, tf.float32)[axes]
        y = tf.where(is_known, y, tf.zeros_like(y))
        return Batch(x, _positions(y), _positions(all_weights)[:, :, 0])

    def totals(self, batch: Batch, key: tf.Tensor | None) -> tuple[Totals, Callable[[], tf.Tensor]]:
        forecast = self._network.unroll(batch.x, key is not None, key)
        y, is_counted = tf.reshape(batch.y, tf.shape(forecast)), tf.not_equal(batch.weights, 0)
        if key is None:
            pair = self._network.standardize(y), self._network.standardize(forecast)
        else:
            pair = self._network.for_training(batch.x, y, forecast)
        # What is left out becomes 0 first: a weight of 0 would not undo an overflow.
        truth, predicted = (keras.ops.where(is_counted[:, :, None], _positions(x), 0) for x in pair)
        losses = tf.cast(self._loss(truth, predicted), tf.float32)
        if losses.shape.rank not in (2, 3):
            raise InputError(
                "`loss` must give a number for each value, as Keras's mean_absolute_error does: "
                f"[batch, values] from two of [batch, values, 1]. Received: {losses.shape}"
            )
        losses, weights = (tf.reshape(x, tf.shape(forecast)) for x in (losses, batch.weights))
        loss, weights = tf.reduce_sum(losses * weights, 1), tf.reduce_sum(weights, 1)
        if self._takes_root and key is not None:
            loss = weights * tf.sqrt(tf.math.divide_no_nan(loss, weights) + 1e-8)
        return Totals(tf.reduce_sum(loss)), lambda: keras.ops.where(
            is_counted[:, :, None], _positions(forecast), batch.y
        )

    def example(self) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.zeros([1, 1, 1], tf.float64), tf.zeros([1, 1, 1], tf.float64)


@keras.saving.register_keras_serializable("ss_keras")
class MaskedRootMeanSquaredError(keras.metrics.MeanSquaredError):
    """Keras's `RootMeanSquaredError` ignores a mask, and so would count the gaps."""

    def result(self) -> tf.Tensor:
        return tf.sqrt(super().result())


def in_float64(metric: Any) -> Any:
    """A metric that a large offset does not spoil. One of the user's own class keeps its dtype."""
    if metric is None:
        return None
    found = keras.metrics.get(metric)
    if not isinstance(found, keras.metrics.Metric):
        name = metric if isinstance(metric, str) else getattr(found, "__name__", None)
        return keras.metrics.MeanMetricWrapper(
            found, name or getattr(found, "name", None), "float64"
        )
    kind = type(found)
    if kind is keras.metrics.RootMeanSquaredError:
        kind = MaskedRootMeanSquaredError
    elif found.dtype == "float64" or not kind.__module__.startswith("keras."):
        return metric
    name = metric if isinstance(metric, str) else found.name
    return kind.from_config({**found.get_config(), "name": name, "dtype": "float64"})


def _positions(x: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(x)
    return tf.reshape(x, [shape[0], shape[1] * shape[2], 1])
