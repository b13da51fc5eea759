"""Checks that a user's own SentencePiece model suits a corpus."""

import re
import reprlib
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence

from sentencepiece import SentencePieceProcessor

from ss_keras.errors import InputError
from ss_keras.tokens.special_tokens import SPACE_MARK

_MAX_SENTENCES = 10_000
# Shares of the tokens. A model that fits leaves out a few rare characters, and bytes lose nothing.
_USUAL_UNKNOWN_SHARE = 0.01
_USUAL_BYTE_SHARE = 0.5


def check_fit(
    processor: SentencePieceProcessor,
    name: str,
    sentences: Sequence[str],
    placeholders: Sequence[str] = (),
) -> None:
    """Refuses a model that would misread `sentences`, and warns if it knows too little of them.

    Args:
        processor: The user's model.
        name: What the messages call it.
        sentences: A sample of the corpus, which is in Unicode NFC.
        placeholders: Strings that have to stay one token.
    """
    sentences = list(sentences[:: 1 + len(sentences) // _MAX_SENTENCES])
    _check_placeholders(processor, name, sentences, placeholders)
    _check_composition(processor, name, sentences)
    _warn_of_gaps(processor, name, sentences)


def _check_placeholders(
    processor: SentencePieceProcessor, name: str, sentences: list[str], placeholders: Sequence[str]
) -> None:
    """Having a piece is not enough: no text gives a control symbol, and others can be split."""
    if not placeholders:
        return
    pattern = re.compile("|".join(map(re.escape, sorted(placeholders, key=len, reverse=True))))
    for text in (*(f"{p} {p}" for p in placeholders), *filter(pattern.search, sentences)):
        ids = [i for i in processor.encode(text) if i != processor.unk_id()]
        pieces = Counter(piece.removeprefix(SPACE_MARK) for piece in processor.id_to_piece(ids))
        if split := Counter(pattern.findall(text)) - pieces:
            raise InputError(
                f"{name} has no piece for the placeholder {min(split)!r} in {reprlib.repr(text)}. "
                "Learn it again with the placeholder among its `user_defined_symbols`."
            )


def _check_composition(processor: SentencePieceProcessor, name: str, sentences: list[str]) -> None:
    """Refuses a model that knows most of the text's composed characters only when taken apart."""

    def has_pieces(text: str) -> bool:
        ids = processor.encode(text)
        return not any(processor.is_unknown(i) or processor.is_byte(i) for i in ids)

    num_known, only_apart = 0, Counter[str]()
    for character, count in Counter("".join(sentences)).items():
        if (parts := unicodedata.normalize("NFD", character)) == character:
            continue
        if has_pieces(character):
            num_known += count
        elif has_pieces(parts):
            only_apart[character] = count
    if only_apart.total() > num_known:
        raise InputError(
            f"{name} was learned on decomposed text (Unicode NFD): it has no piece for "
            f"{only_apart.most_common(1)[0][0]!r}, only for its parts. A model is trained and run "
            "on composed text (NFC). Learn the vocabulary again on NFC text, or with "
            "SentencePiece's default normalisation."
        )


def _warn_of_gaps(processor: SentencePieceProcessor, name: str, sentences: list[str]) -> None:
    rows = processor.encode(sentences)
    counts = Counter(i for row in rows for i in row)
    for is_gap, usual_share, outcome in (
        (processor.is_unknown, _USUAL_UNKNOWN_SHARE, "The model cannot read or write those."),
        (processor.is_byte, _USUAL_BYTE_SHARE, "They are spelled in bytes, which makes rows long."),
    ):
        gaps = set(filter(is_gap, counts))
        share = sum(counts[i] for i in gaps) / max(1, counts.total())
        if share > usual_share:
            example = next(s for s, row in zip(sentences, rows, strict=True) if gaps & set(row))
            warnings.warn(
                f"{share:.0%} of the tokens in lines such as {reprlib.repr(example)} are unknown "
                f"to {name}. {outcome} Give a vocabulary that was learned on such text, or leave "
                "it out to have one learned.",
                stacklevel=5,
            )
