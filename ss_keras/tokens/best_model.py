"""Decides which of a run's models is kept in `TranslationScore`'s `best_path`."""

import dataclasses
from typing import Any, Protocol

import numpy as np
from rapidfuzz.distance import Hamming

from ss_keras.ops import distribute
from ss_keras.tokens import scoring, significance
from ss_keras.tokens.sequence_model import SequenceModel

# The share of wrong labels, of a model that gives one for each position.
LABEL_ERROR_RATE = "label_error_rate"
MONITORS = {**scoring.MONITORS, LABEL_ERROR_RATE: -1}
# A run is scored a dozen times, so one test alone has to pass at a stricter level.
_STRICT_LEVEL = 0.01


class History(Protocol):
    """What a run's earlier scores have left. Each is None until there is one."""

    best: float | None  # the best score
    kept: list[Any] | None  # the step and the score of the model that is kept
    start: dict[str, Any] | None  # the score, translations and losses before fine-tuning
    leader: list[str] | None  # the best translations, if a later model need only match them


@dataclasses.dataclass
class BestModelRules:
    """Compares `model`, as it is now, with its earlier states, by `monitor` on `corpus`."""

    model: SequenceModel
    corpus: Any
    references: list[list[str]]
    monitor: str

    @property
    def has_few_rows(self) -> bool:
        return len(self.references) <= significance.FEW_ROWS

    def gain(self, value: float, over: float) -> float:
        """Positive if `value` is the better score."""
        return MONITORS[self.monitor] * (value - over)

    def should_keep(self, value: float, translations: list[str], past: History) -> bool:
        """Whether the model, which gave these, replaces the one that is kept."""
        if past.kept is None:
            return True
        if past.start and not self._beats(past.start, value, translations):
            return False
        if past.leader is not None and past.best is not None and self.gain(value, past.best) < 0:
            return self._p_value(past.leader, translations) >= significance.LEVEL
        # On a tie the later model is kept, which has had more training.
        return self.gain(value, past.kept[1]) >= 0

    def _beats(self, start: dict[str, Any], value: float, translations: list[str]) -> bool:
        """Whether the model is better, and not by luck. On few rows, only the loss can show it."""
        is_ahead = self.gain(value, start["score"]) > 0
        if not is_ahead and not self.has_few_rows:
            return False
        losses = self.model.pair_losses(self.corpus)
        is_lower = sum(losses) < sum(start["losses"])
        p_loss = self._agreed(significance.p_of_sums(start["losses"], losses) if is_lower else 1)
        if not is_ahead:
            return p_loss < _STRICT_LEVEL
        if p_loss < significance.LEVEL:
            return True
        return self._p_value(start["translations"], translations) < _STRICT_LEVEL

    def _p_value(self, first: list[str], second: list[str]) -> float:
        if self.monitor == LABEL_ERROR_RATE:
            wrong = (self.label_errors(x)[:, 0].tolist() for x in (first, second))
            return self._agreed(significance.p_of_sums(*wrong))
        return self._agreed(significance.p_value([first], [second], self.references, self.monitor))

    def label_errors(self, outputs: list[str]) -> np.ndarray:
        """For each row: the labels that differ from its nearest reference's, and all of them."""
        tokenize, counts = self.model.target_tokenizer.tokenize, []
        truths = iter(tokenize([x for row in self.references for x in row]).to_list())
        for found, row in zip(tokenize(outputs).to_list(), self.references, strict=True):
            counts.append([min(Hamming.distance(found, next(truths)) for _ in row), len(found)])
        return np.array(counts)

    def _agreed(self, p: float) -> float:
        return distribute.greatest(self.model.distribute_strategy, [p])[0]
