"""Checks an export, and places it as the next version where TF Serving is watching."""

import contextlib
import os
import posixpath
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from ss_keras import distribute, saved_model
from ss_keras.errors import InputError
from ss_keras.model import Seq2Seq

gfile = tf.io.gfile

_VERSION = re.compile(r"([0-9]+)")
# A version that was rolled back keeps its number, so that no other model is given it.
_USED_NUMBER = re.compile(r"([0-9]+)(?:\.withdrawn)?")
_PARTIAL = re.compile(r"\.partial-([0-9]+)-[0-9a-f]{32}")
_ABANDONED_AFTER_SECONDS = 24 * 3600

_BANNED_OPS = {
    "an XLA op": re.compile(r"_?Xla.*"),
    "a Python function": re.compile(r"(Eager)?PyFunc.*"),
    "a cuDNN op": re.compile(r"Cudnn.*"),
}
_BEST = {"translation": tf.string, "score": tf.float32, "truncated": tf.bool}
_OUTPUTS = {
    "serving_default": _BEST,
    "greedy": _BEST,
    "n_best": {"translations": tf.string, "scores": tf.float32, "truncated": tf.bool},
    "score": {"log_probability": tf.float32, "score": tf.float32, "truncated": tf.bool},
    "align": {
        **_BEST,
        "source_tokens": tf.string,
        "source_length": tf.int32,
        "target_tokens": tf.string,
        "target_length": tf.int32,
        "attention": tf.float32,
    },
}
_AWKWARD_BATCHES: tuple[list[bytes], ...] = ([], [b"", b"\xff\x00", "\N{DOG}</s>".encode()])


@contextlib.contextmanager
def _os_errors(what: str) -> Iterator[None]:
    """`tf.io.gfile` raises TensorFlow's own errors where Python would raise an `OSError`."""
    try:
        yield
    except tf.errors.OpError as error:
        raise OSError(f"{what}: {saved_model.reason(error)}") from error


@_os_errors("Cannot publish the export")
def publish(
    model: Seq2Seq,
    base: str | os.PathLike[str],
    *,
    beam_size: int | None = None,
    length_penalty: float = 1.0,
    max_length: int | None = None,
) -> str:
    """Exports `model` as the next version under `base`, and returns that version's path.

    >>> publish(model, "models/de-en")
    'models/de-en/1'

    The export is written under a name that TF Serving ignores, verified, and then renamed. An
    object store cannot rename a folder in one step: docs/serving.md says what holds there.

    Args:
        model: A `Seq2Seq`.
        base: The folder of versions, which is made if need be. Any path that `tf.io.gfile` takes.
        beam_size: As in `Seq2Seq.export`.
        length_penalty: Likewise.
        max_length: Likewise.

    Raises:
        InputError: An argument cannot be used, or the export fails `verify`.
        OSError: The export could not be written. The older versions are as they were.
    """
    if not isinstance(model, Seq2Seq):
        raise InputError(f"`model` must be an ss_keras.Seq2Seq. Received: {type(model).__name__}")
    model._decoding(beam_size, length_penalty, max_length)  # refuses before anything is written
    base = _as_path(base)
    if saved_model.is_saved_model(base) or os.path.basename(base.rstrip("/")).isdecimal():
        raise InputError(
            f"{base} names one version of an export. Give the folder that holds the versions."
        )
    partial = gfile.join(base, f".partial-{int(time.time())}-{uuid.uuid4().hex}")
    try:
        gfile.makedirs(base)
        _remove_abandoned(base)
        model.export(
            partial, beam_size=beam_size, length_penalty=length_penalty, max_length=max_length
        )
        try:
            verify(partial)
        except InputError as error:
            reason = str(error).replace(f"The export {partial}", "The export")
            raise InputError(f"Nothing was published in {base}. {reason}") from error
        return _rename(partial, base) if _is_local(base) else _move_files(partial, base)
    finally:
        _remove(partial)


