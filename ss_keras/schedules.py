"""Schedules: the teacher-forcing probability ε as a function of progress.

A schedule is a callable with a `unit`, which says what its argument counts: `"run"` (the share of
the run, from 0 to 1), `"batches"` or `"tokens"` (target tokens).
"""

import math
from typing import Any

from ss_keras.errors import InputError, check_choice, check_number, plain
from ss_keras.ops.configurable import Configurable, register

__all__ = [
    "Constant",
    "Exponential",
    "InverseSigmoid",
    "Linear",
    "Schedule",
    "from_paddle",
    "from_paper",
]

UNITS = ("run", "batches", "tokens")
_STEEPEST_FALL = 0.01


class Schedule(Configurable):
    """The base class of schedules, which give ε, the probability of feeding the true token.

    A subclass sets `unit`, and defines `__call__`, and `get_config` if it takes arguments. The
    base takes none.

    Attributes:
        unit: What progress counts: `"run"` (the share of the run, from 0 to 1), `"batches"` or
            `"tokens"` (target tokens).
    """

    unit: str = "run"

    def __call__(self, progress: float) -> float:
        """Gives the teacher-forcing probability at a point in training.

        Args:
            progress: How far training has come, as one number in `unit`s.

        Returns:
            ε, a float from 0 (always feed the predicted token) to 1 (teacher forcing).
        """
        raise NotImplementedError


@register
class Constant(Schedule):
    """The same ε throughout. `Constant(1.0)` is teacher forcing.

    Args:
        teacher_forcing_probability: ε, the probability of feeding the true token, from 0 to 1.

    Returns:
        A schedule. Called with the number of batches so far, it gives ε as a float.
    """

    unit = "batches"

    def __init__(self, teacher_forcing_probability: float) -> None:
        value = check_number("teacher_forcing_probability", teacher_forcing_probability, 0, 1)
        self.teacher_forcing_probability = value

    def __call__(self, progress: float) -> float:
        return self.teacher_forcing_probability


class _Decay(Schedule):
    def __init__(
        self,
        floor: float = 0.75,
        *,
        start: float = 0,
        length: float | None = None,
        unit: str | None = None,
        initial: float = 1.0,
    ) -> None:
        """ε is `initial` until `start`, moves to `floor` over `length`, and stays there."""
        self.initial = check_number("initial", initial, 0, 1)
        self.unit = unit or ("run" if length is None else "batches")
        check_choice("unit", self.unit, UNITS)
        self.floor = check_number("floor", floor, 0, 1)
        end = 1 if self.unit == "run" else None
        self.start = check_number("start", start, 0, below=end)
        self.length = check_number("length", length, above=0, high=end, optional=True)
        if length is None and self.unit != "run":
            raise InputError(f"A schedule that counts {self.unit} needs a `length`.")
        if unit is None and length is not None and (self.length < 1 or 0 < self.start < 1):
            raise InputError(
                "With a `length`, a schedule counts batches. For shares of the run, pass "
                f'unit="run". Received: start={start!r}, length={length!r}'
            )

    def __call__(self, progress: float) -> float:
        done = (progress - self.start) / (self.length or 1 - self.start)
        if done <= 0:
            return float(self.initial)
        return self.floor if done >= 1 else self._curve(done)

    def get_config(self) -> dict[str, Any]:
        # A checkpoint knows its schedule by these, and older ones have no `initial`.
        return {k: v for k, v in super().get_config().items() if (k, v) != ("initial", 1)}

    def _curve(self, done: float) -> float:
        """ε once the share `done` of the fall is over, for 0 < done < 1."""
        raise NotImplementedError


@register
class Linear(_Decay):
    """ε falls in a straight line.

    >>> Linear(floor=0.5)(0.5)  # half-way through the run
    0.75

    Args:
        floor: The last value of ε.
        start: When the fall begins, in `unit`s. Until then ε is `initial`.
        length: How long the fall takes, in `unit`s. By default, the rest of the run.
        unit: `"run"` (shares of the run), `"batches"` or `"tokens"`. By default `"run"` without
            a `length`, and `"batches"` with one.
        initial: The first value of ε. If it is below `floor`, ε rises.

    Returns:
        A schedule. Called with the progress in `unit`s, it gives ε as a float.
    """

    def _curve(self, done: float) -> float:
        return self.initial - (self.initial - self.floor) * done


@register
class Exponential(_Decay):
    """ε falls by a constant factor: fast at first, then slowly.

    No factor reaches 0. So for a fall to under a hundredth, that curve is stretched to fit.

    Args:
        floor: The last value of ε.
        start: When the fall begins, in `unit`s. Until then ε is `initial`.
        length: How long the fall takes, in `unit`s. By default, the rest of the run.
        unit: `"run"` (shares of the run), `"batches"` or `"tokens"`. By default `"run"` without
            a `length`, and `"batches"` with one.
        initial: The first value of ε. If it is below `floor`, ε rises.

    Returns:
        A schedule. Called with the progress in `unit`s, it gives ε as a float.
    """

    def _curve(self, done: float) -> float:
        low, high = sorted((self.floor, self.initial))
        done = done if self.floor == low else 1 - done  # A rise is a fall, played backwards.
        if low and low >= _STEEPEST_FALL * high:
            return high * (low / high) ** done
        left = (_STEEPEST_FALL**done - _STEEPEST_FALL) / (1 - _STEEPEST_FALL)
        return low + (high - low) * left


