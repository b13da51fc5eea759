"""An encoder with LoRA is saved, resumed and run with its factors."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from toy import randomize
from toy_features import toy_features, toy_reader

import ss_keras


def reader_with_lora(on=0):
    model = toy_reader(keras.Sequential([layers.Dense(3), layers.Dense(3)]))
    model.encoder.layers[on].enable_lora(2)
    return randomize(model)


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    def fit(folder, epochs):
        model = reader_with_lora()
        model.compile("adam", jit_compile=False)
        dataset = model.make_dataset(*toy_features(4))
        model.fit(dataset, epochs=epochs, callbacks=[ss_keras.Checkpoint(folder)], verbose=0)
        return model.get_weights()

    fit(tmp_path / "broken", 1)
    np.testing.assert_equal(fit(tmp_path / "broken", 2), fit(tmp_path / "whole", 2))


def test_a_file_keeps_the_factors_and_gives_other_models_the_merged_kernels(tmp_path):
    model, path = reader_with_lora(), tmp_path / "model.keras"
    model.save(path)
    np.testing.assert_equal(keras.saving.load_model(path).get_weights(), model.get_weights())
    other = reader_with_lora(on=1)
    other.load_weights(path)
    for theirs, ours in zip(other.encoder.layers, model.encoder.layers, strict=True):
        np.testing.assert_allclose(theirs.kernel, ours.kernel, atol=1e-6)


class Subclassed(layers.Layer):
    """Its config says nothing of LoRA."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_inference_takes_up_lora_that_is_enabled_later(dtype):
    model, rows = toy_reader(Subclassed(), dtype=dtype), np.ones([1, 2, 3], "float32")

    def states():
        def make(copy):
            return tf.function(lambda: copy.encoder(rows), autograph=False)

        return model.inference.traced("states", make)()

    states()
    model.encoder.dense.enable_lora(2, lora_alpha=6)
    randomize(model)
    np.testing.assert_allclose(states(), model.encoder.dense(rows), atol=1e-5)


def test_a_layer_that_is_not_registered_opens_with_custom_objects(tmp_path):
    model, path = toy_reader(Subclassed()), tmp_path / "model.keras"
    model.encoder.dense.enable_lora(2)
    randomize(model).save(path)
    opened = keras.saving.load_model(path, custom_objects={"Subclassed": Subclassed})
    np.testing.assert_allclose(opened.encoder.dense.kernel, model.encoder.dense.kernel, atol=1e-6)
