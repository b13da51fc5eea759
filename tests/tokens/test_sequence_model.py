"""The text model against independent equations. conformance.py has its identities."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from token_batch import (
    FLAGS,
    INPUT,
    IS_TOKEN,
    SOURCE,
    TARGET,
    WEIGHTS,
    X,
    assert_close,
    make,
    step_gradients,
)
from toy import randomize, toy_corpus, toy_model

import ss_keras
from ss_keras.layers import rnn_cells
from ss_keras.text.architecture import Architecture


def test_dropout_is_only_for_training_and_follows_the_seed():
    model, twin = make(dropout=0.3), make(dropout=0.3)
    first = model(X, training=True)
    np.testing.assert_array_equal(twin(X, training=True), first)
    assert not np.allclose(model(X, training=True), first)
    np.testing.assert_array_equal(model(X), make()(X))


@pytest.mark.parametrize("kind", ["gru", "gru-reset-before", "lstm"])
def test_our_recurrent_cells_compute_what_keras_does(kind):
    options = {} if kind == "lstm" else {"reset_after": kind == "gru"}
    name = "LSTMCell" if kind == "lstm" else "GRUCell"
    ours, stock = (getattr(module, name)(3, **options) for module in (rnn_cells, keras.layers))
    ours.build((None, 3))
    stock.build((None, 3))
    kernel, recurrent_kernel, bias = randomize(ours).get_weights()
    if kind == "lstm":
        bias = bias + np.repeat([0, 1, 0, 0], 3)
    stock.set_weights(
        [kernel, recurrent_kernel, np.stack([bias, 0 * bias]) if kind == "gru" else bias]
    )
    x, *states = tf.random.stateless_normal([1 + len(ours.state_size), 2, 3], [0, 0])
    assert_close(ours(x, states)[1], stock(x, states)[1])


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def gru(cell, x, state):
    (wz, wr, wh), (uz, ur, uh), (bz, br, bh) = (np.split(w, 3, -1) for w in cell.get_weights())
    update = 1 / (1 + np.exp(-(x @ wz + state @ uz + bz)))
    reset = 1 / (1 + np.exp(-(x @ wr + state @ ur + br)))
    return update * state + (1 - update) * np.tanh(x @ wh + (reset * state) @ uh + bh)


def paddle_probabilities(model, source, tokens, flags):
    """PaddlePaddle's network for one pair, with no padding."""

    def read(cell, words):
        states = [np.zeros(cell.units)]
        for word in words:
            states.append(gru(cell, word, states[-1]))
        return np.array(states[1:])

    encoder, decoder = model.encoder, model.decoder
    words = encoder.embeddings.numpy()[source]
    backward = read(encoder.backward_cells[0], words[::-1])[::-1]
    h = np.concatenate([read(encoder.forward_cells[0], words), backward], -1)
    w, key_map, v = decoder.attention.get_weights()
    s, p = np.tanh(backward[0] @ encoder.bridge_kernel.numpy()), None
    for token, flag in zip(tokens, flags, strict=True):
        word = decoder.embeddings.numpy()[p.argmax() if flag else token]
        context = softmax(np.tanh(s @ w + h @ key_map) @ v[:, 0]) @ h
        s = gru(decoder.cell, np.concatenate([context, word]), s)
        p = softmax(decoder.output_kernel.numpy() @ s + decoder.output_bias.numpy())
        yield p


def test_the_paddle_preset_follows_the_references_equations():
    model = make("paddle")
    actual = tf.nn.softmax(model({**X, "flags": FLAGS})).numpy()
    for source, tokens, flags, row in zip(SOURCE, INPUT, FLAGS, actual, strict=True):
        length = np.count_nonzero(tokens)
        steps = paddle_probabilities(model, source[source != 0], tokens[:length], flags[:length])
        assert_close(np.log(row[:length]), np.log(list(steps)))


