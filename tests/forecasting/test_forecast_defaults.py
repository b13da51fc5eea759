"""What a forecaster does with nothing given but its columns, its context and its horizon."""

import keras
import numpy as np
import pandas as pd
import pytest
from toy_server import served

import ss_keras
from ss_keras import Forecaster, InputError, RunLength, ScheduledSampling

CONTEXT, HORIZON, SEASON = 21, 7, 7


def shops():
    """Weekly patterns of many sizes. Some series are shorter than the context."""
    random, parts = np.random.default_rng(0), []
    for number, length in enumerate([*[150] * 36, 40, 30, 29]):
        pattern = np.resize(random.uniform(0.5, 1.5, SEASON), length)
        sales = 10 ** random.uniform(0, 4) * (pattern + random.normal(0, 0.1, length))
        parts.append(pd.DataFrame({"shop": f"s{number}", "day": range(length), "sales": sales}))
    return pd.concat(parts, ignore_index=True)


TABLE = shops()
TRAIN = TABLE.groupby("shop").head(-2 * HORIZON)


@pytest.fixture(scope="module")
def model():
    model = Forecaster.from_series(
        TRAIN, CONTEXT, HORIZON, id_column="shop", time_column="day", units=8
    )
    model.compile()
    model.fit(model.make_dataset(TRAIN), callbacks=[ScheduledSampling()], verbose=0)
    return model


def test_the_season_and_the_length_of_training_are_chosen(model):
    assert (model.options.season, model.options.calendar) == (SEASON, [])
    assert 300 <= int(model.optimizer.iterations) <= 3000
    noise = np.random.default_rng(0).normal(size=500)
    for series in (noise, noise.cumsum()):
        assert Forecaster.from_series(series, 48, 12).options.season == 1


def test_a_table_gives_a_table_with_its_ids(model):
    by_day = TRAIN.sort_values("day", kind="stable")
    found = model.forecast(by_day, quantiles=(0.1, 0.9))
    assert list(found) == ["shop", "day", "sales", "sales_q0.1", "sales_q0.9"]
    truth = TABLE.drop(TRAIN.index).groupby("shop").head(HORIZON)
    assert found[["shop", "day"]].to_numpy().tolist() == truth[["shop", "day"]].to_numpy().tolist()
    assert ((found["sales_q0.1"] < found.sales) & (found.sales < found["sales_q0.9"])).all()
    short = TRAIN[TRAIN.shop == "s38"].sales.to_numpy()
    np.testing.assert_allclose(model.forecast(short), found.sales[-HORIZON:], rtol=1e-4)
    np.testing.assert_allclose(found.sales[-HORIZON:], truth.sales[-HORIZON:], rtol=0.5)
    indexed = model.forecast(by_day.set_index(["shop", "day"]))
    pd.testing.assert_frame_equal(indexed, found.iloc[:, :3])


def test_a_mistake_names_its_series(model):
    for table, message in (
        (pd.concat([TRAIN, TRAIN[-1:]]), "repeated in the history of 's38'"),
        (TRAIN.assign(sales=TRAIN.sales.mask(TRAIN.shop == "s3")), "history of 's3'"),
        (TRAIN.assign(shop=TRAIN.shop.mask(TRAIN.day == 3)), "needs a value in 'shop'"),
    ):
        with pytest.raises(InputError, match=message):
            model.forecast(table)
    with pytest.raises(InputError, match="`id_column` must name"):
        Forecaster.from_series(TRAIN, CONTEXT, HORIZON, id_column="store")


def test_future_inputs_are_matched_by_their_ids():
    table = TABLE[TABLE.shop.isin(["s0", "s1"])].assign(price=lambda x: np.sqrt(x.sales))
    roles = {"id_column": "shop", "time_column": "day", "future_inputs": "price"}
    model, past = Forecaster.from_series(table, 7, 2, **roles), table[table.day < 99]
    backwards = table.sort_values(["shop", "day"], ascending=[False, True])
    pd.testing.assert_frame_equal(model.forecast(past, backwards), model.forecast(past, table))
    with pytest.raises(InputError, match=r"no rows .* of 's1'"):
        model.forecast(past, table[table.shop == "s0"])


def test_a_backtest_scores_only_what_follows_the_training_part(model, tmp_path):
    model.save(tmp_path / "model.keras")
    scores = ss_keras.backtest(keras.saving.load_model(tmp_path / "model.keras"), TABLE)
    histories = (TRAIN, TABLE.groupby("shop").head(-HORIZON))
    found = pd.concat([model.forecast(x, quantiles=(0.1, 0.9)) for x in histories])
    table = TABLE.assign(naive=TABLE.groupby("shop").sales.shift(SEASON))
    rows = table.merge(found.rename(columns={"sales": "model"}))
    units = TRAIN.groupby("shop").sales.agg(lambda x: x.diff(SEASON).abs().mean())
    for name, column in (("model", rows.model), ("seasonal naive", rows.naive)):
        errors = abs(column - rows.sales)
        mase = (errors.groupby(rows.shop).mean() / units).mean()
        expected = [mase, np.mean(200 * errors / (column + rows.sales)), 78]
        np.testing.assert_allclose(scores.loc[name, ["MASE", "sMAPE", "windows"]], expected, 1e-4)
    coverage = rows.sales.between(rows["sales_q0.1"], rows["sales_q0.9"]).mean()
    assert scores.coverage.model == pytest.approx(coverage)
    assert 0.72 < coverage < 0.88
    assert scores.MASE.model < 0.9 * scores.MASE["seasonal naive"]


