"""What `TwoPass` refuses: ids that XLA would train on, other layers, and an export."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from conformance import assert_a_checkpoint_knows_the_layers, assert_refused, spoiled
from keras import layers
from toy_transformer import LOSS, SIZE, TARGET, Bigram, X, bigram, transformer

from ss_keras import InputError, TwoPass, publish

Loss = keras.losses.SparseCategoricalCrossentropy


def test_two_passes_refuse_them_before_even_the_batch_statistics_change():
    trainer = TwoPass(transformer(extras=True))
    trainer.compile("sgd", Loss(from_logits=True, ignore_class=-100))
    for value in (SIZE, -1):
        assert_refused(trainer, X, spoiled(TARGET, value), f"id {value} among its targets.* 0 to 6")
        for name, ids in X.items():
            x = {**X, name: spoiled(ids, value)}
            assert_refused(trainer, x, TARGET, f"id {value} for the layer embedding")
    assert np.isfinite(trainer.train_on_batch(X, spoiled(TARGET, -100)))


def test_a_loss_of_your_own_may_leave_a_target_out():
    def loss(y, logits):
        return LOSS.call(tf.where(y == -100, 0.0, y), logits)

    trainer = TwoPass(bigram())
    trainer.compile("sgd", loss)
    assert np.isfinite(trainer.train_on_batch(X, spoiled(TARGET, -100)))
    assert_refused(trainer, X, spoiled(TARGET, -99), "id -99 among")


def test_ids_that_the_model_makes_are_checked_and_may_count_from_the_end():
    class Placed(Bigram):
        def __init__(self):
            super().__init__()
            self.places = layers.Embedding(3, SIZE, name="places")

        def call(self, inputs):
            return super().call(inputs) + self.places(-tf.range(inputs["decoder_input"].shape[1]))

    trainer = TwoPass(Placed())
    trainer.compile("sgd", LOSS)
    trainer.fit({"decoder_input": X["decoder_input"][:, :4]}, TARGET[:, :4], verbose=0)
    with pytest.raises(InputError, match="id -4 for the layer places"):
        trainer.fit(X, TARGET, verbose=0)


def test_a_checkpoint_knows_the_users_layers(tmp_path):
    assert_a_checkpoint_knows_the_layers(TwoPass, tmp_path)


def test_a_two_pass_model_is_told_what_to_export(tmp_path):
    ids = keras.Input([None], dtype="int32", name="decoder_input")
    wrapped = keras.Model({"decoder_input": ids}, keras.layers.Embedding(5, 5)(ids))
    with pytest.raises(InputError, match="export the model that it wraps"):
        publish(TwoPass(wrapped, "decoder_input"), tmp_path)
