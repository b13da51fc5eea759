"""Places the rows of a data frame on the grid of their calendar, and continues that grid."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from ss_keras.errors import InputError

# How far off the grid a clock or a float may lie, as a share of one step.
_TOLERANCE = 0.01
# What each of a calendar's slots must gain in log-likelihood, against gaps that fall by chance.
_SLOT_COST = 2.5
_REMEDY = (
    "Bring it to one rate, as with frame.resample(...).mean(). To count its rows as consecutive "
    "whatever their times, drop the times."
)
_ELAPSED, _NUMBERS, _WEEK, _MONTH = "nanoseconds", "numbers", "W-MON", "MS"
_DAY = np.timedelta64(1, "D")
_UNITS_OF_FORMAT_1 = {
    "days": "D",
    "weekdays": "B",
    "months": _MONTH,
    "month ends": "ME",
    "business month starts": "BMS",
    "business month ends": "BME",
}


@dataclasses.dataclass(frozen=True)
class Interval:
    """The time from one row to the next.

    Attributes:
        unit: `"numbers"`, `"nanoseconds"` that have elapsed, a dtype such as `"period[M]"`, or a
            pandas frequency of days or longer, which follows the local clock.
        count: How many of them, or of their slots, make a step.
        slots: The seconds from the start of a week or a month to each of its rows. With none, a
            unit has one row, at the time that a series usually has it.
        holidays: The days that have no row.
        closed_months: The months of every year that have none, from 1.
    """

    unit: str
    count: float = 1
    slots: tuple[float, ...] = ()
    holidays: tuple[str, ...] = ()
    closed_months: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        unit = _UNITS_OF_FORMAT_1.get(config["unit"], config["unit"])
        lists = {k: tuple(v) for k, v in config.items() if isinstance(v, list)}
        return cls(unit, config["count"], **lists)

    def get_config(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {k: list(v) if isinstance(v, tuple) else v for k, v in fields if v != ()}

    @classmethod
    def of(cls, all_times: list[Any]) -> "Interval":
        """The commonest step between the rows, on the calendar that best explains their gaps."""
        costs: dict[Interval, float] = {}
        for calendar in _with_seasons(all_times):
            if calendar.ticks(all_times[0]) is None:
                continue
            ticks = [x for x in map(calendar.ticks, all_times) if x is not None]
            if len(ticks) < len(all_times):
                continue
            steps = np.concatenate([np.diff(x) for x in ticks])
            if not calendar.slots:
                calendar = dataclasses.replace(calendar, count=_commonest(steps, calendar.unit))
            elif np.median(steps) > 1:
                continue
            whole, is_off = calendar.in_steps(steps)
            rows, gaps = len(steps), (whole - 1).clip(0).sum()
            if not (gaps or is_off.any() or _choices(calendar) or calendar.closed_months):
                return calendar
            # The logarithm of the number of ways in which the gaps could have fallen.
            cost = math.lgamma(rows + gaps + 1) - math.lgamma(rows + 1) - math.lgamma(gaps + 1)
            cost += _SLOT_COST * (_choices(calendar) + 3 * bool(calendar.closed_months))
            costs.setdefault(calendar, math.inf if is_off.any() else cost)
        if not costs:
            raise InputError("The series have different kinds of time. Give them all one kind.")
        return min(costs, key=costs.__getitem__)

    def places(self, times: Any, what: str) -> np.ndarray:
        """How many steps after the first each time is."""
        refusal = f"The times of {what} do not come in steps of {self}"
        if (ticks := self.ticks(times)) is None:
            raise InputError(f"{refusal}. {_REMEDY}")
        whole, is_off = self.in_steps(np.diff(ticks))
        if is_off.any() or (len(whole) > 1 and whole.min() > 1):
            row = int(is_off.argmax())
            raise InputError(f"{refusal}: {times[row]} is followed by {times[row + 1]}. {_REMEDY}")
        return np.concatenate([[0], np.cumsum(whole)]).astype(np.int64)

    def after(self, times: Any, length: int) -> Any:
        """The `length` times that follow the last of `times`, as a pandas index."""
        import pandas as pd

        last, counts = times[-1], self.count * np.arange(1, length + 1)
        if self.unit == _NUMBERS:
            later = pd.Index(last + counts)
        elif self.unit.startswith("period"):
            later = pd.PeriodIndex.from_ordinals(last.ordinal + counts, freq=times.freq)
        elif self.unit == _ELAPSED:
            later = (last + pd.to_timedelta(counts)).as_unit(times.unit)
        else:
            grid = self._grid(times, int(counts[-1]))
            later = grid[grid.searchsorted(_local(times[-1:])[0]) + counts]
            is_periods = isinstance(times, pd.PeriodIndex)
            later = later.to_period(times.freq) if is_periods else _zoned(later, times)
        return later.rename(times.name)

    def rows_at(self, wanted: Any, times: Any) -> np.ndarray:
        """The row of `times` for each that is `wanted`, or -1."""
        if self.unit == _ELAPSED:
            near: Any = np.timedelta64(int(self.count * _TOLERANCE), "ns")
        elif wanted.dtype.kind == "f":
            near = self.count * _TOLERANCE
        else:
            rows = times.get_indexer(wanted)
            if (rows < 0).any() and wanted.dtype.kind == times.dtype.kind == "M":
                # Two files may end on either side of a change of the clocks.
                return _local(times).get_indexer(_local(wanted))
            return rows
        try:
            return times.get_indexer(wanted, method="nearest", tolerance=near)
        except TypeError:  # They are times of another kind.
            return np.full(len(wanted), -1)

    def __str__(self) -> str:
        if self.unit == _ELAPSED:
            return f"{self.count / 1e9:g} s"
        if self.slots:
            return f"{len(self.slots)} fixed times a {'week' if self.unit == _WEEK else 'month'}"
        return f"{self.count:g}" if self.unit == _NUMBERS else f"{self.count:g} {self.unit!r}"

    @property
    def is_calendar(self) -> bool:
        """Whether it follows the local clock."""
        return not self.unit.startswith((_NUMBERS, _ELAPSED, "period"))

    def in_steps(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Differences of ticks in whole steps, and which of them are off the grid."""
        whole = np.rint(steps / self.count)
        return whole, (whole < 1) | (abs(steps / self.count - whole) > _TOLERANCE)

    def ticks(self, times: Any) -> np.ndarray | None:
        """The times counted in units or slots, or None if they are not on this calendar."""
        is_periods = str(times.dtype).startswith("period")
        if self.unit == _NUMBERS:
            return times.to_numpy() if times.dtype.kind in "if" else None
        if self.unit == _ELAPSED:
            return (times - times[0]).as_unit("ns").asi8 if times.dtype.kind in "Mm" else None
        if not self.is_calendar:  # Format 1 stored "periods", and not their frequency.
            return times.asi8 if is_periods and self.unit in ("periods", str(times.dtype)) else None
        if times.dtype.kind != "M" and not is_periods:
            return None
        ticks = self._grid(times).get_indexer(_local(times))
        return ticks if ticks[0] >= 0 and (np.diff(ticks) > 0).all() else None

    def _grid(self, times: Any, more: int = 0) -> Any:
        """The local times of this calendar, over `times` and at least `more` beyond them."""
        import pandas as pd

        local, offset = _local(times), pd.tseries.frequencies.to_offset(self.unit)
        first, last = local[[0, -1]].normalize()
        beyond = more // max(1, len(self.slots)) + len(self.holidays) * bool(more) + 1
        if more and self.closed_months:
            last, beyond = last + pd.DateOffset(years=1), beyond * 13
        starts = pd.date_range(offset.rollback(first), last + offset * beyond, freq=offset)
        slots = pd.to_timedelta(self.slots, "s").round("us").to_numpy()
        if not self.slots:
            since = local - starts[starts.searchsorted(local, "right") - 1]
            since = since if self.unit == _MONTH else since % _DAY
            slots = since.to_series().mode().to_numpy()[-1:]
        days, clock = starts.to_numpy()[:, None] + slots // _DAY * _DAY, slots % _DAY
        if self.unit == _MONTH:  # The 30th of February is its last day.
            days = np.minimum(days, (starts + pd.offsets.MonthEnd()).to_numpy()[:, None])
        is_open = ~np.isin(days, np.array(self.holidays, "datetime64[D]"))
        grid = pd.DatetimeIndex((days + clock)[is_open])
        grid = grid[~grid.month.isin(self.closed_months)]
        return (
            _local(_zoned(grid, times) if times.dtype.kind == "M" else grid).unique().sort_values()
        )


