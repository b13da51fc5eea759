"""Rows to pairs: the title, header and columns of a TSV, CSV or JSON file."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from itertools import chain, islice
from typing import Any

from ss_keras.errors import InputError
from ss_keras.tokens.corpus.columns import (
    Choice,
    choose_columns,
    could_be_header,
    has_names,
    is_header,
    join,
)
from ss_keras.tokens.corpus.lines import BLANK_ROW, Entry, Path, extension, read_text
from ss_keras.tokens.corpus.records import LAYOUT, parse_json
from ss_keras.tokens.corpus.rows import HEAD_ROWS, MAX_ROW_CHARACTERS, TITLE_ROWS, Row, split_rows

_LONG_ROW = f"over {MAX_ROW_CHARACTERS:,} characters in all"


def read_table(path: Path, choice: Choice, header: bool | None, encoding: str) -> Iterator[Entry]:
    """Reads a table in the format that its extension names."""
    text, name = read_text(path, encoding), str(path)
    start, kind = next(text, ""), extension(name)
    if kind in ("jsonl", "ndjson", "json"):
        return _read_json(parse_json(start, text, name), choice, header, name)
    if start.startswith("<?xml"):
        raise InputError(f"{name} is XML. Export its pairs as TSV or CSV.")
    return _read_rows(split_rows(chain([start], text), kind, name), choice, header, name)


def _head(rows: Iterator[tuple[int, Any]], is_filled: Callable) -> Generator[Entry, None, list]:
    """Returns the first rows, from the first filled one on. It yields the long rows before that."""
    for number, row in rows:
        if row is None:
            yield number, _LONG_ROW
        elif is_filled(row):
            return [(number, row), *islice(rows, HEAD_ROWS)]
    return []


def _read_rows(
    rows: Iterator[Row], choice: Choice, header: bool | None, name: str
) -> Iterator[Entry]:
    head: list[Row] = yield from _head(rows, _filled)
    filled = [(number, cells) for number, cells in head if cells and _filled(cells)]
    if not filled:
        return

    header_line, names = _find_header(filled[:TITLE_ROWS], choice, header, name)
    data = [cells for number, cells in filled if number > header_line]
    widths = Counter(len(cells) for cells in data if len(cells) > 1)
    if 2 * widths.total() < len(data) and (len(data) > TITLE_ROWS or len(data[-1]) < 2):
        raise InputError(
            f"Most of the first rows of {name} have one cell. A file named .csv is split at "
            "commas, semicolons, tabs or pipes, .json and .jsonl are JSON, and any other is split "
            "at tabs."
        )
    width = len(names) or max(sorted(widths), key=widths.__getitem__)
    # Spreadsheets save empty columns beside a table. They count only if they fill further down.
    used = {i for cells in (names, *data) for i, cell in enumerate(cells[:width]) if cell.strip()}
    blank = [i for i in range(width) if i not in used and len(used) == 2 and not all(choice)]
    first = next((cells for cells in data if len(cells) == width), [])
    sources, target = choose_columns(choice, names, first, name, blank)
    if header is None and not names:
        _refuse_unknown_header([row for row in filled if _filled(row[1]) > 1], name)
    header_pair = (join(names[i] for i in sources), names[target]) if names else None

    last = max(*sources, target)
    for number, cells in chain(head, rows):
        if cells is None:
            yield number, _LONG_ROW
        elif number <= header_line:
            if number < header_line and _filled(cells):
                yield number, "above the header"
        elif len(cells) <= last:
            yield number, "too few cells" if _filled(cells) else BLANK_ROW
        elif any(map(str.strip, cells[width:] + [cells[i] for i in blank if i < len(cells)])):
            raise InputError(
                f"{name}, line {number} has {len(cells)} cells but the table has "
                f"{width - len(blank)} columns, so its source and target may be shifted. Remove "
                "the extra separator (in CSV, quote its cell), or name every column in a header."
            )
        else:
            pair = join([cells[i] for i in sources]), cells[target]
            yield number, "a repeat of the header" if pair == header_pair else pair


def _find_header(
    rows: list[tuple[int, list[str]]], choice: Choice, header: bool | None, name: str
) -> tuple[int, list[str]]:
    """Returns the header's line and cells, or 0 and no cells."""
    if header is False:
        return 0, []
    wide = [(number, cells) for number, cells in rows if _filled(cells) > 1] or rows
    if not has_names(choice):
        return next((row for row in rows if has_names(choice, row[1])), wide[0])

    for place, (number, cells) in enumerate(wide):
        if is_header(_unique_cells(cells, wide)):
            like_data = [line for line, above in wide[:place] if len(above) == len(cells)]
            if like_data and not header:
                raise InputError(
                    f"{name}, line {number} looks like a header, but line {like_data[0]} above it "
                    "looks like a pair. Pass `header=True` if it is the header, or `header=False` "
                    "if every row is data."
                )
            return number, cells
    return wide[0] if header else (0, [])


