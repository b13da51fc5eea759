"""Telling a header from data, and choosing the source and target among a table's columns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from ss_keras.errors import InputError, log

Column = int | str | Iterable[int | str] | None
# The source's columns and the target's, as the user gave them. Either may be empty.
Choice = tuple[list[str], list[str]]

# The words that column names are made of. Those between two commas mean the same.
_HEADER_WORDS = """
    source sources src quelle fuente, target targets tgt trg ziel cible destino, input inputs,
    output outputs, original orig 原文, translation translations translated übersetzung traduction
    traducción 译文, reference ref, text texts texte texto, sentence sentences satz phrase segment,
    word words wort mot palabra spelling grapheme graphemes, pronunciation pronunciations aussprache
    phoneme phonemes phones ipa arpabet transcription, question prompt, answer response completion,
    lemma lemmas, form forms inflection inflected,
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
_SENTENCE = re.compile(r"^\s*(\S++ ++){3}\S|[.!?。！？]\s*$")
# How a name can differ from all the cells below it: in script, letter case, underscores or spaces.
_TRAITS = [re.compile(x) for x in ("[A-Za-z]", "^[A-Z]", "[a-z]{2}", "_", " ")]
_ROWS_THAT_SHOW_A_PATTERN = 20
_SOURCES = {"source", "input", "question", "original"}
_TARGETS = {"target", "output", "answer", "translation", "summary"}
# These could be the source too, so they are rivals to a column that has a word of `_SOURCES`.
_CONTENTS = {"text", "sentence", "word", "instruction", "context"}


def as_choice(source: Column, target: Column) -> Choice:
    def listed(column: Column) -> list[str]:
        if isinstance(column, str) or not isinstance(column, Iterable):
            return [] if column is None else [str(column)]
        return [str(item) for item in column]

    return listed(source), listed(target)


def has_names(choice: Choice, cells: Iterable[str] = ()) -> bool:
    """Whether the cells hold every name in a choice. With no cells: whether it is all numbers."""
    folded = set(map(_fold, cells))
    return all(
        _fold(item) in folded
        or all(part.strip().isdecimal() or _fold(part) in folded for part in item.split(","))
        for item in choice[0] + choice[1]
    )


def is_header(cells: Sequence[str]) -> bool:
    """Whether two cells are known column names that differ: `German, Deutsch` is a translation."""
    return len({_meaning(cell) for cell in cells} - {()}) >= 2