def local_seconds(times: Any, length: int) -> np.ndarray:
    """Dates as seconds since 1970 by the clock on the wall. Other times, and None, give NaN."""
    if times is None or not str(times.dtype).startswith(("datetime", "period")):
        return np.full(length, np.nan)
    return _local(times).asi8 / 1e6


def _with_seasons(all_times: list[Any]) -> Iterator[Interval]:
    """Each calendar, and then the same without the months that were closed year after year."""
    calendars = []
    for calendar in _calendars(all_times):
        calendars.append(calendar)
        yield calendar
    if all(x.dtype.kind == "M" for x in all_times) and all_times[0].year.nunique() > 2:
        closed = tuple(sorted(set(range(1, 13)).difference(*(x.month.unique() for x in all_times))))
        if closed:
            yield from (
                dataclasses.replace(x, closed_months=closed) for x in calendars if x.is_calendar
            )


def _calendars(all_times: list[Any]) -> Iterator[Interval]:
    """Those that the times might follow. Of two that do equally well, the first is taken."""
    import pandas as pd

    times = all_times[0]
    is_periods = isinstance(times, pd.PeriodIndex)
    if is_periods or times.dtype.kind != "M":
        unit = _ELAPSED if times.dtype.kind == "m" else _NUMBERS
        yield Interval(str(times.dtype) if is_periods else unit)
    if not (is_periods or times.dtype.kind == "M") or any(
        x.dtype.kind != times.dtype.kind for x in all_times
    ):
        return
    local = pd.DatetimeIndex(np.concatenate([_local(x) for x in all_times]))
    clock = (local - local.normalize()).total_seconds().to_numpy()
    closed = np.array(getattr(times.freq, "holidays", None) or [], "datetime64[D]")
    holidays = tuple(map(str, closed[closed >= np.datetime64(local.min())]))
    weekdays, hours = np.unique(local.day_of_week), np.unique(clock)
    is_daily = not _local(times).normalize().has_duplicates
    if not is_periods:
        if is_daily:
            yield from map(Interval, ("ME", _MONTH, "BME", "BMS"))
            if list(weekdays) == [0, 1, 2, 3, 4]:
                yield Interval("B", holidays=holidays)
            yield Interval("D", holidays=holidays)
        # Every few hours from local midnight follows the clock, even if it has not changed yet.
        is_even = np.array_equal(hours, np.linspace(0, 86_400, len(hours), endpoint=False))
        if times.tz and is_even and 1 < len(hours) < 24:
            yield Interval(_WEEK, slots=_every(np.arange(7), hours))
        yield Interval(_ELAPSED)
    if is_daily and len(weekdays) == 1:
        day = local[0].day_name()[:3].upper()
        yield from map(Interval, (f"WOM-{min(4, (local[0].day + 6) // 7)}{day}", f"LWOM-{day}"))
    if isinstance(times.freq, pd.offsets.FY5253 | pd.offsets.FY5253Quarter):
        yield Interval(times.freq.rule_code)
    if _recur(clock):
        for days in (np.arange(7), weekdays):
            yield Interval(_WEEK, slots=_every(days, hours), holidays=holidays)
        is_cut_short = local.is_month_end & (local.day < 31)
        in_month = ((local.day.to_numpy() - 1) * 86_400 + clock)[~is_cut_short]
        for unit, slots in (
            (_WEEK, local.day_of_week.to_numpy() * 86_400 + clock),
            (_MONTH, in_month),
        ):
            if _recur(slots):
                yield Interval(unit, slots=tuple(np.unique(slots).tolist()), holidays=holidays)


