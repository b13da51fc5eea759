"""`Run`: the one record of a `fit`, which its callbacks read."""

import contextlib
import dataclasses
import math
from time import monotonic
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError, log
from ss_keras.flags import Counts
from ss_keras.ops import distribute
from ss_keras.training.metadata import DatasetMetadata

# The epochs of a run that only its steps or its minutes end.
ENDLESS = 10**9


@dataclasses.dataclass(eq=False)
class Run:
    """Where a `fit` ends, and where it stands. During `fit`, it is `model.run`.

    Attributes:
        epochs: The run ends after this many epochs, `steps` or `minutes`, whichever comes first.
        step: The batches trained on so far, also before a resume.
        epoch: The current epoch, from 0.
        batch: The batches done in this epoch.
        epoch_steps: The batches in an epoch, or None while that is unknown.
        seconds: The time that the run has taken, also before a resume.
    """

    epochs: int = ENDLESS
    steps: int | None = None
    minutes: float | None = None
    step: int = 0
    epoch: int = 0
    batch: int = 0
    epoch_steps: int | None = None
    seconds: float = 0.0
    first_second: float = 0.0  # what had passed of `minutes` before the first step
    reserved_seconds: float = 0.0  # what is kept of them for after the last
    # What `fit` was given. Only our own models fill these in.
    callbacks: list[keras.callbacks.Callback] = dataclasses.field(default_factory=list)
    metadata: DatasetMetadata | None = None
    counts: Counts | None = None  # of the flags, as the last step left them
    has_fixed_epochs: bool = False  # by `steps_per_epoch`
    has_schedule: bool = False  # a callback sets ε
    cleanup: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    # Where a resumed run goes on.
    first_epoch: int = 0
    first_batch: int = 0  # until that epoch ends
    batches_to_skip: int = 0  # until they have been read
    stored_identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    _step_offset: int = 0  # not zero if the earlier epochs had another number of batches

    def begin(self, epoch_steps: int | None) -> None:
        self.epoch_steps, self._zero = epoch_steps, monotonic() - self.seconds

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.batch = epoch, self.first_batch
        if self.epoch_steps:
            self.step = epoch * self.epoch_steps + self.batch + self._step_offset

    def end_batch(self, index: int, strategy: tf.distribute.Strategy) -> None:
        """Counts up to the batch that Keras calls `index`. Said twice, it counts once."""
        done = min(self.first_batch + index + 1, self.epoch_steps or math.inf) - self.batch
        if not (done := int(min(done, self.steps_left))):
            return
        self.batch, self.step = self.batch + done, self.step + done
        self.step_ended = monotonic()
        self.seconds = self.step_ended - self._zero
        if self.minutes:
            clock = [self.seconds, self.reserved_seconds]
            self.seconds, self.reserved_seconds = distribute.greatest(strategy, clock)

    def end_epoch(self) -> None:
        self.first_batch, self.epoch_steps = 0, self.epoch_steps or self.batch
        if self.epochs == ENDLESS and not self.batch and not self.is_over:
            raise InputError(
                f"The data gave no batch in epoch {self.epoch + 1}, so it has run out."
            )

    @property
    def steps_left(self) -> float:
        return math.inf if self.steps is None else max(0, self.steps - self.step)

    @property
    def is_over(self) -> bool:
        """Whether the steps or the minutes are used up."""
        return not self.steps_left or self.seconds >= self._last_second

    @property
    def _last_second(self) -> float:
        return 60 * self.minutes - self.reserved_seconds if self.minutes else math.inf

    @property
    def has_known_end(self) -> bool:
        return bool(self.steps or self.minutes or self.epoch_steps)

    @property
    def may_stop_early(self) -> bool:
        """Whether a callback waits only so long for a better score."""
        return any(
            isinstance(x, keras.callbacks.EarlyStopping) or getattr(x, "stops_early", False)
            for x in self.callbacks
        )

    @property
    def planned(self) -> str:
        """The run's length, in words."""
        if self.minutes:
            return f"{self.minutes:g} minutes"
        return f"{self.steps:,} steps" if self.steps else f"{self.epochs:,} epochs"

    def share(self, steps_ahead: int = 0) -> float:
        """The share of the run that is done, from 0 to 1."""
        if not self.has_known_end and self.epochs == 1:
            raise InputError(
                "The schedule spans the run, but the dataset's size is unknown. Give `fit` "
                "`steps_per_epoch`, add a RunLength callback, or give the schedule a `length`."
            )
        within = (self.batch + steps_ahead) / self.epoch_steps if self.epoch_steps else 0
        shares = [(self.epoch + within) / self.epochs]
        if self.steps:
            shares.append((self.step + steps_ahead) / self.steps)
        if self.minutes:
            allowed = max(1e-3, self._last_second - self.first_second)
            # The first step has no time behind it, and must not get a learning rate of zero.
            shares.append((self.seconds - self.first_second + 0.1 * steps_ahead) / allowed)
        return min(1.0, max(shares))

    def get_state(self) -> dict[str, Any]:
        place = [self.epoch, self.batch, self.epoch_steps]
        clock = [self.first_second, self.seconds, self.reserved_seconds]
        return {"step": self.step, "place": place, "clock": clock}

    def set_state(self, state: dict[str, Any]) -> None:
        """If the data is now cut into other batches, it goes on at the same share of its epoch."""
        self.step, (epoch, batch, before) = state["step"], state["place"]
        self.first_second, self.seconds, self.reserved_seconds = state["clock"]
        now = self.epoch_steps or before
        if now != before:
            log.warning(
                f"An epoch had {before:,} batches and now has {now:,}, so the run goes on in "
                "another order."
            )
        batches = epoch * now + batch * now // before
        self.epoch, self.batch = divmod(batches, now)
        self.first_batch = self.batches_to_skip = self.batch
        self._step_offset = self.step - batches
