"""Keeps LoRA's factors in a `.keras` file, and in a copy of a model."""

from collections.abc import Callable
from typing import Any

import keras

from ss_keras.ops import private_api


def adapted_layers(model: keras.Model) -> list[Any]:
    return [x for x in private_api.sublayers(model) if getattr(x, "lora_enabled", False)]


def enable_like(original: keras.Model, copy: keras.Model) -> None:
    """A config lacks LoRA that was enabled after it was taken, or inside a subclassed layer."""
    for source, target in zip(_adaptable(original), _adaptable(copy), strict=True):
        if source.lora_enabled and not target.lora_enabled:
            target.enable_lora(source.lora_rank, source.lora_alpha)


def _adaptable(model: keras.Model) -> list[Any]:
    return [x for x in private_api.sublayers(model) if hasattr(x, "lora_enabled")]


class LoraWeights(keras.layers.Layer):
    """Saves the weights of a model's adapted layers as they are. It must be loaded after them.

    Keras saves each kernel with its factors merged in, and loads both factors as zeros. Neither
    then has a gradient, so a resumed run would learn nothing.

    Args:
        model: Gives the model, which this layer must not hold as its own.
    """

    def __init__(self, model: Callable[[], keras.Model]) -> None:
        super().__init__(name="lora_weights")
        self._model, self.built = model, True

    def _adapted_weights(self) -> dict[str, keras.Variable]:
        return {
            f"{place}.{index}": weight
            for place, layer in enumerate(_adaptable(self._model()))
            if layer.lora_enabled
            for index, weight in enumerate(layer.weights)
        }

    def save_own_variables(self, store: Any) -> None:
        for key, weight in self._adapted_weights().items():
            store[key] = weight

    def load_own_variables(self, store: Any) -> None:
        weights = self._adapted_weights()
        if set(store.keys()) == set(weights):  # Otherwise the merged kernels have to serve.
            for key, weight in weights.items():
                weight.assign(store[key])
