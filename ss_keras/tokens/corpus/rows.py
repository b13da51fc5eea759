"""Lines to rows of cells, for TSV and CSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from ss_keras.errors import InputError
from ss_keras.tokens.corpus.columns import is_header
from ss_keras.tokens.corpus.lines import split_lines
from ss_keras.tokens.corpus.spool import Spool

# The number of a row's first line, with its cells, or None if it is over the limit.
Row = tuple[int, list[str] | None]

MAX_ROW_CHARACTERS = 1_000_000
"""The longest row of a table, with its unused columns and its escapes."""
HEAD_ROWS = 200
"""How many rows decide the separator and the number of columns."""
TITLE_ROWS = 10
"""How many rows, not counting blank ones, are searched for the header."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes"}
# A mark that could separate cells: any but those that most sentences hold.
_MARK = re.compile(r"""[^\w .,!?'"()\-\x80-\U0010ffff]|[¦§·]""")
_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[,;\s]*', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(?<![^\t])"(?:[^"]++|"")*+"(?![^\t\r])')
# Stands for a lone carriage return, at which the csv module would end a row.
_CARRIAGE_RETURN = "\ud800"


def split_rows(text: Iterable[str], extension: str, name: str) -> Iterator[Row]:
    """Splits blocks of text as CSV if the file's extension says so, and otherwise as TSV."""
    lines = split_lines(text, name, MAX_ROW_CHARACTERS + 1)
    return (_split_csv if extension == "csv" else _split_tsv)(lines, name)


def _split_tsv(lines: Iterable[str], name: str) -> Iterator[Row]:
    """Splits at tabs. The whole file decides whether its quotation marks are quoting or text."""
    spool = Spool(("" if line.lower() == "sep=\t" else line, "") for line in lines)
    lines = (line for line, _ in spool)
    if any('"' in line for line, _ in spool) and _is_quoted((line for line, _ in spool), name):
        yield from _split_quoted(lines, "\t", name)
        return
    for number, line in enumerate(lines, 1):
        yield number, None if len(line) > MAX_ROW_CHARACTERS else line.split("\t")


def _split_csv(lines: Iterator[str], name: str) -> Iterator[Row]:
    """Splits at the separator that a `sep=` line declares, or else that the first rows agree on."""
    head = list(islice(lines, HEAD_ROWS))
    if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        separator, head[0] = declared[1], ""
    else:
        separator = _choose_separator([line for line in head if line.strip()], name)
    yield from _split_quoted(chain(head, lines), separator, name, _is_tight(head, separator))


def _is_tight(head: list[str], separator: str) -> bool:
    """Whether most rows have the separator as a program writes it: with no space after it."""
    pattern = re.compile(re.escape(separator) + r"\S")
    return 2 * sum(map(bool, map(pattern.search, head))) > sum(separator in line for line in head)


def _is_quoted(lines: Iterable[str], name: str) -> bool:
    """Whether a TSV file has quoted cells where a program would write them, and no other quotes."""
    rows = width = all_quoted = as_text = first_as_text = 0
    quoted_for: Counter[str] = Counter()
    unquoted: set[str] = set()
    for number, text, cells in _parse(lines, "\t"):
        bare = _QUOTED_CELL.sub("", text) if '"' in text else text
        unquoted.update(mark for mark in ",;" if mark in bare)  # Excel quotes for one of these.
        rows += bool(text.strip())
        if "\n" not in text:
            width = max(width, len(cells or ()))
        is_stray = "\n" in text and (
            not cells or 1 < width < len(cells) or _joins_rows(cells, "\t")
        )
        if is_stray or '"' in bare:
            as_text, first_as_text = as_text + 1, first_as_text or number
        elif cells and bare != text:
            quoted_for.update(set('"\t\n,;') & set("".join(cells)))
            all_quoted += not any(map(str.isalpha, bare))
    needed = [count for mark, count in quoted_for.items() if mark not in unquoted]
    as_quoting = max([*needed, all_quoted if 2 * all_quoted > rows else 0])
    if 0 < as_text <= as_quoting:
        raise InputError(
            f"{name}, line {first_as_text}: a quotation mark is text here, but other rows use it "
            "to quote cells. Quote this cell too, writing its own marks twice, or use JSON Lines."
        )
    return as_quoting > as_text


def _choose_separator(head: list[str], name: str) -> str:
    fits = {separator: _fit(head, separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    has_header, agreeing = fits[best]
    rivals = [mark for mark in fits if mark != best and fits[mark] == fits[best]]
    if best in ",;" and not has_header:
        # Prose holds these too, so they must not win merely by a ragged row or a title.
        lines_with = Counter(mark for line in head for mark in set(_MARK.findall(line)) - {best})
        if _is_tight(head, best):
            rivals += [x for x in fits if lines_with[x] == len(head) and fits[x][1]]
        else:
            rivals += [x for x, count in lines_with.most_common(1) if 2 * count > len(head)]
    if rivals and agreeing:
        rival = rivals[0]
        raise InputError(
            f"{name} splits as well at {_SEPARATORS[best]} as at {_SEPARATORS.get(rival, rival)}. "
            f"Add a first line that names the separator, such as sep={rival}"
        )
    return best


def _fit(head: list[str], separator: str) -> tuple[bool, int]:
    """Whether a separator gives a header, and how many rows it gives of one width above 1."""
    rows = [cells for _, _, cells in _parse(head, separator) if cells]
    agreeing = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
    return any(map(is_header, rows[:TITLE_ROWS])) and 2 * agreeing >= len(rows), agreeing


def _split_quoted(
    lines: Iterable[str], separator: str, name: str, is_tight: bool = False
) -> Iterator[Row]:
    has_line_breaks = False  # Once a cell plainly holds one, later cells are believed.
    for number, text, cells in _parse(lines, separator):
        if cells is None or len(text) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{name}, line {number}: a quoted cell is not closed or has text after its closing "
                f"quote, or the row is over {MAX_ROW_CHARACTERS:,} characters. A quotation mark "
                'inside a quoted cell is written twice: "".'
            )
        if "\n" in text and not has_line_breaks and _joins_rows(cells, separator, is_tight):
            raise InputError(
                f"{name}, line {number}: a quotation mark joins it to the lines below, which look "
                "like rows of their own. Remove it or quote its cell. If one cell does hold those "
                "lines, save the table as JSON Lines."
            )
        has_line_breaks |= "\n" in text
        yield number, cells


def _joins_rows(cells: list[str], separator: str, is_tight: bool = False) -> bool:
    """Whether the lines of one row would each be a row. In a tight file, `, ` is only prose."""
    text = separator.join("x" if cell and "\n" not in cell else cell for cell in cells)
    boundary = re.escape(separator) + (r"(?=\S)" if is_tight else r"(?!\s*$)")
    counts = [len(re.findall(boundary, line)) for line in text.split("\n") if line.strip()]
    commonest, count = Counter(counts or [0]).most_common(1)[0]
    is_wide = commonest >= max(1, sum(map(bool, cells)) - 1)
    return is_wide and count > max(1, 0.7 * len(counts)) and '"' not in text


def _parse(lines: Iterable[str], separator: str) -> Iterator[tuple[int, str, list[str] | None]]:
    """Yields each row's first line number, its text, and its cells unless its quoting is broken."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.rstrip("\r").replace("\r", _CARRIAGE_RETURN) + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        taken.clear()
        try:
            cells = [cell.replace(_CARRIAGE_RETURN, "\r") for cell in next(reader)]
        except csv.Error:
            cells = None
        except StopIteration:
            return
        yield reader.line_num - len(taken) + 1, "\n".join(taken), cells
