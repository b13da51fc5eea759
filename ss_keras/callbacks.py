"""The callbacks that advance the schedule and score translations."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from ss_keras import distribute, schedules, storage
from ss_keras.corpus import Corpus
from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.run_length import RunLength
from ss_keras.sampling import Counts, SamplingFlags
from ss_keras.scoring import score
from ss_keras.settings import DEFAULT_SCHEDULE, MONITORS
from ss_keras.signatures import run_signature


def default_schedule() -> schedules.Schedule:
    """Chosen by the study in docs/study.md."""
    return schedules.Linear(DEFAULT_SCHEDULE["floor"], start=DEFAULT_SCHEDULE["decay_start"])


class ScheduledSampling(keras.callbacks.Callback):
    """Assigns ε before each batch, in every `SamplingFlags` layer of the model.

    It logs `teacher_forcing_probability`, and `sampled_share`: the share of this epoch's tokens
    that were the model's own. Under `steps_per_execution`, ε is constant within a group.

    >>> model.fit(dataset, epochs=10, callbacks=[ScheduledSampling(schedules.Linear(floor=0.75))])

    Args:
        schedule: A schedule, or any function from progress to ε. By default, ε stays at 1 for
            60% of the run and then falls in a line to 0.85.
        unit: What a plain function is given: `"batches"` (the default), `"tokens"` or `"run"`.
    """

    _rank = -1

    def __init__(
        self, schedule: Callable[[float], float] | None = None, unit: str | None = None
    ) -> None:
        super().__init__()
        self.schedule = default_schedule() if schedule is None else schedule
        if not callable(self.schedule) or isinstance(self.schedule, type):
            raise InputError(
                "`schedule` must be a callable, such as schedules.Linear(floor=0.75) or "
                f"schedules.Constant(0.75). Received: {schedule!r}"
            )
        own_unit = getattr(self.schedule, "unit", None)
        if unit and own_unit and unit != own_unit:
            raise InputError(f"`unit` is {unit!r}, but {self.schedule!r} counts {own_unit!r}.")
        self.unit = unit or own_unit or "batches"
        check_choice("unit", self.unit, schedules.UNITS)

    def on_train_begin(self, logs: Any = None) -> None:
        self._layers: list[SamplingFlags] = []
        # `Seq2Seq.fit` brings a RunLength. In another model, this callback may keep its own.
        shared = getattr(self.model, "_run_length", None)
        self._own_run = [] if shared and shared.params is self.params else [RunLength()]
        self._run: RunLength = self._own_run[0] if self._own_run else shared  # type: ignore[assignment]
        for run in self._own_run:
            run._model = self.model
            run.set_params(self.params)
            run.on_train_begin()
        self._epoch_start = Counts(0, 0, 0)
        self._find_layers(required=self.model.built)

    def _find_layers(self, required: bool) -> None:
        self._layers = [x for x in self.model._flatten_layers() if isinstance(x, SamplingFlags)]
        if required and not self._layers:
            raise InputError(
                "The model has nothing to schedule: it holds no ss_keras.SamplingFlags layer. "
                "Draw the flags with one or, if they come from the dataset, drop this callback."
            )

    def _counts(self) -> Counts:
        return self._layers[0].counts if self._layers else Counts(0, 0, 0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for run in self._own_run:
            run.on_epoch_begin(epoch)
        if not self._run.first_batch:
            self._epoch_start = self._counts()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.unit == "run":
            progress = self._run._share()
        elif self.unit == "tokens":
            progress = self._counts().tokens
        else:
            # The layer's count survives a save; the run's covers `initial_epoch` on a new model.
            progress = max(self._counts().batches, self._run.step)
        self._probability = schedules.probability_at(self.schedule, progress)
        for layer in self._layers:
            layer.teacher_forcing_probability.assign(self._probability)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for run in self._own_run:
            run.on_train_batch_end(batch)
        if not self._layers:  # The first batch may have built the model.
            self._find_layers(required=True)
        self._log(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for run in self._own_run:
            run.on_epoch_end(epoch)
        self._log(logs)

    def _log(self, logs: dict[str, float] | None) -> None:
        now, start = self._counts(), self._epoch_start
        if now.batches == start.batches:
            raise InputError(
                "The model's SamplingFlags layer was not called with training=True, so no flags "
                "were drawn. Give your model's `call` a `training` argument."
            )
        if logs is not None:
            logs["teacher_forcing_probability"] = self._probability
            sampled = now.sampled_tokens - start.sampled_tokens
            logs["sampled_share"] = sampled / max(1, now.tokens - start.tokens)

    def _describe(self) -> dict[str, Any]:
        is_known = isinstance(self.schedule, schedules.Schedule)
        schedule = repr(self.schedule) if is_known else f"a function of {self.unit}"
        return {"schedule": schedule}

    def _get_state(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._epoch_start = Counts(*state["epoch_start"])


class TranslationScore(keras.callbacks.Callback):
    """Translates held-out pairs after each epoch, and logs the scores for other callbacks.

    The logs are `val_bleu`, `val_chrf`, `val_word_error_rate`, `val_symbol_error_rate` and
    `val_length_ratio`. A source that stands on several rows has several references. If the
    optimizer has `use_ema`, the averaged weights are the ones scored and saved.

    >>> callbacks = [TranslationScore(valid), keras.callbacks.EarlyStopping("val_bleu", mode="max")]

    Args:
        corpus: The validation pairs.
        beam_size: 1, the default, is greedy search.
        every_steps: Scores this often, and at the end, instead of after each epoch. Stock
            callbacks act only between epochs; the arguments below act on every score.
        monitor: `"bleu"`, `"chrf"`, `"word_error_rate"` or `"symbol_error_rate"`.
        patience: Stops the run after this many scores without a better `monitor`.
        best_path: A `.keras` file in which to keep the model with the best `monitor`.
    """

    _rank = -1

    def __init__(
        self,
        corpus: Corpus,
        *,
        beam_size: int = 1,
        every_steps: int | None = None,
        monitor: str = "bleu",
        patience: int | None = None,
        best_path: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(corpus, Corpus):
            raise InputError(f"`corpus` must be a Corpus. Received: {type(corpus).__name__}")
        check_choice("monitor", monitor, MONITORS)
        counts = {"beam_size": beam_size, "every_steps": every_steps, "patience": patience}
        for name, value in counts.items():
            if value is not None:
                check_number(name, value, 1, whole=True)
        self.best_path = None if best_path is None else Path(best_path)
        if self.best_path and self.best_path.suffix != ".keras":
            raise InputError(f"`best_path` must end in .keras. Received: {best_path}")
        self._references, self._data = corpus.references(), corpus._summary
        self.beam_size, self.every_steps = beam_size, every_steps
        self.monitor, self.patience = monitor, patience

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model, "_signature"):
            raise InputError("TranslationScore needs an ss_keras.Seq2Seq, which can translate.")
        self._run: RunLength = self.model._run_length
        self.best: float | None = None
        self.wait = self._scored_step = 0
        self._latest: dict[str, float] = {}
        if self.best_path and distribute.is_chief(self.model.distribute_strategy):
            self.best_path.parent.mkdir(parents=True, exist_ok=True)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        every = self.every_steps
        if every and self._run.step // every > self._scored_step // every:
            self._score(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = self.model.stop_training or epoch + 1 == self._run.epochs
        if self._scored_step != self._run.step and (is_last or not self.every_steps):
            self._score(logs)
        if logs is not None:
            logs.update(self._latest)

    def _score(self, logs: dict[str, float] | None) -> None:
        with storage.averaged_weights(self.model):
            translations, _ = run_signature(self.model._signature(self.beam_size), self._references)
            scores = score(translations, list(self._references.values()))
            names = (*MONITORS, "length_ratio")
            # Unlike machines can round differently, and all workers have to stop together.
            agreed = distribute.greatest(
                self.model.distribute_strategy, [getattr(scores, name) for name in names]
            )
            self._latest = {f"val_{n}": value for n, value in zip(names, agreed, strict=True)}
            value, sign = self._latest[f"val_{self.monitor}"], MONITORS[self.monitor]
            improved = self.best is None or sign * value > sign * self.best
            # On a tie the later model is kept: BLEU stays at zero for very short outputs.
            if improved or value == self.best:
                self.best = value
                if self.best_path:
                    storage.save_model(self.model, self.best_path)
        self.wait, self._scored_step = 0 if improved else self.wait + 1, self._run.step
        if self.patience and self.wait >= self.patience:
            self.model.stop_training = True
        self._report({**(logs or {}), **self._latest}, translations)

    def _report(self, logs: dict[str, float], translations: list[str]) -> None:
        """Called with each score, for a subclass that keeps a record."""

    def _describe(self) -> dict[str, Any]:
        return {"the validation data": self._data, "monitor": self.monitor}

    def _get_state(self) -> dict[str, Any]:
        return {"step": self._scored_step, "latest": self._latest}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._scored_step, self._latest = state["step"], state["latest"]
