"""What a dataset of ours knows about itself, for `fit` and `predict` to find."""

import dataclasses
from typing import Any, TypeVar

import tensorflow as tf

from ss_keras.corpus import Corpus

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Origin:
    """The arguments of `make_dataset`."""

    corpus: Corpus
    batch_tokens: int | None
    batch_size: int | None
    shuffle: bool

    def identity(self) -> dict[str, Any]:
        """What a checkpoint recognises the data by."""
        options = {name: getattr(self, name) for name in ("batch_tokens", "batch_size", "shuffle")}
        return {"the training data": self.corpus._summary, **options}


def attach(dataset: tf.data.Dataset, *notes: Any) -> tf.data.Dataset:
    dataset._ss_keras_notes = notes
    return dataset


def own_note(dataset: Any, kind: type[T]) -> T | None:
    """The note of this `kind` that was attached to this very dataset."""
    return next((x for x in getattr(dataset, "_ss_keras_notes", ()) if isinstance(x, kind)), None)


def any_note(dataset: Any, kind: type[T]) -> T | None:
    """Likewise, or to one that it was made from, as by `map` or `prefetch`."""
    pending = [dataset] if isinstance(dataset, tf.data.Dataset) else []
    while pending:
        if (note := own_note(dataset := pending.pop(), kind)) is not None:
            return note
        pending += dataset._inputs()
    return None
