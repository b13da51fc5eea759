"""Saves and opens `.keras` files, so that a file is whole or absent, and a bad one says why."""

import contextlib
import errno
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import keras

from ss_keras import distribute, xla
from ss_keras.errors import InputError, check_version
from ss_keras.model import FORMAT_VERSION, Seq2Seq


class DivergedError(FloatingPointError):
    """Training has produced a number that is not finite."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write under, and then puts that file in place of `path` in one step."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # HDF5 raises either.
        if reason := disk_trouble(str(error)):
            raise OSError(f"Cannot write {path}: {reason}") from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def disk_trouble(message: str) -> str | None:
    """The part of an error's message that tells of a full disk, with what to do."""
    for reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
        if reason in message:
            return f"{reason}. Make room, and start again to resume."
    return None


@contextlib.contextmanager
def locking(path: Path) -> Iterator[None]:
    """Keeps other runs out of the folder that holds `path`. The lock ends with its process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(path, timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is using {path.parent}. Wait for it, stop it, or choose another folder. "
            f"If none is running, as after a crash on a network disk, delete {path}."
        ) from None
    with held:
        yield


def save_model(model: keras.Model, path: Path, extra: dict[str, bytes] | None = None) -> None:
    """Saves a `.keras` file with `extra` members. Every worker calls it, and the chief writes."""
    if not model._is_finite():
        raise DivergedError(f"The weights are no longer finite, so {path} stays as it was.")
    with contextlib.ExitStack() as stack:
        if not distribute.is_chief(model.distribute_strategy):
            # Saving sums the metrics over the workers, so the others have to go through it too.
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
        partial = stack.enter_context(replacing(path))
        model.save(partial)
        with zipfile.ZipFile(partial, "a") as archive:
            for name, content in (extra or {}).items():
                archive.writestr(name, content)
    xla.release_memory()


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
            raise InputError(f"{path} holds a {saved['class_name']}, not an ss_keras.Seq2Seq.")
        if path.suffix != ".keras":
            raise InputError(f"Rename {path}: Keras opens a model only if its name ends in .keras.")
        config = saved["config"]
        check_version(str(path), config.get("format_version"), FORMAT_VERSION)
        if any(isinstance(value, dict | list) for value in config.values()):
            raise ValueError("its settings are not plain values")
        model = Seq2Seq.from_config({**config, **changes})
        model.load_weights(path)
        if not model._is_finite():
            raise ValueError("some of its weights are NaN or infinite")
    return model
