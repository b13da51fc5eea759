"""What any Keras layer needs, to be compiled, resumed and exported as our own layers are."""

import contextlib
import inspect
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ss_keras.ops import private_api, randomness

# Keys of a config that say where a layer came from or how it began, and not what it computes.
_INCIDENTAL = re.compile(r"(registered_)?name|module|code|build_.*|compile_config|.*initializer")


@contextlib.contextmanager
def without_cudnn(layer: keras.layers.Layer) -> Iterator[None]:
    """Where there is a GPU, a stock `GRU` or `LSTM` would use an op that XLA and a CPU lack."""
    with contextlib.ExitStack() as stack:
        for part in private_api.sublayers(layer):
            if getattr(part, "use_cudnn", False):
                stack.callback(setattr, part, "use_cudnn", part.use_cudnn)
                part.use_cudnn = False
        yield


def can_compile(model: keras.Model) -> bool:
    """Whether XLA has all its operations, once cuDNN is off."""
    parts = private_api.sublayers(model)
    has_all = all(x.supports_jit or hasattr(x, "use_cudnn") for x in parts)
    return has_all and not crosses_replicas(model)


def crosses_replicas(model: keras.Model) -> bool:
    """Whether a layer sums over the replicas, which it cannot do in a function of its own."""
    parts = private_api.sublayers(model)
    return model.is_distributed and any(getattr(x, "synchronized", False) for x in parts)


def has_embedding(layer: keras.layers.Layer) -> bool:
    return any(isinstance(x, keras.layers.Embedding) for x in private_api.sublayers(layer))


def has_batch_statistics(layer: keras.layers.Layer) -> bool:
    parts = private_api.sublayers(layer)
    return any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in parts)


def copy_adapted(original: keras.layers.Layer, copy: keras.layers.Layer) -> None:
    """Copies the state from `adapt`, which neither a config nor `set_weights` carries."""
    for source, target in zip(*map(private_api.sublayers, (original, copy)), strict=True):
        if isinstance(target, keras.layers.Normalization):
            target.finalize_state()
        elif isinstance(target, keras.layers.IntegerLookup) and target.input_vocabulary is None:
            target.set_vocabulary(source.get_vocabulary())


def adapted_constants(layer: keras.layers.Layer) -> bytes:
    """A graph holds these as constants, so it is out of date once they change."""
    parts = (x for x in private_api.sublayers(layer) if isinstance(x, keras.layers.Normalization))
    return b"".join(weight.numpy().tobytes() for part in parts for weight in part.weights)


def reseed(layer: keras.layers.Layer, key: tf.Tensor) -> None:
    """Has every `SeedGenerator` in `layer`, and so its dropout, follow from `key`.

    A `.keras` file drops their states, and each replica would draw the same numbers.
    """
    for index, state in enumerate(private_api.seed_states(layer)):
        seed = tf.cast(randomness.fold(key, -2, index) // 4, state.dtype)
        state.assign(tf.stack([seed, tf.zeros_like(seed)]))


def description(layer: keras.layers.Layer) -> str:
    """What a checkpoint recognises a layer by: its parts, their settings and their shapes.

    Keras numbers the names of layers as they are made, so names are left out. Stored runs hold
    this checksum, so what it misses is in `structure`.
    """

    def settings(part: keras.layers.Layer) -> dict[str, Any]:
        config = {} if isinstance(part, keras.Model) else part.get_config()
        return {k: v for k, v in config.items() if isinstance(v, int | float | str) and k != "name"}

    parts = [[type(x).__name__, settings(x)] for x in private_api.sublayers(layer)]
    weights = [[tuple(weight.shape), weight.trainable] for weight in layer.weights]
    checksum = zlib.crc32(json.dumps([parts, weights], sort_keys=True).encode())
    return f"{len(parts)} layers with checksum {checksum:08x}"


def structure(layer: keras.layers.Layer) -> str:
    """A checksum of all the settings of a layer's parts, such as strides, and of their wiring."""
    parts = [x for x in private_api.sublayers(layer) if not isinstance(x, keras.Sequential)]
    configs = [_essence(keras.saving.serialize_keras_object(x.get_config()), {}) for x in parts]
    lambdas = (x.function for x in parts if isinstance(x, keras.layers.Lambda))
    codes = (x.__code__ for x in lambdas if inspect.isfunction(x))
    bodies = [[x.co_names, [y for y in x.co_consts if not inspect.iscode(y)]] for x in codes]
    text = json.dumps([configs, bodies], sort_keys=True, default=repr)
    return f"checksum {zlib.crc32(text.encode()):08x}"


def _essence(value: Any, places: dict[str, int]) -> Any:
    """A config without what differs between two runs of one program. `places` replace names."""
    if isinstance(value, list | tuple):
        return [places.get(x, x) if isinstance(x, str) else _essence(x, places) for x in value]
    if not isinstance(value, dict):
        return value
    if "input_layers" in value:
        places = {part["name"]: index for index, part in enumerate(value["layers"])}
    kept = (k for k, v in value.items() if v is not None and not _INCIDENTAL.fullmatch(k))
    return {key: _essence(value[key], places) for key in kept}
