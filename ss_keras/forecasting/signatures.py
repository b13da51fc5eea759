"""What a forecaster exports: `serving_default` for its forecast, and `quantiles`."""

import dataclasses
from typing import Any

import tensorflow as tf

from ss_keras.forecasting.network import ForecastNetwork
from ss_keras.serving.queues import Queues
from ss_keras.serving.row_parts import MAX_ROWS

# Bounds the memory of a model with many targets.
_SEQUENCES_AT_ONCE = 2048
_AXES = ("steps", "columns")


class ForecastSignatures:
    """The `Signatures` of a forecaster. No row's result depends on another row, and none raises.

    Args:
        network: In float32.
        levels: Those of the signature `quantiles`, which is left out if there are none.

    Attributes:
        function: `serving_default` for one caller, whose shapes are right. Like `history`, its
            `future_inputs` has its columns in the order of the training series.
    """

    def __init__(self, network: ForecastNetwork, levels: tuple[float, ...]) -> None:
        self._network, self._levels, self.weights = network, levels, network.weights
        columns, self._shapes = network.columns, network.input_shapes
        self._future = [name for name in columns.names if name in columns.future_inputs]
        names = [name for name in self._shapes if name != "times"]
        self.function = self._signature(names, (), network.options.context)
        self._functions = {"serving_default": self._signature(names, ())}
        if "times" in self._shapes:
            self._functions["dated"] = self._signature(list(self._shapes), ())
        if levels:
            self._functions["quantiles"] = self._signature(list(self._shapes), levels)

    def _signature(
        self, names: list[str], levels: tuple[float, ...], steps: int | None = None
    ) -> Any:
        network = self._network
        shapes = {**self._shapes, "history": (steps, len(network.columns.names))}

        def forecast(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            x = dict(zip(names, self._of_one_length(*inputs), strict=True))
            if self._future:
                places = [self._future.index(name) for name in network.columns.future_inputs]
                x["future_inputs"] = tf.gather(x["future_inputs"], places, axis=2)
            found = network.forecast(network.read_inputs(x), levels)
            return {"forecast": found[..., 0]} | ({"quantiles": found[..., 1:]} if levels else {})

        specs = [tf.TensorSpec([None, *shapes[name]], tf.float64, name) for name in names]
        return tf.function(forecast, specs, autograph=False)

    def _of_one_length(self, history: tf.Tensor, *others: tf.Tensor) -> list[tf.Tensor]:
        """With the last `context` steps of the history, and NaN for those before its start."""
        context, gap = self._network.options.context, tf.constant(float("nan"), tf.float64)
        padded = tf.pad(history[:, -context:], [[0, 0], [context, 0], [0, 0]], constant_values=gap)
        return [padded[:, -context:], *others]

    def served(self, queues: Queues) -> dict[str, Any]:
        rows = min(max(1, _SEQUENCES_AT_ONCE // self._network.sequences_per_window), MAX_ROWS)
        return {
            name: queues.queued(
                name,
                x,
                self._of_one_length,
                max_rows=rows,
                axis_names=() if "times" in self._shapes else _AXES,
            )
            for name, x in self._functions.items()
        }

    def resources(self) -> list[Any]:
        return []

    def examples(self) -> dict[str, tf.Tensor]:
        """Zeros, so that no training data goes into the export."""
        return {name: tf.zeros([1, *shape], tf.float64) for name, shape in self._shapes.items()}

    def manifest(self) -> dict[str, Any]:
        return {
            "kind": "forecast",
            "model": dataclasses.asdict(self._network.options),
            "quantiles": list(self._levels),
            "columns": {**self._network.columns.get_config(), "future_inputs": self._future},
        }
