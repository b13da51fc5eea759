"""Gives a padded row what it would get alone, in the stock layers that drop or ignore a mask.

Keras's convolutions, pooling and recurrent layers pass no mask on, and neither does `x + y`. A
later layer would then read the padding in training, and meet none when it serves.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from ss_keras.ops import private_api

_WINDOWS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.SeparableConv1D, layers.SeparableConv2D),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D),
    *(layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D),
)
_MOVES = (layers.Reshape, layers.Permute, layers.UpSampling1D, layers.UpSampling2D)
_MARGINS = (layers.ZeroPadding1D, layers.ZeroPadding2D, layers.Cropping1D, layers.Cropping2D)
_MAXIMA = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D)
_MEANS = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)


class Masks:
    """The masks of one call of an encoder.

    Attributes:
        latest: `[batch, time]`: that of the last sequence that had one.
    """

    def __init__(self, first: tf.Tensor) -> None:
        self.latest = first

    @contextlib.contextmanager
    def carried_through(self, encoder: keras.layers.Layer) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*destroy the mask information")
            self._ruled = [(x, rule) for x in _reachable(encoder) if (rule := _rule(x))]
            for layer, _ in self._ruled:
                stack.callback(vars(layer).pop, "call", None)
            self._take_calls()
            yield

    def _take_calls(self) -> None:
        for layer, rule in self._ruled:
            vars(layer)["call"] = functools.partial(self._call, rule, layer)

    def _call(self, rule: Callable, layer: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(type(layer).call, layer)
        if rule is _attended:
            return _attended(self, call, *args, **kwargs)
        outputs = self._masked_call(rule, layer, call, args, kwargs)
        if getattr(layer, "synchronized", False):
            self._take_calls()  # While it waited for the other replicas, they took them.
        return outputs

    def _masked_call(self, rule: Any, layer: Any, call: Callable, args: tuple, kwargs: dict) -> Any:
        if rule is _normalized and layer.synchronized and layer.trainable:
            rule = _synchronized if kwargs.get("training") else rule
        x, *rest = args or [kwargs.pop("sequences" if "sequences" in kwargs else "inputs")]
        mask = kwargs["mask"] if tf.is_tensor(kwargs.get("mask")) else self.of(x)
        if mask is None or (rule in (_normalized, _synchronized) and not _is_stock(layer, x)):
            return call(x, *rest, **kwargs)

        def on(x: tf.Tensor, **more: Any) -> Any:
            return call(x, *rest, **kwargs | more)

        outputs, mask = rule(layer, on, x, tf.cast(mask, tf.bool))
        if mask is None:
            return outputs
        first, *others = tf.nest.flatten(outputs)
        self.latest = _over_time(mask)
        return tf.nest.pack_sequence_as(outputs, [attach(first, mask), *others])

    def of(self, x: Any) -> tf.Tensor | None:
        """The mask of `x`. If a layer has dropped it, the latest mask of the same shape."""
        if not tf.is_tensor(x):
            return None
        if (mask := private_api.mask_of(x)) is not None:
            return mask
        if x.shape.rank < 3 or x.shape[1] != self.latest.shape[1]:
            return None
        size, had = tf.shape(x)[:2], tf.shape(self.latest)
        padding = tf.stack([tf.zeros_like(size), tf.maximum(size - had, 0)], 1)
        resized = tf.pad(self.latest, padding)[: size[0], : size[1]]
        return tf.ensure_shape(resized | tf.reduce_any(size != had), x.shape[:2])


def attach(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """A copy of `x` that has this mask."""
    return layers.Lambda(lambda x: x[:], mask=lambda *_: mask, dtype=x.dtype.name)(x)


def spread(mask: tf.Tensor, x: tf.Tensor, rank: int) -> tf.Tensor:
    """`mask`, which covers the first axes of `x`, over `rank` of them."""
    more = (..., *[None] * (rank - mask.shape.rank))
    spread = tf.broadcast_to(tf.cast(mask, tf.bool)[more], tf.shape(x)[:rank])
    return tf.ensure_shape(spread, x.shape[:rank])


def _reachable(encoder: keras.layers.Layer) -> list[Any]:
    """Its layers, but for those that a wrapper calls on other axes or in another order."""
    found = private_api.sublayers(encoder)
    wrappers = (x for x in found if isinstance(x, layers.TimeDistributed | layers.Bidirectional))
    inner = {id(part) for x in wrappers for part in private_api.sublayers(x) if part is not x}
    return [x for x in found if id(x) not in inner]


def _rule(layer: Any) -> Callable | None:
    """The function that calls `layer` as if there were no padding, or None if there is none."""
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return None
    if isinstance(layer, layers.RNN | layers.Bidirectional | layers.TimeDistributed):
        return _stepped
    if isinstance(layer, layers.MultiHeadAttention | layers.GroupQueryAttention):
        return _attended
    if isinstance(layer, layers.BatchNormalization):
        return _normalized
    if type(layer) is layers.Embedding:
        return _embedded
    rules = {_WINDOWS: _windowed, _MOVES: _moved, _MARGINS: _margined, _MAXIMA + _MEANS: _pooled}
    return next((rule for kinds, rule in rules.items() if type(layer) in kinds), None)


def _over_time(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(mask, list(range(2, mask.shape.rank)))


def _counts(mask: tf.Tensor) -> tf.Tensor:
    """`[batch, 1]`: each row's steps."""
    return tf.reduce_sum(tf.cast(_over_time(mask), tf.int32), 1, keepdims=True)


def _filled(x: tf.Tensor, mask: tf.Tensor, value: Any = 0) -> tf.Tensor:
    return tf.where(spread(mask, x, x.shape.rank), x, tf.cast(value, x.dtype))


