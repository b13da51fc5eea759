"""Rows of features, such as images or frames of audio, and the texts that go with them."""

import dataclasses
import functools
import hashlib
import random
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError, check_list
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.corpus.corpus import References
from ss_keras.tokens.texts import read_texts
from ss_keras.training import metadata

_WANTED = "an array [rows, ...], or a list of arrays that differ only in their first length"


def feature_rows(features: Any) -> list[np.ndarray]:
    """Each row as an array of numbers. An array's rows are views of it."""
    if isinstance(features, tf.Tensor | tf.RaggedTensor):
        features = features.numpy()
    elif hasattr(features, "to_numpy"):  # A data frame would iterate over its columns.
        features = features.to_numpy()
    elif isinstance(features, References):
        features = features.keys()
    elif isinstance(features, Corpus | tf.data.Dataset):
        raise InputError(f"`features` must be {_WANTED}. Received: {type(features).__name__}")
    rows = []
    for index, given in enumerate(check_list("features", features, _WANTED)):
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


@dataclasses.dataclass(frozen=True)
class _Row:
    """A row of features that is equal to another with the same values."""

    digest: bytes
    array: np.ndarray = dataclasses.field(compare=False)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.array


def _digest(row: np.ndarray) -> bytes:
    digest = hashlib.blake2b(f"{row.shape}{row.dtype}".encode())
    digest.update(np.ascontiguousarray(row).data)
    return digest.digest()[:16]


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
        return [_Row(_digest(row), row) for row in self.rows]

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


def held_out(data: Any) -> Corpus | Examples:
    """The pairs in a `Corpus`, in `(features, texts)`, or behind a dataset from `make_dataset`."""
    if (made := metadata.metadata_of(data)) and made.is_whole:
        data = made.data
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | Corpus):
        return Examples(*data)
    if not isinstance(data, Corpus | Examples):
        raise InputError(
            "`corpus` must be an ss_keras.Corpus, such as Corpus.from_files gives; or, for an "
            f"EncoderDecoder, a pair (features, texts). Received: {type(data).__name__}"
        )
    return data
