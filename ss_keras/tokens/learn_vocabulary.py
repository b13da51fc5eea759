"""Learns a SentencePiece vocabulary that fits a corpus."""

import io
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece

from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.tokens.custom_vocabulary import check_fit
from ss_keras.tokens.special_tokens import ESCAPES, NUM_RESERVED, SPACE_MARK, UNKNOWN_PIECE
from ss_keras.tokens.texts import read_texts

KINDS = {"subwords": "unigram", "characters": "char", "symbols": "word"}
MAX_SIZE = 100_000
# Vocabularies are learned from a sample, so that memory does not follow the corpus.
SAMPLE_SIZE = 100_000
# The reserved ids, the unknown piece and the 256 bytes that spell whatever has no piece.
_NUM_FIXED = NUM_RESERVED + 1 + 256
_MIN_LEARNED = 16


def from_texts(texts: Any, kind: str, size: int | None, placeholders: Sequence[str]) -> bytes:
    check_choice("kind", kind, KINDS)
    texts = [text for text in read_texts(texts) if text]
    if not texts:
        raise InputError("No vocabulary can be learned from blank `texts`.")
    # Subwords are slow to learn. Of the other kinds, a sample would miss the rare labels.
    every = 1 + len(texts) // SAMPLE_SIZE if kind == "subwords" else 1
    return make_vocabulary(kind, texts[::every], len(texts), size, placeholders)


def make_vocabulary(
    kind: str | os.PathLike[str],
    sentences: Sequence[str],
    num_pairs: int,
    size: int | None = None,
    placeholders: Sequence[str] = (),
) -> bytes:
    """A serialised SentencePiece model: of one of the `KINDS`, or else from the file `kind`.

    Args:
        kind: One of `KINDS`, or the path of a SentencePiece model.
        sentences: A sample of the corpus.
        num_pairs: The size of the whole corpus, which the default `size` follows.
        size: The most ids there may be. A corpus that cannot fill them gets fewer.
        placeholders: Strings that stay one token.
    """
    words = (isinstance(p, str) and p.split() == [p] for p in placeholders)
    if isinstance(placeholders, str) or not all(words):
        raise InputError(
            f"`placeholders` must be a list of strings without spaces. Received: {placeholders!r}"
        )
    placeholders = sorted({unicodedata.normalize("NFC", p) for p in placeholders})
    if isinstance(kind, str) and kind in KINDS:
        return _learn(kind, sentences, num_pairs, size, placeholders)
    try:
        model, processor = Path(kind).read_bytes(), sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
    except (OSError, TypeError, RuntimeError) as error:
        raise InputError(
            f"A vocabulary is {', '.join(KINDS)} or the path of a SentencePiece model. "
            f"{str(kind)!r} is none of these."
        ) from error
    check_fit(processor, str(kind), sentences, placeholders)
    return model


def _learn(
    kind: str, sentences: Sequence[str], num_pairs: int, size: int | None, placeholders: list[str]
) -> bytes:
    fixed = _NUM_FIXED + len(placeholders)
    alphabet = Counter("".join(sentences))
    if size is not None:
        size = check_number("vocabulary_size", size, fixed + _MIN_LEARNED, MAX_SIZE, whole=True)
    elif kind == "subwords":
        # 4,000 for Multi30k's 29,000 pairs, and 32,000 from two million on.
        by_pairs = min(32_000, 500 * round(8 * (num_pairs / 29_000) ** 0.5))
        size = max(by_pairs, fixed + 100 + min(len(alphabet) * 5 // 4, 16_000))
    else:
        size = 32_000
    # SentencePiece aborts if the alphabet does not fit, so the rarest characters go to the bytes.
    room = (size - fixed) * 4 // 5
    hidden = [character for character, _ in alphabet.most_common()[room:]]
    table = dict.fromkeys(map(ord, [*hidden, *(plain for plain, _ in ESCAPES), "\0"]), " ")
    if kind == "symbols":
        # In a word model, a piece includes the space before it. The trainer would join the word
        # before a placeholder to what follows, so it is not shown any.
        starts = tuple(placeholders)
        sentences = [
            " ".join(word for word in sentence.split(" ") if not word.startswith(starts))
            for sentence in sentences
        ]
        placeholders = [SPACE_MARK + p for p in placeholders]
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentence.translate(table) for sentence in sentences),
            model_writer=model,
            model_type=KINDS[kind],
            vocab_size=size - NUM_RESERVED,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=kind != "characters",
            user_defined_symbols=placeholders,
            unk_piece=UNKNOWN_PIECE,
            bos_id=-1,
            eos_id=-1,
            max_sentence_length=1 << 20,
            num_threads=4,  # the result depends on it, so it does not follow the machine
            minloglevel=2,
        )
    except RuntimeError as error:
        raise InputError(
            f"No vocabulary of {kind} can be learned from this text: {error}"
        ) from error
    return model.getvalue()
