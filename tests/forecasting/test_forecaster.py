"""`Forecaster`: its identities, what it learns, and the data that it has to bear."""

import subprocess
import sys
from unittest.mock import Mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from toy_series import CONTEXT, HORIZON, first_batch, toy_forecaster, toy_frame

import ss_keras
from ss_keras import Checkpoint, Forecaster, InputError, RunLength, ScheduledSampling, plots
from ss_keras.ops import scan

VALID = toy_frame(60, seed=1)
DEVIATION = toy_frame()[["load", "sales"]].std(ddof=0).to_numpy()
WAVE = np.sin(np.arange(80.0))


@keras.saving.register_keras_serializable("tests")
def largest_error(truth, forecast):
    return keras.ops.max(abs(truth - forecast), -1)


@pytest.fixture(scope="module")
def trained():
    model = toy_forecaster()
    model.compile(metrics=["mae", keras.metrics.RootMeanSquaredError(), largest_error])
    model.fit(
        model.make_dataset(toy_frame(), batch_size=16),
        callbacks=[ScheduledSampling(), RunLength(steps=350)],
        verbose=0,
    )
    model.logs = model.history.history
    return model


def test_it_learns_a_wave_on_a_huge_offset_and_an_input_that_is_known_ahead(trained):
    found = trained.forecast(VALID[:30], VALID)
    truth = VALID[["load", "sales"]][30 : 30 + HORIZON]
    assert found.index.equals(truth.index)
    assert (((found - truth) / DEVIATION) ** 2).mean().max() < 0.1


def test_the_callback_takes_the_schedule_for_a_forecaster(trained):
    assert trained.logs["teacher_forcing_probability"][-1] == pytest.approx(0.5, abs=0.02)
    assert np.mean(trained.logs["sampled_share"]) == pytest.approx(0.25, abs=0.03)


def test_evaluate_predict_and_forecast_run_free_and_leave_gaps_out(trained):
    trained.sampling_flags.teacher_forcing_probability.assign(1.0)
    x, y = first_batch(trained, VALID, size=100)
    forecast = trained.forecast(x["history"], x["future_inputs"])
    dataset = trained.make_dataset(VALID, batch_size=8)
    assert np.isnan(y).any()
    loss, mae = np.nanmean(((forecast - y) / DEVIATION) ** 2), np.nanmean(abs(forecast - y))
    expected = loss, mae, np.nanmean((forecast - y) ** 2) ** 0.5, mae
    np.testing.assert_allclose(trained.evaluate(dataset, verbose=0), expected, rtol=1e-4)
    own = tf.data.Dataset.from_tensors(({**x, "truth": y}, y))
    for found in (trained.predict(dataset), trained.predict(own, verbose=0), trained(x)):
        np.testing.assert_allclose(found, forecast, atol=1e-4, rtol=0)


def test_changing_the_future_changes_no_forecast(trained):
    changed = VALID.copy()
    changed.iloc[CONTEXT:, 1:] = 7
    before, after = (trained.predict(trained.make_dataset(x)) for x in (VALID, changed))
    np.testing.assert_array_equal(before[0], after[0])
    assert (before[1] != after[1]).all()


def test_epsilon_0_trains_on_the_forecast_but_not_on_what_is_held_back():
    series = WAVE + np.random.default_rng(0).normal(0, 0.3, 80)
    model = Forecaster.from_series(series, CONTEXT, HORIZON, units=5, window_scaling="none")
    model.compile(keras.optimizers.SGD(0.0), run_eagerly=True)
    x, y = first_batch(model, series, size=100)
    model.sampling_flags.teacher_forcing_probability.assign(0.0)
    assert 0.05 < x["held_back"].mean() < 0.25
    squares = np.ma.masked_array((model.forecast(x["history"]) - y)[..., 0] ** 2, x["held_back"])
    expected = np.ma.average(np.sqrt(squares.mean(1)), weights=squares.count(1)) / series.std()
    spoiled = y + 3 * x["held_back"][..., None]
    np.testing.assert_allclose(model.train_step((x, spoiled))["loss"], expected, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{"values_per_step": 3}, {"values_per_step": 4, "mix_channels": True, "cell_type": "lstm"}],
)
def test_the_fast_gradient_is_right_and_no_step_sees_its_own_target(options, monkeypatch):
    model = toy_forecaster(dropout=0.2, **options)
    model.compile()
    x, y = first_batch(model)
    batch, key = model.step.objective.read((x, y), True), tf.constant(1, tf.uint32)
    # Eagerly, the loop is a plain one.
    plain = model.step.gradients(batch, key)
    monkeypatch.setattr(scan, "_scan_with_gradient", spy := Mock(wraps=scan._scan_with_gradient))
    ours = tf.function(model.step.gradients, autograph=False)(batch, key)
    spy.assert_called_once()
    for expected, found in zip(plain[1], ours[1], strict=True):
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    size = options["values_per_step"]
    before, after = (model.network.unroll({**batch.x, "truth": y + n}).numpy() for n in (0, 1))
    assert (before != after).any((0, 2)).tolist() == [step >= size for step in range(HORIZON)]


