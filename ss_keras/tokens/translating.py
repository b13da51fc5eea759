"""Runs a text signature on any number of lines, in batches of like length, for plain results."""

import warnings
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.search import NO_SCORE
from ss_keras.serving.inference import in_batches
from ss_keras.serving.row_parts import MAX_ROWS, Outputs
from ss_keras.tokens.text_requests import MAX_INPUT_BYTES
from ss_keras.tokens.text_rows import text_rows

_BATCH_CHARACTERS = 16_000
# An export answers this many rows of `align` at any `max_length`.
_ALIGNED_ROWS = 16

Result = dict[str, Any]


def results(
    signature: Any, lines: Iterable[str], translations: Iterable[str] | None = None
) -> list[Result]:
    """Each line's outputs by their names, without padding. `translations` are for `score`."""
    given = (
        {"text": lines} if translations is None else {"text": lines, "translation": translations}
    )
    columns = {name: [_as_bytes(line) for line in text_rows(x)] for name, x in given.items()}
    counts = [len(column) for column in columns.values()]
    if counts[0] != counts[-1]:
        raise InputError(
            f"Each line needs one translation to score, but there are {counts[0]:,} lines and "
            f"{counts[-1]:,} translations."
        )
    lengths = [max(map(len, row)) for row in zip(*columns.values(), strict=True)]
    most = _ALIGNED_ROWS if "attention" in signature.structured_outputs else MAX_ROWS

    def answer(batch: list[int]) -> Iterable[Result]:
        inputs = {k: tf.constant([x[i] for i in batch], tf.string) for k, x in columns.items()}
        return _rows(signature(**inputs))

    return in_batches(answer, lengths, lambda n: min(most, max(8, _BATCH_CHARACTERS // (1 + n))))


def _rows(outputs: Outputs) -> Iterable[Result]:
    """A loaded export gives its outputs in any order, so they are sorted, the translation first."""
    names = sorted(outputs, key=lambda x: (not x.startswith("translation"), x == "attention", x))
    arrays = (outputs[name].numpy() for name in names)
    for values in zip(*(x if x.ndim > 2 else x.tolist() for x in arrays), strict=True):
        row = dict(zip(names, map(_decoded, values), strict=True))
        if "scores" in row:
            count = sum(score > NO_SCORE for score in row["scores"])
            row = {name: slots[:count] for name, slots in row.items()}
        if "attention" in row:
            sources, targets = row.pop("source_length"), row.pop("target_length")
            del row["source_tokens"][sources:], row["target_tokens"][targets:]
            row["attention"] = row["attention"][:targets, :sources].copy()
        yield row


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value


def _as_bytes(line: str | bytes) -> bytes:
    line = line[: MAX_INPUT_BYTES + 1]
    return line if isinstance(line, bytes) else line.encode(errors="surrogatepass")


def texts(found: list[Result], first_line: int = 1) -> list[str]:
    """The translations alone. Since that hides `truncated`, it warns of those that were cut."""
    if cut := [first_line + index for index, row in enumerate(found) if row["truncated"]]:
        numbers = ", ".join(map(str, cut[:5])) + ", ..." * bool(cut[5:])
        subject = f"{len(cut)} lines ({numbers}) were" if cut[1:] else f"Line {numbers} was"
        message = f"{subject} cut at the length limit, or got a translation that seems incomplete."
        warnings.warn(message, stacklevel=3)
    return [row["translation"] for row in found]
