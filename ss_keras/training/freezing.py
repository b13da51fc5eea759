"""Which parts of a model are frozen. Keras saves that only for layers that have a config."""

from collections.abc import Iterator
from typing import Any

import keras

from ss_keras.flags import SamplingFlags


def frozen_parts(model: keras.Model) -> str:
    """The attribute paths of the layers and weights that are not trainable, between spaces."""
    return " ".join(sorted(path for path, part in _parts(model) if not part.trainable))


def freeze_only(model: keras.Model, paths: str) -> None:
    # A layer hands its flag down, and its own parts come after it.
    for path, part in _parts(model):
        if part.trainable == (path in paths.split()):
            part.trainable = not part.trainable


def _parts(owner: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    is_graph = isinstance(owner, keras.Sequential | keras.Function)
    for name, value in ({"layers": owner.layers} if is_graph else vars(owner)).items():
        if name.startswith("_") or isinstance(value, SamplingFlags):
            continue
        is_list = isinstance(value, list)
        for index, part in enumerate(value if is_list else [value]):
            path = f"{prefix}{name}.{index}" if is_list else prefix + name
            if isinstance(part, keras.Variable | keras.layers.Layer):
                yield path, part
            if isinstance(part, keras.layers.Layer):
                yield from _parts(part, f"{path}.")
