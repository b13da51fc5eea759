"""The tensor operations that the encoder and the decoder share, and their loop over time.

Differentiated as it stands, a loop copies each weight matrix to the tape at every step, and adds
up its gradient from many thin products. Inside `scan`, `project` and `lookup` instead note their
input and their output's gradient, and each weight's gradient is one product after the loop.
The step's code is the same either way.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def project(x: tf.Tensor, kernel: Any, transpose: bool = False, frozen: bool = False) -> tf.Tensor:
    """`x @ kernel` in the dtype of `x`. No gradient passes a `frozen` product."""
    if handler := _handler.get():
        return handler(x, lambda: _Product(kernel, x.dtype, transpose, frozen))
    rows = x if x.shape.rank == 2 else tf.reshape(x, [-1, x.shape[-1]])
    product = tf.matmul(rows, _read(kernel, x.dtype), transpose_b=transpose)
    if x.shape.rank != 2:
        product = tf.reshape(product, [*tf.unstack(tf.shape(x))[:-1], product.shape[-1]])
    return tf.stop_gradient(product) if frozen else product


def lookup(ids: tf.Tensor, table: Any) -> tf.Tensor:
    """The rows of `table` at `ids`."""
    if handler := _handler.get():
        return handler(ids, lambda: _Lookup(table))
    return tf.gather(table.value, ids)


def rms_normalize(x: tf.Tensor, gain: Any) -> tf.Tensor:
    wide = tf.cast(x, tf.float32)
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(wide), -1, keepdims=True) + 1e-6)
    return tf.cast(wide * scale * tf.cast(gain.value, tf.float32), x.dtype)


def swap_time_and_batch(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any, defer: bool = False
) -> Any:
    """Runs `output, state = step(input, state)` over `[time, batch, ...]`, and stacks the outputs.

    `inputs`, `state` and the outputs may be nested. Unlike `keras.layers.RNN`, it casts and masks
    nothing. `step` must have no side effects. With `defer`, weights' gradients leave the loop.
    """
    uses: list[_Product | _Lookup] = []
    dtypes = []

    def note(x: tf.Tensor, make_use: Callable[[], Any]) -> tf.Tensor:
        uses.append(make_use())
        dtypes.append(x.dtype)
        return uses[-1].forward(x)

    # This call finds the weights and the outputs. Its result is not used, so a graph drops it.
    first = tf.nest.map_structure(lambda x: x[0], inputs)
    output, _ = _with_handler(note if defer else None, step, first, state)
    length, batch = tf.unstack(tf.shape(tf.nest.flatten(inputs)[0])[:2])
    stacked_xs: list[tf.Tensor] = []
    slots = [
        _gradient_slots(use, length, batch, lambda index=index: stacked_xs[index])
        for index, use in enumerate(uses)
    ]
    slices = tf.nest.map_structure(
        lambda x: tf.TensorArray(x.dtype, length, element_shape=x.shape[1:]).unstack(x),
        (inputs, slots),
    )

    def body(time: tf.Tensor, state: Any, arrays: Any) -> tuple[tf.Tensor, Any, Any]:
        now, slots = tf.nest.map_structure(lambda x: x.read(time), slices)
        xs: list[tf.Tensor] = []

        def apply(x: tf.Tensor, _: Any) -> tf.Tensor:
            xs.append(tf.stop_gradient(x))
            return _with_slot(uses[len(xs) - 1], x, slots[len(xs) - 1])

        output, state = _with_handler(apply if defer else None, step, now, state)
        return (
            time + 1,
            state,
            tf.nest.map_structure(lambda array, x: array.write(time, x), arrays, (output, xs)),
        )

    dtypes_out = (tf.nest.map_structure(lambda x: x.dtype, output), dtypes)
    arrays = tf.nest.map_structure(lambda dtype: tf.TensorArray(dtype, length), dtypes_out)
    _, _, arrays = tf.while_loop(
        lambda time, *_: time < length, body, (0, state, arrays), maximum_iterations=length
    )
    outputs, stacked_xs[:] = tf.nest.map_structure(lambda array: array.stack(), arrays)
    return outputs


_handler: contextvars.ContextVar[Callable[..., tf.Tensor] | None] = contextvars.ContextVar(
    "handler", default=None
)


def _with_handler(handler: Callable[..., tf.Tensor] | None, step: Callable, *args: Any) -> Any:
    token = _handler.set(handler)
    try:
        return step(*args)
    finally:
        _handler.reset(token)


def _read(weight: Any, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(weight), dtype)


class _Product:
    """One `project` in a step. The kernel is read, cast and transposed once, before the loop."""

    def __init__(self, kernel: Any, dtype: tf.DType, transpose: bool, frozen: bool) -> None:
        kernel = _read(kernel, dtype)
        self.weight, self.frozen = tf.transpose(kernel) if transpose else kernel, frozen
        self._constant = tf.stop_gradient(self.weight)
        self._transposed = tf.transpose(self._constant)

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return tf.matmul(x, self._constant)

    def input_gradient(self, gradient: tf.Tensor) -> tf.Tensor | None:
        return tf.matmul(gradient, self._transposed)

    def weight_gradient(self, xs: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.reshape(xs, [-1, self.weight.shape[0]]), gradients, transpose_a=True)


class _Lookup:
    """One `lookup` in a step."""

    frozen = False

    def __init__(self, table: Any) -> None:
        self.weight = tf.convert_to_tensor(table.value)
        self._constant = tf.stop_gradient(self.weight)

    def forward(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._constant, ids)

    def input_gradient(self, gradient: tf.Tensor) -> tf.Tensor | None:
        return None

    def weight_gradient(self, ids: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(gradients, tf.reshape(ids, [-1]), self.weight.shape[0])


def _gradient_slots(
    use: _Product | _Lookup, length: tf.Tensor, batch: tf.Tensor, get_xs: Callable[..., tf.Tensor]
) -> tf.Tensor | tuple:
    """Zeros `[time, batch, width]` that stand for the weight, and catch the outputs' gradients."""
    if use.frozen:
        return ()
    width = use.weight.shape[1]

    @tf.custom_gradient
    def slots(weight: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradient(caught: tf.Tensor) -> tf.Tensor:
            return use.weight_gradient(get_xs(), tf.reshape(caught, [-1, width]))

        return tf.zeros([length, batch, width], weight.dtype), gradient

    return slots(use.weight)


def _with_slot(use: _Product | _Lookup, x: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
    if use.frozen:
        return tf.stop_gradient(use.forward(x))

    @tf.custom_gradient
    def forward(x: tf.Tensor, slot: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return use.forward(x), lambda gradient: (use.input_gradient(gradient), gradient)

    return forward(x, slot)
