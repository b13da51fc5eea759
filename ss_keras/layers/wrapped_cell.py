"""Calls any Keras RNN cell from inside another, with its states as one flat list."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError, plain
from ss_keras.ops import private_api


def is_cell(layer: Any) -> bool:
    has_states = isinstance(layer, keras.layers.Layer) and hasattr(layer, "state_size")
    return has_states and not isinstance(layer, keras.layers.RNN)


def check(cell: Any) -> None:
    if not is_cell(cell):
        raise InputError(f"`cell` must be an RNN cell, such as GRUCell. Received: {cell!r}")


def state_sizes(layer: Any) -> list[int]:
    """One size for each state. A layer that is not recurrent has none."""
    return [plain(size) for size in keras.tree.flatten(getattr(layer, "state_size", []))]


def output_size(cell: keras.layers.Layer) -> int:
    return getattr(cell, "output_size", None) or state_sizes(cell)[0]


def initial_states(layer: keras.layers.Layer, batch_size: Any, dtype: str) -> list[tf.Tensor]:
    """What the layer's `get_initial_state` gives, or else zeros."""
    if not hasattr(layer, "get_initial_state"):
        return [tf.zeros([batch_size, size], dtype) for size in state_sizes(layer)]
    states = keras.tree.flatten(layer.get_initial_state(batch_size=batch_size))
    return [tf.cast(state, dtype) for state in states]


def call(
    cell: keras.layers.Layer,
    inputs: tf.Tensor,
    states: Sequence[tf.Tensor],
    training: bool,
    **kwargs: Any,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    states = list(states)
    if keras.tree.is_nested(cell.state_size):
        states = list(keras.tree.pack_sequence_as(cell.state_size, states))
    if "training" in inspect.signature(cell.call).parameters:
        kwargs["training"] = training
    output, states = cell(inputs, states, **kwargs)
    # An RNN layer resets only its own cell's dropout masks. Ours would outlive their graph.
    for layer in private_api.sublayers(cell):
        if hasattr(layer, "reset_dropout_mask"):
            layer.reset_dropout_mask()
            layer.reset_recurrent_dropout_mask()
    # The wrapped cell may have another dtype policy than ours.
    output, *states = (tf.cast(x, inputs.dtype) for x in keras.tree.flatten([output, states]))
    return output, states


def first_states(cell: keras.layers.Layer, given: Any, dtype: str) -> list[Any]:
    """The state or states that a user gave for `cell`, checked and cast."""
    states = keras.tree.flatten(given)
    if any(state is None for state in states):
        raise InputError("A state is None. Give it, with zeros for a layer that starts from none.")
    states = [keras.ops.cast(state, dtype) for state in states]
    wanted = getattr(cell, "num_given_states", len(state_sizes(cell)))
    if len(states) != wanted:
        raise InputError(
            f"The wrapped cell has {wanted} states. Give each layer's in turn, with zeros for a "
            f"layer that starts from none. Received: {len(states)}"
        )
    if any(keras.ops.ndim(state) in (0, 1) for state in states):
        raise InputError(
            "Each state needs a row for each sequence, [batch, units]. "
            f"Received: {[tuple(state.shape) for state in states]}"
        )
    return states
