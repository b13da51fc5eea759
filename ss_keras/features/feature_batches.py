"""The token ids of texts, and their batches with the features, in a few fixed shapes."""

import contextlib
import dataclasses
import math

import numpy as np

from ss_keras.errors import InputError
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.tokens.special_tokens import END_ID
from ss_keras.tokens.targets import batch_specs, training_batch
from ss_keras.tokens.tokenizer import Tokenizer
from ss_keras.training.batches import BATCHES_PER_BUCKET, Key, Source, least_padding, pick

# A custom encoder takes longer to compile than the built-in one.
_MAX_BUCKETS = 4
# The choice of buckets looks at this many lengths, and takes time by their square.
_MAX_RANKS = 256
_ROWS_IN_ORDER = 32


@dataclasses.dataclass
class FeatureBatches:
    """It keeps the rows as they were given, and pads each batch as it is read.

    Args:
        spec: The rows' shape and type.
        rows: The features.
        targets: Each row's ids, with any end token.
        may_pad: If false, the rows of a batch have one length, so there is a shape for each length.
    """

    spec: FeatureSpec
    rows: list[np.ndarray]
    targets: list[np.ndarray]
    may_pad: bool = True

    def __post_init__(self) -> None:
        self._lengths = np.array([list(map(len, x)) for x in (self.rows, self.targets)], np.int32)

    def source(self, batch_size: int, multiple: int = 1) -> Source:
        """Batches of rows of similar length, each padded to a `multiple` of rows."""
        buckets = self._buckets(len(self.rows) // batch_size)
        sizes = [(len(bucket), math.ceil(len(bucket) / batch_size)) for bucket in buckets]
        widths = [self._lengths[:, bucket].max(1) for bucket in buckets]

        def read(slot: int, key: Key) -> tuple:
            index, places = pick(sizes, slot, key)
            rows = multiple * math.ceil(math.ceil(sizes[index][0] / sizes[index][1]) / multiple)
            return self._read(buckets[index][places], rows, *widths[index])

        return Source(sum(count for _, count in sizes), read, batch_specs(self.spec.inputs()))

    def in_order(self) -> Source:
        """Batches with each row in its place, and targets of one width."""
        width, count = self._lengths[1].max(), len(self.rows)
        size = _ROWS_IN_ORDER if self.may_pad else 1

        def read(slot: int, _: Key) -> tuple:
            chosen = np.arange(slot * size, min((slot + 1) * size, count))
            return self._read(chosen, len(chosen), self._lengths[0, chosen].max(), width)

        return Source(math.ceil(count / size), read, batch_specs(self.spec.inputs()))

    def _buckets(self, num_batches: int) -> list[np.ndarray]:
        """Rows of similar length. A few very long texts do not widen the others' shape."""
        sources, targets = self._lengths
        if not self.may_pad:
            return [np.flatnonzero(sources == length) for length in np.unique(sources)]
        edges = np.unique(np.quantile(sources, np.linspace(0, 1, _MAX_RANKS), method="higher"))
        is_long = self._lengths > 2 * np.quantile(self._lengths, 0.98, axis=1, keepdims=True)
        places = np.where(is_long.any(0), len(edges), np.searchsorted(edges, sources))
        count = max(1, num_batches // BATCHES_PER_BUCKET) + bool(is_long.any())
        shares = np.stack([sources / sources.mean(), targets / targets.mean()])
        chosen = least_padding(places, None, shares, min(_MAX_BUCKETS, count))
        return [np.flatnonzero(chosen == bucket) for bucket in np.unique(chosen)]

    def _read(self, chosen: np.ndarray, rows: int, length: int, width: int) -> tuple:
        # Spare rows repeat real features, since batch normalisation would count rows of zeros.
        filled, target = np.resize(chosen, rows), np.zeros((rows, width), np.int32)
        for padded, index in zip(target, chosen, strict=False):
            padded[: self._lengths[1, index]] = self.targets[index]
        source = self.spec.stack([self.rows[index] for index in filled], length)
        return training_batch({"source": source, "source_length": self._lengths[0, filled]}, target)


def sentence_targets(texts: list[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each text's ids, with the end token."""
    return [np.append(ids, END_ID) for ids in _ids(texts, tokenizer)]


def label_targets(texts: list[str], tokenizer: Tokenizer, positions: list[int]) -> list[np.ndarray]:
    """Each text's ids. It needs as many as the encoder gives its row `positions`."""
    if tokenizer.is_spaced:
        texts = [" ".join(text.split()) for text in texts]
    targets = _ids(texts, tokenizer)
    for index, (ids, count) in enumerate(zip(targets, positions, strict=True)):
        if (is_byte := np.isin(ids, tokenizer.byte_ids)).any():
            unknown, *_ = tokenizer.detokenize(ids[is_byte]).numpy().decode().split() or [" "]
            raise InputError(
                f"The row at index {index} has a label that the tokenizer lacks, "
                f"{unknown[:40]!r}. {_remedy(unknown)}"
            )
        if len(ids) != count:
            raise InputError(
                f"The row at index {index} has {len(ids):,} labels, and the encoder gives it "
                f"{count:,} positions. With `aligned=True`, each position needs one label. For "
                'labels between spaces, use `Tokenizer.learn(texts, kind="symbols")`.'
            )
    return targets


def _remedy(label: str) -> str:
    with contextlib.suppress(InputError):
        learned = Tokenizer.learn([f"a {label}"], kind="symbols")
        if not np.isin(learned.tokenize(label.strip()), learned.byte_ids).any():
            return "Learn it from texts that hold every label, with a `vocabulary_size` for all."
    return "SentencePiece reserves part of that spelling, so no tokenizer can learn it. Rename it."


def _ids(texts: list[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    ids = tokenizer.tokenize(texts)
    return np.split(ids.flat_values.numpy(), ids.row_splits.numpy()[1:-1])
