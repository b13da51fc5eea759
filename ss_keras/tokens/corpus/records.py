"""Text to JSON records, from JSON Lines or from one array. Neither is held whole."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from ss_keras.errors import InputError
from ss_keras.tokens.corpus.lines import split_lines
from ss_keras.tokens.corpus.rows import MAX_ROW_CHARACTERS

LAYOUT = (
    'JSON needs a record for each pair, such as {"source": "Hund", "target": "dog"}: '
    "one on each line, or all in one array."
)

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_ARRAY = re.compile(r"\s*\[(?=\s*[\[{])")
_BEFORE, _AFTER = re.compile(r"\s*(?=[\[{])"), re.compile(r"\s*([,\]])")


def parse_json(start: str, text: Iterator[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yields each object or array with its line: empty for a blank line, None for a long one."""
    if opening := _ARRAY.match(start):
        return _parse_array(start, opening.end(), text, name)
    return _parse_lines(split_lines(chain([start], text), name, MAX_ROW_CHARACTERS + 1), name)


def _parse_lines(lines: Iterable[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield number, None
            continue
        try:
            record = _DECODER.decode(line) if line.strip() else []
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict | list):
            raise InputError(f"{name}, line {number}: {line[:40]!r} is not a record. {LAYOUT}")
        yield number, record


def _parse_array(
    held: str, place: int, text: Iterator[str], name: str
) -> Iterator[tuple[int, Any]]:
    number = 1 + held.count("\n", 0, place)
    while True:
        before, after = _BEFORE.match(held, place), None
        with contextlib.suppress(ValueError, RecursionError):
            if before:
                record, end = _DECODER.raw_decode(held, before.end())
                after = _AFTER.match(held, end)
        line = number + (before[0].count("\n") if before else 0)
        if after:
            yield line, record
            number, place = number + held.count("\n", place, after.end()), after.end()
            if after[1] == "]":
                break
        elif len(held) - place <= MAX_ROW_CHARACTERS and (more := next(text, None)) is not None:
            held, place = held[place:] + more, 0
        else:
            raise InputError(f"{name}, line {line}: the array is broken or cut short. {LAYOUT}")
    if any(map(str.strip, chain([held[place:]], text))):
        raise InputError(f"{name}, line {number}: there is more after the array. {LAYOUT}")
