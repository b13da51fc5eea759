"""Ids that are out of range, which XLA would train on."""

import keras
import numpy as np
import pytest
import token_batch
from conformance import assert_refused, spoiled

Loss = keras.losses.SparseCategoricalCrossentropy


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
