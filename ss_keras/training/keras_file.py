"""Saves and opens `.keras` files, so that a file is whole or absent, and a bad one says why."""

import contextlib
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import keras

from ss_keras.errors import InputError
from ss_keras.ops import cpu_tuning, distribute, files, tensors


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
