"""Tells a difference between two recipes from the noise of sentences and of seeds."""

import statistics
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest

from ss_keras.scoring import row_statistics

LEVEL = 0.05
Outputs = Sequence[Sequence[str]]  # for each seed, a translation of each row


def p_value(first: Outputs, second: Outputs, references: list[list[str]], metric: str) -> float:
    """sacreBLEU's paired bootstrap over the rows, with each row's seeds kept together.

    Taking each seed's translation as a row of its own would count one sentence several times.
    """
    systems = []
    for outputs in (first, second):
        counts, formulas = zip(
            *(row_statistics(o, references, metric) for o in outputs), strict=True
        )
        systems.append(("", np.sum(counts, 0)))
    pooled: Any = _Pooled(formulas[0])
    _, results = PairedTest(systems, {metric: pooled}, None, "bs")()
    baseline, other = results[_Pooled.name]
    assert not isinstance(baseline, str)
    assert not isinstance(other, str)
    # For no difference at all, sacreBLEU can give its smallest p.
    return 1.0 if baseline.score == other.score else float(other.p_value or 1)


def verdict(gains: Sequence[float], p: float, level: float = LEVEL) -> str:
    """`gains` has each seed's difference, positive where the recipe is the better one."""
    if p < level and (len(gains) == 1 or p_over_seeds(gains) < LEVEL):
        return "better" if sum(gains) > 0 else "worse"
    return "within noise"


def p_over_seeds(gains: Sequence[float]) -> float:
    """A two-sided t-test. A bootstrap over rows cannot see a seed that was lucky on all of them."""
    freedom = len(gains) - 1
    error = statistics.stdev(gains) / len(gains) ** 0.5
    # With t = √freedom · tan(angle), the angle's density goes as cos(angle) ** (freedom - 1).
    found = np.arctan2(abs(statistics.fmean(gains)), error * freedom**0.5)
    angles = np.linspace(0, np.pi / 2, 10_000)
    return float(np.average(angles >= found, weights=np.cos(angles) ** (freedom - 1)))


def summary(values: Sequence[float]) -> dict[str, Any]:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "spread": spread, "seeds": list(values)}


class _Pooled:
    """The methods that `PairedTest` calls on a metric, for rows that are already counted."""

    name = "pooled"

    def __init__(self, formula: Any) -> None:
        self._formula = formula

    def _extract_corpus_statistics(self, counts: np.ndarray, references: None) -> np.ndarray:
        return counts

    def _aggregate_and_compute(self, counts: np.ndarray) -> Any:
        return self._compute_score_from_stats(np.sum(counts, 0))

    def _compute_score_from_stats(self, totals: np.ndarray) -> Any:
        return SimpleNamespace(name=self.name, score=np.float64(self._formula(totals.tolist())))

    def get_signature(self) -> Any:
        return BLEU(references=[[""]]).get_signature()
