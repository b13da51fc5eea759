"""Saves and opens `.keras` files, so that a file is whole or absent, and a bad one says why."""

import contextlib
import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from ss_keras.errors import InputError, check_version
from ss_keras.ops import cpu_tuning, distribute, files, tensors
from ss_keras.text.seq2seq import FORMAT_VERSION, Seq2Seq


class DivergedError(FloatingPointError):
    """Training has produced a number that is not finite."""


def save_model(model: keras.Model, path: Path, extra: dict[str, bytes] | None = None) -> None:
    """Saves a `.keras` file with `extra` members. Every worker calls it, and the chief writes."""
    if not tensors.all_finite(model.weights):
        raise DivergedError(f"The weights are no longer finite, so {path} stays as it was.")
    with contextlib.ExitStack() as stack:
        if not distribute.is_chief(model.distribute_strategy):
            # Saving sums the metrics over the workers, so the others have to go through it too.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
        partial = stack.enter_context(files.replacing(path))
        model.save(partial)
        with zipfile.ZipFile(partial, "a") as archive:
            for name, content in (extra or {}).items():
                archive.writestr(name, content)
    cpu_tuning.release_memory()


@contextlib.contextmanager
def opening(path: Path, remedy: str = "") -> Iterator[zipfile.ZipFile]:
    """Opens a `.keras` file after checking its checksums, and turns damage into a plain error."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                archive = stack.enter_context(zipfile.ZipFile(path))
                member = archive.testzip()
            except (RuntimeError, EOFError, zlib.error) as error:  # from a damaged directory
                raise zipfile.BadZipFile(error) from error
            if member:
                raise ValueError(f"{member} fails its checksum")
            yield archive
    except InputError:
        raise
    except (OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{path} is damaged or is not an ss_keras model: {reason.rstrip('.')}. {remedy}".strip()
        ) from error


def load_model(path: Path, **changes: Any) -> Seq2Seq:
    """Opens a `Seq2Seq`, uncompiled, with `changes` to its config.

    It builds this one class from plain values, and so runs no code that the file names.
    """
    with opening(path) as archive:
        saved = json.loads(archive.read("config.json"))
        if saved["registered_name"] != keras.saving.get_registered_name(Seq2Seq):
            raise InputError(
                f"{path} holds a {saved['class_name']}, not an ss_keras.Seq2Seq. Open it in Python "
                "with `keras.saving.load_model`, and export it with `ss_keras.publish`."
            )
        if path.suffix != ".keras":
            raise InputError(f"Rename {path}: Keras opens a model only if its name ends in .keras.")
        config = saved["config"]
        check_version(str(path), config.get("format_version"), FORMAT_VERSION)
        if any(isinstance(value, dict | list) for value in config.values()):
            raise ValueError("its settings are not plain values")
        model = Seq2Seq.from_config({**config, **changes})
        model.load_weights(path)
        if not tensors.all_finite(model.weights):
            raise ValueError("some of its weights are NaN or infinite")
    return model
