"""Any Keras layer as an encoder: its masks, and what it may give."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from toy import randomize

from ss_keras import InputError
from ss_keras.features import custom_encoder
from ss_keras.features.feature_spec import FeatureSpec

LENGTHS = np.int32([13, 6, 11])


def both_ways():
    return layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))


class Subclassed(layers.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Conv1D(3, 3, dilation_rate=2), both_ways()

    def call(self, x):
        return self.second(self.first(x))


class Block(layers.Layer):
    """`+` drops a mask, and attention deletes that of its input."""

    def __init__(self):
        super().__init__()
        self.attention, self.normalize = layers.MultiHeadAttention(2, 2), layers.RMSNormalization()

    def call(self, x):
        return self.normalize(x + self.attention(x, x))


class WithState(layers.Layer):
    def __init__(self):
        super().__init__()
        self.gru = layers.GRU(2, return_sequences=True, return_state=True)

    def call(self, x):
        return self.gru(x)[0]


def same(size, stride):
    return layers.Conv1D(3, size, stride, "same")


MASKED = {
    "same": ((3,), lambda: [same(3, 1), same(4, 1)]),
    "strided": ((3,), lambda: [same(5, 2), same(4, 2), both_ways()]),
    "long strides": ((3,), lambda: [same(7, 4), same(1, 3)]),
    "transformer": ((3,), lambda: [layers.Conv1D(3, 2, 2), Block(), Block(), layers.Dense(2)]),
    "with state": ((3,), lambda: [WithState(), both_ways()]),
    "margins": ((3,), lambda: [layers.ZeroPadding1D((1, 2)), layers.Cropping1D(1), both_ways()]),
    "maximum": ((3,), lambda: [layers.Conv1D(3, 2), layers.GlobalMaxPooling1D()]),
    "mean of a grid": (
        (4, 1),
        lambda: [layers.Conv2D(2, 3, 2, "same"), layers.GlobalAveragePooling2D()],
    ),
    "stacked": ((3,), lambda: [both_ways(), both_ways()]),
    "valid": ((3,), lambda: [layers.Conv1D(3, 3, 2), both_ways()]),
    "causal": ((3,), lambda: [layers.Conv1D(3, 3, 2, "causal"), both_ways()]),
    "pooled": ((3,), lambda: [layers.MaxPooling1D(2), layers.UpSampling1D(2), both_ways()]),
    "subclassed": ((3,), lambda: [Subclassed()]),
    "spectrogram": (
        (4, 1),
        lambda: [layers.Conv2D(2, 3, (2, 1)), layers.Reshape((-1, 4)), both_ways()],
    ),
    "waveform": ((), lambda: [layers.Reshape((-1, 1)), layers.Conv1D(2, 4, 2), both_ways()]),
    "video": ((2, 2), lambda: [layers.TimeDistributed(layers.Flatten()), both_ways()]),
    "ids": ((), lambda: [layers.Embedding(9, 3), both_ways()]),
    "backwards": ((3,), lambda: [layers.SimpleRNN(2, return_sequences=True, go_backwards=True)]),
    "one vector": ((3,), lambda: [layers.Conv1D(3, 2), layers.GlobalAveragePooling1D()]),
    "grid": ((4, 1), lambda: [layers.Conv2D(2, 3)]),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_row_has_the_states_that_it_has_alone(name):
    shape, make = MASKED[name]
    encoder = keras.Sequential(make())
    spec, _ = custom_encoder.build(encoder, FeatureSpec((13, *shape), "float32"), may_vary=True)
    assert spec.shape == (None, *shape)
    randomize(encoder)
    before = [x.call for x in encoder.layers]
    batch = np.float32(np.random.default_rng(0).integers(9, size=(3, 13, *shape)))
    inputs = [spec.tensor(), tf.TensorSpec([None], tf.int32)]
    encode = tf.function(
        lambda *x: custom_encoder.encode(encoder, *x, False), inputs, autograph=False
    )
    states, mask = encode(batch, LENGTHS)
    assert before == [x.call for x in encoder.layers]
    for row, length in enumerate(LENGTHS):
        alone = encoder(batch[row : row + 1, :length]).numpy().reshape(-1, states.shape[-1])
        np.testing.assert_allclose(states[row][mask[row]], alone, atol=1e-5)


def test_where_no_mask_comes_out_a_row_has_its_share_of_the_positions():
    encoder = layers.Lambda(lambda x: x[:, ::3])
    _, mask = custom_encoder.encode(encoder, tf.ones([3, 12, 2]), tf.constant([12, 7, 0]), False)
    assert mask.numpy().sum(1).tolist() == [4, 3, 0]


def test_a_length_that_the_layers_need_stays_fixed():
    encoder = keras.Sequential([layers.Conv1D(2, 2), layers.Flatten(), layers.Dense(5)])
    spec = FeatureSpec((6, 3), "float32")
    assert custom_encoder.build(encoder, spec, may_vary=True) == (spec, 5)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
@pytest.mark.parametrize("outer", [keras.Sequential, layers.Pipeline])
def test_a_sequential_inside_the_encoder_gets_the_length_that_it_needs(outer):
    spec = FeatureSpec((6, 3), "float32")
    for chain in (
        [layers.Flatten(), keras.Sequential([layers.Dense(5)])],
        [
            keras.Sequential(
                [layers.Dense(2), keras.Sequential([layers.Flatten(), layers.Dense(5)])]
            )
        ],
    ):
        assert custom_encoder.build(encoder := outer(chain), spec, may_vary=True) == (spec, 5)
        assert custom_encoder.encode(encoder, tf.ones([2, 6, 3]), None, False)[0].shape == (2, 1, 5)


@pytest.mark.parametrize("synchronized", [False, True])
def test_batch_statistics_leave_the_padding_out_after_a_layer_has_dropped_the_mask(synchronized):
    normalize = layers.BatchNormalization(beta_initializer="ones", synchronized=synchronized)
    encoder = keras.Sequential([layers.Lambda(lambda x: x + 1), normalize])
    custom_encoder.build(encoder, FeatureSpec((None, 2), "float32"), False)
    padded = tf.constant([[[2.0, 9.0], [6.0, 5.0], [0.0, 0.0]]])
    states, _ = custom_encoder.encode(encoder, padded, tf.constant([2]), True)
    np.testing.assert_allclose(states[0, :2], [[0, 2], [2, 0]], atol=1e-3)


def test_an_encoder_that_gives_no_states_is_refused():
    spec = FeatureSpec((None, 3), "float32")
    with pytest.raises(InputError, match="must give one tensor"):
        custom_encoder.build(layers.GRU(2, return_state=True), spec, False)
    with pytest.raises(InputError, match=r"cannot take rows of float32 \[any length, 3\]"):
        custom_encoder.build(layers.Conv2D(2, 2), spec, False)
    with pytest.raises(InputError, match="stateful"):
        custom_encoder.declared_features(layers.GRU(2, stateful=True))
