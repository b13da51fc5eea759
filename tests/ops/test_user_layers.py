"""What a checkpoint recognises a user's layers by."""

import keras
import pytest
from keras import layers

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
