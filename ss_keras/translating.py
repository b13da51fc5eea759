"""Translates a stream of lines with a run folder, a `.keras` file or an export."""

import queue
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from ss_keras import publishing, run_folder, saved_model, storage
from ss_keras.errors import InputError
from ss_keras.signatures import run_signature, warn_of_cuts

_CHUNK_LINES = 2000


class Translator:
    def __init__(self, model: str, beam_size: int | None, length_penalty: float | None) -> None:
        if not tf.io.gfile.exists(model):
            raise InputError(f"{model} does not exist.")
        if tf.io.gfile.isdir(model) and not Path(model, run_folder.MANIFEST).exists():
            self._signature = self._open_export(model, beam_size, length_penalty)
        else:
            self._model = storage.load_model(run_folder.model_path(Path(model)), dtype="float32")
            penalty = 1.0 if length_penalty is None else length_penalty
            self._signature = self._model._signature(beam_size, penalty)

    def _open_export(self, base: str, beam_size: int | None, length_penalty: float | None) -> Any:
        path = publishing.resolve(base)
        fixed = saved_model.read_manifest(path)["decoding"]
        if beam_size not in (None, 1, fixed["beam_size"]):
            raise InputError(
                f"This export searches with --beam {fixed['beam_size']} or 1. Export it again "
                "for another."
            )
        if length_penalty not in (None, fixed["length_penalty"]):
            raise InputError(
                f"This export's --length-penalty is fixed at {fixed['length_penalty']}."
            )
        self._export = saved_model.load(path)
        return self._export.signatures["greedy" if beam_size == 1 else "serving_default"]

    def translate(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Yields the translations in order, some at a time, without waiting for more input."""
        first_line = 1
        for chunk in _chunks(lines):
            translations, cut = run_signature(self._signature, chunk)
            warn_of_cuts(cut, first_line)
            first_line += len(chunk)
            yield translations


def _chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    """The lines that have arrived: full chunks from a file, and single lines from a person."""
    arrived: queue.Queue[str | Exception | None] = queue.Queue(_CHUNK_LINES)

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        items = [arrived.get()]
        items += [arrived.get() for _ in range(arrived.qsize())]
        if chunk := [item for item in items if isinstance(item, str)]:
            yield chunk
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return
