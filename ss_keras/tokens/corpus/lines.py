"""Bytes to lines. Only a line feed ends a line, and no line is held beyond a fixed length."""

import codecs
import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import webencodings
from xopen import xopen

from ss_keras.errors import InputError

MAX_LINE_CHARACTERS = 10_000
"""The longest side of a pair."""

BLANK_ROW = "both sides are blank"
TOO_LONG = f"over {MAX_LINE_CHARACTERS:,} characters"

Path = str | os.PathLike[str]
# What every reader yields: a line or row number, with a pair or the reason why there is none.
Entry = tuple[int, tuple[str, str] | str]

_BLOCK_BYTES = 1 << 15
_UNREAD = {
    "xls xlsx xlsm xlsb ods": "a spreadsheet. Save it as CSV in UTF-8",
    "parquet": "Parquet. Use Corpus.from_dataframe(pandas.read_parquet(path)), or save a CSV",
    "arrow feather pkl pickle": "a binary table. Load it with pandas for Corpus.from_dataframe",
    "tmx xlf xliff": "a translation memory (TMX or XLIFF). Export its pairs as TSV or CSV",
    "docx odt rtf pdf": "a formatted document. Save it as plain text in UTF-8",
    "tgz 7z rar": "an archive. Unpack it, and give the file that holds the pairs",
}


def read_lines(binary_stream: BinaryIO, name: str, encoding: str = "utf-8") -> Iterator[str]:
    """Yields one string for each line of a stream, blank ones included, as soon as it arrives.

    A byte-order mark overrides `encoding`. It and the line end are removed, and a line is cut to
    `MAX_LINE_CHARACTERS`. The stream is left open, and `name` stands for it in error messages.

    >>> list(read_lines(io.BytesIO(b"one\\r\\n\\ntwo"), "standard input"))
    ['one', '', 'two']
    """
    read = partial(getattr(binary_stream, "read1", binary_stream.read), _BLOCK_BYTES)
    return split_lines(_decode(iter(read, b""), name, encoding), name, MAX_LINE_CHARACTERS)


def read_file(path: Path, encoding: str, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Yields the lines of a plain or compressed file, each cut to `limit` characters."""
    return split_lines(read_text(path, encoding), str(path), limit)


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """Yields the text of a plain or compressed file, in blocks."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path, got a {type(path).__name__}. See Corpus.from_lists.")
    return _decode(_read_bytes(os.fspath(path)), os.fspath(path), encoding)


def split_lines(text: Iterable[str], name: str, limit: int) -> Iterator[str]:
    """Yields the lines of blocks of text, each cut to `limit` characters."""
    count, line, rest = 0, "", ""
    for block in text:
        *lines, rest = (rest[: limit + 2] + block).split("\n")
        count += len(lines)
        for line in lines:  # Files that were joined have a byte-order mark at each seam.
            yield line.removeprefix("\ufeff").removesuffix("\r")[:limit]
    if count + bool(rest) == 1 and "\r" in (line + rest).strip():
        raise InputError(f"{name} ends its lines with a carriage return alone. Use LF or CRLF.")
    if rest:
        yield rest.removeprefix("\ufeff").removesuffix("\r")[:limit]


def extension(name: str) -> str:
    """Returns the extension that names a file's format, looking through its compression."""
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(name) as archive:
            name = _only_file(archive)
    name = re.sub(r"\.tar\.(gz|bz2|xz)$", ".tgz", name.lower())  # `train.tar` may be targets.
    return os.path.splitext(re.sub(r"\.(gz|bz2|xz|zst)$", "", name))[1][1:]


def _only_file(archive: zipfile.ZipFile) -> str:
    names = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", n)]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files. Unpack it, and give the one with the pairs")
    return names[0]


def _read_bytes(name: str) -> Iterator[bytes]:
    try:
        with open(name, "rb") as file:
            kind = extension(name)
            for extensions, advice in _UNREAD.items():
                if kind in extensions.split():
                    raise ValueError(f"it is {advice}")
            archive = zipfile.ZipFile(file) if name.lower().endswith(".zip") else None
            stream = archive.open(_only_file(archive)) if archive else xopen(file, "rb", threads=0)
            with stream:
                yield from iter(partial(stream.read, _BLOCK_BYTES), b"")
    except IsADirectoryError:
        raise InputError(f"{name} is a folder, not a file.") from None
    except Exception as error:  # Each decompressor has errors of its own.
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None


def _decode(blocks: Iterable[bytes], name: str, encoding: str) -> Iterator[str]:
    advice = "Save it as UTF-8, or name its encoding with `encoding`."
    try:
        codec = codecs.lookup(io.TextIOWrapper(io.BytesIO(), encoding).encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding, as cp1252 is. {advice}") from None
    decoder: Any = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codec), "strict")
    if codec.name.startswith("utf-32"):  # Its mark begins as that of UTF-16 does.
        decoder = codec.incrementaldecoder()
    number = 1
    try:
        for place, block in enumerate(chain(blocks, [b""])):
            # The decoder would hold back a first line that is shorter than a mark.
            is_short_line = place == 0 and len(block) < 3 and block.endswith(b"\n")
            text = decoder.decode(block, is_short_line or not block)
            if place == 0 and 4 * (first := text.partition("\n")[0]).count("\0") > len(first):
                raise UnicodeError  # NULs decode, but they are UTF-16 with no mark, or not text.
            number += text.count("\n")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        used = getattr(getattr(decoder, "encoding", None), "name", encoding).upper()
        raise InputError(f"{name}, line {number}: the text is not {used}. {advice}") from None
