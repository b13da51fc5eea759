"""The fastest teacher-forced step that we know: the baseline for what sampling costs.

`Seq2Seq` with ε = 1 would be no baseline, since it runs the same compiled step as with any ε. Here
the loop holds only the recurrence and the attention. The words' projection, the readout and the
softmax are each made at once, for all steps. It is written for one GRU layer, as both presets have.
"""

import tensorflow as tf

from ss_keras import randomness
from ss_keras.loops import scan
from ss_keras.loss import Decoded
from ss_keras.tensors import constant, project, rms_normalize, softmax
from ss_keras.trainer import Trainer


class TeacherForced(Trainer):
    """It ignores the flags. With none set, it has the loss and gradients of a `Seq2Seq`."""

    def _decode(self, x: dict, key: tf.Tensor, defer: bool = False) -> Decoded:
        memory, first_states = self._encode(x["source"], key, defer)
        tokens = tf.transpose(x["decoder_input"])
        noise = self._noise(tokens, randomness.fold(key, -1))

        decoder, cell, paddle = self.decoder, self.decoder.cell, self.architecture.paddle
        split = decoder.attention.output_size

        def step(projected: tf.Tensor, states: list[tf.Tensor]) -> tuple[list, list]:
            context = decoder.attention._attend(states[0], memory)[0] if paddle else states[1]
            projected += project(context, lambda: cell.kernel[:split])
            states = cell.recur(projected, states[:1])
            states += [] if paddle else [decoder.attention._attend(states[0], memory)[0]]
            return states, states

        words = decoder._embed(tokens) * noise.word
        projected = project(words, cell.kernel[split:]) + constant(cell.bias, words.dtype)
        features, *contexts = scan(step, decoder.search_state(first_states), projected, defer)
        if not paddle:
            features = project(tf.concat([features, *contexts, words], -1), decoder.readout_kernel)
            features = rms_normalize(features, decoder.readout_gain)
        features *= noise.features
        probabilities, normalizers = softmax(decoder._logits(features, frozen=True))
        return Decoded(features, probabilities, normalizers, tokens)
