"""`Corpus`: checked pairs of sentences that stream from disk."""

import hashlib
import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any
from unicodedata import normalize

from ss_keras.errors import InputError, check_number, log
from ss_keras.tokens.corpus import memory, tables
from ss_keras.tokens.corpus.aligned import read_aligned, refuse_shift
from ss_keras.tokens.corpus.columns import Column, as_choice
from ss_keras.tokens.corpus.lines import BLANK_ROW, MAX_LINE_CHARACTERS, TOO_LONG, Entry, Path
from ss_keras.tokens.corpus.spool import Spool


class References(dict[str, list[str]]):
    """Each source with its targets. It is the one dict whose keys `translate` takes as lines."""


class Corpus:
    """Pairs of `(source, target)` strings, in Unicode NFC and without outer whitespace.

    Make one with a `from_*` method. The input is read and checked once, into a temporary file, so
    memory does not grow with the corpus. A mistake in the input raises `InputError`.

    >>> corpus = Corpus.from_lists([" Hund ", "Katze"], ["dog", "cat"])
    >>> list(corpus)
    [('Hund', 'dog'), ('Katze', 'cat')]

    Attributes:
        skipped: How many rows of the input were left out, by reason.
    """

    def __init__(self, spool: Spool, skipped: dict[str, int]) -> None:
        if not isinstance(spool, Spool):
            raise InputError("Make a Corpus with a from_* method, such as Corpus.from_files.")
        self._spool = spool
        self.skipped = skipped

    @classmethod
    def from_files(cls, source: Path, target: Path, *, encoding: str = "utf-8") -> "Corpus":
        """Reads two files, plain or compressed, whose lines translate each other one for one.

        Args:
            source: The path of the source sentences, one on each line.
            target: The path of their translations, with as many lines.
            encoding: The text encoding of both, unless a file has a byte-order mark.

        Returns:
            A `Corpus` of the usable pairs, in their order. Its `skipped` counts the other rows.
        """
        entries = refuse_shift(read_aligned(source, target, encoding), source, target)
        return cls._read(entries, f"{source} and {target}")

    @classmethod
    def from_table(
        cls,
        path: Path,
        *,
        source_column: Column = None,
        target_column: Column = None,
        header: bool | None = None,
        encoding: str = "utf-8",
    ) -> "Corpus":
        """Reads a table, plain or compressed.

        Args:
            path: A `.csv`, `.json` or `.jsonl` file. Any other is tab-separated.
            source_column: A name in any letter case, or a number from 1. Several, as `[1, 3]` or
                `"lemma,tags"`, are joined by a space. With more than two columns it is needed,
                unless names such as `source` and `target` give the roles.
            target_column: One column, by its name in any letter case or its number from 1.
            header: Whether the table has a header. By default it has one if a column is chosen by
                name, or if its first row holds common column names, such as `source` or `German`.
            encoding: The file's text encoding, unless it has a byte-order mark.

        Returns:
            A `Corpus` of the usable pairs, in their order. Its `skipped` counts the other rows.
        """
        entries = tables.read_table(path, as_choice(source_column, target_column), header, encoding)
        return cls._read(entries, str(path))

    @classmethod
    def from_lists(cls, sources: Iterable[str], targets: Iterable[str]) -> "Corpus":
        """Reads two lists, or other iterables, of strings.

        Args:
            sources: The source sentences. A pair with None or NaN on either side is skipped.
            targets: Their translations, as many and in the same order.

        Returns:
            A `Corpus` of the usable pairs, in their order. Its `skipped` counts the other rows.
        """
        entries = refuse_shift(memory.read_lists(sources, targets), "sources", "targets")
        return cls._read(entries, "the lists", "row")

    @classmethod
    def from_dataframe(
        cls, frame: Any, *, source_column: Column = None, target_column: Column = None
    ) -> "Corpus":
        """Reads a pandas data frame.

        Args:
            frame: The data frame, with one pair in each row.
            source_column: A name in any letter case, or a number from 1 (not from 0). Several are
                joined by a space. With more than two columns it is needed, unless names such as
                `source` and `target` give the roles.
            target_column: One column, by its name in any letter case or its number from 1.

        Returns:
            A `Corpus` of the usable pairs, in their order. Its `skipped` counts the other rows.
        """
        entries = memory.read_dataframe(frame, as_choice(source_column, target_column))
        return cls._read(entries, "the data frame", "row")

    @classmethod
    def from_dataset(cls, dataset: Any) -> "Corpus":
        """Reads a finite `tf.data.Dataset`.

        Args:
            dataset: Its elements are `(source, target)` strings in UTF-8, both scalars or both
                `[batch]`.

        Returns:
            A `Corpus` of the usable pairs, in their order. Its `skipped` counts the other rows.
        """
        return cls._read(memory.read_dataset(dataset), "the dataset", "row")

    @classmethod
    def _read(cls, entries: Iterable[Entry], name: str, unit: str = "line") -> "Corpus":
        cleaner = _Cleaner(unit)
        try:
            spool = Spool(cleaner.clean(entries))
        except UnicodeEncodeError:
            raise InputError(
                f"{name}, {unit} {cleaner.number}: the text holds half of a surrogate pair, "
                "which is not a Unicode character."
            ) from None
        if not spool.count:
            detail = f"Skipped {cleaner.report()}." if cleaner.skipped else "It holds no data."
            raise InputError(f"There is no usable pair in {name}. {detail}")
        if cleaner.skipped:
            log.warning("%s: skipped %s.", name, cleaner.report())
        return cls(spool, dict(cleaner.skipped))

    def __len__(self) -> int:
        return self._spool.count

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._spool)

    def __repr__(self) -> str:
        return f"<Corpus of {len(self)} pairs>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Corpus":
        return type(self)(self._spool, dict(self.skipped))  # The spool never changes.

    @property
    def fingerprint(self) -> str:
        """A hex digest of the pairs in order, whatever format they came in."""
        return self._spool.digest

    @property
    def summary(self) -> str:
        """The size and the fingerprint in words, by which a stored run knows its data."""
        return f"{len(self):,} pairs with fingerprint {self.fingerprint[:16]}"

    def sample(self, count: int, seed: int = 0) -> list[tuple[str, str]]:
        """Draws `count` pairs uniformly, or all if there are no more, in the corpus's order."""
        count = check_number("count", count, 0, whole=True)
        if count >= len(self):
            return list(self)
        chosen = set(random.Random(int(seed)).sample(range(len(self)), count))
        return [pair for place, pair in enumerate(self) if place in chosen]

    def hold_out(self, count: int, seed: int = 0) -> tuple["Corpus", "Corpus"]:
        """Splits off some pairs for validation or testing.

        Each distinct source is as likely to be chosen as any other, and none is in both parts.

        Args:
            count: How many distinct sources to hold out. At least one must be left.
            seed: Fixes which sources are chosen.

        Returns:
            Two corpora, `(train, valid)`. `valid` has every row of the chosen sources.
        """
        count = check_number("count", count, 1, whole=True)
        # Keep the sources with the highest hashes, and one more to show that some are left over.
        highest: list[tuple[bytes, str]] = []
        ranked = ((hashlib.blake2s(f"{seed}:{x}".encode()).digest(), x) for x, _ in self)
        while block := set(islice(ranked, int(count) + 100)):
            highest = heapq.nlargest(int(count) + 1, block.union(highest))
        if len(highest) <= count:
            raise InputError(
                f"Cannot hold out {count} of {len(highest)} distinct sources for validation: none "
                "would be left to train on. Give more pairs, or separate validation data."
            )
        held = {source for _, source in highest[:-1]}
        train = Spool(pair for pair in self if pair[0] not in held)
        valid = Spool(pair for pair in self if pair[0] in held)
        return type(self)(train, {}), type(self)(valid, {})

    def references(self) -> dict[str, list[str]]:
        """Groups the targets by source, in memory, for scoring against several references.

        Returns:
            A dict from each distinct source, in first-seen order, to the list of its targets.
            `model.translate` takes it as it is, and `score` takes a list of its values.
        """
        references = References()
        for source, target in self:
            references.setdefault(source, []).append(target)
        return references


