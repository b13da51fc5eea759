"""The callback that advances the schedule."""

import copy
import logging
from collections.abc import Callable
from typing import Any

from ss_keras import schedules
from ss_keras.errors import InputError, log
from ss_keras.flags import Counts, SamplingFlags
from ss_keras.ops import private_api
from ss_keras.training import default_schedule, loss_guard
from ss_keras.training.dataset_flags import FlagCount
from ss_keras.training.model import FeedbackModel
from ss_keras.training.run import Run
from ss_keras.training.run_callbacks import Clock, Stage

_MANY_EPOCHS = 100
_FAR_AHEAD = 1e15


class ScheduledSampling(Clock):
    """Sets ε, the probability of feeding the truth, in every `SamplingFlags` before each batch.

    It logs `teacher_forcing_probability`, and `sampled_share`: the share of this epoch's tokens
    that were predicted ones. Under `steps_per_execution`, ε is constant within a group.

    >>> model.fit(dataset, epochs=10, callbacks=[ScheduledSampling(schedules.Linear(floor=0.75))])

    Args:
        schedule: A schedule, or any function from progress to ε. By default it suits the model
            and the data, and `fit` says which it is. For tokens, ε stays at 1 for 60% of the run
            and then falls to 0.85. A new `Seq2Seq` starts sooner and falls further, the fewer its
            pairs. It is 0.25 for frame labels. For real values, it falls from 0.5 to 0 over the
            first 60%, and for a `Forecaster` from 1 to 0.5 over the run.
        unit: What a plain function is given: `"batches"` (the default), `"tokens"` or `"run"`.
    """

    stage = Stage.LOGS

    def __init__(
        self, schedule: Callable[[float], float] | None = None, unit: str | None = None
    ) -> None:
        super().__init__()
        self._chosen = copy.copy(default_schedule.TOKENS.schedule)
        self.schedule = self._chosen if schedule is None else schedule
        self.unit = schedules.unit_of(self.schedule, unit or "batches")
        if unit and unit != self.unit:
            raise InputError(f"`unit` is {unit!r}, but {self.schedule!r} counts {self.unit!r}.")

    def plan(self, run: Run) -> None:
        run.has_schedule = True

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        has_flags = any(isinstance(callback, FlagCount) for callback in self.run.callbacks)
        if has_flags and not self.run.stored_identity:  # A resume needs the same callbacks.
            raise InputError(
                "The dataset's own flags would be used, and the ScheduledSampling callback would "
                "change nothing. Leave out either the callback or `append_flags`."
            )
        if not isinstance(self.model, FeedbackModel):  # That one checks its loss itself.
            loss_guard.guard(self.model)
        if self.schedule is self._chosen:
            default = default_schedule.choose(self.model, self.run)
            self.schedule = self._chosen = copy.copy(default.schedule)
            self.unit = self._chosen.unit
            level = logging.WARNING if self.params.get("verbose") else logging.INFO
            log.log(level, default.describe())
        self._epoch_start = Counts(0, 0, 0)
        self._find_layers(required=self.model.built)
        self._first_counts = self._counts()
        self._probability: float | None = None
        if self.unit == "run":
            self._warn_of_early_stop()

    def _warn_of_early_stop(self) -> None:
        """Users often give `fit` far more epochs than they need, and then stop early."""
        start = getattr(self.schedule, "start", 0)
        when = f", and ε starts to fall only after {start:.0%} of it" if start else ""
        # A custom model hides its other callbacks, so many epochs count as early stopping.
        run = self.run
        is_long = run.epochs >= _MANY_EPOCHS and not (run.callbacks or run.steps or run.minutes)
        if run.may_stop_early or is_long:
            log.warning(
                f"The sampling schedule spans the whole run of {run.planned}{when}. A run "
                "that stops early misses the rest, so plan the length that you expect to need."
            )

    def on_train_end(self, logs: Any = None) -> None:
        for layer in self._layers:
            if layer.saves_first_probability:
                layer.saves_first_probability = False
                layer.note_left_probability()
                layer.drop_left_probability()
        has_sampled = self._counts().sampled_tokens > self._first_counts.sampled_tokens
        if self._probability == 1 and not has_sampled and not self._is_teacher_forcing:
            advice = "Start the schedule sooner, or let the run go on until the schedule starts."
            if self.run.minutes and self.run.is_over and self.unit == "run":
                advice = "Give it more minutes: the first steps are slow, as they are compiled."
            log.warning(
                f"Scheduled sampling never began: ε was still 1 when the run ended at step "
                f"{self.run.step:,}, so this was teacher forcing. {advice}"
            )

    @property
    def _is_teacher_forcing(self) -> bool:
        """Whether ε is meant to stay at 1."""
        if self.unit == "run":
            return self.schedule(1) == 1
        if type(self.schedule).__module__ == schedules.__name__:
            return self.schedule(_FAR_AHEAD) == 1
        # A custom schedule may fail so far ahead, so it is trusted unless the run was cut short.
        return not self.model.stop_training or self.run.is_over

    def _find_layers(self, required: bool) -> None:
        layers = private_api.sublayers(self.model)
        self._layers = [x for x in layers if isinstance(x, SamplingFlags)]
        for layer in self._layers:
            # `FeedbackModel.fit` resets ε itself. A custom model must not keep the last one.
            layer.saves_first_probability = not isinstance(self.model, FeedbackModel)
        if required and not self._layers:
            raise InputError(
                "The model has nothing to schedule: it holds no ss_keras.SamplingFlags layer. "
                "Draw the flags with one or, if they come from the dataset, drop this callback."
            )

    def _counts(self) -> Counts:
        return self.run.counts or (self._layers[0].counts if self._layers else Counts(0, 0, 0))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self.run.counts = None  # They are weights, which a callback may have restored.
        if not self.run.first_batch:
            self._epoch_start = self._counts()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.unit == "run":
            progress = self.run.share()
        elif self.unit == "tokens":
            progress = self._counts().tokens
        else:
            # The layer's count survives a save; the run's covers `initial_epoch` on a new model.
            progress = max(self._counts().batches, self.run.step)
        self._probability = schedules.probability_at(self.schedule, progress)
        for layer in self._layers:
            layer.teacher_forcing_probability.assign(self._probability)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        if not self._layers:  # The first batch may have built the model.
            self._find_layers(required=True)
        if self.unit == "tokens" and self._layers[0].may_count_padding:
            raise InputError(
                "The schedule counts tokens, but SamplingFlags is given floats, so it cannot tell "
                'padding from a value of 0. Give it integer ids, with dtype="int32" on the input, '
                "or pass `padding_id=None` if there is no padding."
            )
        self._log(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._log(logs)

    def _log(self, logs: dict[str, float] | None) -> None:
        now, start = self._counts(), self._epoch_start
        if now.batches == start.batches:
            raise InputError(
                "The model's SamplingFlags layer was not called with training=True, so no flags "
                "were drawn. Give your model's `call` a `training` argument."
            )
        if logs is not None and self._probability is not None:
            logs["teacher_forcing_probability"] = self._probability
            sampled = now.sampled_tokens - start.sampled_tokens
            logs["sampled_share"] = sampled / max(1, now.tokens - start.tokens)

    def identity(self) -> dict[str, Any]:
        is_known = isinstance(self.schedule, schedules.Schedule)
        schedule = repr(self.schedule) if is_known else f"a function of {self.unit}"
        return {"schedule": schedule}

    def get_state(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start}

    def set_state(self, state: dict[str, Any]) -> None:
        self._epoch_start = Counts(*state["epoch_start"])
