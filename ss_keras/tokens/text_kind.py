"""Tells words and short phrases from sentences, and says what suits each.

docs/training.md has the rules as a table.
"""

import collections
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ss_keras.tokens.scoring import count_words

# How many pairs are enough to judge a corpus by.
SAMPLE_PAIRS = 5000
# BLEU counts runs of four words, so it is zero or erratic on anything shorter.
SHORT_WORDS = 4
_SHORT_CHARACTERS = 60
# With more phrases than this there is enough text for subwords.
_FEW_PAIRS = 20_000
# A closed set has few members, and the next text is unlikely to bring a new one.
_MOST_SYMBOLS, _NEW_SYMBOL_SHARE = 500, 0.02
_SYMBOL_CHARACTERS = 3


class _Side(NamedTuple):
    words: float  # in a row, on average
    is_short: bool  # enough to be spelled out
    is_closed: bool
    is_symbols: bool  # such as phonemes

    @classmethod
    def of(cls, texts: Iterable[str]) -> "_Side":
        distinct = set(texts)
        counts = collections.Counter(word for text in distinct for word in text.split())
        seen_once = sum(count == 1 for count in counts.values())
        is_closed = len(counts) <= _MOST_SYMBOLS and seen_once < _NEW_SYMBOL_SHARE * counts.total()
        return cls(
            statistics.fmean(map(count_words, distinct)),
            statistics.fmean(map(len, distinct)) <= _SHORT_CHARACTERS,
            is_closed,
            is_closed and statistics.fmean(map(len, counts)) <= _SYMBOL_CHARACTERS,
        )


def infer_monitor(targets: Iterable[str]) -> str:
    """The score that tells a better model of these targets from a worse one."""
    side = _Side.of(targets)
    if side.is_symbols:
        return "symbol_error_rate"
    return "character_error_rate" if side.words < SHORT_WORDS else "bleu"


def infer_vocabularies(sample: Sequence[tuple[str, str]], num_pairs: int) -> tuple[str, str]:
    """The kinds of vocabulary for the source and the target. Sentences get subwords."""
    source, target = map(_Side.of, zip(*sample, strict=True))
    has_short_targets = target.is_short and (target.is_symbols or target.words < SHORT_WORDS)
    if not has_short_targets or (num_pairs > _FEW_PAIRS and source.words >= 1.5):
        return "subwords", "subwords"

    def kind(side: _Side) -> str:
        # The lemmas of some whole paradigms are a closed set too, but have to be copied by letter.
        if side.is_symbols or (source.is_closed and target.is_closed):
            return "symbols"
        return "characters" if side.is_short else "subwords"

    return kind(source), kind(target)
