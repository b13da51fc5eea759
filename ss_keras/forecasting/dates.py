"""Finds and reads the times of a data frame.

Where a frame may hold times and it is not sure which or how, it is refused: its rows never count
as consecutive in silence.
"""

import contextlib
import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

from ss_keras.errors import InputError
from ss_keras.forecasting.times import Interval

TIME_NAME = re.compile(
    r"(.*[\W_])?(date(time)?|timestamp)|time|year|quarter|month|week|day|hour", re.I
)
_YEAR = re.compile(r"(?<!\d)(18|19|20)\d\d")
# Whole numbers that spell a date, by their digits.
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_LAST_ROW_NUMBER = 10**8  # A larger label may be a Unix time.
_CONVERT = "Write them as 2024-03-31 14:00, or convert them with pandas.to_datetime and a `format`."


def find_time_column(frame: Any, has_role: Collection[Any], what: str) -> str | None:
    """The one column of dates. None if the index has the dates, or nothing may be a time."""
    if _holds_dates(index := _plain(frame.index)):
        return None
    columns = {str(k): _plain(x) for k, x in frame.items() if str(k) not in has_role}
    if len(dates := [name for name, x in columns.items() if _holds_dates(x)]) == 1:
        return dates[0]
    doubts = dates or [name for name, x in columns.items() if _may_be_times(x)]
    if doubts and (dates or not _has_even_parts(frame)):
        raise InputError(
            f"The times of {what} may be in {str(doubts)[1:-1][:200]}. Give `from_series` the "
            "column that holds them as `time_column`, or index the frame by dates. A column that "
            "holds no times must be dropped, or named in `targets` or as an input."
        )
    if (parts := _dates_from_parts(frame)) is not None and not _has_even_parts(frame):
        raise InputError(
            f"The columns of {what} spell the times {parts[0]}, {parts[1]}, ..., which are not "
            "consecutive. Make one column of them with pandas.to_datetime, and sort the rows by it."
        )
    # Sorting, filtering and `groupby` leave unnamed row numbers in any order.
    are_labels = index.name is None and index.dtype.kind == "i" and not spells_dates(index)
    are_labels = are_labels and not (len(index) and index.min() > _LAST_ROW_NUMBER)
    is_counted = index.dtype.kind in "if" and (np.diff(index) == 1).all()
    is_dated = spells_dates(index) and (index.name is not None or index.min() > 10**7)
    if is_dated or not (is_counted or (are_labels and not _are_years(index))):
        raise InputError(
            f"The index of {what}, such as {str(index[:1].tolist())[1:-1][:40]}, may hold its "
            "times. If so, name it with `rename_axis`, and give `from_series` that name as "
            "`time_column`. If not, drop it with `reset_index(drop=True)`."
        )
    return None


def read_times(frame: Any, column: str | None, what: str, interval: Interval | None = None) -> Any:
    """The checked times of a data frame, as a pandas index, or None if it has none.

    They are in `column`, or else in an index of dates. `interval` is the model's, if it has one.
    """
    labels = [str(label) for label in frame.columns]
    times = _plain(frame.iloc[:, labels.index(column)] if column in labels else frame.index)
    if column is None and not _holds_dates(times):
        return None
    if (is_bad := times.isna() | (times.dtype.kind == "f" and np.isinf(times))).any():
        row = int(np.argmax(is_bad))
        raise InputError(f"The time in row {row} of {what} is missing or infinite. Drop that row.")
    if not len(times):
        return None
    if times.dtype.kind in "if" and not (interval and interval.unit == "numbers"):
        times = _from_numbers(times, what)
    elif times.dtype.kind not in "if" and not _is_temporal(times):
        times = _from_text(times.astype(str), what, not interval or interval.is_calendar)
    if times.has_duplicates:
        raise InputError(
            f"The time {times[times.duplicated()][0]} is repeated in {what}. Keep one row for "
            "each time, and name the column that tells several series apart as `id_column`."
        )
    if not times.is_monotonic_increasing:
        row = int(np.argmax(times[1:] < times[:-1]))
        raise InputError(
            f"The times of {what} are not sorted: {times[row]} is followed by {times[row + 1]}. "
            "Sort its rows by time."
        )
    return times


def spells_dates(values: Any) -> bool:
    """Whether a column or an index has only numbers such as 20240331 or 202403."""
    values = _plain(values).dropna()
    return values.dtype.kind in "if" and len(values) > 0 and _compact(values) is not None


def _plain(values: Any) -> Any:
    """A column or an index as an index of NumPy's types, with numbers of 64 bits."""
    import pandas as pd

    index = pd.Index(values)
    if isinstance(index, pd.CategoricalIndex):
        index = index.astype(object)
    if index.dtype == object:
        index = index.infer_objects()
    if index.dtype.kind in "iuf":
        return index.astype("float64" if index.dtype.kind == "f" or index.hasnans else "int64")
    return {"M": pd.DatetimeIndex, "m": pd.TimedeltaIndex}.get(index.dtype.kind, pd.Index)(index)


def _is_temporal(values: Any) -> bool:
    return values.dtype.kind in "Mm" or str(values.dtype).startswith("period")


def _holds_dates(values: Any) -> bool:
    """Whether an index has times by its type, or text that begins with a date and its year."""
    if _is_temporal(values):
        # Durations that are in no order are measurements.
        is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
        return values.dtype.kind != "m" or (is_sorted and values.is_unique)
    first = "" if values.dtype.kind in "ifb" else str(next(iter(values.dropna()), ""))
    has_year = bool(_YEAR.search(first)) or bool(re.match(r"\s*\d\d?([./-])\d\d?\1\d\d\b", first))
    is_number = bool(re.fullmatch(r"[\d,]+(\.\d+)?", first))
    return has_year and not is_number and _parsed([first], format="mixed") is not None


