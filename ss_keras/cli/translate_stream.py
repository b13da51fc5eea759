"""Translates a stream of lines with a run folder, a `.keras` file or an export."""

import json
import queue
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.runs import run_folder
from ss_keras.serving import publishing, saved_model
from ss_keras.serving.manifest import read_manifest
from ss_keras.text.manifest import TextManifest
from ss_keras.tokens import translating

_CHUNK_LINES = 2000


class Translator:
    """Opens the signature `name` of `model`."""

    def __init__(
        self,
        model: str,
        beam_size: int | None,
        length_penalty: float | None,
        name: str = "serving_default",
        n_best: int | None = None,
    ) -> None:
        if not tf.io.gfile.exists(model):
            raise InputError(f"{model} does not exist.")
        if tf.io.gfile.isdir(model) and not Path(model, run_folder.MANIFEST).exists():
            beam_size, self._signature = self._open_export(model, name, beam_size, length_penalty)
        else:
            self._model = run_folder.open_model(Path(model), dtype="float32")
            if beam_size is None:
                beam_size = max(self._model.architecture.beam_size, n_best or 1)
            penalty = 1.0 if length_penalty is None else length_penalty
            self._signature = self._model.signature(name, beam_size, penalty)
        if n_best and n_best > beam_size:
            raise InputError(f"A beam of {beam_size} cannot give --n-best {n_best}.")
        self._n_best = n_best

    def _open_export(
        self, base: str, name: str, beam_size: int | None, length_penalty: float | None
    ) -> tuple[int, Any]:
        path = publishing.resolve(base)
        manifest = read_manifest(path)
        if manifest.get("kind") not in (TextManifest.kind, "pretrained"):
            raise InputError(
                f"{path} is the export of a Forecaster or an EncoderDecoder, and this command "
                "takes one that reads text. Call its signatures through tf.saved_model.load."
            )
        fixed, signatures = manifest["decoding"], manifest["signatures"]
        if name not in signatures:
            raise InputError(f"{path} gives one translation of each line, and nothing else.")
        may_be_greedy = name == "serving_default" and "greedy" in signatures
        name = "greedy" if may_be_greedy and beam_size == 1 else name
        if name != "greedy" and beam_size not in (None, fixed["beam_size"]):
            others = " or 1" if may_be_greedy else ""
            raise InputError(
                f"This export searches with --beam {fixed['beam_size']}{others}. Export it again "
                "for another."
            )
        if length_penalty not in (None, fixed["length_penalty"]):
            raise InputError(
                f"This export's --length-penalty is fixed at {fixed['length_penalty']}."
            )
        self._export = saved_model.load(path)
        return fixed["beam_size"], self._export.signatures[name]

    def translate(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Yields the translations in order, some at a time, without waiting for more input."""
        first_line = 1
        for chunk in _chunks(lines):
            texts = translating.texts(translating.results(self._signature, chunk), first_line)
            yield [re.sub(r"[\n\r]", " ", x) for x in texts]  # A pretrained model may write them.
            first_line += len(chunk)

    def describe(self, lines: Iterable[str], given: Iterable[str] | None) -> Iterator[list[str]]:
        """Likewise, but all the outputs, as JSON. `given` has translations to be scored."""
        # Pairs are read whole, so that nothing is printed for two files that do not match.
        for chunk in _chunks(lines) if given is None else [lines]:
            found = translating.results(self._signature, chunk, given)
            if self._n_best:
                found = [{name: x[: self._n_best] for name, x in row.items()} for row in found]
            yield [json.dumps(x, ensure_ascii=False, default=np.ndarray.tolist) for x in found]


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
