"""Carries numbers, addresses and rare words from a source to its translation, in the graph.

Each gets a marker, which is one token of both vocabularies. The model reads a rare word and then
its marker, so it may translate the word or write the marker. Of a number it reads the start, and of
any other span nothing else. Where it writes a marker, the span is put back.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from ss_keras.text import words
from ss_keras.text.words import MARKER, MARKERS, Pieces
from ss_keras.tokens.tokenizer import SPACE_MARK, Tokenizer

_MOST_WORDS = 50_000
_COPIED_SHARE, _PRIOR_SPANS = 0.5, 20
_SHOWN = r"(?s)^(\p{Nd}[\p{Nd}[:punct:]]{0,3})?.*"


class Marked(NamedTuple):
    """A batch of sources with their markers."""

    text: tf.Tensor  # [batch]
    spans: tf.Tensor  # [batch, markers + 1]: what each stands for, and then the overflow
    counts: tf.Tensor  # [batch, markers + 1]: how often the source has it
    is_needed: tf.Tensor  # [batch, markers + 1]: a translation must have it as often

    def restore(self, translations: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For `[batch, results]`: the spans put back, and whether one is lost or repeated.

        One that was left out is added at the end. One that the model doubled is written once.
        """
        shape, flat = tf.shape(translations), tf.reshape(translations, [-1])
        pieces = Pieces.of(flat, MARKER)
        is_slot = tf.equal(pieces.texts[:, None], [*MARKERS, words.CUT])
        rows = tf.cast(pieces.rows, tf.int32) // shape[1]
        is_echo = tf.reduce_any(is_slot & tf.equal(tf.gather(self.counts, rows), 1), 1)
        is_echo &= tf.equal(pieces.texts, words.previous(pieces.texts))
        is_echo &= words.matches(pieces.gaps, " *")
        pieces = pieces._replace(gaps=tf.where(is_echo, "", pieces.gaps))
        spans, is_slot = tf.gather(self.spans, rows), is_slot & ~is_echo[:, None]
        text = pieces.joined(tf.strings.reduce_join(tf.where(is_slot, spans, ""), 1), flat)
        counts = tf.math.segment_sum(tf.cast(is_slot, tf.int32), pieces.rows)
        counts = tf.reshape(counts, [shape[0], shape[1], len(MARKERS) + 1])
        is_wrong = self.is_needed[:, None] & tf.not_equal(counts, self.counts[:, None])
        is_missing = is_wrong & tf.equal(counts, 0)
        added = tf.where(is_missing, " " + self.spans[:, None], "")[:, :, :-1]
        text = tf.reshape(text, shape) + tf.strings.reduce_join(added, 2)
        return text, tf.reduce_any(is_wrong, 2)


