"""Additive and dot-product attention over a memory."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.ops import graphs, private_api
from ss_keras.ops.tensors import softmax
from ss_keras.ops.weights import loop_invariant, project

KINDS = ("additive", "dot")
_LOST_MASK = (
    "The memory is padded but has no mask, so attention would read the padding. Keras's RNN layers "
    "pass no mask on. Give it yourself, as in `cell.bind(memory, mask=source_ids != 0)`, or give "
    "`mask=True` if every position is to be read."
)


class Memory(NamedTuple):
    """What attention reads at every step, computed once for each batch."""

    keys: tf.Tensor  # [batch, positions, units]
    values: tf.Tensor  # [batch, positions, context_dim]
    mask: tf.Tensor  # [batch, positions], False on padding
    bias: Any = ()  # [batch, rows of each, positions]: added to one step's scores


def _product(x: tf.Tensor, y: tf.Tensor, adj_y: bool = False) -> tf.Tensor:
    """`tf.matmul` over a batch, by the one operation that TensorFlow does not hand to oneDNN.

    oneDNN compiles and keeps half a megabyte of code for each shape, and a search meets thousands.
    """
    if x.dtype == tf.float16:  # A CPU has no such kernel for it.
        return tf.matmul(x, y, adjoint_b=adj_y)
    return tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=x.dtype, adj_y=adj_y)


def _without_padding(states: tf.Tensor) -> tf.Tensor:
    """`states`, which have no mask, unless they show that they need one."""
    if tf.is_symbolic_tensor(states):
        masks = (private_api.mask_of(x) for x in graphs.sources([states]))
        if any(x is not None and x.shape.is_compatible_with(states.shape[:2]) for x in masks):
            raise InputError(_LOST_MASK)
        if states.shape[1] is not None:
            return states
    # Padding is zeros, or the output that a masked RNN repeats. A dummy input is constant.
    last = states[:, -1:]
    is_repeated = tf.math.count_nonzero(tf.reduce_all(states[:, -2:] == last, 2), 1) == 2
    is_padded = tf.reduce_any(is_repeated | tf.reduce_all(last == 0, [1, 2]))
    is_padded &= tf.reduce_any(states != last)
    if tf.executing_eagerly() and is_padded:
        raise InputError(_LOST_MASK)
    with tf.control_dependencies([tf.debugging.Assert(~is_padded, [_LOST_MASK])]):
        return tf.identity(states)


@keras.saving.register_keras_serializable("ss_keras")
class Attention(keras.layers.Layer):
    """Attention for a `ScheduledSamplingCell`, over a memory `[batch, positions, memory_dim]`.

    At each step it gives the cell a context `[batch, context_dim]`: the memory's weighted mean.

    >>> cell = ScheduledSamplingCell(keras.layers.GRUCell(64), 1000, 32, Attention(64, 512))

    Args:
        units: The width of the keys and the query.
        memory_dim: The width of the memory: encoder states, or the regions of an image.
        kind: `"additive"` scores with v · tanh(query + key), and `"dot"` with a scaled product.
        context_dim: Projects the values to this width. By default they are the memory itself.
        **kwargs: Those of any Keras layer, such as `name` and `dtype`.
    """

    def __init__(
        self,
        units: int,
        memory_dim: int,
        kind: str = "additive",
        context_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("kind", kind, KINDS)
        self.units, self.kind = check_number("units", units, 1, whole=True), kind
        self.memory_dim = check_number("memory_dim", memory_dim, 1, whole=True)
        self.context_dim = check_number("context_dim", context_dim, 1, whole=True, optional=True)
        self.output_size = self.context_dim or self.memory_dim

    def build(self, query_shape: tuple) -> None:
        self.query_kernel = self.add_weight((query_shape[-1], self.units), name="query_kernel")
        self.key_kernel = self.add_weight((self.memory_dim, self.units), name="key_kernel")
        if self.context_dim:
            shape = (self.memory_dim, self.context_dim)
            self.value_kernel = self.add_weight(shape, name="value_kernel")
        if self.kind == "additive":
            self.score_kernel = self.add_weight((self.units, 1), name="score_kernel")

    def prepare(self, states: tf.Tensor, mask: tf.Tensor | bool | None = None) -> Memory:
        """Projects `states`, `[batch, positions, memory_dim]`, to keys and values."""
        if isinstance(states, tf.RaggedTensor):
            raise InputError("The memory cannot be ragged. Pad it, and give its `mask`.")
        mask = private_api.mask_of(states) if mask is None else mask
        states = tf.cast(states, self.compute_dtype)
        if not states.shape.is_compatible_with([None, None, self.memory_dim]):
            raise InputError(
                f"The memory must be [batch, positions, {self.memory_dim}], as `memory_dim` says. "
                f"Received: {states.shape}"
            )
        if mask is None:
            states = _without_padding(states)
        is_read = tf.ones(tf.shape(states)[:2]) if mask is None or mask is True else mask
        is_read = tf.cast(is_read, tf.bool)
        if not is_read.shape.is_compatible_with(states.shape[:2]):
            raise InputError(
                f"The mask must be [batch, positions], which is {states.shape[:2]} for this "
                f"memory. Received: {is_read.shape}"
            )
        values = project(states, self.value_kernel) if self.context_dim else states
        return Memory(project(states, self.key_kernel), values, is_read)

    def attend(self, state: tf.Tensor, memory: Memory) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the context, `[rows, context_dim]`, and the weights, `[rows, positions]`.

        `state` is `[rows, width]`. It may have several consecutive rows, such as beams, for each
        row of the memory.
        """
        keys, values = loop_invariant(memory.keys), loop_invariant(memory.values)
        rows, sources = tf.shape(state)[0], tf.shape(memory.keys)[0]
        query = project(tf.cast(state, memory.keys.dtype), self.query_kernel)
        query = tf.reshape(query, [sources, rows // tf.maximum(sources, 1), self.units])
        if self.kind == "additive":
            hidden = tf.tanh(tf.expand_dims(query, 2) + tf.expand_dims(keys, 1))
            vector = loop_invariant(self.score_kernel, hidden.dtype)
            scores = tf.matmul(tf.reshape(hidden, [-1, self.units]), vector)
            scores = tf.reshape(scores, tf.shape(hidden)[:3])
        else:
            scores = _product(query, keys, adj_y=True) * self.units**-0.5
        scores = tf.cast(scores, tf.float32)
        scores = scores + memory.bias if tf.is_tensor(memory.bias) else scores
        weights, _ = softmax(tf.where(memory.mask[:, None], scores, -1e9))
        context = _product(tf.cast(weights, values.dtype), values)
        return (
            tf.reshape(tf.cast(context, state.dtype), [rows, self.output_size]),
            tf.reshape(weights, [rows, tf.shape(memory.keys)[1]]),
        )

    def get_config(self) -> dict[str, Any]:
        names = ("units", "memory_dim", "kind", "context_dim")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
