"""The fastest teacher-forced step that we know: the baseline for what sampling costs.

`Seq2Seq` with ε = 1 would be no baseline, since it runs the same compiled step as with any ε. Here
the loop holds only the recurrence and the attention. The words' projection, the readout and the
softmax are each made at once, for all steps. It is written for one GRU layer, as both presets have.
"""

import tensorflow as tf

from ss_keras.ops import randomness
from ss_keras.ops.cross_entropy import Decoded
from ss_keras.ops.scan import scan
from ss_keras.ops.tensors import softmax
from ss_keras.ops.weights import loop_invariant, project, rms_normalize
from ss_keras.text.architecture import Architecture
from ss_keras.text.parts import text_parts
from ss_keras.tokens.decoder import CoverageDecoder, RNNDecoder
from ss_keras.tokens.interfaces import Encoded
from ss_keras.tokens.sequence_model import SequenceModel


def model_of_ids(sizes: tuple, a: Architecture, teacher_forced: bool, dtype=None) -> SequenceModel:
    """A `Seq2Seq` without vocabularies, or its baseline."""
    encoder, decoder = text_parts(a, *sizes, 0, dtype)
    if teacher_forced:
        # The same layers and weights, in another loop.
        decoder.__class__ = type("Baseline", (TeacherForced, type(decoder)), {})
    model = SequenceModel(encoder, decoder, label_smoothing=a.label_smoothing, dtype=dtype)
    model.is_narrow = a.is_narrow
    return model


class TeacherForced(RNNDecoder):
    """It ignores the flags. With none set, it has the loss and gradients of an `RNNDecoder`."""

    def unroll(self, tokens: tf.Tensor, flags: tf.Tensor, encoded: Encoded, key) -> Decoded:
        state, memory = self.start(encoded)
        tokens = tf.transpose(tokens)
        noise = self.noise(tokens, randomness.fold(key, -1))
        cell, attend, before = self.cell, self.attention.attend, self.attend == "before"
        split = self.attention.output_size
        memory, costs = memory if isinstance(self, CoverageDecoder) else (memory, None)

        def step(projected: tf.Tensor, states: list[tf.Tensor]) -> tuple[list, list]:
            context = attend(states[0], memory)[0] if before else states[1]
            projected += project(context, lambda: cell.kernel[:split])
            coverage, states = states[-1], cell.recur(projected, states[:1])
            if costs is None:
                states += [] if before else [attend(states[0], memory)[0]]
                return states, states
            bias = loop_invariant(costs) * coverage[:, None]
            context, weights = attend(states[0], memory._replace(bias=bias))
            return [*states, context], [*states, context, coverage + weights]

        words = self.embed(tokens) * noise["word_mask"]
        projected = project(words, cell.kernel[split:]) + loop_invariant(cell.bias, words.dtype)
        features, *contexts = scan(step, tf.nest.flatten(state), projected, fast_gradient=True)
        if self.tie_embeddings:
            features = project(tf.concat([features, *contexts, words], -1), self.readout_kernel)
            features = rms_normalize(features, self.readout_gain)
        features *= noise["feature_mask"]
        probabilities, normalizers = softmax(self.read_out(features, frozen=True))
        return Decoded(features, probabilities, normalizers, tokens)
