"""The callback that scores translations, and keeps the best model."""

import logging
import os
from typing import Any

import keras

from ss_keras import distribute, significance, storage, text_kind
from ss_keras.averaging import averaged_weights
from ss_keras.corpus import Corpus
from ss_keras.errors import InputError, check_choice, check_number, local_path
from ss_keras.overlap import report_overlap
from ss_keras.run_length import RunLength
from ss_keras.scalars import plain
from ss_keras.scoring import score
from ss_keras.settings import MONITORS
from ss_keras.signatures import run_signature

# A run looks a dozen times, so one sign alone has to be surer than usual.
_SURE_LEVEL = 0.01

_log = logging.getLogger("ss_keras")


def _fitting_monitor(corpus: Corpus) -> str:
    return text_kind.fitting_monitor(target for _, target in corpus._sample(text_kind.SAMPLE_PAIRS))


class TranslationScore(keras.callbacks.Callback):
    """Translates held-out pairs after each epoch, and logs the scores for other callbacks.

    The logs are `val_bleu`, `val_chrf`, `val_sequence_error_rate`, `val_symbol_error_rate`,
    `val_character_error_rate` and `val_length_ratio`. A source that stands on several rows has
    several references. If the optimizer has `use_ema`, the averaged weights are the ones scored
    and saved.

    >>> callbacks = [TranslationScore(valid), keras.callbacks.EarlyStopping("val_bleu", mode="max")]

    Args:
        corpus: The validation pairs.
        beam_size: 1, the default, is greedy search.
        every_steps: Scores this often, and at the end, instead of after each epoch. Stock
            callbacks act only between epochs; the arguments below act on every score.
        monitor: One of those scores, without `val_`. By default BLEU, or an error rate if the
            targets are words, short phrases or symbols.
        patience: Stops the run after this many scores without a better `monitor`.
        best_path: A `.keras` file in which to keep the model with the best `monitor`. A model that
            is trained already is scored first, and stays there until it is beaten beyond noise.
    """

    _rank = -1
    # For so few rows that their best score is mostly luck.
    _keeps_latest = False

    def __init__(
        self,
        corpus: Corpus,
        *,
        beam_size: int = 1,
        every_steps: int | None = None,
        monitor: str | None = None,
        patience: int | None = None,
        best_path: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(corpus, Corpus):
            raise InputError(f"`corpus` must be a Corpus. Received: {type(corpus).__name__}")
        if monitor is not None:
            check_choice("monitor", monitor, MONITORS)
        counts = {"beam_size": beam_size, "every_steps": every_steps, "patience": patience}
        for name, value in counts.items():
            if value is not None:
                check_number(name, value, 1, whole=True)
        self.best_path = None if best_path is None else local_path("best_path", best_path)
        if self.best_path and self.best_path.suffix != ".keras":
            raise InputError(f"`best_path` must end in .keras. Received: {best_path}")
        self._corpus, self._references = corpus, corpus.references()
        self.beam_size, self.every_steps, self.patience = plain(*counts.values())
        self._is_monitor_given = monitor is not None
        self.monitor = monitor or _fitting_monitor(corpus)

    @property
    def _stops_early(self) -> bool:
        return bool(self.patience)

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model, "_signature"):
            raise InputError("TranslationScore needs an ss_keras.Seq2Seq, which can translate.")
        self._run: RunLength = self.model._run_length
        self.best: float | None = None
        self.wait = self._scored_step = 0
        self._latest: dict[str, float] = {}
        # The step and the score of the model in `best_path`.
        self._kept: list[Any] | None = None
        # The score, the translations and the losses of a starting model.
        self._start: dict[str, Any] | None = None
        # The translations with the best score, where a later model need only match it within noise.
        self._leader: list[str] | None = None
        self._has_begun = False
        if made := self._run.origin:
            report_overlap(made.corpus, self._references, "validation")
            if not self._is_monitor_given:  # A few validation rows say less of the targets.
                self.monitor = _fitting_monitor(made.corpus)
        if self.best_path and distribute.is_chief(self.model.distribute_strategy):
            self.best_path.parent.mkdir(parents=True, exist_ok=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if (self.patience or self.best_path) and not self._is_monitor_given:
            level = logging.INFO if self.monitor == "bleu" else logging.WARNING
            _log.log(level, f"The monitor is {self.monitor}, which suits these targets.")
        if self.best is None and self._is_fine_tuning():
            self._score(None, is_start=True)

    def _is_fine_tuning(self) -> bool:
        # The last phase gains too little at a time to be told from noise.
        is_trained = self.model._is_trained and not self.model._sentence_loss
        return bool(self.best_path and is_trained and not self._run.step)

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

    def _score(self, logs: dict[str, float] | None, is_start: bool = False) -> None:
        with averaged_weights(self.model):
            translations, _ = run_signature(self.model._signature(self.beam_size), self._references)
            scores = score(translations, list(self._references.values()))
            names = (*MONITORS, "length_ratio")
            # Unlike machines can round differently, and all workers have to stop together.
            agreed = distribute.greatest(
                self.model.distribute_strategy, [getattr(scores, name) for name in names]
            )
            self._latest = {f"val_{n}": value for n, value in zip(names, agreed, strict=True)}
            value = self._latest[f"val_{self.monitor}"]
            improved = self.best is None or self._gain(value, self.best) > 0
            if self._deserves_keeping(value, translations):
                self._kept = [self._step, value]
                if self.best_path:
                    storage.save_model(self.model, self.best_path)
            if is_start:
                losses = self.model._pair_losses(self._corpus)
                self._start = {"score": value, "translations": translations, "losses": losses}
        if improved:
            is_rough = self._keeps_latest or (self._start and self._has_few_rows)
            self.best, self._leader = value, translations if is_rough else None
        self.wait, self._scored_step = 0 if improved else self.wait + 1, self._run.step
        if self.patience and self.wait >= self.patience:
            self.model.stop_training = True
        self._report({**(logs or {}), **self._latest}, translations)

    @property
    def _step(self) -> int:
        return self._run.step

    def _gain(self, value: float, over: float) -> float:
        return MONITORS[self.monitor] * (value - over)

    def _deserves_keeping(self, value: float, translations: list[str]) -> bool:
        if self._kept is None:
            return True
        if self._start and not self._beats(self._start, value, translations):
            return False
        if self._leader is not None and self.best is not None and self._gain(value, self.best) < 0:
            return self._p_value(self._leader, translations) >= significance.LEVEL
        # On a tie the later model is kept, which has had more training.
        return self._gain(value, self._kept[1]) >= 0

    def _beats(self, start: dict[str, Any], value: float, translations: list[str]) -> bool:
        """Whether the model is better, and not by luck. On few rows, only the loss can show it."""
        is_ahead = self._gain(value, start["score"]) > 0
        if not is_ahead and not self._has_few_rows:
            return False
        losses = self.model._pair_losses(self._corpus)
        is_lower = sum(losses) < sum(start["losses"])
        p = self._agreed(significance.p_of_sums(start["losses"], losses) if is_lower else 1)
        if not is_ahead:
            return p < _SURE_LEVEL
        return (
            p < significance.LEVEL
            or self._p_value(start["translations"], translations) < _SURE_LEVEL
        )

    @property
    def _has_few_rows(self) -> bool:
        return len(self._references) <= significance.FEW_ROWS

    def _p_value(self, first: list[str], second: list[str]) -> float:
        references = list(self._references.values())
        return self._agreed(significance.p_value([first], [second], references, self.monitor))

    def _agreed(self, p: float) -> float:
        return distribute.greatest(self.model.distribute_strategy, [p])[0]

    def _report(self, logs: dict[str, float], translations: list[str]) -> None:
        """Called with each score, for a subclass that keeps a record."""

    def _describe(self) -> dict[str, Any]:
        return {"the validation data": self._corpus._summary, "monitor": self.monitor}

    def _adopt(self, identity: dict[str, Any]) -> None:
        """A resumed run keeps the monitor that was chosen for it."""
        if not self._is_monitor_given:
            self.monitor = identity.get("monitor", self.monitor)

    def _get_state(self) -> dict[str, Any]:
        state = {"step": self._scored_step, "latest": self._latest}
        return state | {"kept": self._kept, "start": self._start, "leader": self._leader}

    def _set_state(self, state: dict[str, Any]) -> None:
        self._scored_step, self._latest = state["step"], state["latest"]
        self._kept, self._start, self._leader = state["kept"], state["start"], state["leader"]
