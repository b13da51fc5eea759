"""Telling a header from data, and choosing the source and target among a table's columns."""

import re
import unicodedata
from collections.abc import Sequence

from ss_keras.errors import InputError

Column = int | str | None

NAME_COLUMNS = (
    "Choose the columns with --source-column and --target-column "
    "(source_column= and target_column= in Python)."
)

# The words that column names are made of. Those between two commas mean the same.
_HEADER_WORDS = """
    source sources src quelle fuente, target targets tgt trg ziel cible destino, input inputs,
    output outputs, original orig 原文, translation translations translated übersetzung traduction
    traducción 译文, reference ref, text texts texte texto, sentence sentences satz phrase segment,
    word words wort mot palabra spelling grapheme graphemes, pronunciation pronunciations aussprache
    phoneme phonemes phones ipa arpabet transcription, question prompt, answer response completion,
    summary, language lang, column col, id index idx unnamed,
    en eng english englisch anglais inglés 英文 英语 英語,
    de deu ger german deutsch allemand alemán,
    fr fra fre french français französisch francés, es spa spanish español spanisch espagnol,
    it ita italian italiano italienisch italien, pt por portuguese português,
    nl nld dutch nederlands, ru rus russian русский russisch russe, pl pol polish polski,
    zh zho cmn chinese mandarin chinesisch chinois 中文 汉语, ja jp jpn japanese japanisch 日本語,
    ko kor korean 한국어, ar ara arabic, hi hin hindi, tr tur turkish türkçe, cs ces czech,
    sv swe swedish svenska, da dan danish dansk, nb nob norwegian norsk, fi fin finnish suomi,
    el ell greek, he heb hebrew, hu hun hungarian, ro ron romanian, uk ukr ukrainian,
    vi vie vietnamese, th tha thai, ind indonesian, fa fas persian, bn ben bengali, ur urd urdu,
    ta tam tamil, sw swa swahili, bg bul bulgarian, ca catalan, hr hrv croatian, sr srp serbian,
    sk slk slovak, sl slv slovenian, lt lithuanian, lv lav latvian, et estonian
"""
_MEANINGS = {word: row.split()[0] for row in _HEADER_WORDS.split(",") for word in row.split()}
_NAME = re.compile(r"[\w ()\[\]/:.-]{1,40}(?<!\.)")
_REGION = re.compile(r"(?<=\b[a-z]{2})[-_][A-Z]{2}\b")
_WORD = re.compile(r"[A-Z]?[a-z]+(?=[A-Z])|[^\W\d_]+|\d+")
_INDEX_NAME = re.compile(r"#|no\.?|nr\.?|index|idx|key|unnamed: 0|(.*[ _])?id")
_IDENTIFIER = re.compile(r"[\d\W]*|[a-zA-Z_#-]*\d[0-9a-fA-F_.:-]*")


def fold(name: str) -> str:
    """Returns the form in which column names are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_name(column: Column) -> bool:
    """Whether a column is given by its name, and not by its number."""
    return isinstance(column, str) and not column.strip().isdecimal()


def is_header(cells: Sequence[str]) -> bool:
    """Whether two cells are usual column names that differ: `German, Deutsch` is a translation."""
    return len({_meaning(cell) for cell in cells} - {()}) >= 2


def find_role(names: Sequence[str], role: str) -> int | None:
    """Returns the place of the column that is called "source" or "target", or a short form."""
    return next((i for i, name in enumerate(names) if _meaning(name) == (role,)), None)


def choose_columns(
    source_column: Column,
    target_column: Column,
    names: Sequence[str],
    rows: Sequence[Sequence[str]],
    width: int,
    table: str,
) -> tuple[int, int]:
    """Returns the places, from 0, of the source and the target.

    `names` is the header, or empty. `rows` are the first rows of data, by which a default that is
    probably wrong is refused.
    """
    source = _locate(source_column, "source", names, width, table)
    target = _locate(target_column, "target", names, width, table)
    if width < 2:
        raise InputError(f"{table} needs two columns, a source and a target, but has {width}.")
    if source is None and target is not None and find_role(names, "source") != target:
        source = find_role(names, "source")
    elif target is None and source is not None and find_role(names, "target") != source:
        target = find_role(names, "target")
    if source is None:
        source = 1 if target == 0 else 0
    if target is None:
        target = 0 if source == 1 else 1
    if source == target:
        raise InputError(f"Column {source + 1} of {table} is given as both source and target.")

    if source_column is None and target_column is None:
        called = find_role(names, "source"), find_role(names, "target")
        if None not in called and called != (source, target):
            raise InputError(
                f"The first two columns of {table} are not the ones that its header calls source "
                f"and target: it has {_listed(names)}. {NAME_COLUMNS}"
            )
    for role, column, place in ("source", source_column, source), ("target", target_column, target):
        if column is None and width > 2 and _is_index(place, names, rows):
            raise InputError(
                f"Column {place + 1} of {table} would be the {role}, but it is blank or looks like "
                f"an index or id column. {NAME_COLUMNS}"
            )
    return source, target


def _meaning(cell: str) -> tuple[str, ...]:
    """Returns what the words of a column name mean, or nothing if the cell is not one."""
    name = unicodedata.normalize("NFC", cell).strip()
    if not _NAME.fullmatch(name):
        return ()
    words = [word.casefold() for word in _WORD.findall(_REGION.sub("", name))]
    known = [word in _MEANINGS for word in words if not word.isdecimal()]
    return tuple(_MEANINGS.get(word, word) for word in words) if known and all(known) else ()


def _locate(column: Column, role: str, names: Sequence[str], width: int, table: str) -> int | None:
    if column is None:
        return None
    option = f"--{role}-column ({role}_column= in Python)"
    if not is_name(column):
        if not (str(column).strip().isdecimal() and 1 <= int(column) <= width):
            raise InputError(
                f"{option} takes a name, or a number from 1 to {width} for {table}; got {column!r}."
            )
        return int(column) - 1
    places = [i for i, name in enumerate(names) if name == column]
    places = places or [i for i, name in enumerate(names) if fold(name) == fold(str(column))]
    if len(places) != 1:
        raise InputError(
            f"{table} has {len(places) or 'no'} columns named {column!r}: it has "
            f"{_listed(names) or 'no header'}. {option} takes a name or a number from 1."
        )
    return places[0]


def _is_index(place: int, names: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    if place == 0 and names and _INDEX_NAME.fullmatch(fold(names[0])):
        return True
    cells = [row[place].strip() for row in rows if len(row) > place]
    # The first cell may be a header that was not recognised.
    return bool(cells) and all(map(_IDENTIFIER.fullmatch, cells[1:] if len(cells) > 2 else cells))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12])
