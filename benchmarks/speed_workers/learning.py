"""Trains a system until it reaches the goal, and counts the target tokens that took."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import task

NEAR_BLEU = task.GOAL_BLEU - 4
CHECKS_PER_EPOCH_WHEN_NEAR = 4
VALIDATION_BATCH_SIZE = 64
WARM_UP_SHARE, DECAY_SHARE = 0.03, 0.6
# Speed is timed at a constant ε, but learning with one from the first step makes OpenNMT-tf repeat
# words without end. So ε follows an inverse sigmoid, which this brings to 0.75 as the run ends.
SIGMOID_K = 555


class Progress:
    """Says when to validate and when to stop, and calls `save` at each best score."""

    def __init__(self, data: Path, translate: task.Translate, save: Callable[[], object]) -> None:
        self.data, self.translate, self.save = data, translate, save
        self.epoch_tokens = sum(task.lengths(data, "en"))
        self.tokens, self.next_check, self.best = 0, 1.0, -1.0
        self.checks: list[dict[str, float]] = []

    def add(self, tokens: int) -> bool:
        """Counts one batch. Returns whether the run is over."""
        self.tokens += tokens
        epochs = self.tokens / self.epoch_tokens
        if epochs < self.next_check:
            return False
        lines = task.read_lines(self.data / "valid.de")
        translations = task.in_sorted_batches(self.translate, lines, VALIDATION_BATCH_SIZE)
        score = task.bleu(translations, self.data / "valid.en").score
        self.checks.append({"tokens": self.tokens, "bleu": score})
        print(f"Epoch {epochs:.2f}: BLEU {score:.2f}", file=sys.stderr, flush=True)
        if score > self.best:
            self.best = score
            self.save()
        interval = 1 / CHECKS_PER_EPOCH_WHEN_NEAR if self.best >= NEAR_BLEU else 1
        self.next_check = min(self.next_check + interval, task.PLANNED_EPOCHS)
        return score >= task.GOAL_BLEU or epochs >= task.PLANNED_EPOCHS

    def run(self, steps: Iterator[int]) -> None:
        """Takes training steps, each of which yields its real target tokens."""
        while not self.add(next(steps)):
            pass

    def write(self, folder: Path) -> None:
        record = {
            "tokens_to_goal": self.tokens if self.best >= task.GOAL_BLEU else None,
            "best_bleu": self.best,
            "epochs": self.tokens / self.epoch_tokens,
            "checks": self.checks,
        }
        (folder / "learned.json").write_text(json.dumps(record, indent=2))


def rate_factor(share: float) -> float:
    """The shape of our own learning rate, at this share of the run. The peers are given it too."""
    return max(0.0, min(1.0, share / WARM_UP_SHARE, (1 - share) / DECAY_SHARE))


def epsilon(batches: float) -> float:
    """OpenNMT-tf's `inverse_sigmoid` schedule, which we are given too."""
    return SIGMOID_K / (SIGMOID_K + math.exp(batches / SIGMOID_K))
