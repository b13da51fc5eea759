"""Operations on strings, in the graph."""

from typing import Any

import tensorflow as tf


def text_ops() -> Any:
    """Imported on first use: the bare cell needs no tensorflow-text."""
    import tensorflow_text

    return tensorflow_text


def valid_utf8(text: tf.Tensor) -> tf.Tensor:
    """Replaces each malformed sequence with U+FFFD."""
    return tf.strings.unicode_transcode(text, "UTF-8", "UTF-8", errors="replace")


def nfc(text: tf.Tensor) -> tf.Tensor:
    """Valid UTF-8 in Unicode NFC, the form in which a `Corpus` holds its text."""
    return text_ops().normalize_utf8(text, "NFC")
