"""The command line's progress bar."""

import collections
import datetime
import statistics
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ss_keras.text.batching import MAX_BUCKETS
from ss_keras.tokens.sentence_loss import SentenceObjective
from ss_keras.training.run_callbacks import RunCallback

# Where there is no terminal, as in a log file, a line is written this often.
_SECONDS_BETWEEN_LINES = 30
# By then, fewer than half of the steps have compiled a shape.
_STEPS_TO_SETTLE = 2 * MAX_BUCKETS + 1
_FIGURES = {"loss": "loss", "teacher_forcing_probability": "ε", "sentence_score": "sample score"}


def describe(logs: dict[str, float], separator: str) -> str:
    return separator.join(f"{label} {logs[k]:.3f}" for k, label in _FIGURES.items() if k in logs)


class ProgressBar(RunCallback):
    """Shows the loss, ε, target tokens a second and the time left, on standard error."""

    def on_train_begin(self, logs: Any = None) -> None:
        self._console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=1)
        if self._console.is_interactive:
            self.run.cleanup.enter_context(self._bar)
        self._recent: collections.deque[tuple[float, int]] = collections.deque(maxlen=100)
        self._printed_at = -float("inf")

    def _tokens(self) -> int:
        return (self.run.counts or self.model.sampling_flags.counts).tokens

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._began = time.monotonic(), self._tokens()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run, now = self.run, time.monotonic()
        # The time is taken by the run, before any validation that this step has led to.
        tokens = self._tokens() - self._began[1]
        self._recent.append((run.step_ended - self._began[0], tokens))
        # The median leaves out the steps that compiled a new shape.
        seconds, tokens_a_step = (statistics.median(x) for x in zip(*self._recent, strict=True))
        left = seconds * min(
            run.steps_left, (run.epochs - run.epoch) * self.params["steps"] - run.batch
        )
        left = min(left, 60 * run.minutes - run.seconds) if run.minutes else left
        is_sequence_level = isinstance(self.model.step.objective, SentenceObjective)
        place = "sequence-level" if is_sequence_level else f"epoch {run.epoch + 1}"
        text = f"{place}  {describe(logs, '  ')}  "
        if len(self._recent) < _STEPS_TO_SETTLE:
            text += "warming up"
        else:
            text += f"{tokens_a_step / seconds:,.0f} tokens/s  "
            text += f"{datetime.timedelta(seconds=round(max(0, left)))} left"
        self._bar.update(self._task, completed=run.share(), description=text)
        if not self._console.is_interactive and now - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._console.print(f"{run.share():4.0%}  {text}", markup=False, soft_wrap=True)
            self._printed_at = now
