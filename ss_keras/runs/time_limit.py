"""The length of a phase, when `--minutes` covers the whole command."""

from typing import Any

from ss_keras.callbacks.run_length import RunLength
from ss_keras.tokens.translation_score import TranslationScore
from ss_keras.training.run import Run

# Saving the last checkpoint, and leaving the process.
_SECONDS_TO_EXIT = 3
# Sequence-level training is left the time that it should need, up to a share of the run.
_SEQUENCE_LEVEL_SHARE = 0.25
_SECONDS_TO_COMPILE = 90
_STEP_COST = 5  # of one of its steps, in steps on cross-entropy


class PhaseLength(RunLength):
    """Counts the `seconds` before `fit`, and keeps time for a last score and `steps_to_follow`."""

    def __init__(
        self, scorer: TranslationScore, seconds: float, steps_to_follow: int | None, **limits: Any
    ) -> None:
        super().__init__(**limits)
        self._scorer, self._seconds, self._steps_to_follow = scorer, seconds, steps_to_follow

    def plan(self, run: Run) -> None:
        super().plan(run)
        run.seconds = run.first_second = self._seconds

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        run = self.run
        run.reserved_seconds = _SECONDS_TO_EXIT + self._scorer.seconds_to_score
        if run.minutes and self._steps_to_follow and run.step:
            seconds = self._steps_to_follow * _STEP_COST * run.seconds / run.step
            most = _SEQUENCE_LEVEL_SHARE * 60 * run.minutes
            run.reserved_seconds += min(most, _SECONDS_TO_COMPILE + seconds)
        super().on_train_batch_end(batch, logs)
