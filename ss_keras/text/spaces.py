"""White space that a model has hardly met, which it reads as a plain space."""

import collections
from collections.abc import Sequence

import tensorflow as tf

# All that `str.isspace` knows besides U+0020. The last of them is U+3000.
_OTHER_SPACES = frozenset(filter(str.isspace, map(chr, range(0x3001)))) - {" "}
_RARE_SHARE = 0.01


def rare_spaces(sources: Sequence[str]) -> str:
    """The kinds of white space that under 1% of `sources` hold."""
    used = collections.Counter(c for source in sources for c in _OTHER_SPACES.intersection(source))
    return "".join(sorted(c for c in _OTHER_SPACES if used[c] < _RARE_SHARE * len(sources)))


def as_plain(text: tf.Tensor | Sequence[str], spaces: str) -> tf.Tensor:
    """Puts one plain space for each run of `spaces`, and the plain ones beside it."""
    if not spaces:
        return tf.convert_to_tensor(text)
    rare = "".join(rf"\x{{{ord(c):x}}}" for c in spaces)
    return tf.strings.regex_replace(text, f" *[{rare}][ {rare}]*", " ")
