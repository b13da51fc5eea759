"""Arrays and data frames, as they become windows and histories."""

import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from ss_keras import InputError
from ss_keras.forecasting.histories import Histories
from ss_keras.forecasting.moments import statistics
from ss_keras.forecasting.options import ForecastOptions
from ss_keras.forecasting.series import Columns
from ss_keras.forecasting.windows import Windows
from ss_keras.training.batches import as_dataset

HOURS = pd.date_range("2024-01-01", periods=20, freq="h")
FRAME = pd.DataFrame({"a": np.arange(20), "b": np.arange(20.0) * 2}, HOURS)
DAYS = pd.date_range("2024-01-25", periods=20)
DATED = FRAME.reset_index(names="date")


def columns_of(data, targets=None, past=None, future=None, time=None):
    return Columns.choose(data, targets, past, future, time)


def windows_of(data, columns, context=3, horizon=2, stride=1):
    options = ForecastOptions(context=context, horizon=horizon)
    return Windows(columns.read_all(data, "the series"), columns, options, stride)


def read(data, **roles):
    columns = columns_of(data, **roles)
    series = windows_of(data, columns).series()
    statistics(series, columns)
    return series[0]


@pytest.mark.parametrize(
    ("data", "roles"),
    [
        (FRAME, {}),
        (FRAME.to_numpy("int16"), {}),
        (FRAME.astype("Int64"), {}),
        (FRAME.astype(object), {}),
        (FRAME.to_period(), {}),
        (FRAME.set_axis(HOURS.astype(str)), {}),
        (DATED, {}),
        (DATED.astype({"date": str}), {}),
        (DATED.assign(date=DAYS.date), {}),
        (DATED.assign(date=DAYS.strftime("%d.%m.%Y")), {}),
        (DATED.assign(date=DAYS.strftime("%m/%d/%Y")), {}),
        (DATED.assign(date=DAYS.strftime("%Y%m%d").astype(int)), {"time": "date"}),
        (
            FRAME.set_axis(
                (HOURS + pd.Timedelta("89D 12h")).tz_localize("UTC").tz_convert("CET").astype(str)
            ),
            {},
        ),
        (DATED.assign(date=np.arange(20) * 0.1), {"time": "date"}),
        (DATED.assign(date=DAYS.strftime("%b %d, %Y")), {}),
        (FRAME.set_axis(DAYS.strftime("%d-%b-%Y")), {}),
        (FRAME.set_axis(pd.date_range("2023-05", periods=20, freq="MS").strftime("%b %Y")), {}),
        (FRAME.set_axis(pd.period_range("2020", periods=20, freq="Q").astype(str)), {}),
        (DATED.astype({"date": "category"}), {}),
        (DATED.convert_dtypes(dtype_backend="pyarrow"), {}),
        (DATED.assign(date=DAYS).astype({"date": "date32[pyarrow]"}), {}),
        (DATED.assign(date=DAYS - DAYS[0]).convert_dtypes(dtype_backend="pyarrow"), {}),
        (DATED.astype({"date": str}).convert_dtypes(dtype_backend="pyarrow").set_index("date"), {}),
        (DATED.assign(date=DAYS.strftime("%Y%m%d").astype(float)), {"time": "date"}),
        (FRAME.set_axis(np.arange(40, 0, -2)), {"targets": ["a", "b"]}),
        (DATED.rename(columns={"date": "row"}).assign(row=range(20)), {"targets": ["a", "b"]}),
        (FRAME.assign(note="text"), {"targets": "a", "past": ["b"]}),
    ],
)
def test_every_form_gives_the_same_values(data, roles):
    np.testing.assert_array_equal(read(data, **roles), FRAME.to_numpy("float64"), strict=True)


