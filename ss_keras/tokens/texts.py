"""Reads a list of texts."""

import reprlib
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError


def read_texts(texts: Any) -> list[str]:
    """Strings as a `Corpus` holds them: in Unicode NFC, and without outer white space."""
    texts = texts.numpy() if isinstance(texts, tf.Tensor) else texts
    is_table = isinstance(texts, Mapping) or len(getattr(texts, "shape", [0])) != 1
    if isinstance(texts, str | bytes | set) or is_table or not np.iterable(texts):
        raise InputError(f"`texts` must be a list of strings. Received: {reprlib.repr(texts)}")
    found = []
    for index, text in enumerate(texts):
        try:
            valid = (text.encode() if isinstance(text, str) else text).decode()
        except (AttributeError, UnicodeError):
            raise InputError(
                f"The text at index {index} must be a string of valid Unicode, with any labels "
                f"joined by spaces. Received: {reprlib.repr(text)}"
            ) from None
        found.append(unicodedata.normalize("NFC", valid).strip())
    return found
