"""One small batch of token ids, and models with random weights to run it through."""

import functools

import keras
import numpy as np
import tensorflow as tf
from toy import randomize, toy_corpus, toy_model

import ss_keras
from ss_keras.ops import randomness
from ss_keras.tokens.interfaces import Encoded
from ss_keras.tokens.special_tokens import START_ID

SOURCE = np.array([[5, 9, 7, 2], [8, 2, 0, 0], [6, 4, 2, 0]], "int32")
TARGET = np.array([[7, 2, 0, 0], [4, 9, 5, 2], [3, 8, 2, 0]], "int32")
IS_TOKEN = TARGET != 0
INPUT = np.pad(TARGET[:, :-1], ((0, 0), (1, 0)), constant_values=START_ID) * IS_TOKEN
FLAGS = np.array([[0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0]], "int32")
X = {"source": SOURCE, "decoder_input": INPUT}
WEIGHTS = tf.constant(IS_TOKEN * np.linspace(0.5, 1.5, TARGET.size).reshape(3, 4), tf.float32)
DEEP = {"num_encoder_layers": 2, "num_decoder_layers": 2}
VARIANTS = {
    "default": {},
    "deep-lstm-dot": {"cell_type": "lstm", "attention": "dot", **DEEP},
    "deep-gru": DEEP,
    "paddle": {"preset": "paddle"},
}


@functools.cache
def tokenizer():
    return toy_model(toy_corpus(10)).source_tokenizer


def make(variant="default", **options):
    options = {"embedding_dim": 5, "units": 6, "dropout": 0.0, **VARIANTS[variant], **options}
    return randomize(ss_keras.Seq2Seq(tokenizer(), tokenizer(), **options))


class BagEncoder(keras.layers.Layer):
    """An encoder that is none of ours, with a weight that it does not use."""

    def build(self, input_shape):
        self.table, self.unused = self.add_weight((300, 4)), self.add_weight((2, 2))

    def call(self, source, key=None):
        states = tf.gather(self.table.value + 0, source)
        return Encoded(states, source != 0, [states[:, 0]])


def assert_close(actual, expected, **options):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4, **options)


def step_gradients(model, flags=FLAGS, weights=WEIGHTS, scale=1.0, jit_compile=None):
    """The totals and gradients of a compiled model's step: eager, unless `jit_compile` is set."""
    key = randomness.fold(model.sampling_flags.step_key(), 1)
    batch = model.step.objective.read(({**X, "flags": flags}, TARGET, weights), training=True)
    function = model.step.gradients
    if jit_compile is not None:
        function = tf.function(function, jit_compile=jit_compile, autograph=False)
    return function(batch, key, scale)[:2]
