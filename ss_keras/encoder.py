"""The bidirectional encoder, and its bridge to the decoder's first state."""

from typing import Any

import keras
import tensorflow as tf

from ss_keras import randomness
from ss_keras.architecture import Architecture
from ss_keras.loops import scan
from ss_keras.recurrent import make_cell
from ss_keras.tensors import lookup, project, rms_normalize, swap_time_and_batch
from ss_keras.tokenizer import PADDING_ID


class Encoder(keras.layers.Layer):
    """Source ids, padded on the right, to the attention memory and the decoder's first states."""

    def __init__(self, vocabulary_size: int, architecture: Architecture, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vocabulary_size, self.architecture = vocabulary_size, architecture
        layers, dtype = range(architecture.num_encoder_layers), self.dtype_policy
        self.forward_cells = [make_cell(architecture, dtype=dtype) for _ in layers]
        self.backward_cells = [make_cell(architecture, dtype=dtype) for _ in layers]

    def build(self, input_shape: tuple | None = None) -> None:
        a = self.architecture
        self.embeddings = self.add_weight(
            (self.vocabulary_size, a.embedding_dim), name="embeddings"
        )
        for cells in (self.forward_cells, self.backward_cells):
            for layer, cell in enumerate(cells):
                cell.build((None, 2 * a.units if layer else a.embedding_dim))
        shape = (a.units if a.paddle else 2 * a.units, a.num_decoder_layers * a.units)
        self.bridge_kernel = self.add_weight(shape, name="bridge_kernel")
        if not a.paddle:
            self.gain = self.add_weight((2 * a.units,), "ones", name="gain")

    def call(
        self, source: tf.Tensor, key: tf.Tensor | None = None, defer: bool = False
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """`key` fixes the dropout masks; without one there is no dropout. `defer` is `scan`'s."""
        a = self.architecture
        source = tf.transpose(source)
        mask = tf.cast(tf.not_equal(source, PADDING_ID), self.compute_dtype)[:, :, None]
        x = tf.cast(lookup(source, self.embeddings), self.compute_dtype)
        x = x if a.paddle else x * a.embedding_dim**0.5
        for layer in range(a.num_encoder_layers):
            rate = a.encoder_dropout if layer else a.source_dropout
            states = self._run_layer(
                layer, randomness.dropout(x, rate, key, layer + 1), mask, defer
            )
            x = x + states if layer and not a.paddle else states
        x = x if a.paddle else rms_normalize(x, self.gain)
        x = randomness.dropout(x, a.encoder_dropout, key, 0)
        if a.paddle:
            summary = x[0, :, a.units :]
        else:
            summary = tf.reduce_sum(x * mask, 0) / tf.maximum(tf.reduce_sum(mask, 0), 1)
        hidden = tf.split(tf.tanh(project(summary, self.bridge_kernel)), a.num_decoder_layers, -1)
        if a.cell_type == "lstm":
            hidden = [state for h in hidden for state in (h, tf.zeros_like(h))]
        return swap_time_and_batch(x), hidden

    def _run_layer(self, layer: int, x: tf.Tensor, mask: tf.Tensor, defer: bool) -> tf.Tensor:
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
        ahead, behind = scan(step, (zeros, zeros), inputs, defer)
        return tf.concat([ahead, tf.reverse(behind, [0])], -1)
