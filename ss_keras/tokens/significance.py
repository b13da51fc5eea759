"""Tells a difference between two recipes from the noise of sentences and of seeds."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.tokens.scoring import row_statistics

LEVEL = 0.05
# The scores of so few rows cannot tell two good models apart.
FEW_ROWS = 100
_TRIALS = 2000
Outputs = Sequence[Sequence[str]]  # for each seed, a translation of each row


def p_value(first: Outputs, second: Outputs, references: list[list[str]], metric: str) -> float:
    """A two-sided paired randomisation test over the rows, with each row's seeds kept together.

    It is how often the scores differ at least as much once a coin decides, for each row, which
    system gets which translation. Taking each seed's translation as a row of its own would count
    one sentence several times.
    """
    systems = []
    for outputs in (first, second):
        counts, formulas = zip(
            *(row_statistics(o, references, metric) for o in outputs), strict=True
        )
        systems.append(np.sum(counts, 0, dtype=float))
    return _randomised(systems[0], systems[1], formulas[0])


def p_of_sums(first: Sequence[float], second: Sequence[float]) -> float:
    """The same test, of the sums of a number that each row has."""
    return _randomised(np.array(first)[:, None], np.array(second)[:, None], sum)


def _randomised(first: np.ndarray, second: np.ndarray, formula: Callable[[list], float]) -> float:
    first_sum, second_sum, changes = first.sum(0), second.sum(0), second - first

    def gap(moved: Any) -> float:
        return abs(formula((first_sum + moved).tolist()) - formula((second_sum - moved).tolist()))

    found, coins = gap(0) - 1e-9, np.random.default_rng(0)
    as_large = sum(
        gap((coins.random(len(changes)) < 0.5) @ changes) >= found for _ in range(_TRIALS)
    )
    return (1 + as_large) / (1 + _TRIALS)


def verdict(gains: Sequence[float], p: float, level: float = LEVEL) -> str:
    """`gains` has each seed's difference, positive where the recipe is the better one."""
    if p < level and (len(gains) == 1 or p_over_seeds(gains) < LEVEL):
        return "better" if sum(gains) > 0 else "worse"
    return "within noise"


def p_over_seeds(gains: Sequence[float]) -> float:
    """A two-sided t-test. A test over rows cannot see a seed that was lucky on all of them."""
    # freedom / (freedom + t²) comes to the share of the gains' squares that is noise.
    squares = np.mean(np.square(gains, dtype=float))
    noise = min(np.var(gains) / squares, 1) if squares else 1
    return float(tf.math.betainc(*np.array([(len(gains) - 1) / 2, 0.5, noise])))


def summary(values: Sequence[float]) -> dict[str, Any]:
    spread = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "spread": spread, "seeds": list(values)}
