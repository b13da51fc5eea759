"""Lines to rows of cells, for each format of table."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from ss_keras.corpus.columns import is_header
from ss_keras.corpus.lines import LongLine
from ss_keras.errors import InputError

# The number of a row's first line, with its cells, or None if it is over the limit.
Row = tuple[int, list[str] | None]

HEAD_ROWS = 200
"""How many rows decide the separator and the number of columns."""
TITLE_ROWS = 10
"""How many rows, not counting blank ones, are searched for the header."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\s]*', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
# Stands for a lone carriage return, at which the csv module would end a row. Decoded text never
# holds a surrogate.
_CARRIAGE_RETURN = "\ud800"


def split_tsv(lines: Iterable[str], name: str) -> Iterator[Row]:
    """Splits at every tab. Quotation marks are text; those that look like quoting get a warning."""
    warned = False
    for number, line in enumerate(lines, 1):
        if '"' in line and not warned and _looks_quoted(line, number):
            warned = True
            logging.getLogger("ss_keras").warning(
                "%s, line %d looks quoted by a spreadsheet, but TSV has no quoting, so the "
                "quotation marks are kept as text. Name the file .csv to have them removed.",
                name,
                number,
            )
        if number > 1 or line.lower() != "sep=\t":
            yield number, None if type(line) is LongLine else line.split("\t")


def split_csv(lines: Iterator[str], name: str) -> Iterator[Row]:
    """Splits at the separator that a `sep=` line declares, or else that the first rows agree on."""
    head = list(islice(lines, HEAD_ROWS))
    if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        separator, head[0] = declared[1], ""
    else:
        separator = _choose_separator(head, name)
    yield from _parse_csv(chain(head, lines), separator, name)


def parse_json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[int, Any]]:
    """Yields each line's object or array, empty for a blank line and None for a long one."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
    for number, line in enumerate(lines, 1):
        if type(line) is LongLine:
            yield number, None
            continue
        try:
            record = decode(line) if line.strip() else []
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict | list):
            raise InputError(
                f"{name}, line {number}: {line[:40]!r} is not a whole JSON object or array. "
                'JSON Lines has one on each line, such as {"source": "Hund", "target": "dog"}.'
            )
        yield number, record


def _looks_quoted(line: str, number: int) -> bool:
    """Whether a cell is quoted for a quote, comma or line break in it, or all of row one is."""
    cells = line.split("\t")
    quoted = [cell for cell in cells if _QUOTED_CELL.fullmatch(cell)]
    return (
        any('""' in cell[1:-1] or "," in cell for cell in quoted)
        or bool(_QUOTED_CELL.fullmatch(cells[-1] + '"'))
        or (number == 1 and quoted == cells)
    )


def _choose_separator(head: list[str], name: str) -> str:
    fits = {separator: _fit(head, separator) for separator in _SEPARATORS}
    best, second, _ = sorted(fits, key=fits.__getitem__, reverse=True)
    # Commas are common in prose, so they must not win merely by a ragged row.
    has_rival = best == "," and not fits[best][0] and fits[second][1]
    has_rival = has_rival and all(second in line for line in head if line.strip())
    if has_rival or (fits[best] == fits[second] and fits[best][1]):
        raise InputError(
            f"{name} splits as well at {_SEPARATORS[best]} as at {_SEPARATORS[second]}. "
            f"Add a header, or a first line that names the separator, such as sep={second}"
        )
    return best


def _fit(head: list[str], separator: str) -> tuple[bool, int]:
    """Whether a separator gives a header, and how many rows it gives of one width above 1."""
    rows: list[list[str]] = []
    lines = (line.replace("\r", " ") for line in head if line.strip())
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for _ in head:
        try:
            rows.append(next(reader, []))
        except csv.Error:
            continue  # The row counts against this separator.
    widths = Counter(len(row) for row in rows if len(row) > 1)
    agreeing = max(widths.values(), default=0)
    has_header = any(map(is_header, rows[:TITLE_ROWS]))
    return has_header and 2 * agreeing >= sum(map(bool, rows)), agreeing


def _parse_csv(lines: Iterable[str], separator: str, name: str) -> Iterator[Row]:
    too_long = has_return = False

    def feed() -> Iterator[str]:
        nonlocal too_long, has_return
        for line in lines:
            if type(line) is LongLine:
                too_long = True
                line = '"' * (line.quotes % 2)
            elif "\r" in line:
                has_return = True
                line = line.rstrip("\r").replace("\r", _CARRIAGE_RETURN)
            yield line + "\n"

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    number, warned = 1, False
    try:
        for cells in reader:
            if reader.line_num > number and not warned:
                warned = True
                logging.getLogger("ss_keras").warning(
                    f"{name}, lines {number} to {reader.line_num} are read as one row, because a "
                    "quoted cell spans them. If they are several, look for a stray quotation mark."
                )
            if has_return:
                cells = [cell.replace(_CARRIAGE_RETURN, "\r") for cell in cells]
            yield number, None if too_long else cells
            number = reader.line_num + 1
            too_long = has_return = False
    except csv.Error as error:
        raise InputError(
            f"{name}, line {number}: a quoted cell is not closed, or has text after its closing "
            f'quote ({error}). In CSV, a quotation mark inside a quoted cell is written twice: "".'
        ) from None