def _refuse_unknown_header(rows: list[tuple[int, list[str]]], name: str) -> None:
    if rows and could_be_header(rows[0][1], [cells for _, cells in rows[1:]]):
        number, cells = rows[0]
        raise InputError(
            f"{name}, line {number} ({', '.join(map(repr, cells))}) could be a header or a pair. "
            "Pass `header=True` if it is a header, or `header=False` if every row is data."
        )


def _unique_cells(cells: list[str], rows: list[tuple[int, list[str]]]) -> list[str]:
    """Leaves out the cells that half the other rows repeat: `de` and `en` on every row are data."""
    others = [row for _, row in rows if row != cells]
    repeats = Counter(item for row in others for item in enumerate(row))
    return [cell for i, cell in enumerate(cells) if 2 * repeats[i, cell] < max(1, len(others))]


def _read_json(
    records: Iterator[tuple[int, Any]], choice: Choice, header: bool | None, name: str
) -> Iterator[Entry]:
    """Reads arrays as rows, and objects by their keys."""
    if not (head := (yield from _head(records, bool))):
        return
    number, first = head[0]
    records = ((n, _fields(record, type(first), n, name)) for n, record in chain(head, records))
    if isinstance(first, list):
        rows = ((n, row and [_text(cell, n, name) for cell in row]) for n, row in records)
        yield from _read_rows(rows, choice, header, name)
        return

    layouts = Counter(tuple(_fields(record, dict, n, name)) for n, record in head if record)
    commonest = max(layouts, key=lambda layout: (len(layout) > 1, layouts[layout], len(layout)))
    keys = list(dict.fromkeys(chain(commonest, *layouts)))
    if layouts.total() == 1 and has_names(choice) and not (len(keys) < 10 and is_header(keys)):
        raise InputError(f"{name} holds one object, whose keys are not column names. {LAYOUT}")
    row = _fields(first, dict, number, name)
    places, place = choose_columns(choice, keys, [row.get(key, "") for key in keys], name)
    sources, target = [keys[i] for i in places], keys[place]
    for number, record in records:
        if record and len(keys) == 2 and (more := [key for key in record if key not in keys]):
            keys += more  # A third column, further down.
            choose_columns(choice, keys, [], f"{name}, from line {number},")
        if not record:
            yield number, _LONG_ROW if record is None else BLANK_ROW
        elif target in record and any(key in record for key in sources):
            source = join(_text(record.get(key), number, name) for key in sources)
            yield number, (source, _text(record[target], number, name))
        else:
            yield number, f"no key {sources[0] if target in record else target!r}"


def _fields(record: Any, kind: type, number: int, name: str) -> Any:
    """Unwraps `{"translation": {"de": ..., "en": ...}}`, the layout of Hugging Face corpora."""
    if record and not isinstance(record, kind):
        raise InputError(f"{name}, line {number}: the file mixes JSON objects and arrays.")
    inner = record.get("translation") if isinstance(record, dict) else None
    return inner if isinstance(inner, dict) else record


def _text(value: Any, number: int, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise InputError(f"{name}, line {number}: expected text, got {str(value)[:40]}. {LAYOUT}")


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
