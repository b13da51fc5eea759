"""The base of the small objects that a model saves by their arguments, and those arguments."""

from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

register = keras.saving.register_keras_serializable("ss_keras")


def plain(*arguments: Any) -> list[Any]:
    """The arguments, with a Python value for each scalar of NumPy or TensorFlow.

    Such a scalar would bring its own dtype into a graph, and cannot be written as JSON.
    """
    return [np.asarray(x).item() if _is_scalar(x) else x for x in arguments]


def _is_scalar(x: Any) -> bool:
    has_value = isinstance(x, np.generic | np.ndarray | tf.Tensor) and not tf.is_symbolic_tensor(x)
    return has_value and x.shape == ()


class Configurable:
    def get_config(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"
