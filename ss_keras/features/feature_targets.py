"""The token ids that an `EncoderDecoder` is trained on."""

import contextlib

import numpy as np

from ss_keras.errors import InputError
from ss_keras.tokens.special_tokens import END_ID
from ss_keras.tokens.tokenizer import Tokenizer


def sentences(texts: list[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    """Each text's ids, with the end token."""
    return [np.append(ids, END_ID) for ids in _ids(texts, tokenizer)]


def labels(texts: list[str], tokenizer: Tokenizer, positions: list[int]) -> list[np.ndarray]:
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
