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
from ss_keras.tokens.decoder import RNNDecoder
from ss_keras.tokens.interfaces import Encoded
from ss_keras.tokens.sequence_model import SequenceModel


def model_of_ids(sizes: tuple, a: Architecture, teacher_forced: bool, dtype=None) -> SequenceModel:
    """A `Seq2Seq` without vocabularies, or its baseline."""
    encoder, decoder = text_parts(a, *sizes, 0, dtype)
    if teacher_forced:
        decoder.__class__ = TeacherForced  # the same layers and weights, in another loop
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

        def step(projected: tf.Tensor, states: list[tf.Tensor]) -> tuple[list, list]:
            context = attend(states[0], memory)[0] if before else states[1]
            projected += project(context, lambda: cell.kernel[:split])
            states = cell.recur(projected, states[:1])
            states += [] if before else [attend(states[0], memory)[0]]
            return states, states

        words = self.embed(tokens) * noise["word_mask"]
        projected = project(words, cell.kernel[split:]) + loop_invariant(cell.bias, words.dtype)
        features, *contexts = scan(step, tf.nest.flatten(state), projected, fast_gradient=True)
        if self.tie_embeddings:
            features = project(tf.concat([features, *contexts, words], -1), self.readout_kernel)
            features = rms_normalize(features, self.readout_gain)
        features *= noise["feature_mask"]
        probabilities, normalizers = softmax(self.read_out(features, frozen=True))
        return Decoded(features, probabilities, normalizers, tokens)
