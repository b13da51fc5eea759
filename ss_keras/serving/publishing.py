"""Places an export as the next version where TF Serving is watching, and finds one there."""

import contextlib
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from ss_keras.errors import MAX_WAIT, InputError
from ss_keras.ops import distribute
from ss_keras.serving import export_folders, saved_model, verification
from ss_keras.serving.export_folders import as_folder, numbered, os_errors

gfile = tf.io.gfile

_VERSION = re.compile(r"([0-9]+)")
# A version that was rolled back keeps its number, so that no other model is given it.
# A publish to an object store claims its number with a `.partial-….NUMBER` folder.
_USED_NUMBER = re.compile(r"(?:\.partial-[-0-9a-f]+\.)?([0-9]+)(?:\.withdrawn)?")


@os_errors("Cannot publish the export")
def publish(
    model: saved_model.Exportable,
    base: str | os.PathLike[str],
    *,
    beam_size: int | None = None,
    length_penalty: float = 1.0,
    max_length: int | None = None,
    preprocess: Any = None,
    example: bytes | None = None,
    quantiles: Sequence[float] | None = None,
    max_wait: float = MAX_WAIT,
    batch_requests: bool = False,
    xla: bool = False,
) -> str:
    """Exports `model` as the next version under `base`.

    >>> publish(model, "models/de-en")
    'models/de-en/1'

    The export is written under a name that TF Serving ignores, verified, and then renamed. An
    object store cannot rename a folder in one step: docs/exports.md says what holds there.

    Args:
        model: One of our models, such as a `Seq2Seq` or a `Forecaster`.
        base: The folder of versions, which is made if need be. Any path that `tf.io.gfile` takes.
        beam_size: For a model that writes text: 1 is greedy search. By default the model's own. It
            is also how many texts `n_best` returns.
        length_penalty: A text's log-probability is divided by its length to this power.
        max_length: The most tokens in a source or an output. By default the model's own.
        preprocess: For a model of features: a function of TensorFlow operations from one row's
            bytes, a scalar string, to its features. The export then takes `input_bytes`.
        example: Bytes for that function. They are stored in the export, to warm it up.
        quantiles: For a `Forecaster`: the levels that its signature `quantiles` gives.
        max_wait: The seconds that a request may queue behind others before it is refused.
        batch_requests: Runs the requests of different callers as one batch, which answers more
            of them a second. A caller whose deadline passes then fails the others in its
            batch, so turn it on only where you set every caller's deadline.
        xla: For a `Seq2Seq`: compiles the search of a lone sentence, which then takes less time.
            TF Serving loads such a version only with `--xla_cpu_compilation_enabled`.

    Returns:
        The folder of the new version.

    Raises:
        InputError: An argument cannot be used, or the export fails `verify`.
        OSError: The export could not be written. The older versions are as they were.
    """
    if not isinstance(model, saved_model.Exportable):
        raise InputError(
            "`model` must be one that ss_keras can serve, such as a Seq2Seq. Received: "
            f"{type(model).__name__}. If it only trains another model, export the model that it "
            "wraps, with that model's own `export`."
        )
    asked = {
        "beam_size": beam_size,
        "length_penalty": None if length_penalty == 1 else length_penalty,
        "max_length": max_length,
        "preprocess": preprocess,
        "example": example,
        "quantiles": quantiles,
        "xla": xla or None,
    }
    options = {name: value for name, value in asked.items() if value is not None}
    base = as_folder(base)
    if saved_model.is_saved_model(base) or os.path.basename(base.rstrip("/")).isdecimal():
        raise InputError(
            f"{base} names one version of an export. Give the folder that holds the versions."
        )
    version = None
    while version is None:
        with export_folders.aside(base) as partial:
            try:
                model.export(partial, max_wait=max_wait, batch_requests=batch_requests, **options)
            except InputError as error:
                raise InputError(f"Nothing was published in {base}. {error}") from error
            if export_folders.is_local(base):
                return _rename(partial, base)
            with _claimed_version(base) as claimed:
                version = _move_files(partial, claimed)
    with contextlib.suppress(tf.errors.OpError):  # The version is live, and the next one tidies up.
        _clear_unfinished(base, below=int(os.path.basename(version)))
    return version


