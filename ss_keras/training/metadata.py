"""What a dataset from `make_dataset` tells `fit` and `predict` about itself."""

import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import tensorflow as tf

from ss_keras.ops import private_api

T = TypeVar("T")
_notes: weakref.WeakKeyDictionary[tf.data.Dataset, tuple] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class DatasetMetadata:
    """What a model's `make_dataset` knows of its data."""

    data: Any  # what it was given, such as a `Corpus`
    size: int  # the examples in one pass; of a mixed dataset, in all that it was made from
    identity: dict[str, Any]  # plain values, by which a checkpoint recognises the batches
    is_whole: bool = True  # false once `map`, `take` or the like has made another dataset from it


def attach(dataset: tf.data.Dataset, *notes: Any) -> tf.data.Dataset:
    _notes[dataset] = notes
    return dataset


def metadata_of(dataset: Any) -> DatasetMetadata | None:
    found = find_note(dataset, DatasetMetadata)
    if found and not any(note is found for note in _notes.get(dataset, ())):
        size = sum(part.size for part in _nearest_notes(dataset, DatasetMetadata))
        return dataclasses.replace(found, size=size, is_whole=False)
    return found


def find_note(dataset: Any, kind: type[T]) -> T | None:
    """The note of this `kind` that was attached to `dataset`, or to one that it was made from."""
    return next(_nearest_notes(dataset, kind), None)


def _nearest_notes(dataset: Any, kind: type[T]) -> Iterator[T]:
    pending = [dataset] if isinstance(dataset, tf.data.Dataset) else []
    while pending:
        dataset = pending.pop()
        notes = [note for note in _notes.get(dataset, ()) if isinstance(note, kind)]
        yield from notes
        if not notes:
            pending += private_api.dataset_inputs(dataset)
