"""The training step, on parts that are passed in."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from token_batch import FLAGS, TARGET, BagEncoder, X, assert_close, make, step_gradients
from toy import randomize

from ss_keras import Attention, feeding
from ss_keras.tokens.decoder import RNNDecoder
from ss_keras.tokens.sequence_model import SequenceModel


def test_halves_side_by_side_give_the_update_of_the_whole_batch():
    results = []
    for options in ({}, {"run_eagerly": True}):
        model = make()
        model.compile(keras.optimizers.SGD(1.0), **options)
        assert model.step.takes_halves == (not options)
        results.append([model.train_on_batch({**X, "flags": FLAGS}, TARGET), *model.get_weights()])
    for halves, whole in zip(*results, strict=True):
        np.testing.assert_allclose(halves, whole, atol=2e-5)


class Scaled(feeding.Argmax):
    """A user's feed with no weight and no randomness."""

    def __call__(self, probabilities, embed, draws):
        words, tokens = super().__call__(probabilities, embed, draws)
        return 0.5 * words, tokens


def test_a_model_keeps_its_parts_weights_and_a_stock_cell_gets_the_plain_loop(fast_loops):
    encoder, decoder = BagEncoder(), RNNDecoder(keras.layers.GRUCell(4), 12, 3, Attention(3, 4))
    encoder.build(None)
    table = randomize(encoder).table.numpy()
    model = SequenceModel(encoder, decoder)
    np.testing.assert_array_equal(model.encoder.table, table)
    model.compile()
    _, found = step_gradients(model, jit_compile=False)
    assert not fast_loops
    for weight, *pair in zip(model.trainable_weights, found, step_gradients(model)[1], strict=True):
        assert np.any(pair[0]) == (weight is not encoder.unused), weight.path
        assert_close(*pair)


@pytest.mark.parametrize(
    ("variant", "feed", "dtype"),
    [
        ("deep-gru", feeding.Sample(0.7, top_k=3), "float32"),
        ("paddle", feeding.Mixture(), "float32"),
        ("default", Scaled(), "mixed_bfloat16"),
    ],
)
def test_our_own_parts_get_the_fast_gradient(variant, feed, dtype, fast_loops):
    model = make(variant, dropout=0.2, dtype=dtype)
    model.compile("sgd", feed=feed)
    batch = model.step.objective.read((X, TARGET), training=True)
    trace = tf.function(
        lambda: model.step.objective.totals(batch, tf.constant(1))[0], autograph=False
    )
    trace.get_concrete_function()
    assert len(fast_loops) == model.architecture.num_encoder_layers + 1


def test_a_tape_around_a_traced_call_gets_the_gradients_of_an_eager_one():
    results = []
    for wrap in (tf.function, lambda function: function):
        model = make(dropout=0.2)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(wrap(model)({**X, "flags": FLAGS}, training=True)))
        results.append(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))
    for traced, eager in zip(*results, strict=True):
        assert_close(traced, eager)
