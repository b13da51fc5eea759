"""Checks that stock TF Serving can run one export, by running it in a session as it would."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from ss_keras.ops.strings import text_ops
from ss_keras.serving.export_format import (
    GRAPH,
    WARM_UP,
    WEIGHTS,
    kind_of,
    read_manifest,
    reason,
)

gfile = tf.io.gfile

NOT_FINITE = "some of its weights are not finite, as when training has diverged."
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


Arrays = dict[str, np.ndarray]


class Fault(Exception):
    """Why an export cannot be served."""


def check(path: str) -> None:
    """Reads the graph and the weights, replays the warm-up requests, and calls every signature."""
    manifest, meta_graph = read_manifest(path), _read_graph(path)
    names = manifest["signatures"]
    _check_graph(meta_graph.graph_def)
    check_weights(path)
    requests = _warm_up_requests(path)
    if missing := [name for name in names if name not in meta_graph.signature_def]:
        raise Fault(f"it has no signature {missing[0]}.")
    with _serving(path, meta_graph) as call:
        for name, inputs in requests:
            with _blaming(f"the warm-up request for {name} fails"):
                call(name, inputs)
        if kind_of(manifest) == "forecast":
            _check_forecasts(call, requests[0][1], manifest)
        elif kind_of(manifest) == "features":
            for name, inputs in requests:
                _check_features(call, name, inputs)
        else:
            _check_texts(call, names)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, DecodeError, LookupError, TypeError, ValueError) as error:
        raise Fault(f"{what}: {reason(error)}") from error


def _read_graph(path: str) -> Any:
    with _blaming(f"{GRAPH} is damaged"), gfile.GFile(gfile.join(path, GRAPH), "rb") as file:
        return saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs[0]


def _check_graph(graph: Any) -> None:
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    for op in {node.op for node in nodes}:
        for kind, pattern in _BANNED_OPS.items():
            if pattern.fullmatch(op):
                raise Fault(f"its graph holds {kind}, {op}.")
    for part in (*nodes, *functions):
        if "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b:
            raise Fault("its graph needs XLA, which TF Serving turns off.")
    for node in nodes:
        # TensorFlow itself puts the ops that read and write a checkpoint on the host.
        if node.device not in ("", "/device:CPU:0", "/device:CPU:*"):
            raise Fault(f"its graph pins {node.name} to the device {node.device}.")


def check_weights(path: str) -> None:
    with _blaming("its weights are missing or damaged"):
        reader = tf.compat.v1.train.NewCheckpointReader(gfile.join(path, WEIGHTS))
        for name, dtype in reader.get_variable_to_dtype_map().items():
            if "optimizer" in name.lower():
                raise Fault(f"it holds an optimizer's state, {name}.")
            if dtype.is_floating and not np.isfinite(reader.get_tensor(name)).all():
                raise Fault(NOT_FINITE)


def _warm_up_requests(path: str) -> list[tuple[str, Arrays]]:
    """Each request's signature and inputs. The server refuses a version if one of them fails."""
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    with _blaming(f"{WARM_UP} is missing or damaged"):
        records = tf.data.TFRecordDataset(gfile.join(path, WARM_UP))
        requests = [PredictionLog.FromString(r.numpy()).predict_log.request for r in records]
        if not 1 <= len(requests) <= 1000:
            raise ValueError(f"it has {len(requests)} requests, and needs 1 to 1000.")
        return [
            (
                request.model_spec.signature_name or "serving_default",
                {name: tf.make_ndarray(x) for name, x in request.inputs.items()},
            )
            for request in requests
        ]


@contextlib.contextmanager
def _serving(path: str, meta_graph: Any) -> Iterator[Callable[[str, Arrays], Arrays]]:
    """Gives a function that calls a signature by its name.

    `tf.saved_model.load` would keep the export's batching threads until the process ends.
    """
    text_ops()
    signatures, saver = meta_graph.signature_def, meta_graph.saver_def
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    # Rewriting the graph for speed would take longer than all the calls.
    config.graph_options.rewrite_options.disable_meta_optimizer = True

    def call(name: str, inputs: Arrays) -> Arrays:
        signature = signatures.get(name)
        if signature is None or set(inputs) != set(signature.inputs):
            raise ValueError(f"the export has no such signature of {', '.join(inputs)}.")
        feeds = {signature.inputs[key].name: x for key, x in inputs.items()}
        return session.run({key: x.name for key, x in signature.outputs.items()}, feeds)

    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        with _blaming("it does not load"):
            tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
            weights = gfile.join(path, WEIGHTS)
            session.run(saver.restore_op_name, {saver.filename_tensor_name: weights})
            session.run([x.name for x in signatures["__saved_model_init_op"].outputs.values()])
        yield call


def _check_forecasts(call: Callable[[str, Arrays], Arrays], usual: Arrays, manifest: dict) -> None:
    """Rows of NaN, of infinity and of huge constants must leave the usual one beside them alone."""
    shape = (manifest["model"]["horizon"], len(manifest["columns"]["targets"]))
    with _blaming("the signature serving_default fails"):
        found = []
        for values in ([], [0.0] * 4, [0.0, np.nan, np.inf, -1e308]):
            rows = {name: x[:1] + np.reshape(values, (-1, 1, 1)) for name, x in usual.items()}
            found.append(call("serving_default", rows)["forecast"])
            _check_output("forecast", found[-1], tf.float64, len(values))
            if found[-1].shape[1:] != shape:
                raise ValueError(f"its forecasts are not {shape}, as its manifest says.")
        if not np.allclose(found[1][0], found[2][0], atol=0):
            raise ValueError("a forecast depends on the other rows of its request.")


def _check_features(call: Callable[[str, Arrays], Arrays], name: str, usual: Arrays) -> None:
    """No rows, and a row that cannot be read, must leave the usual one alone."""
    spoiled = {"O": b"\xff", "f": np.nan, "i": -(2**31)}
    beside = {
        key: np.concatenate([x, np.full_like(x, spoiled[x.dtype.kind])]) for key, x in usual.items()
    }
    with _blaming(f"the signature {name} fails"):
        found = [call(name, x) for x in (usual, beside, {k: x[:0] for k, x in usual.items()})]
        for outputs, rows in zip(found, (1, 2, 0), strict=True):
            for key, output in outputs.items():
                _check_output(key, output, tf.as_dtype(output.dtype), rows)
        if not (found[0]["valid"][0] and found[1]["valid"][0]):
            raise ValueError("the encoder gives no usable states for the example row.")


def _check_texts(call: Callable[[str, Arrays], Arrays], names: list[str]) -> None:
    for name in filter(_OUTPUTS.get, names):
        keys = ("text", "translation") if name == "score" else ("text",)
        for rows in _AWKWARD_BATCHES:
            with _blaming(f"the signature {name} fails"):
                outputs = call(name, dict.fromkeys(keys, np.array(rows, object)))
                for key, dtype in _OUTPUTS[name].items():
                    _check_output(key, outputs.get(key), dtype, len(rows))


def _check_output(name: str, output: np.ndarray | None, dtype: tf.DType, rows: int) -> None:
    if output is None or output.dtype != dtype.as_numpy_dtype or output.shape[:1] != (rows,):
        raise ValueError(f"it has no {dtype.name} output {name} with a row for each input.")
    if dtype.is_floating and not np.isfinite(output).all():
        raise ValueError(f"its output {name} is not finite.")
    if dtype == tf.string:
        for text in output.flat:
            text.decode()