@register
class InverseSigmoid(_Decay):
    """ε falls along an S: slowly at first, fast in the middle, and slowly at the end.

    Args:
        floor: The last value of ε.
        start: When the fall begins, in `unit`s. Until then ε is `initial`.
        length: How long the fall takes, in `unit`s. By default, the rest of the run.
        unit: `"run"` (shares of the run), `"batches"` or `"tokens"`. By default `"run"` without
            a `length`, and `"batches"` with one.
        initial: The first value of ε. If it is below `floor`, ε rises.

    Returns:
        A schedule. Called with the progress in `unit`s, it gives ε as a float.
    """

    def _curve(self, done: float) -> float:
        first, now, last = (_falling_sigmoid(10 * x - 5) for x in (0, done, 1))
        return self.floor + (self.initial - self.floor) * (now - last) / (first - last)


def _falling_sigmoid(x: float) -> float:
    """1 / (1 + exp(x)), without overflow."""
    return 0.5 - 0.5 * math.tanh(x / 2)


@register
class PaddleSchedule(Schedule):
    unit = "tokens"

    def __init__(self, schedule_type: str, a: float, b: float) -> None:
        kinds = ("constant", "linear", "exponential", "inverse_sigmoid")
        check_choice("schedule_type", schedule_type, kinds)
        check_number("a", a, 0, None if schedule_type == "inverse_sigmoid" else 1)
        if schedule_type != "constant":
            check_number("b", b, above=0)
        self.schedule_type, self.a, self.b = schedule_type, plain(a), plain(b)

    def __call__(self, progress: float) -> float:
        match self.schedule_type:
            case "constant":
                return self.a
            case "linear":
                return max(self.a, 1 - progress / self.b)
            case "exponential":
                return self.a ** (progress / self.b)
        return _falling_sigmoid(progress * self.a / self.b - math.log(self.b))


@register
class PaperSchedule(Schedule):
    unit = "batches"

    def __init__(self, schedule_type: str, k: float, c: float | None, floor: float) -> None:
        k, c, floor = map(plain, (k, c, floor))
        check_choice("schedule_type", schedule_type, ("linear", "exponential", "inverse_sigmoid"))
        check_number("k", k, *((1, None) if schedule_type == "inverse_sigmoid" else (0, 1)))
        check_number("floor", floor, 0, 1)
        if schedule_type == "linear":
            check_number("c", c, 0)
        elif c is not None:
            raise InputError(f"`c` is the slope of a linear schedule; {schedule_type} has none.")
        self.schedule_type, self.k, self.c, self.floor = schedule_type, k, c, floor

    def __call__(self, progress: float) -> float:
        if self.c is not None:
            value = self.k - self.c * progress
        elif self.schedule_type == "exponential":
            value = self.k**progress
        else:
            value = _falling_sigmoid(progress / self.k - math.log(self.k))
        return max(self.floor, value)


def from_paddle(schedule_type: str = "linear", a: float = 0.75, b: float = 1_000_000) -> Schedule:
    """PaddlePaddle's schedules, over `d` target tokens.

    `"constant"` is a, `"linear"` is max(a, 1 - d/b), `"exponential"` is a^(d/b), and
    `"inverse_sigmoid"` is b / (b + exp(d·a/b)).

    >>> from_paddle("linear", 0.75, 1_000_000)(500_000)
    0.75

    Args:
        schedule_type: One of the four names above.
        a: The formula's a. It is from 0 to 1, or any number from 0 up for `"inverse_sigmoid"`.
        b: The formula's b, above 0. `"constant"` does not use it.

    Returns:
        A schedule. Called with the number of target tokens so far, it gives ε as a float.
    """
    return PaddleSchedule(schedule_type, a, b)


def from_paper(
    schedule_type: str, k: float, c: float | None = None, floor: float = 0.0
) -> Schedule:
    """The schedules of Bengio et al. (2015), over `i` mini-batches, and never below `floor`.

    `"linear"` is k - c·i, `"exponential"` is k^i, and `"inverse_sigmoid"` is k / (k + exp(i/k)).

    Args:
        schedule_type: One of the three names above.
        k: The formula's k. It is from 0 to 1, or at least 1 for `"inverse_sigmoid"`.
        c: How much ε falls with each batch. `"linear"` needs it, and the others take none.
        floor: The least value of ε.

    Returns:
        A schedule. Called with the number of batches so far, it gives ε as a float.
    """
    return PaperSchedule(schedule_type, k, c, floor)


def unit_of(schedule: Any, default: str) -> str:
    """Checks a `schedule` argument, and gives what it counts: `default` for a plain function."""
    if not callable(schedule) or isinstance(schedule, type):
        raise InputError(
            "`schedule` must be a callable, such as schedules.Linear(floor=0.75) or "
            f"schedules.Constant(0.75). Received: {schedule!r}"
        )
    check_choice("unit", unit := getattr(schedule, "unit", None) or default, UNITS)
    return unit


def probability_at(schedule: Any, progress: float) -> float:
    """Calls any schedule, a custom one too, and checks what it returns."""
    returned = schedule(progress)
    try:
        value = float(returned)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 <= value <= 1:
        raise InputError(
            "A schedule must return a teacher_forcing_probability in [0, 1]. "
            f"{schedule!r} returned {returned} at {progress}."
        )
    return value