def test_targets_depend_on_each_other_only_if_they_are_mixed():
    series = np.stack([WAVE, WAVE**2], 1)
    for is_mixed in (False, True):
        model = Forecaster.from_series(series, 5, 4, mix_channels=is_mixed, values_per_step=2)
        before, after = (model(series[None, :5] * [1, n]).numpy()[0, :, 0] for n in (1, -1))
        assert (before != after).tolist() == [is_mixed] * 4


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, -1e10)])
def test_units_change_nothing(scale, offset):
    usual, other = (
        Forecaster.from_series(x, 5, 3)(x[None, :5, None]).numpy()
        for x in (WAVE, WAVE * scale + offset)
    )
    np.testing.assert_allclose((other - offset) / scale, usual, atol=1e-4)


def test_series_of_unlike_sizes_are_all_learned_and_a_constant_channel_stays():
    series = [
        np.stack([size * (3 + np.sin(np.arange(length))), np.full(length, 0.1)], 1)
        for size, length in ((1e-3, 70), (1e4, 50))
    ]
    model = Forecaster.from_series(series, CONTEXT, HORIZON, units=12)
    model.compile(loss="mae", jit_compile=False)
    dataset = model.make_dataset(series, batch_size=16)
    model.fit(dataset, callbacks=[ScheduledSampling(), RunLength(steps=150)], verbose=0)
    found = model.forecast([x[:-HORIZON] for x in series])
    np.testing.assert_allclose(found, [x[-HORIZON:] for x in series], rtol=0.1)
    np.testing.assert_allclose(found[:, :, 1], 0.1, rtol=1e-12)


def test_dropout_is_on_in_a_training_call():
    model, history = Forecaster.from_series(WAVE, 5, 3, dropout=0.5), WAVE[None, :5, None]
    found = [model(history, training=x).numpy().tobytes() for x in (True, True, False, False)]
    assert len(set(found)) == 3


def test_a_target_without_history_gets_no_forecast(trained):
    found = trained.forecast(VALID[:30].assign(load=np.nan), VALID)
    assert found.isna().mean().tolist() == [1, 0]
    with pytest.raises(InputError, match="no known target in the last 6 steps"):
        trained.forecast(VALID[:30].assign(load=np.nan, sales=np.nan), VALID)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_weights_are_refused_for_columns_in_other_places(name, tmp_path):
    model, frame, path = toy_forecaster(seed=1), toy_frame(), tmp_path / name
    (model.save if name == "model.keras" else model.save_weights)(path)
    for other in (
        toy_forecaster(frame[frame.columns[::-1]]),
        toy_forecaster(targets=["sales", "load"]),
    ):
        with pytest.raises(InputError, match="same order"):
            other.load_weights(path)
    renamed = toy_forecaster(frame.rename(columns={"load": "demand"}))
    renamed.load_weights(path)
    np.testing.assert_equal(renamed.get_weights(), model.get_weights())


def test_a_forecast_has_the_form_of_its_history():
    model = Forecaster.from_series(WAVE, 5, 3)
    expected = model.forecast(WAVE[None, -5:, None])
    for history, shape in (
        (WAVE, (3,)),
        (WAVE.tolist(), (3,)),
        (WAVE[:, None], (3, 1)),
        (tf.constant(WAVE[None, :, None]), (1, 3, 1)),
        ([WAVE[-7:]], (1, 3, 1)),
        (pd.DataFrame({"x": WAVE}), (3, 1)),
    ):
        np.testing.assert_array_equal(model.predict(history), expected.reshape(shape), strict=True)
    assert list(model.forecast([pd.Series(WAVE)])[0].index) == [80, 81, 82]
    assert model.forecast(np.zeros((0, 5, 1))).shape == (0, 3, 1)


