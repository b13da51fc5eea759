"""Finds the sentences in a row of text, in the graph, by what a corpus shows of its language.

docs/exports.md has the rules as a table.
"""

import collections
import dataclasses
import itertools
import json
import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from ss_keras.ops.strings import nfc
from ss_keras.tokens import text_kind
from ss_keras.tokens.scoring import count_words

# Their sentences are written with no space between them.
_UNSPACED_STOPS = "。！？"
UNSPACED_END = f"[{_UNSPACED_STOPS}]+[”’」』）)]*"
_STOPS = ".!?…؟۔।॥։።"
_CLOSERS = "\"'’‘”“»«›‹)\\]」』）"
# Controls and format characters, such as a zero-width space, hide no sentence's end.
_SPACE, _LETTER = r"[\p{Z}\p{Cc}\p{Cf}]", r"[\pL\pM\pN]"
_AFTER_STOP = rf"[{_CLOSERS}]*(?:{_SPACE}»)?"
_MAY_END = (
    rf"([{_STOPS}]{_AFTER_STOP}{_SPACE}+|{UNSPACED_END}{_SPACE}*|\n\s*\n\s*)"
    r"|(\p{Ll}[.!?])(\p{Lu}\p{Ll})"
)
# Valid UTF-8 never holds this byte.
_MARK = b"\xff"
_WORD = re.compile(r"(\w+)( ?\.)?(\W*)")
# As in "<2en> Ein Hund", "formal Ein Hund" and "To English: Ein Hund".
_TAG = re.compile(r"\S*[<>\[\]{}_|#=]|[a-z]\S* [A-Z]|(\S+ ){0,4}\S*:\s")
_MOST_WORDS, _MOST_STARTERS, _LEARNED_ROWS = 5000, 500, 20_000
_MOST_WITH_SEVERAL = 0.05


class Sentences(NamedTuple):
    """The sentences of a batch, in order. Each row has at least one, which may be blank."""

    texts: tf.Tensor  # [sentences]
    rows: tf.Tensor  # int32 [sentences]: the row of each

    def joined(self, starts: tf.Tensor) -> "Sentences":
        """Each joined to the one before, unless it `starts` a sentence, as a row's first must."""
        firsts, numbers = tf.where(starts)[:, 0], tf.cumsum(tf.cast(starts, tf.int32)) - 1
        texts = tf.strings.unsorted_segment_join(self.texts, numbers, tf.size(firsts))
        return Sentences(tf.reshape(texts, [-1]), tf.gather(self.rows, firsts))


