"""Pairs from Python objects: lists, data frames and `tf.data` datasets."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import zip_longest
from typing import Any

from ss_keras.errors import InputError
from ss_keras.tokens.corpus.columns import Choice, choose_columns, join
from ss_keras.tokens.corpus.lines import Entry

MISSING = "a value is missing (None or NaN)"

_END = object()
_INFINITE_CARDINALITY = -1  # tf.data.INFINITE_CARDINALITY


def read_lists(sources: Iterable[Any], targets: Iterable[Any]) -> Iterator[Entry]:
    """Pairs two iterables, and refuses them at the end if their lengths differ."""
    for name, texts in ("sources", sources), ("targets", targets):
        unfit = isinstance(texts, str | bytes | os.PathLike | Set | Mapping)
        if unfit or not isinstance(texts, Iterable):
            raise InputError(f"`{name}` takes a list of strings, got a {type(texts).__name__}.")
    pairs = zip_longest(sources, targets, fillvalue=_END)
    for count, (source, target) in enumerate(pairs):
        if source is _END or target is _END:
            longer = count + 1 + sum(1 for _ in pairs)
            raise InputError(
                f"`sources` has {count if source is _END else longer} items and `targets` has "
                f"{count if target is _END else longer}. They must be of one length."
            )
        yield _entry(count + 1, source, target)


def read_dataframe(frame: Any, choice: Choice) -> Iterator[Entry]:
    """Reads the chosen columns of a pandas data frame."""
    if not (hasattr(frame, "columns") and hasattr(frame, "iloc")):
        raise InputError(f"`frame` takes a pandas DataFrame, got a {type(frame).__name__}.")
    names = [str(name) for name in frame.columns]
    first = frame.iloc[:1].to_numpy().ravel().tolist()
    sources, target = choose_columns(choice, names, first, "the data frame")
    columns = [frame.iloc[:, i].to_numpy(object, na_value=None) for i in (*sources, target)]
    for number, (*cells, value) in enumerate(zip(*columns, strict=True), 1):
        parts = [_text(cell, number, "source") or "" for cell in cells if cell is not None]
        yield _entry(number, join(parts) if parts else None, value)


def read_dataset(dataset: Any) -> Iterator[Entry]:
    """Reads a finite dataset of `(source, target)` strings, single or in batches."""
    spec = getattr(dataset, "element_spec", None)
    is_pair = isinstance(spec, tuple) and len(spec) == 2
    if not (spec and is_pair and all(map(_is_string_spec, spec))):
        raise InputError(
            "`dataset` takes a tf.data.Dataset of (source, target) strings, batched or not; "
            f"got {spec or type(dataset).__name__}."
        )
    if int(dataset.cardinality()) == _INFINITE_CARDINALITY:
        raise InputError("`dataset` is infinite. Pass it without its repeat().")
    if all(side.shape.rank == 0 for side in spec):
        dataset = dataset.batch(1024)  # Fetching elements one by one is many times slower.
    number = 0
    for element in dataset.as_numpy_iterator():
        sources, targets = ([side] if isinstance(side, bytes) else side for side in element)
        if len(sources) != len(targets):
            raise InputError(
                f"A batch of `dataset` has {len(sources)} sources and {len(targets)} targets."
            )
        for source, target in zip(sources, targets, strict=True):
            number += 1
            yield _entry(number, source, target)


def _is_string_spec(spec: Any) -> bool:
    return hasattr(spec, "dtype") and spec.dtype.name == "string" and (spec.shape.rank or 0) <= 1


def _entry(number: int, source: Any, target: Any) -> Entry:
    source, target = _text(source, number, "source"), _text(target, number, "target")
    return number, MISSING if source is None or target is None else (source, target)


def _text(value: Any, number: int, role: str) -> str | None:
    if isinstance(value, str):
        return value.removeprefix("\ufeff")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not isinstance(value, bytes):
        raise InputError(
            f"Row {number}: the {role} must be a string, got the {type(value).__name__} "
            f"{str(value)[:40]}."
        )
    try:
        return value.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"Row {number}: the {role} is not UTF-8. Decode it first.") from None