def _windowed(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """The outputs that a row would have alone. Its padding is at the end of an axis."""
    sizes = getattr(layer, "kernel_size", None) or layer.pool_size
    rates = getattr(layer, "dilation_rate", [1] * len(sizes))
    reaches = [(size - 1) * rate for size, rate in zip(sizes, rates, strict=True)]
    firsts = [reach if layer.padding == "valid" else 0 for reach in reaches]
    cuts = (slice(first, None, stride) for first, stride in zip(firsts, layer.strides, strict=True))
    kept = spread(mask, x, x.shape.rank - 1)[(slice(None), *cuts)]
    stride = layer.strides[0]
    if layer.padding != "same":
        return call(x), kept
    if stride == 1 or not hasattr(layer, "kernel_size"):
        return call(_filled(x, mask)), kept

    def zeros_before(length: tf.Tensor | int) -> tf.Tensor:
        return tf.maximum(reaches[0] - (length - 1) % stride, 0) // 2

    # How many zeros "same" puts first depends on the length, so each row is shifted by its own
    # number. A length that is a multiple of the stride gets the fewest.
    given, moves = tf.shape(x)[1], zeros_before(_counts(mask)) - zeros_before(stride)
    padded = given + stride + -given % stride
    margins = [[0, 0], [stride, padded - given], *[[0, 0]] * (x.shape.rank - 2)]
    moved = tf.gather(
        tf.pad(_filled(x, mask), margins), tf.range(padded) + stride - moves, batch_dims=1
    )
    return call(moved)[:, :-1], kept


def _moved(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """A layer that only moves values moves their mask in the same way."""
    moved = call(tf.cast(spread(mask, x, x.shape.rank), tf.float32))
    return call(x), tf.reduce_any(moved > 0, -1) if moved.shape.rank > 2 else None


def _margined(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """Zero-padding and cropping change each row's length by as much as the batch's."""
    outputs = call(_filled(x, mask))
    length = tf.shape(outputs)[1]
    kept = tf.range(length) < _counts(mask) + length - tf.shape(x)[1]
    return outputs, spread(kept, outputs, outputs.shape.rank - 1)


def _pooled(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """Global pooling over a row's real steps alone."""
    if type(layer) in _MAXIMA:
        return call(_filled(x, mask, tf.stop_gradient(tf.reduce_min(x)))), None
    unmasked = {"mask": None} if type(layer) is layers.GlobalAveragePooling1D else {}
    share = call(_filled(tf.ones_like(x), mask), **unmasked)
    return tf.math.divide_no_nan(call(_filled(x, mask), **unmasked), share), None


def _is_stock(layer: Any, x: tf.Tensor) -> bool:
    """Whether a batch normalisation takes a mask, of all axes but the last."""
    return type(layer) is layers.BatchNormalization and layer.axis in (-1, x.shape.rank - 1)


def _normalized(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    mask = spread(mask, x, x.shape.rank - 1)
    return call(x, mask=mask), mask


def _synchronized(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """Given a mask, Keras would leave out the other replicas, so it is given none.

    The padding is set to the mean, and the rest is stretched to keep the variance, and shrunk back.
    """
    x, mask = tf.cast(x, tf.float32), spread(mask, x, x.shape.rank - 1)
    parts = (_filled(x, mask), _filled(tf.ones_like(x), mask), tf.ones_like(x))
    sums = tf.stack([tf.reduce_sum(part, list(range(mask.shape.rank))) for part in parts])
    total, real, count = tf.unstack(tf.distribute.get_replica_context().all_reduce("SUM", sums))
    mean, stretch = total / real, tf.sqrt(count / real)
    outputs = call(mean + _filled(x - mean, mask) * stretch, mask=None)
    offset = tf.cast(layer.beta, tf.float32) if layer.center else 0.0
    shrunk = offset + (tf.cast(outputs, tf.float32) - offset) / stretch
    return tf.cast(shrunk, layer.compute_dtype), mask


def _stepped(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    """One output for each step. Only sequences of vectors get a mask."""
    mask = _over_time(mask)
    outputs = _each_step(layer, x) if type(layer) is layers.TimeDistributed else call(x, mask=mask)
    if tf.nest.flatten(outputs)[0].shape.rank != 3:
        return outputs, None
    return outputs, mask[:, ::-1] if getattr(layer, "go_backwards", False) else mask


def _each_step(layer: Any, x: tf.Tensor) -> tf.Tensor:
    """Where a graph leaves the length open, Keras 3.16 takes as many steps as there are rows."""
    outputs = layer.layer(tf.reshape(x, [-1, *x.shape[2:]]))
    outputs = tf.reshape(outputs, [*tf.unstack(tf.shape(x))[:2], *outputs.shape[1:]])
    return tf.ensure_shape(outputs, x.shape[:2] + outputs.shape[2:])


def _embedded(layer: Any, call: Callable, x: tf.Tensor, mask: tf.Tensor) -> tuple:
    return call(x), layer.compute_mask(x) if layer.mask_zero else spread(mask, x, x.shape.rank)


def _attended(masks: Masks, call: Callable, *args: Any, **kwargs: Any) -> Any:
    """It gets copies, since it deletes the masks of the tensors that it is given."""
    names = ("query", "value", "key")
    kwargs |= dict(zip(names, args, strict=False))
    for name in names:
        if (mask := masks.of(kwargs.get(name))) is not None and kwargs[name].shape.rank == 3:
            kwargs[name], kwargs[f"{name}_mask"] = attach(kwargs[name], mask), mask
    return call(**kwargs)