def test_mistakes_are_named(trained):
    model = Forecaster.from_series(WAVE, 5, 3)
    model.compile()
    for mistake, message in (
        (lambda: model.forecast([[1.0]] * 9), "make a list of rows into an array"),
        (lambda: model.forecast(WAVE, quantiles=0.9), "no intervals.*calibrate"),
        (lambda: model.forecast(WAVE, quantiles=80), "`quantiles` must be"),
        (lambda: Forecaster.from_series(WAVE, 5, 3, calendar=["day"]), "have dates"),
        (lambda: ss_keras.backtest(WAVE, model), "must be a Forecaster"),
        (lambda: model.forecast(np.ones((2, 5))), "Wrong shape"),
        (lambda: model.forecast(np.full((2, 5, 1), np.inf)), "infinite"),
        (lambda: model.forecast(WAVE, WAVE), "made without `future_inputs`"),
        (lambda: model(np.ones((2, 4, 1))), r"`history` must be \[batch, 5, 1\]"),
        (lambda: model.fit(WAVE), "make_dataset"),
        (lambda: model.evaluate(VALID), "make_dataset"),
        (lambda: model.evaluate({"history": np.ones((1, 2, 1))}, np.ones((1, 2, 1))), "Dataset"),
        (lambda: model.make_dataset(WAVE, stride=0), "stride"),
        (lambda: trained.forecast(VALID.drop(columns="load"), VALID), "no column 'load'"),
        (lambda: Forecaster.from_series(WAVE, 5, 0), "horizon"),
        (lambda: Forecaster.from_series(WAVE, 5, 3, unit=4), "Did you mean 'units'"),
        (lambda: Forecaster(WAVE), "from_series"),
        (lambda: plots.forecast(model, WAVE, start=0), "`start` .* at least 1"),
    ):
        with pytest.raises(InputError, match=message):
            mistake()


def test_a_saved_model_keeps_its_columns_its_scale_and_its_optimizer(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    shuffled = VALID[VALID.columns[::-1]]
    pd.testing.assert_frame_equal(
        opened.forecast(shuffled[:30], VALID), trained.forecast(VALID[:30], VALID)
    )
    assert opened.columns == trained.columns
    assert int(opened.optimizer.iterations) == 350


def test_a_checkpoint_knows_its_series_and_its_columns(tmp_path):
    def fit(series, **options):
        model = toy_forecaster(**options)
        model.compile(run_eagerly=True)
        model.fit(model.make_dataset(series), epochs=1, callbacks=[Checkpoint(tmp_path)], verbose=0)

    fit(toy_frame(18))
    with pytest.raises(InputError, match="the training data was 9 windows"):
        fit(toy_frame(18, seed=1))
    with pytest.raises(InputError, match="columns was"):
        fit(toy_frame(18), past_inputs="price", future_inputs="weather")


def test_diagnose_and_the_pictures(trained):
    results = ss_keras.diagnose(trained, VALID)
    _, y = first_batch(trained, VALID, size=100)
    forecasts = trained.predict(trained.make_dataset(VALID))
    by_step = {key: [row[key] for row in results["by_step"]] for key in results["by_step"][0]}
    expected = np.nanmean(((forecasts - y) / DEVIATION) ** 2, (0, 2))
    np.testing.assert_allclose(by_step["free_running"], expected, rtol=1e-4)
    is_same = np.isclose(by_step["teacher_forced"], by_step["free_running"])
    assert is_same.tolist() == [True, False, False, False]
    assert results["last_value"] > 1
    assert list(plots.diagnosis(results).axes[0].lines[1].get_ydata()) == by_step["free_running"]
    axes = plots.forecast(trained, VALID, targets="sales").axes[0]
    truth, forecast, _ = axes.lines
    interval = trained.forecast(VALID[:-HORIZON], VALID, quantiles=0.9)["sales_q0.9"]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(interval.max())
    np.testing.assert_array_equal(truth.get_ydata(), VALID.sales[-CONTEXT - HORIZON :])
    np.testing.assert_allclose(forecast.get_ydata(), forecasts[-1, :, 1], rtol=1e-5)


def test_diagnose_traces_once_though_its_batches_differ_in_size(trained, monkeypatch):
    network, traces = type(trained.network), []
    unroll = network.unroll
    monkeypatch.setattr(network, "unroll", lambda *given: traces.append(1) or unroll(*given))
    assert ss_keras.diagnose(trained, toy_frame(700), max_pairs=601)["windows"] == 601
    assert len(traces) == 2  # teacher-forced and free-running


def fit_under(strategy):
    with strategy.scope():
        model = toy_forecaster()
        # SGD shows a wrong scale of the gradient, which Adam would hide.
        model.compile(keras.optimizers.SGD(0.1), metrics=["mae"])
    train = model.make_dataset([toy_frame(30), toy_frame(20)], batch_size=9)
    valid = model.make_dataset(VALID, batch_size=25, shuffle=False)  # The last has one window.
    free = ScheduledSampling(ss_keras.schedules.Constant(0.0))
    logs = model.fit(train, validation_data=valid, epochs=2, callbacks=[free], verbose=0).history
    return model, [*logs["loss"], *logs["val_loss"], *model.forecast(VALID[:30], VALID).sales]


@pytest.mark.slow
def test_two_replicas_agree_with_one(tmp_path):
    program = f"""
import sys, numpy as np, tensorflow as tf
sys.path[:0] = {sys.path!r}
devices = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
import runpy, ss_keras
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
model, found = runpy.run_path({__file__!r})["fit_under"](strategy)
ss_keras.publish(model, "export")
np.save("found.npy", found)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    _, expected = fit_under(tf.distribute.get_strategy())
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, rtol=1e-4)
