"""The fastest teacher-forced step that we know: the baseline for what sampling costs.

`Seq2Seq` with ε = 1 would be no baseline, since it runs the same compiled step as with any ε. Here
the loop holds no softmax and no argmax, and the embeddings and the logits are each made at once.
"""

import tensorflow as tf

from ss_keras import randomness
from ss_keras.loops import scan
from ss_keras.loss import Decoded
from ss_keras.trainer import Trainer


class TeacherForced(Trainer):
    """It ignores the flags. With none set, it has the loss and gradients of a `Seq2Seq`."""

    def _decode(self, x: dict, key: tf.Tensor, defer: bool = False) -> Decoded:
        memory, first_states = self._encode(x["source"], key, defer)
        tokens = tf.transpose(x["decoder_input"])
        noise = self._noise(tokens, randomness.fold(key, -1))

        def step(word: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            # Nothing reads the step's own logits, so they are never computed.
            out = self.decoder._advance(word, states, memory, frozen_logits=True)
            return out.features, out.states

        words = self.decoder.embed(tokens) * noise.word
        features = scan(step, self.decoder.search_state(first_states), words, defer)
        features *= noise.features
        logits = self.decoder.logits(features, frozen=True)
        largest = tf.reduce_max(logits, -1, keepdims=True)
        powers = tf.exp(logits - largest)
        total = tf.reduce_sum(powers, -1, keepdims=True)
        normalizers = tf.squeeze(largest + tf.math.log(total), -1)
        return Decoded(features, powers * (1 / total), normalizers, tokens, tf.zeros_like(tokens))
