"""Rows of features, such as images or frames of audio, and the texts that go with them."""

import dataclasses
import functools
import hashlib
import random
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.corpus.corpus import References
from ss_keras.training import metadata

_WANTED = "an array [rows, ...], or a list of arrays that differ only in their first length"


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """What an encoder takes of one row. The first length is None if it may vary."""

    shape: tuple[Any, ...]
    dtype: str

    @classmethod
    def of(cls, shape: Iterable[int | None], dtype: Any) -> "FeatureSpec":
        """Bytes are pixels, which layers take as floats. Other integers may be ids."""
        dtype = tf.as_dtype(dtype)
        return cls(tuple(shape), "int32" if dtype.is_integer and dtype != tf.uint8 else "float32")

    def tensor(self, name: str | None = None) -> tf.TensorSpec:
        return tf.TensorSpec([None, *self.shape], self.dtype, name)

    def __str__(self) -> str:
        return f"[{', '.join(str(size or 'any length') for size in self.shape)}]"

    def check(self, rows: Sequence[np.ndarray], max_length: int) -> None:
        for index, row in enumerate(rows):
            if not tf.TensorShape(self.shape).is_compatible_with(row.shape):
                fault = f"has the shape {list(row.shape)}, and the encoder takes {self}"
                fault += ". Pass even one row in a list" * (row.ndim == len(self.shape) - 1)
            elif len(row) > max_length:
                fault = f"has {len(row):,} steps, and `max_source_length` is {max_length:,}"
            elif not self._holds(row):
                kind = "finite numbers" if self.dtype == "float32" else "whole numbers"
                fault = f"must hold {kind} that fit {self.dtype}"
            else:
                continue
            raise InputError(f"The row of features at index {index} {fault}.")

    def _holds(self, row: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            cast = row.astype(self.dtype, copy=False)
        return bool((np.isfinite(cast) if self.dtype == "float32" else cast == row).all())

    def stack(self, rows: Sequence[np.ndarray], length: int | None = None) -> np.ndarray:
        """`[rows, length, ...]`, with zeros after the shorter ones."""
        batch = np.zeros((len(rows), length or max(map(len, rows)), *self.shape[1:]), self.dtype)
        for padded, row in zip(batch, rows, strict=True):
            padded[: len(row)] = row
        return batch


def feature_rows(features: Any) -> list[np.ndarray]:
    """Each row as an array of numbers. An array's rows are views of it."""
    if isinstance(features, tf.Tensor | tf.RaggedTensor):
        features = features.numpy()
    elif hasattr(features, "to_numpy"):  # A data frame would iterate over its columns.
        features = features.to_numpy()
    unordered = str | bytes | set | Corpus | tf.data.Dataset
    is_mapping = isinstance(features, Mapping) and not isinstance(features, References)
    if isinstance(features, unordered) or is_mapping or not np.iterable(features):
        raise InputError(f"`features` must be {_WANTED}. Received: {reprlib.repr(features)}")
    rows = []
    for index, given in enumerate(features):
        try:
            row = np.asarray(given)
        except ValueError:
            row = np.array(None)
        if row.dtype.kind not in "buif" or not row.ndim or not row.size:
            raise InputError(
                f"`features` must be {_WANTED}, with some numbers in each row. The row at index "
                f"{index} is {reprlib.repr(given)}."
            )
        rows.append(row)
    return rows


class _Row:
    """A row of features that is equal to another with the same values."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, digest = values, hashlib.blake2b(f"{values.shape}{values.dtype}".encode())
        digest.update(np.ascontiguousarray(values).data)
        self.digest = digest.digest()[:16]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._values

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return self.digest == getattr(other, "digest", None)


class Examples:
    """Features with their texts. It is to an `EncoderDecoder` what a `Corpus` is to a `Seq2Seq`."""

    def __init__(self, features: Any, texts: Any) -> None:
        self.rows, self.texts = feature_rows(features), read_texts(texts)
        if not self.rows or len(self.rows) != len(self.texts):
            raise InputError(
                "`features` and `texts` must have the same number of rows, and at least one. "
                f"Received: {len(self.rows):,} and {len(self.texts):,}"
            )

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _sources(self) -> list[Any]:
        return list(map(_Row, self.rows))

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        return zip(self._sources, self.texts, strict=True)

    @property
    def summary(self) -> str:
        """The size and a fingerprint in words, by which a stored run knows its data."""
        digest = hashlib.blake2b()
        for source, text in self:
            digest.update(source.digest + text.encode())
        return f"{len(self):,} rows with fingerprint {digest.hexdigest()[:16]}"

    def sample(self, count: int) -> list[tuple[Any, str]]:
        chosen = sorted(random.Random(0).sample(range(len(self)), min(count, len(self))))
        return [(self.rows[index], self.texts[index]) for index in chosen]

    @classmethod
    def from_lists(cls, features: Any, texts: Any) -> "Examples":
        return cls(features, texts)

    def references(self) -> References:
        """Features that stand on several rows, as an image with its captions, have several."""
        references = References()
        for source, text in self:
            references.setdefault(source, []).append(text)
        return references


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


def held_out(data: Any) -> Corpus | Examples:
    """The pairs in a `Corpus`, in `(features, texts)`, or behind a dataset from `make_dataset`."""
    if (made := metadata.origin_of(data)) and made.is_whole:
        data = made.data
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | Corpus):
        return Examples(*data)
    if not isinstance(data, Corpus | Examples):
        raise InputError(
            "`corpus` must be an ss_keras.Corpus, such as Corpus.from_files gives; or, for an "
            f"EncoderDecoder, a pair (features, texts). Received: {type(data).__name__}"
        )
    return data