def test_a_backtest_of_the_training_series_scores_what_was_held_back(model):
    batches = model.make_dataset(TRAIN, shuffle=False)
    scores = ss_keras.backtest(model, TRAIN)
    assert scores.windows.model == sum(x["held_back"].numpy()[:, 0].sum() for x, _ in batches)
    with pytest.raises(InputError, match="beyond those that the model was trained on"):
        ss_keras.backtest(model, TRAIN[TRAIN.shop == "s1"])


def test_a_backtest_says_when_a_series_was_too_short_to_hold_steps_back():
    series = np.sin(np.arange(30.0))
    model = ss_keras.Forecaster.from_series(series, context=12, horizon=8)
    model.compile(jit_compile=False)
    model.fit(model.make_dataset(series), epochs=1, verbose=0)
    with pytest.raises(InputError, match="too short for `fit` to hold steps back"):
        ss_keras.backtest(model, series)


@pytest.mark.parametrize("length", [1, 2, 4])
def test_the_interval_after_a_few_values_is_wide_enough(model, length):
    starts = TABLE.groupby("shop").head(length)
    rows = TABLE.merge(model.forecast(starts, quantiles=(0.1, 0.9)).drop(columns="sales"))
    assert rows.sales.between(rows["sales_q0.1"], rows["sales_q0.9"]).mean() > 0.72
    assert (rows["sales_q0.9"] / rows.sales).median() < 3


def test_a_backtest_knows_the_series_of_an_earlier_fit_and_mistakes_no_other_for_one():
    series, other, unseen = np.random.default_rng(0).poisson(2, (3, 40)).astype(float)
    model = Forecaster.from_series(series[:32], 4, 2, units=2)
    model.compile(run_eagerly=True)
    for parts in ([series[:32], np.zeros(2)], other):
        model.fit(model.make_dataset(parts), epochs=1, verbose=0)
    assert ss_keras.backtest(model, series).windows.model == 4
    unseen[:2] = 0
    scores = ss_keras.backtest(model, unseen)
    assert scores.windows.model == 18
    assert scores.MASE.between(0.3, 3).all()


def test_a_series_of_few_windows_is_calibrated_on_its_first_context():
    series = np.resize([5.0, 9, 7, 3], 34) + np.random.default_rng(0).normal(0, 0.3, 34)
    model = Forecaster.from_series(series[:30], 20, 4, units=2)
    model.compile(run_eagerly=True)
    model.fit(model.make_dataset(series[:30]), epochs=1, verbose=0)
    _, low, high = model.forecast(series[:30], quantiles=(0.05, 0.95)).T
    assert ((low < series[30:]) & (series[30:] < high) & (high - low < 6)).all()


@pytest.mark.slow
def test_sparse_demand_is_forecast_near_its_mean_and_never_below_zero():
    random = np.random.default_rng(7)
    demand = (random.random(2400) < 0.15) * random.integers(1, 9, 2400)
    model = Forecaster.from_series(demand[:800], 20, 10)
    model.compile()
    callbacks = [ScheduledSampling(), RunLength(steps=800)]
    model.fit(model.make_dataset(demand[:800]), callbacks=callbacks, verbose=0)
    windows = np.lib.stride_tricks.sliding_window_view(demand[800:], 30)[..., None]
    found, truth = model.forecast(windows[:, :20], quantiles=0.05), windows[:, 20:]
    assert found.min() == 0
    assert np.mean((found[..., 0] - truth) ** 2) < 1.08 * truth.var()
    assert model.forecast(demand[:100] - 50).max() < 0


def test_a_weekend_that_the_context_cannot_show_is_taken_from_the_calendar(tmp_path):
    times = pd.date_range("2024-01-01", periods=1500, freq="h")
    load = 20 - 8 * (times.day_of_week > 4) + np.random.default_rng(0).normal(size=1500)
    series = pd.Series(load, times, name="load")
    model = Forecaster.from_series(series[:1000], 24, 12, units=4)
    assert model.options.calendar == ["week"]
    model.calibrate(series[1000:])
    friday = series[:"2024-03-01 23:00"]
    forecast = model.forecast(friday)
    assert (forecast - model.forecast(friday.to_numpy())).mean() < -2
    server, history = served(ss_keras.publish(model, tmp_path)), friday.to_numpy()[None, :, None]
    seconds = (forecast.index - pd.Timestamp(0)).total_seconds().to_numpy()[None]
    for name in ("dated", "quantiles"):
        found = server(name, history=history, times=seconds)["forecast"]
        np.testing.assert_allclose(found[0, :, 0], forecast, rtol=1e-4)
    np.testing.assert_allclose(server(history=history)["forecast"], model.forecast(history), 1e-4)
    # The settings that were chosen come with the weights.
    model.save_weights(tmp_path / "load.weights.h5")
    other = Forecaster.from_series(series[:100], 24, 12, units=4)
    other.load_weights(tmp_path / "load.weights.h5")
    pd.testing.assert_series_equal(other.forecast(friday), forecast)
