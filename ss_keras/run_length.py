"""Where a run stands, which the learning rate and the schedules follow."""

import contextlib
import logging
import math
from time import monotonic
from typing import Any

import keras

from ss_keras import distribute
from ss_keras.errors import InputError, check_number
from ss_keras.learning_rate import RateCurve
from ss_keras.origin import Origin
from ss_keras.scalars import plain


class RunLength(keras.callbacks.Callback):
    """Ends a run after some steps or minutes, and stretches the schedules to that end.

    The run ends at whichever comes first: the steps, the minutes or `fit`'s epochs.

    >>> model.fit(dataset, epochs=1000, callbacks=[RunLength(minutes=3), ScheduledSampling()])

    Args:
        steps: The number of batches.
        minutes: Wall time from the start of `fit`.
    """

    # `Seq2Seq.fit` sorts callbacks by this: what others read comes first, what reads them last.
    _rank = -2

    def __init__(self, *, steps: int | None = None, minutes: float | None = None) -> None:
        super().__init__()
        if steps is not None:
            check_number("steps", steps, 1, whole=True)
        if minutes is not None:
            check_number("minutes", minutes, above=0)
        self.steps, self.minutes = plain(steps, minutes)
        self.epoch = self.batch = self.step = 0
        # The batches of this epoch that were trained on before a resume.
        self.first_batch = 0
        # Time that counts against `minutes`: what passed before `fit`, and what is to follow it.
        self.seconds_before = self.seconds_after = 0.0
        # What `Seq2Seq.fit` was given, for a checkpoint to read.
        self.fixed_epoch_steps = False
        self.callbacks: list[keras.callbacks.Callback] = []
        self.origin: Origin | None = None
        # `Seq2Seq.fit` closes this, even after an error.
        self.cleanup = contextlib.ExitStack()

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        model._run_length = self

    def on_train_begin(self, logs: Any = None) -> None:
        self.epochs, self.epoch_steps = self.params["epochs"], self.params["steps"]
        self.epoch = self.batch = self.step = self.first_batch = 0
        self._began = monotonic()
        self._seconds_at_start = self.seconds = self.seconds_before
        self._resumed_seconds = self._reserved = 0.0
        # Not zero if the epochs before a resume had another number of batches.
        self._step_offset = 0
        self.rate = RateCurve(self.model.optimizer, self.callbacks)
        if self._may_stop_early and self.rate.follows_run():
            self.rate.report_span(self._planned)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self.batch = epoch, self.first_batch
        if self.epoch_steps:
            self.step = epoch * self.epoch_steps + self.batch + self._step_offset

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.first_batch and self.batch == self.epoch_steps:
            raise StopIteration  # How `fit` learns that a resumed epoch is a shorter one.
        if self.rate.follows_run() and self._has_known_end:
            shares = self._share(), self._share(self.model.steps_per_execution)
            self.rate.follow(*shares, self.step if self.minutes else None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        done = min(self.first_batch + batch + 1, self.epoch_steps or math.inf) - self.batch
        done = int(min(done, self._steps_left))
        self.batch += done
        self.step += done
        self.step_ended = monotonic()
        self.seconds = self.seconds_before + self._resumed_seconds + self.step_ended - self._began
        if self.minutes:
            self.seconds, self._reserved = distribute.greatest(
                self.model.distribute_strategy, [self.seconds, self.seconds_after]
            )
        if self._is_over:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.first_batch = 0
        self.epoch_steps = self.epoch_steps or self.batch
        if logs is not None:
            logs.update(self.rate.logs())

    def on_train_end(self, logs: Any = None) -> None:
        has_stopped = self.model.stop_training and not self._is_over
        if has_stopped and self.rate.follows_run() and self._has_known_end:
            self.rate.report_stop(self._share())
        self.model._run_length = None
        self.rate.restore()

    @property
    def _may_stop_early(self) -> bool:
        """Whether a callback waits only so long for a better score."""
        return any(
            isinstance(x, keras.callbacks.EarlyStopping) or getattr(x, "_stops_early", False)
            for x in self.callbacks
        )

    @property
    def _planned(self) -> str:
        """The run's length, in words."""
        if self.minutes:
            return f"{self.minutes:g} minutes"
        return f"{self.steps:,} steps" if self.steps else f"{self.epochs:,} epochs"

    @property
    def _steps_left(self) -> float:
        return math.inf if self.steps is None else max(0, self.steps - self.step)

    @property
    def _is_over(self) -> bool:
        return not self._steps_left or self.seconds >= self._last_second

    @property
    def _last_second(self) -> float:
        return 60 * self.minutes - self._reserved if self.minutes else math.inf

    @property
    def _has_known_end(self) -> bool:
        return bool(self.steps or self.minutes or self.epoch_steps)

    def _share(self, steps_ahead: int = 0) -> float:
        """The share of the run that is done, from 0 to 1."""
        if not self._has_known_end and self.epochs == 1:
            raise InputError(
                "The schedule spans the run, but the dataset's size is unknown. Give `fit` "
                "`steps_per_epoch`, add a RunLength callback, or give the schedule a `length`."
            )
        within = (self.batch + steps_ahead) / self.epoch_steps if self.epoch_steps else 0
        shares = [(self.epoch + within) / self.epochs]
        if self.steps:
            shares.append((self.step + steps_ahead) / self.steps)
        if self.minutes:
            allowed = max(1e-3, self._last_second - self._seconds_at_start)
            # The first step has no time behind it, and must not get a learning rate of zero.
            shares.append((self.seconds - self._seconds_at_start + 0.1 * steps_ahead) / allowed)
        return min(1.0, max(shares))

    def _get_state(self) -> dict[str, Any]:
        clock = [self._seconds_at_start, self.seconds, self._reserved]
        place = [self.epoch, self.batch, self.epoch_steps]
        return {"step": self.step, "place": place, "clock": clock, "leaves_rate": self.rate.is_left}

    def _set_state(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._seconds_at_start, self.seconds, self._reserved = state["clock"]
        # If the data is now cut into other batches, the run goes on at the same share of its epoch.
        epoch, batch, epoch_steps = state["place"]
        if epoch_steps != self.epoch_steps:
            logging.getLogger("ss_keras").warning(
                f"An epoch had {epoch_steps:,} batches and now has {self.epoch_steps:,}, so the "
                "run goes on in another order."
            )
        batches = epoch * self.epoch_steps + batch * self.epoch_steps // epoch_steps
        self.epoch, self.first_batch = divmod(batches, self.epoch_steps)
        self.batch, self._step_offset = self.first_batch, self.step - batches
        self.rate.resume(state["leaves_rate"])
        # Starting up again is not charged a second time.
        self.seconds_after = self._reserved
        self._resumed_seconds = self.seconds - self.seconds_before