def test_every_kind_of_gap_becomes_nan():
    expected = FRAME[["b"]].to_numpy(copy=True)
    expected[4] = np.nan
    for data in (
        FRAME.b.drop(HOURS[4]),
        FRAME.b.astype("Float64").mask(FRAME.a == 4),
        np.ma.masked_equal(FRAME.b.to_numpy(), 8),
        [None if x == 8 else x for x in FRAME.b],
    ):
        np.testing.assert_array_equal(read(data), expected)


@pytest.mark.parametrize(
    ("data", "roles", "message"),
    [
        (np.arange(2), {}, "Too short: the series has 2 steps, and needs 3"),
        (FRAME[:0], {}, "Too short"),
        ([], {}, "Too short"),
        ([[1, 2, 3]] * 9, {}, "make a list of rows into an array"),
        (FRAME.assign(wind="NW"), {}, "'wind' .* holds text, such as 'NW'"),
        (FRAME.assign(wind=pd.Categorical(["NW"] * 20)), {}, "'wind' .* holds"),
        (np.array(["1"] * 9), {}, "Received: text"),
        ("load.csv", {}, "Received: a str"),
        (np.ones(9, complex), {}, "complex"),
        (FRAME[::-1], {}, "not sorted"),
        (DATED.sample(frac=1, random_state=0), {}, "not sorted"),
        (pd.concat([FRAME, FRAME]), {}, "2024-01-01 00:00:00 is repeated"),
        (DATED.assign(date=DATED.date.shift()), {}, "time in row 0 .* is missing"),
        (DATED.assign(date="1/2/2024"), {}, "the day or the month first"),
        (DATED.assign(date="soon"), {"time": "date"}, "'soon', are not all dates"),
        (FRAME.set_axis(DAYS.strftime("%d.%m.%Y"))[::-1], {}, "not sorted"),
        (DATED.astype({"date": str})[::-1], {"targets": "a"}, "not sorted"),
        (FRAME.astype(str).replace("3", "?"), {}, r"'a' .* such as '\?' in row 3"),
        (FRAME.rename({HOURS[5]: HOURS[5] + pd.Timedelta("7min")}), {}, "steps of 3600 s"),
        (FRAME.rename({HOURS[0]: pd.Timestamp(0)}), {}, "Over 90% .* 1970"),
        (FRAME.replace(6.0, -np.inf).astype(float), {"targets": "b"}, "'b' .* infinite .* row 3"),
        (np.ones((2, 9, 1)), {}, r"Wrong shape.*\(2, 9, 1\)"),
        ([np.ones((9, 2)), np.ones((9, 3))], {}, r"Wrong shape.*index 1.*\(9, 3\)"),
        ([FRAME, FRAME[["a"]]], {}, "no column 'b'"),
        (FRAME.assign(c=np.nan), {}, "'c' has no values"),
        (FRAME[["a", "a"]], {}, "Two columns"),
        (FRAME.set_index("a", append=True), {}, "several levels"),
        (FRAME, {"targets": "c"}, "`targets` names no column"),
        (FRAME, {"targets": "a", "future": "a"}, "named twice"),
        (FRAME, {"past": ["a", "b"]}, "No column is left"),
        (FRAME, {"time": "when"}, "`time_column` names no column"),
        (FRAME.reset_index(drop=True), {}, "'a' looks like an id or a date"),
        (FRAME.assign(shop_id=7), {}, "'shop_id' looks like an id"),
        ([FRAME.assign(shop=7), FRAME.assign(shop=9)], {}, "'shop' looks like an id"),
        (FRAME.assign(d=DAYS.strftime("%Y%m%d").astype(int)), {}, "'d' looks like an id or a date"),
        (
            DATED.assign(date=range(240120, 240140)).replace(
                dict(zip(range(240132, 240140), range(240201, 240209), strict=True))
            ),
            {"time": "date"},
            "seem to spell dates",
        ),
        (
            DATED.assign(date=[*range(202443, 202453), *range(202501, 202511)]),
            {"time": "date"},
            "seem to spell",
        ),
        (DATED.assign(sent=DAYS), {"targets": "a"}, "may be in 'date', 'sent'.*`time_column`"),
        (np.array([1, *[np.nan] * 9]), {}, "too many values are missing"),
    ],
)
def test_a_mistake_is_named(data, roles, message):
    with pytest.raises(InputError, match=message):
        read(data, **roles)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize(
    "rate",
    [
        *("15min", "h", "D", "B", "W", "MS", "ME", "BME", "BMS", "QE", "YS", "SMS", "SME"),
        *("WOM-3FRI", "LWOM-WED", "REQ-N-DEC-SAT-1"),
        *(pd.offsets.CDay(weekmask=x) for x in ("1111110", "1111001", "1010100")),
        pd.offsets.CDay(holidays=["2024-03-29", "2024-05-01"]),
    ],
    ids=str,
)
def test_a_calendar_has_no_false_gaps_and_goes_on(rate, zone):
    times = pd.date_range("2024-03-12", periods=40, freq=rate, tz=zone, name="when")
    series = pd.Series(np.arange(40.0), times, name="load")
    # Nothing but the index's `freq` tells of fiscal quarters, or of holidays to come.
    is_told = str(rate).startswith("REQ") or getattr(rate, "holidays", None)
    columns = columns_of(series[:30] if is_told else series[:30].drop(times[3]))
    assert Columns.from_config(json.loads(json.dumps(columns.get_config()))) == columns
    assert len(columns.read(series.drop(times[3]), "it").values) == 40
    for end in (17, 30):
        answer = Histories(columns, 4, 10, series[end - 4 : end], None).answer(
            np.ones((1, 10, 1, 1))
        )
        assert list(answer.index) == list(times[end : end + 10])
        assert (answer.name, answer.index.name) == ("load", "when")