def _every(weekdays: np.ndarray, hours: np.ndarray) -> tuple[float, ...]:
    return tuple((weekdays[:, None] * 86_400 + hours).ravel().tolist())


def _recur(slots: np.ndarray) -> bool:
    """Whether they are a timetable, with no stray time and no more than a slot a minute."""
    counts = np.unique(slots, return_counts=True)[1]
    return 0 < len(counts) <= 7 * 1440 and counts.min() >= max(2, counts.max() / 4)


def _choices(calendar: Interval) -> int:
    """How much a timetable says that an even step does not: which days and hours it has."""
    if len(set(np.diff(calendar.slots, append=np.add(calendar.slots[:1], 7 * 86_400)))) < 2:
        return 0
    days, hours = (len(set(x)) for x in np.divmod(calendar.slots, 86_400))
    if calendar.unit == _MONTH:
        return len(calendar.slots)
    return max(0, hours - 1) + (0 < days < 7) + days * (len(calendar.slots) < days * hours)


def _commonest(steps: np.ndarray, unit: str) -> float:
    near = steps[abs(steps / np.quantile(steps, 0.25, method="lower") - 1) < _TOLERANCE]
    if steps.dtype.kind == "f":
        return float(near.mean())
    if unit == _ELAPSED and np.ptp(near):  # A clock that jitters has no commonest step.
        return int(np.median(near))
    sizes, counts = np.unique(steps, return_counts=True)
    return int(sizes[counts.argmax()])


def _local(times: Any) -> Any:
    """What the clock on the wall showed at these dates, or at the start of these periods."""
    return (times.tz_localize(None) if times.dtype.kind == "M" else times.to_timestamp()).as_unit(
        "us"
    )


def _zoned(local: Any, like: Any) -> Any:
    is_first = np.ones(len(local), bool)
    return local.as_unit(like.unit).tz_localize(like.tz, is_first, nonexistent="shift_forward")