def could_be_header(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a row reads as unknown column names, and not as one of the rows below it."""
    if not (below and _are_names(cells)):
        return False
    # `Ja` and `Hi` are words, where `ja` and `HI` may be language codes.
    meanings = {_meaning(x) for x in cells if x.strip() and not (len(x) < 4 and x.istitle())}
    if len(meanings) > 1 and not any(_meaning(cell) for row in below[:5] for cell in row):
        return True  # A known name beside an unknown one, such as `english,twi`.
    if sum(any(map(_SENTENCE.search, row)) for row in below) >= 0.9 * len(below):
        return True  # Bare words above sentences.
    seen = {trait for row in below for trait in _traits(row)}
    return len(below) >= _ROWS_THAT_SHOW_A_PATTERN and not seen.issuperset(_traits(cells))


def _are_names(cells: Sequence[str]) -> bool:
    filled = [unicodedata.normalize("NFC", cell).strip() for cell in cells if cell.strip()]
    return all(_NAME.fullmatch(x) and len(x.split()) <= 3 and not x.isdecimal() for x in filled)


def _traits(cells: Sequence[str]) -> set[tuple[int, int, bool]]:
    """Whether each column's cell matches each of `_TRAITS`."""
    return {
        (column, kind, bool(trait.search(cell.strip())))
        for column, cell in enumerate(cells)
        for kind, trait in enumerate(_TRAITS)
        if cell.strip()
    }


def join(cells: Iterable[str]) -> str:
    """Makes one source of its columns' cells."""
    return " ".join(filter(None, map(str.strip, cells)))


def choose_columns(
    choice: Choice, names: Sequence[str], row: Sequence[Any], table: str, blank: Sequence[int] = ()
) -> tuple[list[int], int]:
    """Returns the places, from 0, of the source's columns and of the target's.

    `names` is the header, or empty, and `row` the first below it. Columns in `blank` hold nothing.
    """
    width = len(names or row)
    sources, targets = (
        [place for item in items for place in _locate(item, names, width, table)]
        for items in choice
    )
    free = [place for place in range(width) if place not in (*sources, *targets, *blank)]
    if width < 2:
        raise InputError(f"{table} needs two columns, a source and a target, but has {width}.")
    if len(free) == 2 and not (sources or targets):
        first, second = (_role(names[place]) if names else 0 for place in free)
        sources = [free.pop(first > second)]
    if len(free) == 1 and bool(sources) != bool(targets):
        sources, targets = sources or free, targets or free
    called = _called({place: names[place] for place in free} if names else {})
    sources, targets = sources or called[0], targets or called[1]
    if not (sources and targets):
        raise InputError(
            f"{table} has {width} columns, and nothing says which is the source and which the "
            f"target. It begins {' / '.join(map(_listed, filter(None, (names, row))))}. Choose by "
            "name or number, as in `source_column=1` and `target_column=2`. A source may be "
            'several columns: `source_column="1,3"`.'
        )
    if len(targets) > 1:
        raise InputError(f"The target is one column of {table}, but {len(targets)} are given.")
    if targets[0] in sources:
        raise InputError(f"Column {targets[0] + 1} of {table} is given as both source and target.")
    if names:
        shown = " + ".join(repr(names[place]) for place in sources), names[targets[0]]
        log.info("%s: the source is %s and the target %r.", table, *shown)
    return sources, targets[0]


def _role(name: str) -> int:
    """Returns -1 for a name of the source, 1 for one of the target, and otherwise 0."""
    words = set(_meaning(name))
    return 0 if words & {"language", "id"} else bool(words & _TARGETS) - bool(words & _SOURCES)


def _called(names: dict[int, str]) -> list[list[int]]:
    """Returns the place of the source, and of the target, each if one name alone can mean it."""
    sources, targets = ([i for i in names if _role(names[i]) == role] for role in (-1, 1))
    plain = [[i for i in names if _meaning(names[i]) == (word,)] for word in ("source", "target")]
    if len(plain[0]) == len(plain[1]) == 1 and 1 in (len(sources), len(targets)):
        return plain
    found = []
    for places, words in (sources, _SOURCES | _CONTENTS), (targets, _TARGETS):
        rivals = [i for i in names if words & set(_words(names[i])) and i not in sources + targets]
        found.append(places if len(places) == 1 and not rivals else [])
    return found


def _words(name: str) -> list[str]:
    found = _WORD.findall(_REGION.sub("", unicodedata.normalize("NFC", name)))
    return [_MEANINGS.get(word, word) for word in map(str.casefold, found)]


def _meaning(cell: str) -> tuple[str, ...]:
    """Returns what the words of a column name mean, or nothing if the cell is not one."""
    words = _words(cell) if _NAME.fullmatch(unicodedata.normalize("NFC", cell).strip()) else []
    known = [word in _MEANINGS for word in words if not word.isdecimal()]
    return tuple(words) if known and all(known) else ()


def _locate(column: str, names: Sequence[str], width: int, table: str) -> list[int]:
    if column.strip().isdecimal():
        places = [int(column) - 1] if 1 <= int(column) <= width else []
    else:
        places = [i for i, name in enumerate(names) if name == column]
        places = places or [i for i, name in enumerate(names) if _fold(name) == _fold(column)]
    if not places and "," in column:
        return [i for part in column.split(",") for i in _locate(part, names, width, table)]
    if len(places) != 1:
        raise InputError(
            f"{table} has {len(places) or 'no'} columns named {column!r}: it has "
            f"{_listed(names) or 'no header'}. `source_column` and `target_column` take a name, "
            f"or a number from 1 to {width}."
        )
    return places


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _listed(cells: Sequence[Any]) -> str:
    return ", ".join(repr(str(cell)[:40]) for cell in cells[:12])
