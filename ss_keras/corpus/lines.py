"""Bytes to lines. Only a line feed ends a line, and no line is held beyond a fixed length."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any, BinaryIO, cast

from ss_keras.errors import InputError

MAX_LINE_CHARACTERS = 10_000
"""The longest line of a file, and the longest side of a pair."""

BLANK_ROW = "both sides are blank"
BLANK_SIDE = "one side is blank"
TOO_LONG = f"over {MAX_LINE_CHARACTERS:,} characters"

Path = str | os.PathLike[str]
# What every reader yields: a line or row number, with a pair or the reason why there is none.
Entry = tuple[int, tuple[str, str] | str]

_READ_SIZE = MAX_LINE_CHARACTERS + 3  # Room for a BOM, a carriage return and a line feed.
_ENCODING_ADVICE = (
    "Save it as UTF-8 text. Or, if all the files share one encoding, such as cp1252 or utf-16, "
    "name it with --encoding (encoding= in Python)."
)


class LongLine(str):
    """The start of a line that is over the limit.

    `quotes` counts the quotation marks of the whole line, so that a CSV reader can tell whether a
    cell is still open after it.
    """

    quotes: int


def read_lines(binary_stream: BinaryIO, name: str, encoding: str = "utf-8") -> Iterator[str]:
    """Yields one string for each line of a stream, blank ones included, as soon as it arrives.

    The BOM and the line end are removed. A line is cut to `MAX_LINE_CHARACTERS`. The stream is left
    open, and `name` stands for it in error messages.

    >>> list(read_lines(io.BytesIO(b"one\\r\\n\\ntwo"), "standard input"))
    ['one', '', 'two']
    """
    return map(str, _decode_lines(binary_stream, name, encoding))


def read_file(path: Path, encoding: str) -> Iterator[str]:
    """Yields the lines of a plain or gzipped file, with a `LongLine` for each over the limit."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Expected the path of a file, got a {type(path).__name__}. "
            "For text in memory, use Corpus.from_lists."
        )
    name = os.fspath(path)
    if name.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f"{name} is a spreadsheet. Save it as CSV in UTF-8.")
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(name, "rb") as stream:
            lines = _decode_lines(stream, name, encoding)
            head = list(islice(lines, 2))
            if len(head) == 1:
                _check_line_ends(head[0], name)
            yield from chain(head, lines)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is not a whole gzip file: {error}.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from None


def read_aligned(source: Path, target: Path, encoding: str) -> Iterator[Entry]:
    """Pairs the lines of two files, and refuses the files at the end if their lengths differ."""
    source_count = target_count = 0
    lines = zip_longest(read_file(source, encoding), read_file(target, encoding), fillvalue="")
    for number, pair in enumerate(lines, 1):
        left, right = pair
        if left.strip():
            source_count = number
        if right.strip():
            target_count = number
        yield number, TOO_LONG if type(left) is LongLine or type(right) is LongLine else pair
    if source_count != target_count:
        raise InputError(
            f"The files are not aligned: {source} has {source_count} lines and {target} has "
            f"{target_count}, not counting blank lines at the end. Each line of one must "
            "translate the same line of the other."
        )


def _decode_lines(stream: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    try:
        text = io.TextIOWrapper(cast(Any, stream), encoding, newline="\n")
    except LookupError:
        raise InputError(
            f"--encoding (encoding= in Python) takes the name of a text encoding, such as utf-8, "
            f"cp1252 or utf-16; got {encoding!r}."
        ) from None
    number = 0
    try:
        while raw := text.readline(_READ_SIZE):
            line = raw.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")
            if len(line) > MAX_LINE_CHARACTERS:
                line = LongLine(line[:MAX_LINE_CHARACTERS])
                line.quotes = raw.count('"')
                while not raw.endswith("\n") and (raw := text.readline(1 << 16)):
                    line.quotes += raw.count('"')
            number += 1
            if number == 1:
                _check_first_line(line, raw.endswith("\n"), name, encoding)
            yield line
    except UnicodeError as error:
        # The wrapper decodes a block at a time, so the bad byte may be some lines ahead.
        if isinstance(error, UnicodeDecodeError):
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise InputError(
            f"{name}, line {number + 1}: the text is not {encoding.upper()}. {_ENCODING_ADVICE}"
        ) from None
    finally:
        if not text.closed:
            text.detach()  # Otherwise the wrapper closes the caller's stream.


def _check_first_line(line: str, has_line_feed: bool, name: str, encoding: str) -> None:
    """Refuses the two kinds of file that decode without an error but do not hold lines of text."""
    if 4 * line.count("\0") > len(line):  # UTF-16 or UTF-32 without a BOM.
        raise InputError(
            f"{name}, line 1: the text has NUL characters, so it is not {encoding.upper()}. "
            + _ENCODING_ADVICE
        )
    if not has_line_feed:
        _check_line_ends(line, name)


def _check_line_ends(only_line: str, name: str) -> None:
    if "\r" in only_line.strip():
        raise InputError(
            f"{name} ends its lines with a carriage return (CR) alone. "
            "Save it with LF or CRLF line ends."
        )
