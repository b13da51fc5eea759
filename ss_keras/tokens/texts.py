"""Reads a list of texts."""

import reprlib
import unicodedata
from typing import Any

import tensorflow as tf

from ss_keras.errors import InputError, check_list


def read_texts(texts: Any) -> list[str]:
    """Strings as a `Corpus` holds them: in Unicode NFC, and without outer white space."""
    texts = texts.numpy() if isinstance(texts, tf.Tensor) else texts
    found = []
    for index, text in enumerate(check_list("texts", texts, "a list of strings")):
        try:
            valid = (text.encode() if isinstance(text, str) else text).decode()
        except (AttributeError, UnicodeError):
            raise InputError(
                f"The text at index {index} must be a string of valid Unicode, with any labels "
                f"joined by spaces. Received: {reprlib.repr(text)}"
            ) from None
        found.append(unicodedata.normalize("NFC", valid).strip())
    return found
