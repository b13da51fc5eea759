"""The base of the small objects that a model saves by their arguments."""

from typing import Any, Self

import keras

register = keras.saving.register_keras_serializable("ss_keras")


class Configurable:
    def get_config(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"