@_os_errors("Cannot read the export")
def resolve(path: str | os.PathLike[str]) -> str:
    """The folder of one version: `path` itself, or else the highest under it, as a server picks."""
    path = _as_path(path)
    if saved_model.is_saved_model(path):
        return path
    if not gfile.exists(path):
        raise InputError(f"{path} does not exist.")
    versions = _numbered(path, _VERSION)
    if not versions:
        raise InputError(f"{path} is not an export: it has no saved_model.pb and no versions.")
    highest = gfile.join(path, max(versions)[1])
    if not saved_model.is_saved_model(highest):
        raise InputError(f"The highest version, {highest}, has no saved_model.pb. Remove it.")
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
    manifest = saved_model.read_manifest(path)
    try:
        _check_graph(path)
        _check_weights(path)
        requests = _warm_up_requests(path)
        distribute.outside_strategy(lambda: _check_signatures(saved_model.load(path), requests))
    except _Fault as fault:
        raise InputError(f"The export {path} cannot be served: {fault}") from fault
    return {**manifest, "path": path}


def _as_path(path: str | os.PathLike[str]) -> str:
    """The path of a folder, which need not exist yet."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not text:
        raise InputError(f"The path of an export must be a folder's name. Received: {path!r}")
    text = text.removeprefix("file://")
    if not _is_local(text) and text.partition("://")[0] not in gfile.get_registered_schemes():
        raise InputError(f"This TensorFlow has no file system for {text}. Use a local folder.")
    nearest = text = text.rstrip("/") or "/"
    while _is_local(text) and nearest and not gfile.exists(nearest):
        nearest = posixpath.dirname(nearest)
    if nearest and gfile.exists(nearest) and not gfile.isdir(nearest):
        raise InputError(f"{nearest} is a file, and an export needs a folder.")
    return text


def _is_local(path: str) -> bool:
    return "://" not in path


def _numbered(base: str, pattern: re.Pattern[str]) -> list[tuple[int, str]]:
    """The children whose names match, each with the number in its name."""
    names = (name.rstrip("/") for name in gfile.listdir(base))
    return [(int(match[1]), name) for name in names if (match := pattern.fullmatch(name))]


def _next_version(base: str) -> str:
    highest, _ = max(_numbered(base, _USED_NUMBER), default=(0, ""))
    return gfile.join(base, str(highest + 1))


def _rename(partial: str, base: str) -> str:
    """Of two exports that want one number, the rename of the second fails, and it tries again."""
    # Without this, a power cut could leave the new name on files that never reached the disk.
    for folder, _, files in gfile.walk(partial):
        for name in (*files, "."):
            _flush(gfile.join(folder, name))
    while True:
        version = _next_version(base)
        try:
            gfile.rename(partial, version)
        except tf.errors.OpError:
            if gfile.exists(version) and gfile.exists(partial):
                continue
            raise
        return version


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_files(partial: str, base: str) -> str:
    """Moves the graph last. A server loads a graph without its weights, but not the reverse."""
    version = _next_version(base)
    names = [
        posixpath.relpath(gfile.join(folder, name), partial)
        for folder, _, files in gfile.walk(partial)
        for name in files
        if gfile.exists(gfile.join(folder, name))  # ram:// lists assets.extra under assets
    ]
    try:
        for name in sorted(names, key=lambda name: name == saved_model.GRAPH):
            gfile.makedirs(posixpath.dirname(gfile.join(version, name)))
            gfile.rename(gfile.join(partial, name), gfile.join(version, name))
    except tf.errors.AlreadyExistsError:
        raise  # Another export has taken the number, so the folder is not ours to remove.
    except BaseException:
        _remove(version)
        raise
    return version


def _remove(folder: str) -> None:
    with contextlib.suppress(tf.errors.OpError):
        gfile.rmtree(folder)


def _remove_abandoned(base: str) -> None:
    """Clears what a killed export left. A recent folder may belong to one that is still running."""
    for started, name in _numbered(base, _PARTIAL):
        if time.time() - started > _ABANDONED_AFTER_SECONDS:
            _remove(gfile.join(base, name))


class _Fault(Exception):
    """Why an export cannot be served."""


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, DecodeError, LookupError, TypeError, ValueError) as error:
        raise _Fault(f"{what}: {saved_model.reason(error)}") from error


def _check_graph(path: str) -> None:
    with (
        _blaming(f"{saved_model.GRAPH} is damaged"),
        gfile.GFile(gfile.join(path, saved_model.GRAPH), "rb") as file,
    ):
        graph = saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs[0].graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    for op in {node.op for node in nodes}:
        for kind, pattern in _BANNED_OPS.items():
            if pattern.fullmatch(op):
                raise _Fault(f"its graph holds {kind}, {op}.")
    for part in (*nodes, *functions):
        if "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b:
            raise _Fault("its graph needs XLA, which TF Serving turns off.")
    for node in nodes:
        # TensorFlow itself puts the ops that read and write a checkpoint on the host.
        if node.device not in ("", "/device:CPU:0", "/device:CPU:*"):
            raise _Fault(f"its graph pins {node.name} to the device {node.device}.")


def _check_weights(path: str) -> None:
    with _blaming("its weights are missing or damaged"):
        reader = tf.compat.v1.train.NewCheckpointReader(gfile.join(path, "variables", "variables"))
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if "optimizer" in name.lower():
                raise _Fault(f"it holds an optimizer's state, {name}.")
            if dtype.is_floating and not np.isfinite(reader.get_tensor(name)).all():
                raise _Fault("some of its weights are not finite, as when training has diverged.")


def _warm_up_requests(path: str) -> list[tuple[str, dict[str, tf.Tensor]]]:
    """Each request's signature and inputs. The server refuses a version if one of them fails."""
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    with _blaming(f"{saved_model.WARM_UP} is missing or damaged"):
        records = tf.data.TFRecordDataset(gfile.join(path, saved_model.WARM_UP))
        requests = [PredictionLog.FromString(r.numpy()).predict_log.request for r in records]
        if not 1 <= len(requests) <= 1000:
            raise ValueError(f"it has {len(requests)} requests, and needs 1 to 1000.")
        return [
            (
                request.model_spec.signature_name or "serving_default",
                {name: tf.constant(tf.make_ndarray(x)) for name, x in request.inputs.items()},
            )
            for request in requests
        ]


