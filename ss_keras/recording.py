"""Validates a run, and records it in `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from ss_keras import distribute, run_folder, storage
from ss_keras.corpus import Corpus
from ss_keras.defaults import Defaults
from ss_keras.progress import describe
from ss_keras.settings import MONITORS, Settings
from ss_keras.translation_score import TranslationScore

_SAMPLES = 5
_STEPS_BETWEEN_POINTS = 20
# Saving the last checkpoint, and leaving the process.
_SECONDS_TO_EXIT = 3
# On the clock, a last phase is left the time that it should need, up to a share of the run.
_LAST_PHASE_SHARE = 0.25
_SECONDS_TO_COMPILE = 90
_LAST_PHASE_STEP_COST = 5


class Recorder(TranslationScore):
    """Goes on from an `earlier` one's state. In the last phase, it counts from `after_step`."""

    def __init__(
        self,
        valid: Corpus,
        folder: Path,
        settings: Settings,
        defaults: Defaults,
        earlier: dict[str, Any] | None,
        after_step: int = 0,
    ) -> None:
        super().__init__(
            valid,
            every_steps=settings.validate_every,
            monitor=settings.monitor,
            patience=settings.patience,
            best_path=folder / run_folder.MODEL,
        )
        self._folder, self._earlier, self._after_step = folder, earlier, after_step
        self._events = folder / run_folder.TENSORBOARD
        self._steps_to_follow = 0 if after_step else settings.sentence_steps or 0
        self._keeps_latest, self._has_parent = defaults.keeps_latest, defaults.scores_start

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self.rows: list[dict[str, Any]] = []
        if self._earlier:
            self._take(self._earlier)
        self._is_chief = distribute.is_chief(self.model.distribute_strategy)
        self._writer = tf.summary.create_noop_writer()
        if self._is_chief:
            with self._writing():
                self._writer = tf.summary.create_file_writer(str(self._events))
            self._run.cleanup.callback(self._close)
        self._seconds_to_score = 0.0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """TensorFlow has one kind of error for a full disk and for a lack of memory."""
        try:
            yield
        except tf.errors.OpError as error:
            reason = storage.disk_trouble(error.message) or error.message.splitlines()[0]
            raise OSError(f"Cannot write {self._events}: {reason}") from error

    def _close(self) -> None:
        with self._writing():
            self._writer.close()

    def _is_fine_tuning(self) -> bool:
        return self._has_parent and not self._step

    def _take(self, state: dict[str, Any]) -> None:
        self.rows = list(state["rows"])
        self._kept, self._start, self._leader = state["kept"], state["start"], state["leader"]
        scores = (row[f"val_{self.monitor}"] for row in self.rows)
        self.best = max(scores, key=lambda score: MONITORS[self.monitor] * score, default=None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._run.step % _STEPS_BETWEEN_POINTS == 0:
            self._plot(logs)
        super().on_train_batch_end(batch, logs)
        run = self._run
        run.seconds_after = _SECONDS_TO_EXIT + self._seconds_to_score
        if run.minutes and self._steps_to_follow:
            seconds = self._steps_to_follow * _LAST_PHASE_STEP_COST * run.seconds / run.step
            most = _LAST_PHASE_SHARE * 60 * run.minutes
            run.seconds_after += min(most, _SECONDS_TO_COMPILE + seconds)

    def _score(self, logs: dict[str, float] | None, is_start: bool = False) -> None:
        began = time.monotonic()
        super()._score(logs, is_start)
        self._seconds_to_score = time.monotonic() - began

    def _report(self, logs: dict[str, float], translations: list[str]) -> None:
        run = self._run
        epoch = run.epoch + 1 if self._step else 0
        row = {
            "step": self._step,
            **({"last_phase_step": run.step} if self._after_step else {"epoch": epoch}),
            "tokens": self.model.sampling_flags.counts.tokens,
            "seconds": round(run.seconds, 1),
        }
        self.rows.append(row | logs)
        if not self._is_chief:
            return
        self._write_rows()
        self._plot(logs)
        samples = list(zip(self._references.items(), translations[:_SAMPLES], strict=False))
        with self._writing(), self._writer.as_default(self._step):
            text = "\n\n".join(
                _verbatim(f"source:    {source}\nreference: {references[0]}\nmodel:     {output}")
                for (source, references), output in samples
            )
            tf.summary.text("translations", text)
            self._writer.flush()
        place = "Last phase" if self._after_step else f"Epoch {epoch}"
        sampled = f"sampled {logs['sampled_share']:.1%}, " if "sampled_share" in logs else ""
        lead = f"{place}, step {self._step}: {describe(logs, ', ')}, {sampled}"
        value, mark = logs[f"val_{self.monitor}"], ""
        if self._kept == [self._step, value]:
            mark = " (best)" if value == self.best else " (kept)"
        beside = ("bleu", "chrf") if MONITORS[self.monitor] > 0 else ("sequence_error_rate",)
        names = dict.fromkeys([self.monitor, *beside, "length_ratio"])
        logging.getLogger("ss_keras").info(
            (lead if self._step else "The starting model: ")
            + ", ".join(f"{name} {logs[f'val_{name}']:.2f}" for name in names)
            + mark
        )

    def _write_rows(self) -> None:
        """Writes them whole from the checkpointed ones, so that a resume repeats none."""
        with storage.replacing(self._folder / run_folder.METRICS) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    @property
    def _step(self) -> int:
        return self._after_step + self._run.step

    def _plot(self, logs: dict[str, float]) -> None:
        with self._writing(), self._writer.as_default(self._step):
            for name, value in logs.items():
                tf.summary.scalar(name, value)

    def best_row(self) -> dict[str, Any]:
        """The metrics of the model that is kept."""
        return [x for x in self.rows if [x["step"], x[f"val_{self.monitor}"]] == self._kept][-1]

    def _get_state(self) -> dict[str, Any]:
        return {**super()._get_state(), "rows": self.rows}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._take(max(state, self._earlier or state, key=lambda record: len(record["rows"])))
        if self._is_chief and self.rows:
            self._write_rows()


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block stays text."""
    return "    " + re.sub(r"\r\n?|\n", "\n    ", text)
