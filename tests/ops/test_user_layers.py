"""What a checkpoint recognises a user's layers by."""

import keras
import pytest
from keras import layers
from toy_features import toy_reader
from toy_transformer import LOSS

from ss_keras import TwoPass
from ss_keras.ops import user_layers


def network(stride=1, pool=2, penalty=0.1, factor=2, skip=True, function=lambda x: x[:, 0:]):
    given = keras.Input((None, 2))
    first = layers.Conv1D(2, 1, stride, kernel_regularizer=keras.regularizers.L2(penalty))(given)
    second = keras.Sequential([layers.Dense(2), layers.Lambda(function)])(first)
    x = layers.Add()([first if skip else second, second]) * factor
    return keras.Model(given, layers.MaxPooling1D(pool)(x))


@pytest.mark.parametrize(
    "change",
    [
        {"stride": 2},
        {"pool": 3},
        {"penalty": 0.2},
        {"factor": 3},
        {"skip": False},
        {"function": lambda x: x[:, 1:]},
    ],
)
def test_a_change_that_keeps_the_weights_shapes_is_noticed(change):
    first, again, changed = (user_layers.structure(network(**x)) for x in ({}, {}, change))
    assert first == again != changed


def test_both_models_hand_it_to_the_checkpoint_and_keep_it_in_a_file(tmp_path):
    def identity(model):
        model.compile(loss=LOSS)
        return {**model.identity(), "feed": None}

    for wrap in (toy_reader, TwoPass):
        pooled = ([keras.Input((None, 3)), layers.MaxPooling1D(n)] for n in (2, 3))
        model, other = (wrap(keras.Sequential([*x, layers.Dense(2)])) for x in pooled)
        model.save(tmp_path / "model.keras")
        opened = keras.saving.load_model(tmp_path / "model.keras")
        assert identity(opened) == identity(model) != identity(other)
