"""Builds and calls any Keras layer as an encoder."""

import contextlib
import dataclasses
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.features import padding_masks
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.ops import private_api, user_layers

_TAKE_IDS = (
    *(keras.layers.Embedding, keras.layers.IntegerLookup, keras.layers.CategoryEncoding),
    *(keras.layers.Hashing, keras.layers.Lambda, keras.Model),
)


def declared_features(encoder: Any) -> FeatureSpec | None:
    """What the encoder's `keras.Input` says. A length that it leaves open, the data will tell."""
    if not isinstance(encoder, keras.layers.Layer):
        raise InputError(f"`encoder` must be a Keras layer or model. Received: {encoder!r}")
    if any(getattr(x, "stateful", False) for x in private_api.sublayers(encoder)):
        raise InputError("The encoder is stateful, so one row would depend on another.")
    first, *others = getattr(encoder, "inputs", None) or [None]
    if others:
        raise InputError(
            f"The encoder must have one input, and has {1 + len(others)}. Wrap it in a layer whose "
            "`call(features, mask=None)` makes them."
        )
    return None if first is None else FeatureSpec.of(first.shape[1:], first.dtype)


def build(
    encoder: keras.layers.Layer, spec: FeatureSpec, may_vary: bool
) -> tuple[FeatureSpec, int]:
    """Builds the encoder if need be, and gives the width of its states.

    With `may_vary`, the first length is left open if the layers allow that.
    """
    dtype = _input_dtype(encoder, spec.dtype)
    if may_vary:
        open_ended = dataclasses.replace(spec, shape=(None, *spec.shape[1:]))
        inner = private_api.sublayers(encoder)
        unshaped = [x for x in inner if isinstance(x, keras.Sequential) and not _has_input(x)]
        try:
            parts = encoder.layers if isinstance(encoder, keras.Sequential) else [encoder]
            _width(parts, open_ended, dtype)
            spec = open_ended
        except InputError:
            for sequential in filter(_has_input, unshaped):
                _forget_input(sequential)
    return spec, _width([encoder], spec, dtype)


def _input_dtype(encoder: keras.layers.Layer, dtype: str) -> str:
    """A stock layer such as `Conv1D` fails on integer samples. A model casts them by itself."""
    parts = private_api.sublayers(encoder)
    are_stock = all(type(x).__module__.startswith("keras.") for x in parts)
    return "float32" if are_stock and not any(isinstance(x, _TAKE_IDS) for x in parts) else dtype


def _has_input(sequential: keras.Sequential) -> bool:
    parts = private_api.sublayers(sequential)
    within = {id(x) for layer in sequential.layers for x in private_api.sublayers(layer)}
    return any(isinstance(x, keras.layers.InputLayer) and id(x) not in within for x in parts)


def _forget_input(sequential: keras.Sequential) -> None:
    """A Sequential keeps the first shape that it meets, even one that it has failed on."""
    kept = sequential.layers
    for _ in range(1 + len(kept)):
        sequential.pop(rebuild=False)
    for layer in kept:
        sequential.add(layer, rebuild=False)


def _width(chain: list[keras.layers.Layer], spec: FeatureSpec, dtype: str) -> int:
    states = keras.KerasTensor((None, *spec.shape), dtype)
    try:
        for layer in chain:
            with user_layers.without_cudnn(layer):
                if isinstance(layer, keras.Sequential) and not layer.built:
                    layer.build(states.shape)
                states = layer(states)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The encoder cannot take rows of {spec.dtype} {spec}: {error}") from error
    if not isinstance(states, keras.KerasTensor) or len(states.shape) < 2 or not states.shape[-1]:
        raise InputError(
            "The encoder must give one tensor, [batch, positions, width], of a fixed width. "
            f"Received: {states}"
        )
    return int(states.shape[-1])


def encode(
    encoder: keras.layers.Layer, features: tf.Tensor, lengths: tf.Tensor | None, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The states, `[batch, positions, width]`, and their mask.

    A grid of states, as from an image, is read row by row. One vector is one position.
    """
    masks = None
    if features.dtype.is_integer:
        features = tf.cast(features, _input_dtype(encoder, features.dtype.name))
    if lengths is not None:
        mask = tf.range(tf.shape(features)[1]) < lengths[:, None]
        masks = padding_masks.Masks(tf.ensure_shape(mask, features.shape[:2]))
        mask = padding_masks.spread(mask, features, max(2, features.shape.rank - 1))
        features = padding_masks.attach(features, mask)
    carried = masks.carried_through(encoder) if masks else contextlib.nullcontext()
    with user_layers.without_cudnn(encoder), carried:
        states = encoder(features, training=training)
    mask = private_api.mask_of(states) if states.shape.rank > 2 else None
    states = states if states.shape.rank > 2 else states[:, None]
    batch, length, *grid, _ = tf.unstack(tf.shape(states))
    if masks is None and mask is None:
        mask = tf.ones([batch, length], tf.bool)
    elif masks and mask is None:
        # A row has its share of the positions, rounded up.
        had = tf.shape(masks.latest, tf.int64)[1]
        places = tf.range(tf.cast(length, tf.int64)) * had // tf.cast(length, tf.int64)
        mask = tf.gather(masks.latest, places, axis=1)
    mask, shape = padding_masks.spread(mask, states, states.shape.rank - 1), [batch, -1]
    if grid:
        return tf.reshape(states, [*shape, states.shape[-1]]), tf.reshape(mask, shape)
    return states, mask
