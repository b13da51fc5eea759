"""The tensor operations that the encoder and the decoder share.

A step reaches its weights only through `project`, `lookup` and `constant`. That lets `loops.scan`
stand in for them, and take the weights' gradients out of the loop, with no change to the step.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

_PADDING = 8


class Operations:
    """How weights are used outside a loop. `scan` puts others in place."""

    def project(self, x: tf.Tensor, kernel: Any, transpose: bool, frozen: bool) -> tf.Tensor:
        rows = x if x.shape.rank == 2 else tf.reshape(x, [-1, x.shape[-1]])
        product = tf.matmul(rows, read(kernel, x.dtype), transpose_b=transpose)
        if x.shape.rank != 2:
            product = tf.reshape(product, [*tf.unstack(tf.shape(x))[:-1], product.shape[-1]])
        return tf.stop_gradient(product) if frozen else product

    def lookup(self, ids: tf.Tensor, table: Any) -> tf.Tensor:
        # A gather from the variable itself would make every later read of it a copy.
        return tf.gather(read(table.value), ids)

    def constant(self, value: Any, dtype: Any) -> tf.Tensor:
        return read(value, dtype)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        token = _operations.set(self)
        try:
            yield
        finally:
            _operations.reset(token)


_operations = contextvars.ContextVar("operations", default=Operations())  # noqa: B039


def project(x: tf.Tensor, kernel: Any, transpose: bool = False, frozen: bool = False) -> tf.Tensor:
    """`x @ kernel` in the dtype of `x`. No gradient passes a `frozen` product."""
    return _operations.get().project(x, kernel, transpose, frozen)


def lookup(ids: tf.Tensor, table: Any) -> tf.Tensor:
    """The rows of `table` at `ids`."""
    return _operations.get().lookup(ids, table)


def constant(value: Any, dtype: Any = None) -> tf.Tensor:
    """A weight, or a tensor that is the same at every step and has a gradient."""
    return _operations.get().constant(value, dtype)


def read(weight: Any, dtype: Any = None) -> tf.Tensor:
    """`weight` may be a function that cuts it from another, which a loop then calls only once."""
    value = tf.convert_to_tensor(weight() if callable(weight) else weight)
    return value if dtype is None else tf.cast(value, dtype)


def transposed(matrix: tf.Tensor) -> tf.Tensor:
    """On a CPU, XLA widens a bfloat16 product to float32 unless both sides are laid out by rows.

    A transposition alone only marks a matrix as laid out by columns. The reshapes undo that.
    """
    result = tf.transpose(matrix)
    if matrix.dtype != tf.bfloat16:
        return result
    return tf.ensure_shape(tf.reshape(tf.reshape(result, [-1]), tf.shape(result)), result.shape)


def outer_products(xs: tf.Tensor, ys: tf.Tensor) -> tf.Tensor:
    """xsᵀ · ys: the sum of the outer products of their rows."""
    if xs.dtype != tf.bfloat16:
        return tf.matmul(xs, ys, transpose_a=True)
    # Without the padding, XLA folds the transposition back in, and takes a far slower kernel.
    return tf.matmul(tf.pad(transposed(xs), [[0, _PADDING], [0, 0]]), ys)[:-_PADDING]


def rms_normalize(x: tf.Tensor, gain: Any) -> tf.Tensor:
    wide = tf.cast(x, tf.float32)
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(wide), -1, keepdims=True) + 1e-6)
    return tf.cast(wide * scale * constant(gain.value, tf.float32), x.dtype)


def softmax(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The softmax and log Σ exp(logits). On a few short rows it is faster than oneDNN's."""
    largest = tf.stop_gradient(tf.reduce_max(logits, -1, keepdims=True))
    powers = tf.exp(logits - largest)
    total = tf.reduce_sum(powers, -1, keepdims=True)
    return powers * (1 / total), tf.squeeze(largest + tf.math.log(total), -1)


def swap_time_and_batch(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
