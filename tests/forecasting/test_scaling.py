"""A window's forecast follows its own size, whatever else the data holds."""

import numpy as np
import pytest
import tensorflow as tf

from ss_keras import Forecaster, RunLength, ScheduledSampling

CONTEXT, HORIZON = 24, 6
STEPS = np.arange(900)
WAVE = 50 + 5 * np.sin(STEPS * np.pi / 6) + np.random.default_rng(0).normal(0, 0.3, 900)
PRICE = np.random.default_rng(1).normal(3, 1, 900)


def untrained(series, **options):
    return Forecaster.from_series(series, CONTEXT, HORIZON, units=8, values_per_step=6, **options)


def changed(values, where, value):
    values = values.copy()
    values[where] = value
    return values


def called(model, history):
    return model(history[None, -CONTEXT:, None]).numpy()[0, :, 0]


def test_a_small_series_is_forecast_on_its_own_scale():
    closed = changed(np.tile(WAVE * 100, 2), STEPS[:400][STEPS[:400] % 100 < 50], 0)
    for training in (WAVE * 100, [WAVE * 100, WAVE * 7000], closed):
        model = untrained(training)
        small, smaller = (called(model, WAVE * size) / size for size in (1e-2, 1e-8))
        assert abs(small - 50).max() < 15
        np.testing.assert_allclose(smaller, small, rtol=1e-3)
        assert called(model, np.full(CONTEXT, 3.0)).tolist() == [3] * HORIZON


@pytest.mark.parametrize("spike", [9999, -1e12])
def test_an_outlier_in_a_history_is_a_gap(spike):
    model = untrained(WAVE)
    for where in (-1, -9, [-3, -4]):
        found, gap = (called(model, changed(WAVE, where, x)) for x in (spike, np.nan))
        np.testing.assert_array_equal(found, gap)


def test_a_new_level_and_a_regular_spike_are_no_outliers():
    moved = tf.constant(changed(WAVE, slice(-3, None), 5000)[None, -120:, None])
    assert (
        untrained(WAVE).network.scaling.of_windows(moved, [0], "standardize").context.numpy().max()
        == 5000
    )
    spiky = changed(WAVE, slice(None, None, CONTEXT), 900)
    scale = untrained(spiky).network.scaling.of_windows(
        tf.constant(spiky[None, :CONTEXT, None]), [0], "standardize"
    )
    assert scale.context.numpy().max() == 900
    assert scale.unit.numpy().item() == pytest.approx(spiky[:CONTEXT].std())


@pytest.mark.parametrize("where", [[40], [40, 300, 301, 650], slice(150)], ids=str)
def test_an_input_keeps_its_scale_beside_spikes_and_an_early_level(where):
    series = np.stack([WAVE, PRICE], 1)
    clean, spoiled = (
        untrained(x, future_inputs=1) for x in (series, changed(series, (where, 1), 1e6))
    )
    x = {"history": series[None, -30:-6], "future_inputs": series[None, -6:, 1:]}
    np.testing.assert_allclose(spoiled(x), clean(x), atol=0.2)
    spiked, usual = (
        {**x, "future_inputs": changed(x["future_inputs"], (0, 2), n)} for n in (9999, 3)
    )
    np.testing.assert_allclose(clean(spiked), clean(usual), atol=0.5)


def fitted(series, **options):
    model = untrained(series, **options)
    model.compile()
    callbacks = [ScheduledSampling(), RunLength(steps=300)]
    model.fit(model.make_dataset(series), callbacks=callbacks, verbose=0)
    return model


def test_outliers_and_an_early_level_in_training_do_no_harm():
    series = changed(changed(WAVE, [300, 500], 999_999), slice(100), WAVE[:100] + 1e4)
    found = fitted(series).forecast([WAVE[:end] for end in range(800, 812)])[:, :, 0]
    assert abs(found - [WAVE[end : end + HORIZON] for end in range(800, 812)]).mean() < 0.6


@pytest.mark.slow
def test_a_jump_that_often_follows_a_flat_context_is_learned():
    is_on = STEPS % 60 >= 45
    series = np.stack([is_on * WAVE, is_on], 1)
    found = fitted(series, future_inputs=1).forecast(series[:43], series[43:49, 1:])
    np.testing.assert_allclose(found[:, 0], series[43:49, 0], atol=15)