def test_the_paddle_preset_has_the_references_settings():
    a = Architecture.create("paddle")
    assert (a.embedding_dim, a.units, a.cell_type, a.attention) == (512, 512, "gru", "additive")
    assert (a.num_encoder_layers, a.num_decoder_layers, a.beam_size, a.max_length) == (1, 1, 3, 250)
    assert a.source_dropout == a.encoder_dropout == a.target_dropout == a.output_dropout == 0
    assert a.label_smoothing == 0

    corpus = toy_corpus(64)
    model = toy_model(corpus, preset="paddle")
    assert model.architecture.max_length_ratio is None
    assert [len(y) for _, y, _ in model.make_dataset(corpus)] == [32, 32]
    model.compile()
    adam = model.optimizer
    assert isinstance(adam, keras.optimizers.Adam)
    assert (float(adam.learning_rate), adam.l2) == pytest.approx((1e-4, 1e-5))
    assert not any([adam.follows_run, adam.matrix_decay, adam.global_clipnorm])


SCALE = tf.constant(0.25)


def fast_gradients(model, jit_compile=None, feed=None):
    model.compile("sgd", feed=feed)
    return step_gradients(model, scale=SCALE, jit_compile=jit_compile)


def plain_gradients(model):
    with tf.GradientTape() as tape:
        logits = model({**X, "flags": FLAGS}, training=True)
        losses = keras.losses.categorical_crossentropy(
            tf.one_hot(TARGET, logits.shape[-1]),
            logits,
            from_logits=True,
            label_smoothing=model.architecture.label_smoothing,
        )
        loss = tf.reduce_sum(losses * WEIGHTS)
        scaled = loss * SCALE
    return loss, list(map(tf.convert_to_tensor, tape.gradient(scaled, model.trainable_weights)))


@pytest.mark.parametrize(
    ("variant", "jit_compile"),
    [("default", None), ("deep-lstm-dot", None), ("paddle", None), ("default", True)],
    ids=["default", "deep-lstm-dot", "paddle", "xla"],
)
def test_the_training_step_has_the_loss_and_gradients_of_a_plain_eager_tape(variant, jit_compile):
    # Twins draw the same dropout masks for their first batch.
    model, twin = make(variant, dropout=0.2), make(variant, dropout=0.2)
    totals, gradients = fast_gradients(model, jit_compile)
    expected_loss, expected = plain_gradients(twin)
    assert_close(totals.loss, expected_loss)
    for weight, actual, wanted in zip(model.trainable_weights, gradients, expected, strict=True):
        assert np.any(wanted), weight.path
        assert_close(actual, wanted, err_msg=weight.path)


class Gumbel(ss_keras.feeding.Feed):
    """A user's feed that draws numbers of its own, and reads a variable."""

    has_gradient = True

    def __init__(self):
        self.temperature = tf.Variable(0.7)

    def __call__(self, probabilities, embed, draws):
        noise = -tf.math.log(-tf.math.log(tf.random.uniform(tf.shape(probabilities), 1e-6)))
        logits = (tf.math.log(probabilities + 1e-9) + noise) / self.temperature
        return embed(tf.nn.softmax(logits)), tf.argmax(logits, -1, tf.int32)


def test_a_feed_with_its_own_randomness_and_variables_gets_the_right_gradients():
    model, twin = make(), make()
    twin.decoder.feed = Gumbel()
    tf.random.set_seed(0)
    _, gradients = fast_gradients(model, feed=twin.decoder.feed)
    tf.random.set_seed(0)
    for actual, wanted in zip(gradients, plain_gradients(twin)[1], strict=True):
        assert_close(actual, wanted)


def test_a_loss_sees_the_length_that_a_dataset_declares():
    def loss(targets, logits):
        return -tf.reduce_max(logits, -1) / targets.shape[1]

    model = make()
    model.compile("sgd", loss)
    found = model.evaluate(tf.data.Dataset.from_tensors((X, TARGET)), verbose=0)
    assert found == pytest.approx(loss(TARGET, model(X)).numpy()[IS_TOKEN].mean(), rel=1e-4)
