"""What the shared training code does for an `EncoderDecoder`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from conformance import assert_a_checkpoint_knows_the_layers, default_schedule_of
from keras import layers
from toy import run_on_two_devices
from toy_features import speech_encoder, toy_features, toy_reader

import ss_keras
from ss_keras import InputError
from ss_keras.schedules import Constant, Linear


def test_frame_labels_have_their_own_and_other_tokens_the_late_one():
    tokenizer = ss_keras.Tokenizer.learn(["a b"], kind="symbols")
    labeller, captioner = (
        ss_keras.EncoderDecoder(keras.layers.Dense(2), tokenizer, aligned=aligned, units=2)
        for aligned in (True, False)
    )
    assert default_schedule_of(labeller) == repr(Constant(0.25))
    assert default_schedule_of(captioner) == repr(Linear(0.85, start=0.6))


def test_a_checkpoint_knows_the_users_layers(tmp_path):
    assert_a_checkpoint_knows_the_layers(toy_reader, tmp_path)


@pytest.mark.slow
def test_an_encoder_refuses_them_in_any_row():
    model = toy_reader(layers.Embedding(5, 3), None)
    model.compile()
    for value in (5, -2):
        dataset = model.make_dataset([[1], [2, value], [3, 4, 1]], ["red"] * 3)
        before = model.get_weights()
        with pytest.raises(InputError, match=f"id {value} for the layer embedding"):
            model.fit(dataset, verbose=0)
        np.testing.assert_equal(model.get_weights(), before)


def built_by_its_data(strategy):
    """The first data builds it, outside the scope. It has dropout and batch normalisation."""
    with strategy.scope():
        model = toy_reader(keras.Sequential(speech_encoder().layers[:3]), None, beam_size=1)
        model.compile()
    features, texts = toy_features(9)
    model.fit(model.make_dataset(features, texts), epochs=2, verbose=0)
    assert model.step.compiled_gradients._jit_compile
    first, second = model.decoder.output_bias.value.values
    assert first.numpy().any()
    np.testing.assert_array_equal(first, second)
    assert len(model.generate(features)) == 9


def with_synchronized_statistics(strategy):
    with strategy.scope():
        norms = [layers.BatchNormalization(synchronized=True, momentum=0.0) for _ in range(2)]
        reader = toy_reader(keras.Sequential([norms[0], layers.Conv1D(3, 2), norms[1]]), None)
    reader.compile()
    frames = np.float32(np.arange(33).reshape(11, 3))
    reader.fit(reader.make_dataset(np.split(frames, [2, 5, 8]), ["red"] * 4), verbose=0)
    np.testing.assert_allclose(norms[0].get_weights()[2:], [frames.mean(0), frames.var(0)], 1e-5)
    assert not any("call" in vars(x) for x in norms)


def two_replicas():
    """Runs in a process of its own, which has two devices."""
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    built_by_its_data(strategy)
    with_synchronized_statistics(strategy)


@pytest.mark.slow
def test_two_replicas_train_it():
    run_on_two_devices(two_replicas)