@dataclasses.dataclass(frozen=True)
class Language:
    """What tells a full stop from an abbreviation's. Each field is words with spaces between."""

    words: str = ""  # common ones, which are no abbreviations
    abbreviations: str = ""
    starters: str = ""  # those that have a capital only at the start of a sentence

    @classmethod
    def learn(cls, texts: Sequence[str]) -> Self:
        rows = [_WORD.findall(text) for text in texts]
        first = collections.Counter(row[0][0] for row in rows if row)
        # After a plain space, a word is within a sentence.
        within = collections.Counter(
            word
            for row in rows
            for (_, stop, gap), (word, _, _) in itertools.pairwise(row)
            if not stop and gap.strip(",") == " "
        )
        starters = [
            word
            for word, count in first.most_common(_MOST_STARTERS)
            if word[0].isupper()
            and count >= max(10 * within[word], 2 if within[word.lower()] else 5)
        ]
        plain, dotted = collections.Counter[str](), collections.Counter[str]()
        # Without capitals, only a row's end shows that a full stop after a word ends a sentence.
        ends_before, last_weight = {*starters, ""}, 1 if starters else 30
        for row in rows:
            for (word, stop, _), (following, _, _) in itertools.pairwise([*row, ("", "", "")]):
                if len(word) > 1 and word.isalpha():
                    counts = dotted if stop and following not in ends_before else plain
                    counts[word] += 1 if following else last_weight
        words = [x for x, n in plain.most_common(_MOST_WORDS) if n >= max(2, 3 * dotted[x])]
        short = [x for x, n in dotted.most_common(_MOST_WORDS) if n > max(1, 4 * plain[x])]
        return cls(*(" ".join(sorted(found)) for found in (words, short, starters)))

    def split(self, text: tf.Tensor) -> Sentences:
        """Takes valid UTF-8 `[rows]`, and loses no byte of it."""
        marked = tf.strings.regex_replace(text, _MAY_END, rb"\1\2" + _MARK + rb"\3")
        places, pieces, _ = tf.raw_ops.StringSplitV2(input=marked, sep=_MARK)
        rows, place = tf.unstack(tf.cast(places, tf.int32), axis=1)
        is_first, index = tf.equal(place, 0), tf.range(tf.size(pieces))
        starts = is_first | self._ends(_previous(pieces), pieces)
        # What has no word, such as a list's "2." or a last emoji, is no sentence of its own.
        has_word = _matches(pieces, r".*(\pL\pM*\pL|\p{Lo}).*")
        last_word = tf.gather(tf.math.segment_max(tf.where(has_word, index, -1), rows), rows)
        starts &= _previous(has_word | ~starts) & (index <= last_word)
        return Sentences(pieces, rows).joined(is_first | starts)

    def _ends(self, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        """Whether a sentence ends between each piece of text and the next."""
        full_stop = rf" ?\.{_AFTER_STOP}{_SPACE}+"
        last = nfc(tf.strings.regex_replace(before, rf"(?s)^.*?({_LETTER}*){full_stop}$", r"\1"))
        # It keeps a full stop, so that the initial in "J. A. Smith" is not the word "A".
        first = nfc(tf.strings.regex_replace(after, rf"(?s)^[\pP\pS]*({_LETTER}*\.?).*", r"\1"))
        is_lower, is_number = _matches(first, r"\p{Ll}.*"), _matches(first, r"\pN.*")
        is_word = _is_in(last, self.words) & ~(is_number & _matches(last, ".{1,3}"))
        is_word &= ~_matches(last, r"\p{Lu}\p{Ll}")  # "St." may end rows, and often lacks its stop.
        may_be_short = _matches(last, r"[\p{Lu}\p{Ll}]{1,4}|\pL|\pN{1,3}|[IVXLC]+")
        # One in small letters that ends as words do is more likely a word.
        endings = " ".join({word[-2:] for word in self.words.split() if word[2:]})
        ending = tf.strings.regex_replace(last, r"^\p{Ll}{1,2}(..)$", r"\1")
        may_be_short &= ~(_is_in(ending, endings) & tf.not_equal(ending, last))
        may_go_on = may_be_short | _is_in(last, self.abbreviations) | is_number
        is_within = is_lower & bool(self.starters)
        is_full_stop = _matches(before, f".*{full_stop}")
        is_spaced = _matches(before, f".*({_SPACE}|{UNSPACED_END})")
        after_other_stop = ~is_within | _is_in(first, self.starters.lower())
        after_full_stop = is_word | ~(may_go_on | is_within)
        ends = is_spaced & tf.where(is_full_stop, after_full_stop, after_other_stop)
        # As in: "Stop!" he said.
        is_quoted = _matches(before, rf".*([{_CLOSERS}…]|\.\.){_SPACE}*")
        ends &= ~(is_quoted & _matches(after, r"[\p{Ll}\p{Hiragana}].*"))
        return ends | _is_in(first, self.starters) | _matches(before, r".*\n\s*\n\s*")

    def share_with_several(self, texts: Sequence[str]) -> float:
        rows = self.split(tf.constant(list(texts), tf.string)).rows.numpy()
        return float(np.mean(np.bincount(rows) > 1))


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Splits the rows of a model that knows only single sentences."""

    source: Language
    target: Language  # for the translations that it is given to score

    @classmethod
    def infer(cls, sample: Sequence[tuple[str, str]]) -> Self | None:
        """None for pairs of words or phrases, and where sources often hold several sentences."""
        sources, targets = zip(*sample[:: 1 + len(sample) // _LEARNED_ROWS], strict=True)
        few = slice(None, None, 1 + len(sources) // text_kind.SAMPLE_PAIRS)
        words = min(statistics.fmean(map(count_words, side[few])) for side in (sources, targets))
        stop = re.compile(rf"[{_STOPS}{_UNSPACED_STOPS}][\s{_CLOSERS}]*$")
        stopped = statistics.fmean(bool(stop.search(x[-20:])) for x in sources[few])
        if words < text_kind.SHORT_WORDS or stopped < 0.25:
            return None
        # A tag holds for the whole row, and only the first sentence would get it.
        if statistics.fmean(bool(_TAG.match(x[:200])) for x in sources[few]) > 0.9:
            return None
        source = Language.learn(sources)
        if source.share_with_several(sources[few]) > _MOST_WITH_SEVERAL:
            return None
        return cls(source, Language.learn(targets))

    def to_json(self) -> str:
        """One string, since a model's config holds only plain values."""
        return json.dumps(dataclasses.astuple(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*(Language(*map(str, fields)) for fields in json.loads(text)))


def _previous(x: tf.Tensor) -> tf.Tensor:
    """For each place, the value before it. The first gets the last."""
    return tf.concat([x[-1:], x[:-1]], 0)


def _matches(text: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(text, f"(?s){pattern}")


def _is_in(words: tf.Tensor, listed: str) -> tf.Tensor:
    """By hashes, which need no table that a loader would have to initialise."""

    def hashed(x: tf.Tensor | list[str]) -> tf.Tensor:
        return tf.strings.to_hash_bucket_fast(x, 2**62)

    with tf.init_scope():
        known = np.append(np.sort(hashed(tf.constant(listed.split(), tf.string))), 2**62)
    wanted = hashed(words)
    return tf.equal(tf.gather(known, tf.searchsorted(known, wanted)), wanted)
