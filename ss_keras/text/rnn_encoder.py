"""The bidirectional encoder, and its bridge to the decoder's first state."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ss_keras.layers.rnn_cells import RecurrentCell
from ss_keras.ops import randomness, tensors
from ss_keras.ops.scan import scan
from ss_keras.ops.weights import lookup, project, rms_normalize
from ss_keras.tokens.interfaces import Encoded
from ss_keras.tokens.special_tokens import PADDING_ID


class RNNEncoder(keras.layers.Layer):
    """Source ids `[batch, positions]`, padded on the right, to an `Encoded`.

    Its weights are saved under their attribute names, in the order in which they are made.

    Args:
        embedding_shape: The number of ids, and the width of their embeddings.
        make_cell: Gives a new cell, for one direction of one layer.
        num_layers: Bidirectional layers.
        num_first_states: How many layers of the decoder get a first state.
        dropouts: The rates on the embeddings, and on each layer's output.
        residual: Adds each layer's input to its output, from the second layer on.
        normalize: Scales the embeddings by the root of their width, and normalises the output.
        bridge: The first states come from the `"mean"` state, or the last `"backward"` one.
        gives_words: Puts each token's embedding beside its state (Nguyen and Chiang, 2018).
    """

    def __init__(
        self,
        embedding_shape: tuple[int, int],
        make_cell: Callable[[], RecurrentCell],
        num_layers: int = 1,
        num_first_states: int = 1,
        dropouts: tuple[float, float] = (0, 0),
        residual: bool = True,
        normalize: bool = True,
        bridge: str = "mean",
        gives_words: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocabulary_size, self.embedding_dim = embedding_shape
        self.forward_cells = [make_cell() for _ in range(num_layers)]
        self.backward_cells = [make_cell() for _ in range(num_layers)]
        self.units, self.num_first_states = self.forward_cells[0].units, num_first_states
        self.embedding_dropout, self.state_dropout = dropouts
        self.residual, self.normalize, self.bridge = residual, normalize, bridge
        self.gives_words = gives_words

    def build(self, input_shape: tuple | None = None) -> None:
        units, shape = self.units, (self.vocabulary_size, self.embedding_dim)
        self.embeddings = self.add_weight(shape, name="embeddings")
        for cells in (self.forward_cells, self.backward_cells):
            for layer, cell in enumerate(cells):
                cell.build((None, 2 * units if layer else self.embedding_dim))
        shape = (2 * units if self.bridge == "mean" else units, self.num_first_states * units)
        self.bridge_kernel = self.add_weight(shape, name="bridge_kernel")
        if self.normalize:
            self.gain = self.add_weight((2 * units,), "ones", name="gain")

    def call(self, source: tf.Tensor, key: tf.Tensor | None = None) -> Encoded:
        """`key` fixes the dropout masks of a training step. Without one there is no dropout."""
        ids = tf.transpose(source)
        mask = tf.cast(tf.not_equal(ids, PADDING_ID), self.compute_dtype)[:, :, None]
        x = tf.cast(lookup(ids, self.embeddings), self.compute_dtype)
        x = x * self.embedding_dim**0.5 if self.normalize else x
        beside = []
        for layer in range(len(self.forward_cells)):
            rate = self.state_dropout if layer else self.embedding_dropout
            dropped = randomness.dropout(x, rate, key, layer + 1)
            beside += [dropped] if self.gives_words and not layer else []
            states = self._run_layer(layer, dropped, mask, training=key is not None)
            x = x + states if layer and self.residual else states
        x = rms_normalize(x, self.gain) if self.normalize else x
        x = randomness.dropout(x, self.state_dropout, key, 0)
        if self.bridge == "mean":
            summary = tf.reduce_sum(x * mask, 0) / tf.maximum(tf.reduce_sum(mask, 0), 1)
        else:
            summary = x[0, :, self.units :]
        hidden = tf.split(tf.tanh(project(summary, self.bridge_kernel)), self.num_first_states, -1)
        if len(self.forward_cells[0].state_size) == 2:  # An LSTM's carry starts at zero.
            hidden = [state for h in hidden for state in (h, tf.zeros_like(h))]
        x = tf.concat([x, *beside], -1) if beside else x
        return Encoded(tensors.swap_time_and_batch(x), tf.not_equal(source, PADDING_ID), hidden)

    def _run_layer(self, layer: int, x: tf.Tensor, mask: tf.Tensor, training: bool) -> tf.Tensor:
        """Both directions in one loop, on `[time, batch, width]`."""
        forward, backward = self.forward_cells[layer], self.backward_cells[layer]

        def step(inputs: tuple, states: tuple) -> tuple[tuple, tuple]:
            ahead, behind = (
                forward.recur(inputs[0], states[0]),
                backward.recur(inputs[1], states[1]),
            )
            # Going backward, the padding comes first: stay at zero until it ends.
            return (ahead[0], behind[0]), (ahead, [state * inputs[2] for state in behind])

        zeros = [tf.zeros([tf.shape(x)[1], size], x.dtype) for size in forward.state_size]
        inputs = (
            forward.project_inputs(x),
            backward.project_inputs(tf.reverse(x, [0])),
            tf.reverse(mask, [0]),
        )
        ahead, behind = scan(step, (zeros, zeros), inputs, fast_gradient=training)
        return tf.concat([ahead, tf.reverse(behind, [0])], -1)
