"""What a text model learns from its corpus, besides weights, to read the rows that people send."""

import dataclasses
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pydantic
import tensorflow as tf

from ss_keras.text import made_up_stems, words
from ss_keras.text.copying import Copier, marker_ids
from ss_keras.text.letter_case import Recaser
from ss_keras.text.made_up_spans import MadeUpSpans
from ss_keras.tokens import text_kind
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.scoring import count_words
from ss_keras.tokens.tokenizer import Tokenizer

_LEARNED_ROWS = 30_000
# Changes the ids of a source and its target, which have no end token.
Augment = Callable[[list[list[int]], random.Random], None]


@dataclasses.dataclass(frozen=True)
class LengthCheck:
    """Tells a translation that is too short to be whole, by Gale and Church's model of length."""

    ratio: float  # of the targets' bytes to the sources'
    slack: float  # 0.5% of the targets fall shorter than this times the root of the source's bytes

    @classmethod
    def learn(cls, sample: Sequence[tuple[str, str]]) -> Self:
        source, target = np.array([[len(x.encode()) for x in pair] for pair in sample]).T
        ratio = target.sum() / source.sum()
        return cls(float(ratio), float(np.quantile((ratio * source - target) / source**0.5, 0.995)))

    def is_short(self, source: tf.Tensor, translation: tf.Tensor) -> tf.Tensor:
        size, found = (tf.cast(tf.strings.length(x), tf.float32) for x in (source, translation))
        expected = self.ratio * size
        return found < tf.minimum(expected - self.slack * tf.sqrt(size), 0.8 * expected)


@dataclasses.dataclass(frozen=True)
class TextRules:
    """With none of them, a model reads and writes text as it stands."""

    recaser: Recaser | None = None
    copier: Copier | None = None
    length_check: LengthCheck | None = None
    passes_wordless: bool = False  # A row without a word is its own translation.
    varies_stems: bool = False

    @classmethod
    def learn(cls, corpus: Corpus, tokenizers: Sequence[Tokenizer]) -> Self:
        sample = corpus.sample(_LEARNED_ROWS)
        sources, _ = sides = [list(side) for side in zip(*sample, strict=True)]
        if min(statistics.fmean(map(count_words, x)) for x in sides) < text_kind.SHORT_WORDS:
            # A word's case may be part of its stem.
            if not any(x.is_spaced for x in tokenizers) and made_up_stems.have_stems(sample):
                return cls(varies_stems=True)
            return cls(Recaser.learn(sources))
        copier = Copier.learn(sample) if all(map(marker_ids, tokenizers)) else None
        has_words = np.mean(words.matches(sources, r".*\pL.*")) > 0.95
        return cls(Recaser.learn(sources), copier, LengthCheck.learn(sample), bool(has_words))

    @property
    def augments(self) -> bool:
        return self.varies_stems or self.copier is not None

    def augment(self, corpus: Corpus, tokenizers: Sequence[Tokenizer]) -> Augment | None:
        """What teaches the model to copy while it is trained on `corpus`."""
        if self.varies_stems:
            return made_up_stems.MadeUpStems(corpus.sample(_LEARNED_ROWS), tokenizers)
        if self.copier:
            return MadeUpSpans(corpus.sample(_LEARNED_ROWS), tokenizers, self.copier)
        return None

    def is_wordless(self, marked: tf.Tensor) -> tf.Tensor:
        wordless = rf"(?:[^\pL\pN]|[\pN\pP]*{words.MARKER})*"
        return words.matches(marked, wordless if self.passes_wordless else "")

    def to_json(self) -> str:
        """One string, since a model's config holds only plain values."""
        return pydantic.TypeAdapter(TextRules).dump_json(self).decode()

    @classmethod
    def from_json(cls, text: str) -> Self:
        return pydantic.TypeAdapter(cls).validate_json(text)
