"""Validates a run, and records it in `metrics.jsonl` and TensorBoard."""

import json
import logging
import re
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

from ss_keras import distribute, run_folder, storage
from ss_keras.callbacks import TranslationScore
from ss_keras.corpus import Corpus
from ss_keras.settings import Settings

_SAMPLES = 5
_STEPS_BETWEEN_POINTS = 20
# Saving the last checkpoint, and leaving the process.
_SECONDS_TO_EXIT = 2


class Recorder(TranslationScore):
    def __init__(self, valid: Corpus, folder: Path, settings: Settings) -> None:
        super().__init__(
            valid,
            every=settings.validate_every,
            monitor=settings.monitor,
            patience=settings.patience,
            best_path=folder / run_folder.MODEL,
        )
        self._folder = folder

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._rows: list[dict[str, Any]] = []
        self._is_chief = distribute.is_chief(self.model.distribute_strategy)
        self._writer = tf.summary.create_noop_writer()
        if self._is_chief:
            self._writer = tf.summary.create_file_writer(str(self._folder / run_folder.TENSORBOARD))
            self._run.cleanup.callback(self._writer.close)
        self._run.seconds_after = _SECONDS_TO_EXIT

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._run.step % _STEPS_BETWEEN_POINTS == 0:
            self._plot(logs)
        super().on_train_batch_end(batch, logs)

    def _score(self, logs: dict[str, float] | None) -> None:
        began = time.monotonic()
        super()._score(logs)
        self._run.seconds_after = _SECONDS_TO_EXIT + time.monotonic() - began

    def _report(self, logs: dict[str, float], translations: list[str]) -> None:
        run = self._run
        place = {"step": run.step, "epoch": run.epoch + 1, "seconds": round(run.seconds, 1)}
        self._rows.append({**place, **logs})
        if not self._is_chief:
            return
        # Written whole from the checkpointed rows, so that a resume repeats none.
        with storage.replacing(self._folder / run_folder.METRICS) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self._rows))
        self._plot(logs)
        samples = list(zip(self._references.items(), translations[:_SAMPLES], strict=False))
        with self._writer.as_default(run.step):
            text = "\n\n".join(
                _verbatim(f"source:    {source}\nreference: {references[0]}\nmodel:     {output}")
                for (source, references), output in samples
            )
            tf.summary.text("translations", text)
        self._writer.flush()
        logging.getLogger("ss_keras").info(
            f"Epoch {run.epoch + 1}, step {run.step}: loss {logs['loss']:.3f}, "
            f"ε {logs['teacher_forcing_probability']:.3f}, sampled {logs['sampled_share']:.1%}, "
            + ", ".join(
                f"{name} {logs[f'val_{name}']:.2f}"
                for name in dict.fromkeys([self.monitor, "bleu", "chrf", "length_ratio"])
            )
            + " (best)" * (logs[f"val_{self.monitor}"] == self.best)
        )

    def _plot(self, logs: dict[str, float]) -> None:
        with self._writer.as_default(self._run.step):
            for name, value in logs.items():
                tf.summary.scalar(name, value)

    def best_row(self) -> dict[str, Any]:
        return [row for row in self._rows if row[f"val_{self.monitor}"] == self.best][-1]

    def _get_state(self) -> dict[str, Any]:
        return {**super()._get_state(), "rows": self._rows}

    def _set_state(self, state: dict[str, Any]) -> None:
        super()._set_state(state)
        self._rows = state["rows"]


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block stays text."""
    return "    " + re.sub(r"\r\n?|\n", "\n    ", text)
