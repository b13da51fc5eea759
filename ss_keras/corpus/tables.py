"""Rows to pairs: the title, header and columns of a TSV, CSV or JSON Lines file."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ss_keras.corpus.columns import Column, choose_columns, find_role, fold, is_header, is_name
from ss_keras.corpus.lines import BLANK_ROW, TOO_LONG, Entry, Path, read_file
from ss_keras.corpus.rows import HEAD_ROWS, TITLE_ROWS, Row, parse_json_lines, split_csv, split_tsv
from ss_keras.errors import InputError

ABOVE_HEADER = "above the header"
REPEATED_HEADER = "a repeat of the header"
SHORT_ROW = "too few cells"

Columns = tuple[Column, Column]

_LOGGER = logging.getLogger("ss_keras")
_FORMATS = (
    "A file named .csv is split at commas, semicolons or tabs, one named .jsonl is read as "
    "JSON Lines, and any other is split at tabs."
)


def read_table(path: Path, columns: Columns, header: bool | None, encoding: str) -> Iterator[Entry]:
    """Reads a table in the format that its extension names."""
    lines = read_file(path, encoding)
    name = str(path)
    extension = os.path.splitext(name.lower().removesuffix(".gz"))[1]
    if extension in (".jsonl", ".ndjson", ".json"):
        return _read_json(parse_json_lines(lines, name), columns, header, name)
    if extension == ".csv":
        return _read_rows(split_csv(lines, name), columns, header, name, "commas or semicolons")
    return _read_rows(split_tsv(lines, name), columns, header, name, "tabs")


def _read_rows(
    rows: Iterator[Row], columns: Columns, header: bool | None, name: str, separators: str
) -> Iterator[Entry]:
    head: list[Row] = []
    for number, cells in rows:
        if cells is None:
            yield number, TOO_LONG
        elif _filled(cells):
            head = [(number, cells), *islice(rows, HEAD_ROWS)]
            break
    filled = [(number, cells) for number, cells in head if cells and _filled(cells)]
    if not filled:
        return

    header_line, names = _find_header(filled[:TITLE_ROWS], columns, header, name)
    data = [cells for number, cells in filled if number > header_line]
    widths = Counter(len(cells) for cells in data if len(cells) > 1)
    if 2 * widths.total() < len(data) and (len(data) > TITLE_ROWS or not widths):
        raise InputError(
            f"{name} has no {separators} between a source and a target in "
            f"{'most of ' if widths else ''}its first rows. {_FORMATS}"
        )
    width = len(names) or max(sorted(widths), key=widths.__getitem__)
    source, target = choose_columns(*columns, names, data, width, name)
    header_pair = (names[source], names[target]) if names else None
    if header_pair:
        _LOGGER.info("%s: the source is %r and the target is %r.", name, *header_pair)

    last = max(source, target)
    for number, cells in chain(head, rows):
        if cells is None:
            yield number, TOO_LONG
        elif number <= header_line:
            if number < header_line and _filled(cells):
                yield number, ABOVE_HEADER
        elif len(cells) <= last:
            yield number, SHORT_ROW if _filled(cells) else BLANK_ROW
        elif len(cells) > width and _filled(cells[width:]):
            raise InputError(
                f"{name}, line {number} has {len(cells)} cells but the table has {width} columns, "
                "so its source and target may be shifted. Remove the extra separator (in CSV, "
                "quote the cell that holds it), or add a header that names every column."
            )
        else:
            pair = cells[source], cells[target]
            yield number, REPEATED_HEADER if pair == header_pair else pair


def _find_header(
    rows: list[tuple[int, list[str]]], columns: Columns, header: bool | None, name: str
) -> tuple[int, list[str]]:
    """Returns the header's line and cells, or 0 and no cells."""
    if header is False:
        return 0, []
    wide = [(number, cells) for number, cells in rows if _filled(cells) > 1] or rows
    if wanted := {fold(str(column)) for column in columns if is_name(column)}:
        return next((row for row in rows if wanted <= set(map(fold, row[1]))), wide[0])

    for place, (number, cells) in enumerate(wide):
        if is_header(_unique_cells(cells, wide)):
            like_data = [line for line, above in wide[:place] if len(above) == len(cells)]
            if like_data and not header:
                raise InputError(
                    f"{name}, line {number} looks like a header, but line {like_data[0]} above it "
                    "looks like a pair. Pass --header if it is the header, or --no-header if "
                    "every row is data (header=True or header=False in Python)."
                )
            return number, cells
    return wide[0] if header else (0, [])


def _unique_cells(cells: list[str], rows: list[tuple[int, list[str]]]) -> list[str]:
    """Leaves out the cells that half the other rows repeat: `de` and `en` on every row are data."""
    others = [row for _, row in rows if row != cells]
    repeats = Counter(item for row in others for item in enumerate(row))
    return [cell for i, cell in enumerate(cells) if 2 * repeats[i, cell] < max(1, len(others))]


def _read_json(
    records: Iterator[tuple[int, Any]], columns: Columns, header: bool | None, name: str
) -> Iterator[Entry]:
    """Reads arrays as rows, and objects by their keys."""
    for number, first in records:
        if first:
            break
        if first is None:
            yield number, TOO_LONG
    else:
        return
    head = [(number, first), *islice(records, HEAD_ROWS)]
    records = _of_one_kind(chain(head, records), type(first), name)
    if isinstance(first, list):
        rows = ((n, row and [_text(cell, n, name) for cell in row]) for n, row in records)
        yield from _read_rows(rows, columns, header, name, "commas")
        return

    objects = [_fields(record) for _, record in head if isinstance(record, dict)]
    layouts = Counter(map(tuple, objects))
    usual = max(layouts, key=lambda layout: (len(layout) > 1, layouts[layout], len(layout)))
    keys = list(dict.fromkeys(chain(usual, *layouts)))
    # Keys have no order to speak of, so those called source and target come before the first two.
    called = [find_role(keys, "source"), find_role(keys, "target")]
    if columns == (None, None) and called[0] is not None and called[1] is not None:
        columns = called[0] + 1, called[1] + 1
    data = [[str(fields.get(key) or "") for key in keys] for fields in objects]
    source, target = (keys[i] for i in choose_columns(*columns, keys, data, len(keys), name))
    _LOGGER.info("%s: the source is %r and the target is %r.", name, source, target)
    for number, record in records:
        if not record:
            yield number, TOO_LONG if record is None else BLANK_ROW
            continue
        fields = _fields(record)
        if source in fields and target in fields:
            yield number, (_text(fields[source], number, name), _text(fields[target], number, name))
        else:
            yield number, f"no key {target if source in fields else source!r}"


def _of_one_kind(
    records: Iterator[tuple[int, Any]], kind: type, name: str
) -> Iterator[tuple[int, Any]]:
    for number, record in records:
        if record and not isinstance(record, kind):
            raise InputError(f"{name}, line {number}: the file mixes JSON objects and arrays.")
        yield number, record


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Unwraps `{"translation": {"de": ..., "en": ...}}`, the layout of Hugging Face corpora."""
    inner = record.get("translation")
    return inner if isinstance(inner, dict) else record


def _text(value: Any, number: int, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise InputError(
        f"{name}, line {number}: expected text, got {str(value)[:40]}. "
        "JSON Lines has one pair on each line."
    )


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