@dataclasses.dataclass(frozen=True)
class Copier:
    """Marks what a corpus lets through unchanged."""

    kinds: tuple[str, ...]  # those of `words.KINDS` that it does
    known_words: str  # Any other word is marked.

    @classmethod
    def learn(cls, sample: Sequence[tuple[str, str]]) -> Self | None:
        """None if the sides differ in their script, since they then have little to copy."""
        sources, targets = map(words.in_python, zip(*sample, strict=True))
        if not _share_script(sources, [target for _, target in sample]):
            return None
        copied, changed = collections.Counter[str](), collections.Counter[str]()
        for source, target in zip(sources, targets, strict=True):
            for text in source:
                (copied if text in target else changed)[text] += 1
        texts, seen = list(copied + changed), {}
        is_left = np.ones(len(texts), bool)
        for kind, pattern in words.KINDS.items():
            is_kind = is_left & words.matches(tf.constant(texts, tf.string), pattern).numpy()
            found, is_left = [texts[i] for i in np.flatnonzero(is_kind)], is_left & ~is_kind
            seen[kind] = np.array([sum(x[text] for text in found) for x in (copied, changed)])
        # A kind that the corpus hardly has follows the others, or else is copied.
        overall = sum(seen[kind] for kind in seen if kind != "digit") + np.array([3, 0])
        votes = {kind: x + _PRIOR_SPANS * overall / overall.sum() for kind, x in seen.items()}
        kinds = tuple(kind for kind, x in votes.items() if x[0] >= _COPIED_SHARE * x.sum())
        known = " ".join(sorted(x for x, n in changed.most_common(_MOST_WORDS) if n > 1))
        return cls(kinds, known)

    def mark(self, sources: tf.Tensor) -> Marked:
        return self._marked(sources, None)

    def mark_pairs(self, sources: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Both sides. A span that its target lacks stays as it is, so a marked one is copied."""
        pieces = Pieces.of(targets)
        marked = self._marked(sources, _keys(pieces.rows, pieces.texts))
        spans = tf.gather(marked.spans[:, :-1], pieces.rows)
        is_slot = tf.equal(spans, pieces.texts[:, None]) & tf.not_equal(spans, "")
        markers = tf.strings.reduce_join(tf.where(is_slot, MARKERS, ""), 1)
        texts = tf.where(tf.equal(markers, ""), pieces.texts, markers)
        return marked.text, pieces.joined(texts, targets)

    def _marked(self, sources: tf.Tensor, in_targets: tf.Tensor | None) -> Marked:
        pieces = Pieces.of(sources)
        is_marked = is_span = self._is_span(pieces.texts)
        if in_targets is not None:
            places = tf.unique(tf.concat([in_targets, _keys(pieces.rows, pieces.texts)], 0)).idx
            is_marked &= places[tf.size(in_targets) :] < tf.size(tf.unique(in_targets).y)
        is_word = words.matches(pieces.texts, words.WORD)
        is_rare = is_word & ~words.is_in(pieces.texts, self.known_words)
        is_marked |= is_rare
        if in_targets is None:
            # Two rare words with capitals are a name, even if one looks like a compound.
            is_name = is_rare & words.matches(pieces.texts, r"\p{Lu}\p{Ll}.*")
            is_second = is_name & words.previous(is_name) & tf.equal(pieces.gaps, " ")
            is_span |= is_second | tf.concat([is_second[1:], is_second[:1]], 0)
        places = tf.where(is_marked)
        texts, rows, is_span = (tf.gather_nd(x, places) for x in (*pieces[1:], is_span))
        # Equal spans of a row share a marker.
        numbers = tf.unique(_keys(rows, texts), tf.int64).idx
        slots = numbers - tf.gather(tf.math.segment_min(numbers, rows), rows)
        slots = tf.minimum(slots, len(MARKERS))
        shown = tf.where(is_span, tf.strings.regex_replace(texts, _SHOWN, r"\1"), texts)
        shown = tf.where(slots < len(MARKERS), shown, texts) + tf.gather([*MARKERS, ""], slots)
        text = pieces.joined(tf.tensor_scatter_nd_update(pieces.texts, places, shown), sources)
        shape, cells = [tf.size(sources), len(MARKERS) + 1], tf.stack([rows, slots], 1)
        spans = tf.tensor_scatter_nd_update(tf.fill(shape, ""), cells, texts)
        zeros = tf.zeros(shape, tf.int32)
        counts = tf.tensor_scatter_nd_add(zeros, cells, tf.ones_like(slots, tf.int32))
        as_span = tf.tensor_scatter_nd_add(zeros, cells, tf.cast(is_span, tf.int32))
        return Marked(text, spans, counts, as_span > 0)

    def _is_span(self, texts: tf.Tensor) -> tf.Tensor:
        """Whether the first of the `KINDS` that each text matches is one that is copied."""
        is_span = words.matches(texts, "|".join([MARKER, *(words.KINDS[x] for x in self.kinds)]))
        changed = [words.KINDS[x] for x in ("digit", "number", "decimal") if x not in self.kinds]
        return is_span & ~words.matches(texts, "|".join(changed)) if changed else is_span


def marker_ids(tokenizer: Tokenizer) -> list[int]:
    """Empty for a vocabulary that cannot spell a marker, or that ends words only at spaces."""
    rows = tokenizer.tokenize([f"a{marker}" for marker in MARKERS])
    ids = [row[-1] for row in rows.to_list()]
    is_spelled = tokenizer.detokenize([[x] for x in ids]) == MARKERS
    is_symbols = all(x.startswith((SPACE_MARK, "<")) for x in tokenizer.pieces)
    return ids if np.all(is_spelled) and not is_symbols else []


def _keys(rows: tf.Tensor, texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.as_string(rows) + " " + texts


def _share_script(sources: list[list[str]], targets: list[str]) -> bool:
    """Whether the letters of the sources' words are common in the targets."""
    texts = "".join(map("".join, sources)), "".join(targets)
    source, target = (collections.Counter(filter(str.isalpha, x.lower())) for x in texts)
    shared = sum(
        min(n / source.total(), target[x] / (target.total() or 1)) for x, n in source.items()
    )
    return shared > 0.3