def test_periods_of_several_minutes_go_on():
    series = FRAME.a.set_axis(pd.period_range("2024-01-01", periods=20, freq="15min"))
    answer = Histories(columns_of(series), 3, 2, series[:18], None).answer(np.ones((1, 2, 1, 1)))
    assert list(answer.index) == list(series.index[18:])


def next_times(series, length, columns=None):
    found = Histories(columns or columns_of(series), 3, length, series, None)
    return list(found.answer(np.ones((1, length, 1, 1))).index)


@pytest.mark.parametrize(
    "times",
    [
        DAYS.strftime("%Y%m%d").astype(int),
        DAYS.strftime("%d%m%Y").astype(int).rename("date"),
        DAYS.strftime("%d-%b-%y"),
        DAYS.strftime("%d. Mär %Y"),
        pd.Index([f"2024-W{week:02}" for week in range(1, 21)]),
        HOURS.strftime("%H:%M"),
        pd.Index(range(2000, 2020)),
        pd.Index(range(20240101, 20240121)),
        pd.date_range("2024", periods=20, freq="MS").astype("int64").rename("epoch"),
        pd.Index(np.repeat([2020, 2021], 10), name="Jahr"),
        HOURS.astype("int64").rename("stamp"),
        pd.Index(np.arange(20) / 4),
    ],
    ids=lambda times: str(times[0]),
)
def test_what_may_be_times_is_never_read_backwards(times):
    frame = FRAME[["b"]].set_axis(times)[::-1]
    for data, targets in (
        (frame, None),
        (frame.reset_index(names="x" if times.name is None else None), "b"),
    ):
        with pytest.raises(InputError, match="`time_column`"):
            columns_of(data, targets)


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize("rate", ["6h", "D", "MS"])
def test_the_local_clock_is_followed_across_its_changes(rate, is_text):
    times = pd.date_range("2023-10-20", periods=45, freq=rate).tz_localize("Europe/Lisbon")
    series = pd.Series(np.arange(45.0), times, name="load")
    if is_text:
        series = pd.read_csv(io.StringIO(series.to_csv()), index_col=0, parse_dates=True).load
    assert len(read(series)) == 45
    assert next_times(series[:-1], 1)[0].tz_localize(None) == times[-1].tz_localize(None)
    assert next_times(series[:-1], 1, columns_of(series[:8]))[0].hour == times[-1].hour


