"""What a forecaster exports: `serving_default`, from a history to its forecast."""

import dataclasses
from typing import Any

import tensorflow as tf

from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.serving.queues import Queues
from ss_keras.serving.row_parts import MAX_ROWS

# Bounds the memory of a model with many targets.
_SEQUENCES_AT_ONCE = 2048


class ForecastSignatures:
    """The `Signatures` of a forecaster. No row's result depends on another row, and none raises.

    Args:
        network: In float32.

    Attributes:
        function: `serving_default` for one caller, whose shapes are right. Like `history`, its
            `future_inputs` has its columns in the order of the training series.
    """

    def __init__(self, network: ForecastNetwork) -> None:
        self._network, self.weights = network, network.weights
        columns = network.columns
        self._future = [name for name in columns.names if name in columns.future_inputs]
        self._shapes = network.input_shapes
        specs = [tf.TensorSpec([None, *x], tf.float64, name) for name, x in self._shapes.items()]

        def forecast(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            x = dict(zip(self._shapes, inputs, strict=True))
            if columns.future_inputs:
                places = [self._future.index(name) for name in columns.future_inputs]
                x["future_inputs"] = tf.gather(x["future_inputs"], places, axis=2)
            return {"forecast": network.forecast(x)}

        self.function = tf.function(forecast, specs, autograph=False)

    def served(self, queues: Queues) -> dict[str, Any]:
        name, rows = "serving_default", _SEQUENCES_AT_ONCE // self._network.sequences_per_window
        rows = min(max(1, rows), MAX_ROWS)
        axes = ("steps", "columns")
        return {name: queues.queued(name, self.function, max_rows=rows, axis_names=axes)}

    def resources(self) -> list[Any]:
        return []

    def examples(self) -> dict[str, tf.Tensor]:
        """Zeros, so that no training data goes into the export."""
        return {name: tf.zeros([1, *shape], tf.float64) for name, shape in self._shapes.items()}

    def manifest(self) -> dict[str, Any]:
        return {
            "kind": "forecast",
            "model": dataclasses.asdict(self._network.options),
            "columns": {**self._network.columns.get_config(), "future_inputs": self._future},
        }