def _check_signatures(loaded: Any, requests: list[tuple[str, dict[str, tf.Tensor]]]) -> None:
    if missing := [name for name in _OUTPUTS if name not in loaded.signatures]:
        raise _Fault(f"it has no signature {missing[0]}.")
    for name, inputs in requests:
        with _blaming(f"the warm-up request for {name} fails"):
            loaded.signatures[name](**inputs)
    for name, dtypes in _OUTPUTS.items():
        keys = ("text", "translation") if name == "score" else ("text",)
        for rows in _AWKWARD_BATCHES:
            with _blaming(f"the signature {name} fails"):
                outputs = loaded.signatures[name](
                    **dict.fromkeys(keys, tf.constant(rows, "string"))
                )
                for key, dtype in dtypes.items():
                    _check_output(key, outputs.get(key), dtype, len(rows))


def _check_output(name: str, output: tf.Tensor | None, dtype: tf.DType, rows: int) -> None:
    if output is None or output.dtype != dtype or output.shape[:1] != [rows]:
        raise ValueError(f"it has no {dtype.name} output {name} with a row for each input.")
    if dtype.is_floating and not np.isfinite(output).all():
        raise ValueError(f"its output {name} is not finite.")
    if dtype == tf.string:
        for text in output.numpy().flat:
            text.decode()