@pytest.mark.parametrize("days", [(1, 11, 21), (5, 20), (30,)])
def test_any_days_of_the_month_go_on(days):
    months = pd.date_range("2023-01", periods=14, freq="MS")
    times = [month + pd.DateOffset(day=day) for month in months for day in days]
    assert next_times(pd.Series(1.0, times[:-4]), 4) == times[-4:]


def test_opening_hours_go_on_with_a_short_saturday():
    hours = pd.date_range("2024-01-01", "2024-02-06", freq="30min")
    closing = np.array([18] * 5 + [13, 0])[hours.day_of_week]
    for times in (
        hours[(hours.hour >= 9) & (hours.hour < closing)],
        pd.date_range("2024", periods=150, freq="bh"),
    ):
        assert next_times(pd.Series(1.0, times[:-60].delete(4)), 60) == list(times[-60:])


@pytest.mark.parametrize("rate", ["MS", "B"])
def test_a_closed_season_is_not_forecast(rate):
    times = pd.date_range("2019", "2023-07", freq=rate)
    times = times[times.month.isin([5, 6, 7, 8, 9])]
    assert next_times(pd.Series(1.0, times[times.year < 2023]), 3) == list(
        times[times.year == 2023][:3]
    )


def test_parts_of_dates_are_passed_over_only_if_they_show_consecutive_rows():
    frame = pd.DataFrame({"Year": DAYS.year, "Month": DAYS.month, "Day": DAYS.day, "x": 1.5})
    assert len(read(frame, targets="x")) == 20
    for wrong, targets in ((frame[::-1], "x"), (frame.drop(4), "x"), (frame, None)):
        with pytest.raises(InputError, match="`time_column`"):
            read(wrong, targets=targets)


@pytest.mark.parametrize("rows", [slice(None, None, -1), [*range(10), *range(15, 36)]])
def test_times_in_inputs_or_in_an_unnamed_index_are_not_passed_over(rows):
    months = pd.date_range("2020-01-01", periods=36, freq="MS")
    frame = pd.DataFrame({"year": months.year, "month": months.month, "y": np.cos(np.arange(36))})
    assert Columns.choose(frame, "y", None, ["year", "month"], None).targets == ("y",)
    with pytest.raises(InputError, match=r"spell the times .* not consecutive"):
        Columns.choose(frame.iloc[rows], "y", None, ["year", "month"], None)
    seconds = frame["y"].set_axis(1_700_000_000 + 3600 * np.arange(36))
    with pytest.raises(InputError, match=r"The index .* may hold its times"):
        Columns.choose(seconds.iloc[rows], None, None, None, None)


def test_gaps_that_fall_by_chance_make_no_calendar():
    times = pd.date_range("2024-01-01", periods=90)
    for seed in range(10):
        kept = np.random.default_rng(seed).random(90) < 0.7
        assert columns_of(pd.Series(1.0, times[kept])).interval.unit == "D"


def test_periods_keep_their_frequency_and_their_working_week():
    months = FRAME.set_axis(pd.period_range("2024-01", periods=20, freq="M"))
    with pytest.raises(InputError, match=r"steps of 1 .period\[M"):
        Histories(columns_of(months), 3, 2, FRAME.to_period(), None)
    days = pd.bdate_range("2024-01-01", periods=22).to_period("D")
    assert next_times(FRAME.a.set_axis(days[:20]), 2) == list(days[20:])


def test_a_time_of_a_narrow_type_does_not_wrap():
    frame = pd.DataFrame({"t": np.arange(32760, 32768).astype("int16"), "x": 1.0})
    assert next_times(frame, 2, columns_of(frame, time="t")) == [32768, 32769]


