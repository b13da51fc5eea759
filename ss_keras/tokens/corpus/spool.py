"""Pairs kept on disk, so that memory does not grow with the corpus."""

import hashlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice

_BLOCK_PAIRS = 256
_LENGTH_BYTES = 4


class Spool:
    """An anonymous temporary file of pairs, written once and read by any number of iterators.

    The file is a series of blocks, each led by its length. In a block, every string ends with the
    byte 0xFF, which UTF-8 never uses, so one decode and one split give all of its strings.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._file = tempfile.TemporaryFile(prefix="ss-keras-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.count = 0
        digest = hashlib.sha256()
        encoded = (b"%b\xff%b\xff" % (left.encode(), right.encode()) for left, right in pairs)
        while records := list(islice(encoded, _BLOCK_PAIRS)):
            block = b"".join(records)
            self._file.write(len(block).to_bytes(_LENGTH_BYTES) + block)
            digest.update(block)
            self.count += len(records)
        self._file.flush()
        self._size = self._file.tell()
        self.digest = digest.hexdigest()

    def __reduce__(self) -> tuple[type, tuple[list[tuple[str, str]]]]:
        return Spool, (list(self),)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        offset = 0
        while offset < self._size:
            with self._lock:
                self._file.seek(offset)
                block = self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES)))
            offset += _LENGTH_BYTES + len(block)
            texts = block[:-1].decode("utf-8", "surrogateescape").split("\udcff")
            yield from zip(texts[::2], texts[1::2], strict=True)