@os_errors("Cannot read the export")
def resolve(path: str | os.PathLike[str]) -> str:
    """The folder of one version: `path` itself, or else the highest under it, as a server picks."""
    path = as_folder(path)
    if saved_model.is_saved_model(path):
        return path
    if not gfile.exists(path):
        raise InputError(f"{path} does not exist.")
    versions = numbered(path, _VERSION)
    if not versions:
        raise InputError(f"{path} is not an export: it has no saved_model.pb and no versions.")
    highest = gfile.join(path, max(versions)[1])
    if not saved_model.is_saved_model(highest):
        raise InputError(
            f"The highest version, {highest}, has no saved_model.pb. Publish again, or remove it."
        )
    return highest


def verify(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Checks that stock TF Serving can run an export, and returns its manifest and `"path"`.

    It reads the graph and the weights, replays the warm-up requests, and calls every signature
    with awkward rows. That runs the export's graph, so verify only what you would serve.

    Args:
        path: One version, or a folder of versions, of which the highest is checked.

    Raises:
        InputError: The message names the cause.
    """
    path = resolve(path)
    try:
        manifest = distribute.outside_strategy(lambda: verification.check(path))
    except verification.Fault as fault:
        raise InputError(f"The export {path} cannot be served: {fault}") from fault
    return {**manifest, "path": path}


def _next_number(base: str) -> int:
    highest, _ = max(numbered(base, _USED_NUMBER), default=(0, ""))
    return highest + 1


def _rename(partial: str, base: str) -> str:
    """Of two exports that want one number, the rename of the second fails, and it tries again."""
    while True:
        version = gfile.join(base, str(_next_number(base)))
        try:
            gfile.rename(partial, version)
        except tf.errors.OpError:
            if gfile.exists(version) and gfile.exists(partial):
                continue
            raise
        return version


@contextlib.contextmanager
def _claimed_version(base: str) -> Iterator[str]:
    """A version that no other publish takes, though a store cannot refuse a name that is in use.

    Each writes its claim and then looks for another's, so of two at least one gives way.
    """
    while True:
        number = _next_number(base)
        with export_folders.aside(base, f".{number}") as claim:
            _write_note(claim, "claim.txt", f"A publish is writing version {number}.")
            if [used for used, _ in numbered(base, _USED_NUMBER)].count(number) == 1:
                yield gfile.join(base, str(number))
                return
        time.sleep(random.SystemRandom().random())  # Both may have given way.


def _move_files(partial: str, version: str) -> str | None:
    """Moves the graph last. A server loads a graph without its weights, but not the reverse.

    Returns the version, or `None` if another publish cleared it on the way.
    """
    try:
        export_folders.move_files(partial, version, export_folders.export_files(partial))
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):
            _retire(version)
        export_folders.remove(version)
        raise
    if not gfile.exists(f"{version}.withdrawn"):
        return version
    export_folders.remove(version)
    return None


def _clear_unfinished(base: str, below: int) -> None:
    """Removes what killed publishes left, which a server would fail to load.

    Nothing tells those from a slow one. So the number is retired before the last look for the
    graph, and a publish looks for that after it has moved its graph. One of the two sees the other.
    """
    for number, name in numbered(base, _VERSION):
        version = gfile.join(base, name)
        if number >= below or saved_model.is_saved_model(version):
            continue
        if not export_folders.holds_other_files(version):
            _retire(version)
            if not saved_model.is_saved_model(version):
                export_folders.remove(version)


def _retire(version: str) -> None:
    note = "This version was not published whole. The folder keeps its number from reuse."
    _write_note(f"{version}.withdrawn", "unfinished.txt", note)


def _write_note(folder: str, name: str, text: str) -> None:
    """In a store, a folder exists by the files under it."""
    gfile.makedirs(folder)
    with gfile.GFile(gfile.join(folder, name), "w") as file:
        file.write(f"{text}\n")
