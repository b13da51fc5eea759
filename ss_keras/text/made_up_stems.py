"""Teaches a model of words to copy: gives some training pairs a made-up stem on both sides."""

import collections
import difflib
import random
from collections.abc import Sequence

from ss_keras.tokens.tokenizer import Tokenizer

_LEAST_LETTERS, _MOST_GROWTH = 3, 2
# With more pairs than this, the corpus has stems enough.
_MOST_PAIRS = 20_000


def _stem(source: Sequence, target: Sequence) -> difflib.Match:
    return difflib.SequenceMatcher(None, source, target, autojunk=False).find_longest_match()


def have_stems(sample: Sequence[tuple[str, str]]) -> bool:
    """Whether the pairs are few, and most have some letters in a row on both sides."""
    if len(sample) > _MOST_PAIRS:
        return False
    return sum(_stem(*pair).size >= _LEAST_LETTERS for pair in sample) > len(sample) / 2


class MadeUpStems:
    """Replaces the longest span that both sides share, but for its last letter.

    That letter often decides the ending. The new ones mostly follow each other as in real stems.

    Args:
        sample: The training pairs.
        tokenizers: The source's and the target's, both of characters.
    """

    def __init__(self, sample: Sequence[tuple[str, str]], tokenizers: Sequence[Tokenizer]) -> None:
        self._pieces = [tokenizer.pieces for tokenizer in tokenizers]
        self._ids = [{x: i for i, x in enumerate(pieces)} for pieces in self._pieces]
        self._after = collections.defaultdict(list)
        for source, target in sample:
            start, _, size = _stem(source, target)
            for place in range(start, start + size):
                if source[place].isalpha() and all(source[place] in ids for ids in self._ids):
                    self._after[source[place - 1 : place]].append(source[place])
        self._letters = sorted({x for letters in self._after.values() for x in letters})
        # Four in five of 100 pairs. A thousand teach more with their real stems, and get none.
        self._share = 0.8 * min(1, (1000 - len(sample)) / 900) if self._letters else 0

    def __call__(self, rows: list[list[int]], rng: random.Random) -> None:
        """Changes the ids of a source and its target."""
        if rng.random() >= self._share:
            return
        source, target = ([x[i] for i in row] for x, row in zip(self._pieces, rows, strict=True))
        *starts, size = _stem(source, target)
        if size < _LEAST_LETTERS:
            return
        old, before = source[starts[0] :][: size - 1], "".join(source[: starts[0]][-1:])
        place, growth = rng.randrange(1, len(old)), rng.randint(-_MOST_GROWTH, _MOST_GROWTH)
        new = []
        for letter in old[:place] + old[max(0, place - growth) :]:
            if letter in self._letters:
                follows = rng.random() < 0.8 and self._after.get(before)
                letter = rng.choice(follows or self._letters)
            new.append(before := letter)
        for row, ids, start in zip(rows, self._ids, starts, strict=True):
            row[start : start + len(old)] = [ids[letter] for letter in new]