@pytest.mark.parametrize(
    ("unit", "count", "rate"),
    [
        *(("days", 7, "W"), ("weekdays", 1, "B"), ("month ends", 3, "QE"), ("periods", 1, "M")),
        *(("business month starts", 1, "BMS"), ("business month ends", 1, "BME")),
        ("months", 1, pd.DateOffset(months=1)),
    ],
)
def test_an_interval_of_format_1_gives_its_times(unit, count, rate):
    make = pd.period_range if unit == "periods" else pd.date_range
    times, stored = (
        make("2024-01-17 09:00", periods=12, freq=rate),
        columns_of(FRAME.a).get_config(),
    )
    columns = Columns.from_config({**stored, "interval": {"unit": unit, "count": count}})
    assert next_times(pd.Series(1.0, times[:8]), 4, columns) == list(times[8:])


def test_a_model_of_an_array_takes_a_frame_only_by_its_numbers():
    columns = columns_of(FRAME.to_numpy())
    swapped = pd.DataFrame(FRAME.to_numpy())[[1, 0]]
    np.testing.assert_array_equal(columns.read(swapped, "it").values, FRAME)
    with pytest.raises(InputError, match="made from an array"):
        columns.read(FRAME[["b", "a"]], "it")


def test_a_clock_may_jitter():
    jitter = pd.to_timedelta(np.random.default_rng(0).uniform(0, 12, 20), "s")
    frame = FRAME.set_axis(HOURS + jitter)
    assert len(read(frame.drop(frame.index[5:9]))) == 20
    found = Histories(columns_of(frame, future="b"), 3, 2, frame[:10], frame)
    assert found.inputs["future_inputs"].tolist() == [[[20], [22]]]


def test_a_history_at_another_rate_is_refused():
    with pytest.raises(InputError, match="steps of 3600 s"):
        Histories(columns_of(FRAME), 3, 2, FRAME[::2], None)


def test_future_inputs_are_picked_by_their_times():
    columns = columns_of(FRAME, future="b")
    for given in (FRAME, FRAME.b[10:], FRAME.drop(HOURS[3]), [20, 22], np.array([[[20], [22]]])):
        found = Histories(columns, 3, 2, FRAME[:10], given).inputs["future_inputs"]
        assert found.tolist() == [[[20], [22]]]
    for given, message in ((None, "Pass `future"), (FRAME[:11], "no row for"), ([1], "next 2")):
        with pytest.raises(InputError, match=message):
            Histories(columns, 3, 2, FRAME[:10], given)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_pass_has_each_usable_window_once(stride):
    random = np.random.default_rng(0)
    series = [np.where(random.random(n) < 0.5, np.nan, random.random(n)) for n in (5, 9000, 31)]
    cuts = [x[i : i + 5] for x in series for i in range(0, len(x) - 4, stride)]
    expected = [x for x in cuts if not np.isnan(x[:3]).all() and not np.isnan(x[3:]).all()]
    windows = windows_of(series, columns_of(series), stride=stride)

    def one_pass(seed, number=0):
        batches = as_dataset(
            windows.source(500, multiple=4), seed, lambda: number
        ).as_numpy_iterator()
        rows = [np.concatenate([x["history"], y], 1)[:, :, 0] for x, y in batches]
        assert seed is None or {len(batch) % 4 for batch in rows} == {0}
        return [row.tobytes() for row in np.concatenate(rows) if not np.isnan(row).all()]

    in_order, shuffled = one_pass(None), one_pass(1)
    assert in_order == [x.tobytes() for x in expected]
    assert sorted(shuffled) == sorted(in_order)
    assert in_order != shuffled == one_pass(1) != one_pass(1, number=7)


def test_memory_follows_the_series_and_not_the_windows():
    for length in (50_000, 500_000):
        series = np.random.default_rng(0).random((length, 2))
        tracemalloc.start()
        columns = columns_of(series)
        statistics([series], columns)
        windows_of(series, columns, 96, 96).cut(np.arange(64))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3 * series.nbytes
