"""Turns arrays and data frames into checked float64 `[time, columns]`, with NaN in the gaps."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ss_keras.errors import InputError, did_you_mean, plain
from ss_keras.forecasting.dates import TIME_NAME, find_time_column, read_times, spells_dates
from ss_keras.forecasting.times import Interval, local_seconds

Name = str | int
# Missing rows are filled in, so a stray date could otherwise ask for any amount of memory.
_MOST_STEPS_A_ROW = 10
_ALWAYS_FILLED = 100_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|index|no|unnamed: \d+)|.*[a-z]I[dD]")


class Series(NamedTuple):
    """One series, with a row for each step of time."""

    values: np.ndarray  # float64 [time, columns]
    times: Any  # a pandas index of the rows that were given, or None
    name: str  # what a message calls it
    given: Any  # the array or the data frame that it was read from
    id: Any = None  # in a table of several series


@dataclasses.dataclass(frozen=True)
class Columns:
    """What a model reads of a series. A data frame's columns have names, and an array's numbers.

    Attributes:
        names: The columns of a history, in order.
        targets: Those that are forecast.
        past_inputs: Those that are read in the context alone.
        future_inputs: Those that are known ahead, and so are read in the horizon too.
        time_column: The column of a data frame that holds its times, if its index does not.
        interval: The time from one row to the next, if the training series had times.
        id_column: The column of a data frame that tells its series apart.
    """

    names: tuple[Name, ...]
    targets: tuple[Name, ...]
    past_inputs: tuple[Name, ...] = ()
    future_inputs: tuple[Name, ...] = ()
    time_column: str | None = None
    interval: Interval | None = None
    id_column: str | None = None

    @classmethod
    def choose(
        cls,
        data: Any,
        targets: Any,
        past_inputs: Any,
        future_inputs: Any,
        time_column: Any,
        id_column: Any = None,
    ) -> Self:
        """The columns of `data`, one series or several, from the arguments of `from_series`."""
        if id_column is not None and not has_ids(data, id_column := str(id_column)):
            raise InputError(f"`id_column` must name a column of one data frame: {id_column!r}.")
        parts = {name: part for name, part, _ in split(data, "the series", id_column)}
        what, first = next(iter(parts.items()))
        frames = {name: _as_frame(x, name) for name, x in parts.items() if is_frame(x)}
        if is_frame(first):
            roles = {
                str(x) for given in (targets, past_inputs, future_inputs) for x in _listed(given)
            }
            if frames[what].shape[1] == 1:
                roles.add(str(frames[what].columns[0]))
            time_column = _time_column(frames[what], time_column, roles, what)
            available: list[Name] = [x for x in map(str, frames[what].columns) if x != time_column]
        elif time_column is not None:
            raise InputError("`time_column` is for a data frame. An array's rows are its steps.")
        else:
            available = list(range(_as_table(first, what).shape[1]))
        past = chosen("past_inputs", past_inputs, available)
        future = chosen("future_inputs", future_inputs, available)
        if targets is None:
            targets = [name for name in available if name not in past + future]
            if is_frame(first) and len(targets) > 1:
                has_times = read_times(frames[what], time_column, what) is not None
                _check_are_measured(list(frames.values()), targets, has_times)
        targets = chosen("targets", targets, available)
        used = targets + past + future
        if not targets:
            raise InputError("No column is left to forecast. Name at least one in `targets`.")
        if len(set(used)) < len(used):
            twice = next(name for name in used if used.count(name) > 1)
            raise InputError(f"The column {twice!r} is named twice. Give each column one role.")
        names = tuple(x for x in available if x in used or not is_frame(first))
        columns = cls(names, targets, past, future, time_column, None, id_column)
        times = [columns._times(frame, name) for name, frame in frames.items()]
        times = [x for x in times if x is not None and len(x) > 1]
        return dataclasses.replace(columns, interval=Interval.of(times) if times else None)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in config.items()
        }
        fields["interval"] = config["interval"] and Interval.from_config(config["interval"])
        return cls(**fields)

    def get_config(self) -> dict[str, Any]:
        config = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return {**config, "interval": self.interval and self.interval.get_config()}

    def places(self, names: Sequence[Name]) -> list[int]:
        """Where these columns stand in a history."""
        place_of = {name: place for place, name in enumerate(self.names)}
        return [place_of[name] for name in names]

    def check_same_places(self, other: "Columns", what: str) -> None:
        """Weights may move to columns of other names, but a name must keep its place."""
        shared = set(self.names) & set(other.names)
        for role in ("names", "targets", "past_inputs", "future_inputs"):
            ours, theirs = getattr(self, role), getattr(other, role)
            places = [
                {x: i for i, x in enumerate(names) if x in shared} for names in (ours, theirs)
            ]
            if places[0] != places[1]:
                raise InputError(
                    f"{what} holds the weights for columns with the {role} {list(theirs)}, and "
                    f"this model has {list(ours)}. Make it with the columns in the same order and "
                    "roles, or open a .keras file with `keras.saving.load_model`."
                )

    def read_all(self, data: Any, what: str, names: Sequence[Name] | None = None) -> list[Series]:
        """One series, a list of them, or a table of them with ids."""
        parts = split(data, what, self.id_column)
        return [self.read(part, name, names)._replace(id=key) for name, part, key in parts]

    def read(self, data: Any, what: str, names: Sequence[Name] | None = None) -> Series:
        """One series. It has all the columns of a history, or else those in `names`."""
        names = self.names if names is None else names
        if not is_frame(data):
            return Series(checked(_as_table(data, what), names, what), None, what, data)
        frame = _as_frame(data, what)
        is_lone = data.ndim == 1 and len(names) == 1
        times = self._times(frame, what)
        places = [0] if is_lone else self.frame_places(frame, names, what)
        values = np.empty((len(frame), len(places)))
        for index, place in enumerate(places):
            values[:, index] = _column_values(frame.iloc[:, place], what)
        values = checked(values, names, what)
        if times is None or (len(times) < 2 and not self.interval):
            return Series(values, times, what, data)
        return Series(_filled(values, self.interval_of(times), times, what), times, what, data)

    def frame_places(self, frame: Any, names: Sequence[Name], what: str) -> list[int]:
        """Where these columns stand in a data frame."""
        place_of = {str(label): place for place, label in enumerate(frame.columns)}
        if isinstance(names[0], int) and not place_of.keys() >= set(map(str, names)):
            place_of.pop(str(self._time_column_of(frame, what)), None)
            if len(place_of) == len(names) == 1:
                return list(place_of.values())
            raise InputError(
                f"The model was made from an array, so it knows its columns by the numbers "
                f"{str(list(names))[:200]}, and not as {str(list(place_of))[:200]} in {what}. Give "
                "them those numbers as names, or pass an array with the columns in that order."
            )
        if missing := [str(name) for name in names if str(name) not in place_of]:
            hint = did_you_mean(missing[0], list(place_of))
            raise InputError(f"There is no column {missing[0]!r} in {what}.{hint}")
        return [place_of[str(name)] for name in names]

    def _time_column_of(self, frame: Any, what: str) -> str | None:
        labels = list(map(str, frame.columns))
        if self.time_column in (*labels, str(frame.index.name)):
            return self.time_column
        return find_time_column(
            frame, labels if len(labels) == 1 else list(map(str, self.names)), what
        )

    def _times(self, frame: Any, what: str) -> Any:
        return read_times(frame, self._time_column_of(frame, what), what, self.interval)

    def interval_of(self, times: Any) -> Interval:
        return self.interval or Interval.of([times])

    def clock(self, series: Series) -> np.ndarray:
        """The `local_seconds` of each step, those that have no row included."""
        if np.isnan(seconds := local_seconds(series.times, len(series.values))).any():
            return np.full(len(series.values), np.nan)
        if len(seconds) == len(series.values):
            return seconds
        places = self.interval_of(series.times).places(series.times, series.name)
        return np.interp(np.arange(len(series.values)), places, seconds)


def is_frame(data: Any) -> bool:
    """Whether it is a pandas DataFrame or Series, without the time that importing pandas takes."""
    return hasattr(data, "iloc")


def is_list(data: Any) -> bool:
    """Whether it holds several series. A list of numbers is one."""
    is_filled = isinstance(data, list | tuple) and len(data) > 0
    return is_filled and (isinstance(data[0], list | tuple) or bool(getattr(data[0], "shape", ())))


def has_ids(data: Any, id_column: str | None) -> bool:
    labels = [*getattr(data, "columns", ()), *data.index.names] if is_frame(data) else []
    return id_column in [str(label) for label in labels if label is not None]


def split(data: Any, what: str, id_column: str | None = None) -> list[tuple[str, Any, Any]]:
    """Each series in `data`: what a message calls it, the series, and its id if it has one."""
    if is_list(data):
        return [(f"{what} at index {index}", part, None) for index, part in enumerate(data)]
    if not has_ids(data, id_column):
        return [(what, data, None)]
    if id_column in data.index.names:
        data = data.reset_index(id_column)
    table = _as_frame(data, what).rename(columns=str)
    ids = table.pop(id_column)
    if ids.empty or ids.hasnans:
        raise InputError(f"Each row of {what} needs a value in {id_column!r}, and one at least.")
    is_numbered = (
        table.index.name is None and table.index.dtype.kind == "i" and table.index.is_unique
    )
    return [
        (f"{what} of {plain(key)!r}", part.reset_index(drop=True) if is_numbered else part, key)
        for key, part in table.groupby(ids.array, sort=False)
    ]


def refuse_rows(found: list[Series], least: int) -> None:
    """Many lists or arrays of one length under `least` are more likely the rows of one series."""
    lengths = {len(x.values) for x in found if not is_frame(x.given) and np.ndim(x.given) == 1}
    if len(lengths) == 1 and (length := lengths.pop()) < min(least, len(found)):
        raise InputError(
            f"Too short: {found[0].name} has {length:,} steps. A list holds whole series: make a "
            "list of rows into an array first, or give each series the shape [time, 1]."
        )


def as_numbers(data: Any, what: str) -> np.ndarray:
    """Float64 of any shape. None and the masked entries of a masked array become NaN."""
    try:
        array = np.asarray(data)
        is_text = array.dtype == object and any(isinstance(x, str | bytes) for x in array.flat)
        if array.ndim and array.dtype.kind in "biufO" and not is_text:
            array = array.astype(np.float64, copy=False)
            return np.where(data.mask, np.nan, array) if np.ma.is_masked(data) else array
        found = "text" if is_text or array.dtype.kind in "SU" else f"{array.dtype} values"
    except (TypeError, ValueError):
        array, found = np.zeros(1), "rows of unequal length, or values that are no numbers"
    raise InputError(
        f"Expected an array or a data frame of numbers as {what}. "
        f"Received: {found if array.ndim else f'a {type(data).__name__}'}"
    )


def checked(values: np.ndarray, names: Sequence[Name], what: str) -> np.ndarray:
    """Requires `[..., time, columns]` to have the columns `names`, and no infinite value."""
    if values.shape[-1] != len(names):
        raise InputError(
            f"Wrong shape: the last axis of {what} must hold the {len(names)} column(s) "
            f"{str(list(names))[:200]}, after the axis of time. Received: {values.shape}"
        )
    if (is_infinite := np.isinf(values)).any():
        *_, row, column = np.unravel_index(is_infinite.argmax(), values.shape)
        raise InputError(
            f"The column {names[column]!r} of {what} has an infinite value in row {row}. "
            "Write NaN for a value that is missing."
        )
    return values


def _as_table(data: Any, what: str) -> np.ndarray:
    values = as_numbers(data, what)
    if values.ndim > 2:
        raise InputError(
            f"Wrong shape: {what} must be [time] or [time, channels]. Pass several series as a "
            f"list. Received: {values.shape}"
        )
    return values[:, None] if values.ndim == 1 else values


def _as_frame(data: Any, what: str) -> Any:
    frame = data.to_frame() if data.ndim == 1 else data
    labels = frame.columns.map(str)
    if labels.has_duplicates:
        twice = labels[labels.duplicated()][0]
        raise InputError(f"Two columns of {what} are named {twice!r}. Rename or drop one.")
    if frame.index.nlevels > 1:
        raise InputError(
            f"The index of {what} has several levels. Name the one that tells the series apart "
            "as `id_column`, and keep only the time beside it."
        )
    return frame


def _time_column(frame: Any, given: Any, has_role: set[str], what: str) -> str | None:
    if given is None:
        return find_time_column(frame, has_role, what)
    labels = [*map(str, frame.columns), str(frame.index.name)]
    if str(given) not in labels:
        raise InputError(f"`time_column` names no column: {given!r}.{did_you_mean(given, labels)}")
    return str(given)


def _check_are_measured(frames: list[Any], names: list[Any], has_times: bool) -> None:
    """A column is a target by default only if it does not look like an id or a time."""
    frames = [frame.rename(columns=str) for frame in frames]
    for name in names:
        parts = [frame[name].dropna() for frame in frames if name in frame]
        first = parts[0]
        if first.dtype.kind not in "iuf":
            continue
        is_key = all(x.nunique() == 1 for x in parts) and len({x.max() for x in parts}) > 1
        is_counter = len(first) > 3 and first.diff().nunique() == 1 and not has_times
        is_time = first.nunique() > 1 and (is_counter or spells_dates(first))
        is_named = _ID_NAME.fullmatch(name) or (TIME_NAME.fullmatch(name) and not has_times)
        if is_named or ((is_key or is_time) and not (first % 1).any()):
            raise InputError(
                f"The column {name!r} looks like an id or a date. Name the columns to forecast in "
                "`targets`, or pass it as `id_column` or as `time_column`."
            )


def _listed(given: Any) -> list[Any]:
    return [] if given is None else [given] if np.ndim(given) == 0 else list(given)


def chosen(argument: str, given: Any, available: list[Name]) -> tuple[Name, ...]:
    """The columns that an argument names: none, one or a list."""
    is_named = any(isinstance(name, str) for name in available)
    names = [str(name) if is_named else plain(name) for name in _listed(given)]
    for name in names:
        if name not in available:
            raise InputError(
                f"`{argument}` names no column: {name!r}. The columns are {str(available)[:200]}."
            )
    return tuple(available[available.index(name)] for name in names)


def _column_values(column: Any, what: str) -> np.ndarray:
    import pandas as pd

    kind = "number" if column.dtype.kind in "biuf" else pd.api.types.infer_dtype(column)
    numbers = (
        "number",
        "integer",
        "floating",
        "mixed-integer-float",
        "decimal",
        "boolean",
        "empty",
    )
    if kind not in numbers and column.notna().any():
        held = "text" if kind in ("string", "mixed", "mixed-integer") else f"{kind} values"
        is_number = pd.to_numeric(column.astype(str), errors="coerce").notna().to_numpy()
        row = int(np.argmax(column.notna().to_numpy() * (2 - is_number)))
        raise InputError(
            f"The column {column.name!r} of {what} holds {held}, such as "
            f"{str(column.iloc[row])[:40]!r} in row {row}. Make it numbers, name only other "
            "columns as `targets` and inputs, or pass it as `id_column` or as `time_column`."
        )
    return column.to_numpy(np.float64, na_value=np.nan)


def _filled(values: np.ndarray, interval: Interval, times: Any, what: str) -> np.ndarray:
    """With a row of NaN for each time that is skipped."""
    places = interval.places(times, what)
    length = int(places[-1]) + 1
    if length == len(values):
        return values
    if not 0 < length <= max(_ALWAYS_FILLED, _MOST_STEPS_A_ROW * len(values)):
        row = int(np.diff(places).argmax())
        raise InputError(
            f"Over 90% of the times in {what} have no row: {times[row]} is followed by "
            f"{times[row + 1]}. Correct the times, or cut it there into a list of series."
        )
    filled = np.full((length, values.shape[1]), np.nan)
    filled[places] = values
    return filled