def _cleaned(source: str, target: str) -> tuple[str, str] | str:
    """The pair in NFC, or the reason to leave it out."""
    if not (source and target):
        return "one side is blank" if source or target else BLANK_ROW
    if len(source) > MAX_LINE_CHARACTERS or len(target) > MAX_LINE_CHARACTERS:
        return TOO_LONG
    return normalize("NFC", source), normalize("NFC", target)


def check_corpus(corpus: Any, name: str = "corpus") -> None:
    if not isinstance(corpus, Corpus):
        raise InputError(
            f"`{name}` must be a Corpus, such as Corpus.from_files(...) or Corpus.from_lists(...). "
            f"Received: {type(corpus).__name__}"
        )


class _Cleaner:
    """Normalises pairs, and keeps the account of those that it leaves out."""

    def __init__(self, unit: str) -> None:
        self.skipped: Counter[str] = Counter()
        self.number = 0
        self._first: dict[str, int] = {}
        self._unit = unit

    def clean(self, entries: Iterable[Entry]) -> Iterator[tuple[str, str]]:
        pending: Counter[str] = Counter()  # Blank rows count only once something follows them.
        for self.number, pair in entries:
            pair = pair if isinstance(pair, str) else _cleaned(pair[0].strip(), pair[1].strip())
            if isinstance(pair, str):
                self._first.setdefault(pair, self.number)
                (pending if pair == BLANK_ROW else self.skipped)[pair] += 1
            else:
                yield pair
            if pending and pair != BLANK_ROW:
                self.skipped[BLANK_ROW] += pending.pop(BLANK_ROW)

    def report(self) -> str:
        return "; ".join(
            f"{count} {'row' if count == 1 else 'rows'} "
            f"({reason}, first at {self._unit} {self._first[reason]})"
            for reason, count in self.skipped.items()
        )
