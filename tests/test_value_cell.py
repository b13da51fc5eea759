"""The cell for real values, in a stock RNN layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from toy import randomize

from ss_keras import InputError, SamplingFlags, ScheduledSampling, ScheduledSamplingValueCell
from ss_keras.schedules import Constant

VALUES, KNOWN = np.split(np.random.default_rng(0).normal(size=(3, 5, 3)).astype("f"), [2], -1)
NONE, OWN = np.zeros((3, 5), "int32"), np.tile(np.int32([0, 1, 1, 1, 1]), (3, 1))
layers = keras.layers
CELLS = {
    "gru": lambda: layers.GRUCell(4),
    "lstm": lambda: layers.LSTMCell(4),
    "stack": lambda: layers.StackedRNNCells([layers.LSTMCell(3), layers.SimpleRNNCell(4)]),
}


def built(kind="gru"):
    cell = ScheduledSamplingValueCell(CELLS[kind](), value_dim=2)
    rnn = layers.RNN(cell, return_sequences=True)
    rnn.build((None, None, 4))
    randomize(rnn)
    return cell, lambda values, flags, **kwargs: rnn(cell.join(values, flags, KNOWN), **kwargs)


@pytest.mark.parametrize("kind", CELLS)
def test_with_no_flag_it_is_a_plain_rnn(kind):
    cell, run = built(kind)
    outputs = layers.RNN(cell.cell, return_sequences=True)(np.concatenate([VALUES, KNOWN], -1))
    expected = outputs @ cell.output_kernel + cell.output_bias
    np.testing.assert_allclose(run(VALUES, NONE), expected, atol=1e-5)


def test_a_flag_or_a_missing_value_feeds_the_previous_prediction():
    _, run = built()
    flags = np.int32([[0, 1, 1, 1, 1], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0]])
    predictions, is_own = run(VALUES, flags).numpy(), flags[:, :, None] == 1
    fed = np.where(is_own, np.roll(predictions, 1, 1), VALUES)
    np.testing.assert_allclose(run(fed, NONE), predictions, atol=1e-6)
    np.testing.assert_array_equal(run(np.where(is_own, np.nan, VALUES), NONE), predictions)
    assert not np.allclose(run(VALUES, NONE), predictions)


def test_the_gradient_passes_through_the_fed_prediction():
    cell, run = built()
    values = np.where(OWN[:, :, None], np.nan, VALUES)
    with tf.GradientTape() as tape:
        last = tf.reduce_sum(run(values, OWN)[:, -1])
    found = tape.gradient(last, cell.output_bias).numpy()[0]
    cell.output_bias.assign_add([1e-3, 0])
    assert found == pytest.approx((np.sum(run(values, OWN)[:, -1]) - float(last)) / 1e-3, abs=0.01)
    assert abs(found - 3) > 0.05  # The last step's own use of the bias gives 3.


def test_it_goes_on_from_an_encoders_state():
    cell, run = built("lstm")
    first = [tf.ones([3, 4]), tf.ones([3, 4])]
    inputs = np.concatenate([VALUES, KNOWN], -1)
    expected = layers.RNN(cell.cell)(inputs, initial_state=first) @ cell.output_kernel
    found = run(VALUES, NONE, initial_state=cell.start_state(first))[:, -1]
    np.testing.assert_allclose(found, expected + cell.output_bias, atol=1e-5)


def test_a_functional_model_trains_with_the_callback_under_xla_and_is_saved(tmp_path):
    values = keras.Input((5, 2))
    cell, flags = ScheduledSamplingValueCell(layers.GRUCell(4, dropout=0.1), 2), SamplingFlags()
    outputs = layers.RNN(cell, return_sequences=True)(cell.join(values, flags(values)))
    model = keras.Model(values, outputs)
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    callbacks = [ScheduledSampling(Constant(0.0))]
    logs = model.fit(VALUES, VALUES * 0 + 1, epochs=8, callbacks=callbacks, verbose=0).history
    assert logs["sampled_share"][-1] == 1
    assert logs["loss"][-1] < logs["loss"][0] / 2
    model.save(tmp_path / "own.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "own.keras")(VALUES), model(VALUES)
    )


def test_mistakes_are_named():
    cell = ScheduledSamplingValueCell(layers.GRUCell(4), 2)
    for mistake, message in (
        (lambda: ScheduledSamplingValueCell(layers.GRU(4), 2), "must be an RNN cell"),
        (lambda: ScheduledSamplingValueCell(layers.GRUCell(4), 0), "value_dim"),
        (lambda: layers.RNN(cell)(VALUES), "1 flag"),
        (lambda: cell.join(VALUES[:, :, 0], NONE), r"values \[batch, time, 2\]"),
    ):
        with pytest.raises(InputError, match=message):
            mistake()


def test_a_model_that_holds_the_cell_gets_the_schedule_for_values():
    previous = keras.Input((None, 1))
    cell = ScheduledSamplingValueCell(keras.layers.SimpleRNNCell(2), 1)
    inputs = cell.join(previous, SamplingFlags()(previous))
    model = keras.Model(previous, keras.layers.RNN(cell, return_sequences=True)(inputs))
    model.compile("sgd", "mse", run_eagerly=True)
    x, callbacks = np.full((2, 3, 1), 0.5), [ScheduledSampling()]
    history = model.fit(x, x, epochs=3, callbacks=callbacks, verbose=0).history
    assert history["teacher_forcing_probability"][::2] == [0.5, 0]


class Subclassed(keras.Model):
    def __init__(self, cell):
        super().__init__()
        self.flags, self.rnn = SamplingFlags(), layers.RNN(cell, return_sequences=True)

    def call(self, values, training=False):
        return self.rnn(self.rnn.cell.join(values, self.flags(values[:, :, 0])))


@pytest.mark.parametrize("kind", ["features", "one series", "subclassed"])
def test_validation_runs_free_and_a_prefix_before_nan_is_fed(kind):
    cell, previous = ScheduledSamplingValueCell(layers.GRUCell(4), 2), keras.Input((5, 2))
    if kind == "subclassed":
        model = Subclassed(cell)
        model(VALUES)
    else:
        flags = SamplingFlags()(previous if kind == "features" else previous[:, :, 0])
        rnn = layers.RNN(cell, return_sequences=True)
        model = keras.Model(previous, rnn(cell.join(previous, flags)))
    randomize(model).compile(loss="mse", run_eagerly=kind != "features")
    free, forced = (
        layers.RNN(cell, return_sequences=True)(cell.join(VALUES, flags)) for flags in (OWN, NONE)
    )
    loss = model.evaluate(VALUES, VALUES, verbose=0)
    assert loss == pytest.approx(np.mean((free - VALUES) ** 2), rel=1e-5)
    prefix = np.where(np.arange(5)[:, None] < 3, VALUES, np.nan)
    np.testing.assert_allclose(model(prefix)[:, :3], forced[:, :3], atol=1e-6)


def test_the_zeros_of_an_integer_series_are_sampled():
    counts, layer = keras.Input((3,), dtype="int32"), SamplingFlags(0.0)
    ScheduledSamplingValueCell(layers.GRUCell(4), 1).join(counts[:, :, None], layer(counts))
    assert layer(np.array([[4, 0, 0]]), training=True).numpy().tolist() == [[0, 1, 1]]
