"""Ids that are out of range, which XLA would train on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import token_batch
from keras import layers
from toy_features import toy_reader
from toy_transformer import LOSS, SIZE, TARGET, Bigram, X, bigram, transformer

from ss_keras import InputError, TwoPass

Loss = keras.losses.SparseCategoricalCrossentropy


def spoiled(ids, value):
    ids = np.array(ids)
    ids[0, 1] = value
    return ids


def assert_refused(model, x, y, message):
    before = model.get_weights()
    with pytest.raises(InputError, match=message):
        model.train_on_batch(x, y)
    np.testing.assert_equal(model.get_weights(), before)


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


@pytest.mark.parametrize(
    "options", [{"run_eagerly": True}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_a_text_model_refuses_them_in_batches_of_your_own(options):
    model, x, y = token_batch.make(), token_batch.X, token_batch.TARGET
    model.compile("sgd", **options)
    for value in (model.decoder.vocabulary_size, -100):
        assert_refused(model, x, spoiled(y, value), f"id {value} among its targets")
        for name, ids in x.items():
            assert_refused(model, {**x, name: spoiled(ids, value)}, y, f"id {value} in {name}")
    model.compile("sgd", Loss(from_logits=True, ignore_class=-100), **options)
    assert np.isfinite(model.train_on_batch(x, spoiled(y, -100)))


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
