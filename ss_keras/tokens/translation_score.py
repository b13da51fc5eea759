"""The callback that scores translations, and keeps the best model."""

import logging
import os
import time
from typing import Any

from ss_keras.errors import InputError, check_choice, check_number, local_path, log
from ss_keras.ops import distribute
from ss_keras.tokens import best_model, overlap, text_kind
from ss_keras.tokens.best_model import LABEL_ERROR_RATE
from ss_keras.tokens.examples import held_out
from ss_keras.tokens.interfaces import GeneratesText
from ss_keras.tokens.scoring import MONITORS, score
from ss_keras.tokens.sentence_loss import SentenceObjective
from ss_keras.training import keras_file
from ss_keras.training.averaging import averaged_weights
from ss_keras.training.run_callbacks import RunCallback, Stage


def _infer_monitor(corpus: Any) -> str:
    return text_kind.infer_monitor(target for _, target in corpus.sample(text_kind.SAMPLE_PAIRS))


class TranslationScore(RunCallback):
    """Translates held-out pairs after each epoch, and logs the scores for other callbacks.

    The logs are `val_bleu`, `val_chrf`, `val_sequence_error_rate`, `val_symbol_error_rate`,
    `val_character_error_rate` and `val_length_ratio`. With `aligned=True`, the default monitor is
    `val_label_error_rate`. A source that stands on several rows has several references. If the
    optimizer has `use_ema`, the averaged weights are the ones scored and saved.

    >>> callbacks = [TranslationScore(valid), keras.callbacks.EarlyStopping("val_bleu", mode="max")]

    Args:
        corpus: The validation pairs: a `Corpus`, or `(features, texts)` for an `EncoderDecoder`.
        beam_size: 1, the default, is greedy search.
        every_steps: Scores this often, and at the end, instead of after each epoch. An epoch logs
            the latest score, or a new one if there is none yet or another callback monitors it.
        monitor: One of those scores, without `val_`. By default BLEU, or an error rate if the
            targets are words, short phrases or symbols.
        patience: Stops the run after this many scores without a better `monitor`.
        best_path: A `.keras` file in which to keep the model with the best `monitor`. A model that
            is trained already is scored first, and stays there until it is significantly beaten.
    """

    stage = Stage.LOGS
    # Keeps a later model that is within noise of the best: on few rows, the best is mostly luck.
    keeps_latest = False
    logs_epochs = True

    def __init__(
        self,
        corpus: Any,
        *,
        beam_size: int = 1,
        every_steps: int | None = None,
        monitor: str | None = None,
        patience: int | None = None,
        best_path: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        corpus = held_out(corpus)
        if monitor is not None:
            check_choice("monitor", monitor, best_model.MONITORS)
        self.beam_size = check_number("beam_size", beam_size, 1, whole=True, optional=True)
        self.every_steps = check_number("every_steps", every_steps, 1, whole=True, optional=True)
        self.patience = check_number("patience", patience, 1, whole=True, optional=True)
        self.best_path = None if best_path is None else local_path("best_path", best_path)
        if self.best_path and self.best_path.suffix != ".keras":
            raise InputError(f"`best_path` must end in .keras. Received: {best_path}")
        self._corpus, self.references = corpus, corpus.references()
        self.stops_early, self._is_monitor_given = bool(patience), monitor is not None
        self.monitor = monitor or _infer_monitor(corpus)

    def on_train_begin(self, logs: Any = None) -> None:
        if not isinstance(self.model, GeneratesText):
            raise InputError("TranslationScore needs a model that translates, such as a Seq2Seq.")
        self.model.check_pairs(self._corpus)
        if self._is_monitor_given and self.monitor == LABEL_ERROR_RATE and not self.model.aligned:
            raise InputError(f"Only a model with `aligned=True` has a {LABEL_ERROR_RATE}.")
        # These four are the `best_model.History`.
        self.best: float | None = None
        self.kept: list[Any] | None = None
        self.start: dict[str, Any] | None = None
        self.leader: list[str] | None = None
        self.wait = self._scored_step = 0
        self._latest: dict[str, float] = {}
        self._has_begun, self.seconds_to_score = False, 0.0
        made = self.run.metadata if self.run.metadata and self.run.metadata.is_whole else None
        if made:
            overlap.report_overlap(made.data, self.references, "validation")
        if not self._is_monitor_given:
            # A few validation rows say less of the targets, and a resumed run keeps its choice.
            inferred = _infer_monitor(made.data) if made else self.monitor
            inferred = LABEL_ERROR_RATE if self.model.aligned else inferred
            self.monitor = self.run.stored_identity.get("monitor", inferred)
        if self.best_path and distribute.is_chief(self.model.distribute_strategy):
            self.best_path.parent.mkdir(parents=True, exist_ok=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if (self.patience or self.best_path) and not self._is_monitor_given:
            level = logging.INFO if self.monitor == "bleu" else logging.WARNING
            log.log(level, f"The monitor is {self.monitor}, which suits these targets.")
        if self.best is None and self.is_fine_tuning():
            self._score(None, is_start=True)

    def is_fine_tuning(self) -> bool:
        # Minimum-risk training gains too little at a time to be told from noise.
        if isinstance(self.model.step.objective, SentenceObjective):
            return False
        return bool(self.best_path and self.model.is_trained and not self.run.step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        every = self.every_steps
        if every and self.run.step // every > self._scored_step // every:
            self._score(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = self.model.stop_training or epoch + 1 == self.run.epochs
        if self._scored_step != self.run.step and (is_last or not self.every_steps):
            self._score(logs)
        elif self._scored_step != self.run.step and self._is_wanted_now():
            with averaged_weights(self.model):
                self._measure()
        if logs is not None:
            logs.update(self._latest)

    def _is_wanted_now(self) -> bool:
        """`CSVLogger` needs a score in the first epoch, and a monitor needs a new one in each."""
        monitors = (getattr(callback, "monitor", None) for callback in self.run.callbacks)
        return self.logs_epochs and (not self._latest or any(x in self._latest for x in monitors))

    def on_train_end(self, logs: Any = None) -> None:
        if self.start and self.kept and not self.kept[0]:
            log.warning(
                f"Nothing beat the starting model significantly, so {self.best_path} holds it. The "
                "model in memory is the fine-tuned one."
            )

    def _measure(self) -> list[str]:
        """Translates, and puts the scores in `_latest`."""
        translations = self.model.generate_texts(self.references, self.beam_size)
        scores = score(translations, list(self.references.values()))
        names = {name: getattr(scores, name) for name in (*MONITORS, "length_ratio")}
        if self.model.aligned:
            wrong, labels = self._rules.label_errors(translations).sum(0)
            names[LABEL_ERROR_RATE] = float(100 * wrong / labels)
        # Different machines can round differently, and all workers have to stop together.
        agreed = distribute.greatest(self.model.distribute_strategy, list(names.values()))
        self._latest = {f"val_{n}": value for n, value in zip(names, agreed, strict=True)}
        return translations

    def _score(self, logs: dict[str, float] | None, is_start: bool = False) -> None:
        began = time.monotonic()
        with averaged_weights(self.model):
            translations = self._measure()
            value = self._latest[f"val_{self.monitor}"]
            improved = self.best is None or self._rules.gain(value, self.best) > 0
            if self._rules.should_keep(value, translations, self):
                self.kept = [self.total_step, value]
                if self.best_path:
                    keras_file.save_model(self.model, self.best_path)
            if is_start:
                losses = self.model.pair_losses(self._corpus)
                self.start = {"score": value, "translations": translations, "losses": losses}
        if improved:
            is_noisy = self.keeps_latest or (self.start and self._rules.has_few_rows)
            self.best, self.leader = value, translations if is_noisy else None
        self.wait, self._scored_step = 0 if improved else self.wait + 1, self.run.step
        if self.patience and self.wait >= self.patience:
            self.model.stop_training = True
        self.report({**(logs or {}), **self._latest}, translations)
        self.seconds_to_score = time.monotonic() - began

    @property
    def total_step(self) -> int:
        return self.run.step

    @property
    def _rules(self) -> best_model.BestModelRules:
        references = list(self.references.values())
        return best_model.BestModelRules(self.model, self._corpus, references, self.monitor)

    def report(self, logs: dict[str, float], translations: list[str]) -> None:
        """Called with each score, for a subclass that keeps a record."""

    def identity(self) -> dict[str, Any]:
        return {"the validation data": self._corpus.summary, "monitor": self.monitor}

    def get_state(self) -> dict[str, Any]:
        state = {"step": self._scored_step, "latest": self._latest}
        return state | {"kept": self.kept, "start": self.start, "leader": self.leader}

    def set_state(self, state: dict[str, Any]) -> None:
        self._scored_step, self._latest = state["step"], state["latest"]
        self.kept, self.start, self.leader = state["kept"], state["start"], state["leader"]
