"""Checks that stock TF Serving can run one export, by running it in a session as it would."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from ss_keras.ops.graphs import without_grappler
from ss_keras.ops.strings import text_ops
from ss_keras.serving.export_format import GRAPH, WARM_UP, WEIGHTS, reason
from ss_keras.serving.manifest import Arrays, read_and_parse

gfile = tf.io.gfile

NOT_FINITE = "some of its weights are not finite, as when training has diverged."
_BANNED_OPS = {
    "an XLA op": re.compile(r"_?Xla.*"),
    "a Python function": re.compile(r"(Eager)?PyFunc.*"),
    "a cuDNN op": re.compile(r"Cudnn.*"),
}
_ODD_TEXTS = [b"", b"\xff\x00", "\N{DOG}</s>".encode()]


class Fault(Exception):
    """Why an export cannot be served."""


def check(path: str) -> dict[str, Any]:
    """Reads the graph and the weights, replays the warm-up requests, and calls every signature.

    Returns the manifest as plain values.
    """
    (values, manifest), meta_graph = read_and_parse(path), _read_graph(path)
    _check_graph(meta_graph.graph_def, manifest.xla)
    check_weights(path)
    requests = _warm_up_requests(path)
    if missing := [name for name in manifest.signatures if name not in meta_graph.signature_def]:
        raise Fault(f"it has no signature {missing[0]}.")
    with _serving(path, meta_graph, dict(requests)) as call:
        for name, inputs in requests:
            with _blaming(f"the warm-up request for {name} fails"):
                alone = call(name, inputs)
                _check_reply(alone, len(next(iter(inputs.values()))))
            with _blaming(f"given no rows or unreadable ones, the signature {name} fails"):
                together = call(name, {key: _with_odd_rows(x) for key, x in inputs.items()})
                _check_reply(together, 1 + len(_ODD_TEXTS), manifest.gives_nan)
                manifest.check_replies(name, alone, together)
                _check_reply(call(name, {key: x[:0] for key, x in inputs.items()}), 0)
    if cold := set(manifest.signatures) - {name for name, _ in requests}:
        raise Fault(f"it has no warm-up request for {min(cold)}.")
    return values


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, DecodeError, LookupError, TypeError, ValueError) as error:
        raise Fault(f"{what}: {reason(error)}") from error


def _read_graph(path: str) -> Any:
    with _blaming(f"{GRAPH} is damaged"), gfile.GFile(gfile.join(path, GRAPH), "rb") as file:
        return saved_model_pb2.SavedModel.FromString(file.read()).meta_graphs[0]


def _check_graph(graph: Any, has_xla: bool) -> None:
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    for op in {node.op for node in nodes}:
        for kind, pattern in _BANNED_OPS.items():
            if pattern.fullmatch(op):
                raise Fault(f"its graph holds {kind}, {op}.")
    others = {node.op for node in nodes} - {function.signature.name for function in functions}
    if others := others - set(dir(tf.raw_ops)) - _text_op_names():
        raise Fault(f"its graph holds {min(others)}, an op that TF Serving does not have.")
    for part in () if has_xla else (*nodes, *functions):
        if "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b:
            raise Fault("its graph needs XLA, which TF Serving turns off.")
    for node in nodes:
        # TensorFlow itself puts the ops that read and write a checkpoint on the host.
        if node.device not in ("", "/device:CPU:0", "/device:CPU:*"):
            raise Fault(f"its graph pins {node.name} to the device {node.device}.")


def _text_op_names() -> set[str]:
    """A server has TensorFlow's own ops, and all those of tensorflow-text."""
    files = Path(text_ops().__file__).parent.glob("python/ops/_*.so")
    names = {name for file in files for name in dir(tf.load_op_library(str(file)))}
    return names | {name.replace("_", ">", 1) for name in names}  # as in TFText>RoundRobinTrim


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
def _serving(
    path: str, meta_graph: Any, examples: dict[str, Arrays]
) -> Iterator[Callable[[str, Arrays], Arrays]]:
    """Gives a function that calls a signature by its name.

    `tf.saved_model.load` would keep the export's batching threads until the process ends. A session
    prepares the graph anew for each set of outputs, so a call also gives the others no rows.
    """
    text_ops()
    signatures, saver = meta_graph.signature_def, meta_graph.saver_def
    # Rewriting the graph for speed would take longer than all the calls.
    config = without_grappler(tf.compat.v1.ConfigProto(device_count={"GPU": 0}))

    def call(name: str, inputs: Arrays) -> Arrays:
        empty = {other: {key: x[:0] for key, x in xs.items()} for other, xs in examples.items()}
        feeds: Arrays = {}
        fetches = {}
        for called, arrays in (empty | {name: inputs}).items():
            signature = signatures.get(called)
            if signature is None or set(arrays) != set(signature.inputs):
                raise ValueError(f"the export has no such signature of {', '.join(arrays)}.")
            feeds |= {signature.inputs[key].name: x for key, x in arrays.items()}
            fetches[called] = {key: x.name for key, x in signature.outputs.items()}
        return session.run(fetches, feeds)[name]

    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        with _blaming("it does not load"):
            tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
            weights = gfile.join(path, WEIGHTS)
            session.run(saver.restore_op_name, {saver.filename_tensor_name: weights})
            session.run([x.name for x in signatures["__saved_model_init_op"].outputs.values()])
        yield call


def _with_odd_rows(example: np.ndarray) -> np.ndarray:
    """The warm-up row, and then three that no model can read."""
    if example.dtype.kind == "f":
        values: list[Any] = [np.nan, np.inf, np.finfo(example.dtype).min]
    else:
        values = _ODD_TEXTS if example.dtype == object else [0, -1, np.iinfo(example.dtype).min]
    odd = np.array(values, example.dtype).reshape(3, *[1] * (example.ndim - 1))
    return np.concatenate([example[:1], np.broadcast_to(odd, (3, *example.shape[1:]))])


def _check_reply(outputs: Arrays, rows: int, may_be_nan: bool = False) -> None:
    """Each output has a row for each input, of finite numbers or of valid UTF-8."""
    for key, output in outputs.items():
        if output.shape[:1] != (rows,):
            raise ValueError(f"it has no output {key} with a row for each input.")
        numbers = output if output.dtype.kind == "f" else np.zeros(0)
        if np.isinf(numbers).any() or (np.isnan(numbers).any() and not may_be_nan):
            raise ValueError(f"its output {key} is not finite.")
        for text in output.flat if output.dtype == object else ():
            text.decode()