def _may_be_times(values: Any) -> bool:
    """Whether a column might order the rows otherwise than as they stand, or show gaps in them."""
    import pandas as pd

    values = values.dropna()
    if values.nunique() < 2 or values.dtype.kind == "b":
        return False
    numbers = pd.to_numeric(values, errors="coerce")
    is_named = bool(TIME_NAME.fullmatch(str(values.name)))
    if numbers.hasnans and numbers.notna().mean() < 0.5:
        is_key = values.nunique() > len(values) / 2 and values.astype(str).str.contains(r"\d").all()
        return is_named or is_key or _parsed(values[:12].astype(str), format="mixed") is not None
    numbers = numbers.dropna().astype("float64")
    is_whole = not (numbers % 1).any()
    is_sorted = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    if spells_dates(numbers):
        return True
    steps = np.diff(numbers)
    if not len(steps) or (steps[0] > 0 and np.allclose(steps, steps[0], atol=0)):
        return False  # If they are times, they agree that the rows are consecutive.
    if is_named or (is_whole and is_sorted and _are_years(numbers)):
        return True
    # A clock mostly moves by one step, in whatever order its rows are. Months differ by 11%.
    steps = np.diff(np.sort(numbers))
    is_usual = np.isclose(steps, steps.min(), rtol=0.12 if is_whole else 1e-5, atol=0)
    return len(steps) > 2 and steps.min() > 0 and is_usual.mean() > 0.5


def _dates_from_parts(frame: Any) -> Any:
    """The distinct times that columns such as `year`, `month` and `day` spell, or None."""
    import pandas as pd

    names = ("year", "month", "day", "hour", "minute")
    parts = {str(name).lower(): x for name, x in frame.items() if str(name).lower() in names}
    times = _parsed({"month": 1, "day": 1, **parts}) if "year" in parts and len(frame) > 2 else None
    return pd.DatetimeIndex(times) if times is not None and times.is_unique else None


def _has_even_parts(frame: Any) -> bool:
    """Whether those columns show that the rows are consecutive."""
    if (times := _dates_from_parts(frame)) is None or not times.is_monotonic_increasing:
        return False
    interval = Interval.of([times])
    ticks = interval.ticks(times)
    return ticks is not None and set(np.diff(ticks)) == {interval.count}


def _are_years(numbers: Any) -> bool:
    return len(numbers) > 0 and numbers.min() >= 1800 and numbers.max() <= 2100


def _parsed(text: Any, **options: Any) -> Any:
    """The dates, in UTC if their offsets differ, or None."""
    import pandas as pd

    for utc in (False, True):
        with (
            contextlib.suppress(ValueError, OverflowError),
            warnings.catch_warnings(action="ignore"),
        ):
            return pd.to_datetime(text, utc=utc, **options)
    return None


def _from_text(text: Any, what: str, may_be_local: bool) -> Any:
    """ISO 8601, or the one reading that fits every row, with the day first or the month first."""
    import pandas as pd

    first = text[0].strip()
    readings = [x for x in [_parsed(text, format="ISO8601")] if x is not None]
    if not readings:
        orders = (False,) if first[:4].isdigit() else (False, True)
        with warnings.catch_warnings(action="ignore"):
            forms = {pd.tseries.api.guess_datetime_format(first, dayfirst=x) for x in orders}
        readings = [x for form in forms if form and (x := _parsed(text, format=form)) is not None]
        # Row by row is safe only where words say which number is which.
        if not readings and text.str.contains(r"\d{4}").all() and re.search("[A-Za-z]", first):
            mixed = (_parsed(text, format="mixed", dayfirst=x) for x in orders)
            readings = [x for x in mixed if x is not None]
    if not readings or not readings[0].equals(readings[-1]):
        cause = "may have the day or the month first" if readings else "are not all dates of a form"
        raise InputError(f"The times of {what}, such as {first[:40]!r}, {cause}. {_CONVERT}")
    times = readings[0]
    if may_be_local and str(times.tz) == "UTC":
        # Text has offsets and no zone. Rows that keep to the local clock take the last offset.
        local = _parsed(text.str.replace(r"\s*[+-]\d\d:?\d\d$", "", regex=True), format="ISO8601")
        if local is not None and not local.tz and len(set(local.time)) < len(set(times.time)):
            return local.tz_localize(pd.Timestamp(text[-1]).tz) if local.is_unique else times
    return times


def _compact(numbers: Any) -> Any:
    low, high = numbers.min(), numbers.max()
    if not 0 < low <= high < 1e14 or (numbers % 1).any() or not _YEAR.match(str(int(low))):
        return None
    form = _COMPACT.get(len(str(int(low))))
    is_even = len(str(int(low))) == len(str(int(high))) and _YEAR.match(str(int(high)))
    return _parsed(numbers.astype("int64").astype(str), format=form) if form and is_even else None


def _from_numbers(times: Any, what: str) -> Any:
    """Dates if all are such as 20240331 or 202403, and otherwise the numbers as they are."""
    if (dates := _compact(times)) is not None:
        return dates
    # Digits that count days or weeks, as in 240331 or 202452, jump whenever they start again.
    steps = np.diff(times)
    for base in (1, 10, 100, 1000) if len(steps) > 2 and times.min() > 1800 else ():
        restarts = np.diff(times // base) > 0
        is_even = np.isclose(steps[~restarts], steps.min()).sum() > len(steps) / 2
        if is_even and restarts.any() and steps[restarts].min() > 6 * steps.min() > 0:
            row = int(restarts.argmax())
            raise InputError(
                f"The times of {what} seem to spell dates: {times[row]} is followed by "
                f"{times[row + 1]}. {_CONVERT} If they are plain numbers, count them from 0."
            )
    return times
