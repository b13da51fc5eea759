"""Validates a run, and records it in `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from ss_keras.errors import log
from ss_keras.ops import distribute, files
from ss_keras.runs import progress_bar, run_folder
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import Settings
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.scoring import MONITORS
from ss_keras.tokens.translation_score import TranslationScore

_SAMPLES = 5
_STEPS_BETWEEN_POINTS = 20


class Recorder(TranslationScore):
    """Goes on from an `earlier` one's state. Its steps count on from `after_step`."""

    state_key, logs_epochs = "Recorder", False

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
        self.keeps_latest, self._has_parent = defaults.keeps_latest, defaults.scores_start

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
            self.run.cleanup.callback(self._close)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """TensorFlow has one kind of error for a full disk and for a lack of memory."""
        try:
            yield
        except tf.errors.OpError as error:
            reason = files.disk_trouble(error.message) or error.message.splitlines()[0]
            raise OSError(f"Cannot write {self._events}: {reason}") from error

    def _close(self) -> None:
        with self._writing():
            self._writer.close()

    def is_fine_tuning(self) -> bool:
        return self._has_parent and not self.total_step

    def _take(self, state: dict[str, Any]) -> None:
        self.rows = list(state["rows"])
        self.kept, self.start, self.leader = state["kept"], state["start"], state["leader"]
        scores = (row[f"val_{self.monitor}"] for row in self.rows)
        self.best = max(scores, key=lambda score: MONITORS[self.monitor] * score, default=None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.run.step % _STEPS_BETWEEN_POINTS == 0:
            self._plot(logs)
        super().on_train_batch_end(batch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        """The command says which model was kept, once every phase is over."""

    def report(self, logs: dict[str, float], translations: list[str]) -> None:
        run = self.run
        epoch = run.epoch + 1 if self.total_step else 0
        row = {
            "step": self.total_step,
            **({"last_phase_step": run.step} if self._after_step else {"epoch": epoch}),
            "tokens": self.model.sampling_flags.counts.tokens,
            "seconds": round(run.seconds, 1),
        }
        self.rows.append(row | logs)
        if not self._is_chief:
            return
        self._write_rows()
        self._plot(logs)
        samples = list(zip(self.references.items(), translations[:_SAMPLES], strict=False))
        with self._writing(), self._writer.as_default(self.total_step):
            text = "\n\n".join(
                _verbatim(f"source:    {source}\nreference: {references[0]}\nmodel:     {output}")
                for (source, references), output in samples
            )
            tf.summary.text("translations", text)
            self._writer.flush()
        place = "Sequence-level training" if self._after_step else f"Epoch {epoch}"
        sampled = f"sampled {logs['sampled_share']:.1%}, " if "sampled_share" in logs else ""
        lead = f"{place}, step {self.total_step}: {progress_bar.describe(logs, ', ')}, {sampled}"
        value, mark = logs[f"val_{self.monitor}"], ""
        if self.kept == [self.total_step, value]:
            mark = " (best)" if value == self.best else " (kept)"
        beside = ("bleu", "chrf") if MONITORS[self.monitor] > 0 else ("sequence_error_rate",)
        names = dict.fromkeys([self.monitor, *beside, "length_ratio"])
        log.info(
            (lead if self.total_step else "The starting model: ")
            + ", ".join(f"{name} {logs[f'val_{name}']:.2f}" for name in names)
            + mark
        )

    def _write_rows(self) -> None:
        """Writes them whole from the checkpointed ones, so that a resume repeats none."""
        text = "".join(json.dumps(row) + "\n" for row in self.rows)
        run_folder.write_text(self._folder / run_folder.METRICS, text)

    @property
    def total_step(self) -> int:
        return self._after_step + self.run.step

    def _plot(self, logs: dict[str, float]) -> None:
        with self._writing(), self._writer.as_default(self.total_step):
            for name, value in logs.items():
                tf.summary.scalar(name, value)

    def best_row(self) -> dict[str, Any]:
        """The metrics of the model that is kept."""
        return [x for x in self.rows if [x["step"], x[f"val_{self.monitor}"]] == self.kept][-1]

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "rows": self.rows}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._take(max(state, self._earlier or state, key=lambda record: len(record["rows"])))
        if self._is_chief and self.rows:
            self._write_rows()


def _verbatim(text: str) -> str:
    """TensorBoard renders Markdown, in which an indented block stays text."""
    return "    " + re.sub(r"\r\n?|\n", "\n    ", text)
