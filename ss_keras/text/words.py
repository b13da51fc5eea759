"""Finds words, and the spans that no language changes, in the graph."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

# Control characters, which text has no use for. Each is one byte, and so one token of a vocabulary.
MARKERS = [chr(code) for code in (*range(0x01, 0x07), *range(0x10, 0x1A))]
MARKER = f"[{''.join(MARKERS)}]"
EMOJI = r"(?:[\p{So}\p{Sc}\x{1f000}-\x{1faff}][\x{200d}\x{fe0f}\x{e0020}-\x{e007f}]*)+"
# Where two match, the earlier one counts.
SPANS = {
    "placeholder": (
        r"\$?\{+ ?[^{}\s]* ?\}+|%(?:\d\$|\(\w+\))?[sdf]\b|</?[A-Za-z]\w*(?: [^<>]*=[^<>]*)?/?>"
        f"|{MARKER}"
    ),
    "address": (
        r"(?i:[a-z]+://|www\.|[\w.+-]+@)[^\s<>\"]*[\w/=]|[@#]\w+\b"
        r"|[a-z\d-]{2,}(?:\.[a-z\d-]+)*\.[a-z]{2,4}\b(?:/[^\s<>\"]*[\w/=])?"
    ),
    "code": r"[\p{Sc}+]?[A-Z]*\p{Nd}(?:[A-Z]*[-.,:/]?\p{Nd})*[%\p{Sc}]?",
    "symbol": EMOJI,
}
# A corpus may copy "1985", and yet spell "2" out or turn "1,5" into "1.5".
KINDS = {"digit": r"\p{Nd}", "number": r"\p{Nd}+", "decimal": r"\d+(?:[.,]\d+)+", **SPANS}
SPAN = "|".join(SPANS.values())
# A script without spaces has no words here.
WORD = r"(?:[^\PL\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\pM*)+"
# Valid UTF-8 never holds this byte.
CUT = b"\xff"


class Pieces(NamedTuple):
    """The matches of a pattern in a batch, each with the text before it. A row's last is blank."""

    gaps: tf.Tensor  # [pieces]
    texts: tf.Tensor  # [pieces]
    rows: tf.Tensor  # [pieces]: the row of each

    @classmethod
    def of(cls, text: tf.Tensor, pattern: str = f"{SPAN}|{WORD}") -> Self:
        cut = tf.strings.regex_replace(text, pattern, CUT + rb"\0" + CUT) + CUT
        places, parts, _ = tf.raw_ops.StringSplitV2(input=cut, sep=CUT)
        return cls(parts[::2], parts[1::2], places[::2, 0])

    def joined(self, texts: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        """The rows, as many as `like` has, with `texts` in place of the matches."""
        rows = tf.strings.unsorted_segment_join(self.gaps + texts, self.rows, tf.size(like))
        return tf.reshape(rows, [-1])


def in_python(texts: Sequence[str]) -> list[list[str]]:
    """The words and spans of each text."""
    pieces = Pieces.of(tf.constant(list(texts), tf.string))
    found: list[list[str]] = [[] for _ in texts]
    for text, row in zip(pieces.texts.numpy(), pieces.rows.numpy().tolist(), strict=True):
        found[row].append(text.decode())
    return [row[:-1] for row in found]


def previous(x: tf.Tensor) -> tf.Tensor:
    """For each place, the value before it. The first gets the last."""
    return tf.concat([x[-1:], x[:-1]], 0)


def matches(text: tf.Tensor | Sequence[str], pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(text, f"(?s){pattern}")


def find(words: tf.Tensor, listed: tf.Tensor | Sequence[str]) -> tf.Tensor:
    """Where each word is `listed`, or -1. By hashes: a table would need a loader to fill it."""

    def hashed(x: tf.Tensor) -> tf.Tensor:
        return tf.strings.to_hash_bucket_fast(x, 2**62)

    with tf.init_scope():
        hashes = np.append(hashed(tf.convert_to_tensor(listed, tf.string)), 2**62)
    known, places = np.unique(hashes, return_index=True)
    wanted = hashed(words)
    nearest = tf.searchsorted(known, wanted)
    is_found = tf.equal(tf.gather(known, nearest), wanted)
    return tf.where(is_found, tf.gather(places.astype(np.int32), nearest), -1)


def is_in(words: tf.Tensor, listed: str) -> tf.Tensor:
    """`listed` is words with spaces between."""
    return find(words, listed.split()) >= 0
