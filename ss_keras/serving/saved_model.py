"""Writes a SavedModel for TF Serving, and reads one back."""

import importlib.metadata
import inspect
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol, runtime_checkable

import keras
import sentencepiece
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.ops import distribute, tensors
from ss_keras.ops.strings import text_ops
from ss_keras.serving import export_folders, export_format, verification
from ss_keras.serving.export_format import GRAPH, MANIFEST, WARM_UP, reason
from ss_keras.serving.lean_graph import make_lean
from ss_keras.serving.manifest import read_manifest
from ss_keras.serving.queues import Queues


class Signatures(Protocol):
    """What a model exports. Its `make_signatures` gives one, from the options of its `export`."""

    weights: list[keras.Variable]  # only those that inference reads

    def served(self, queues: Queues) -> dict[str, Any]:
        """Each signature: a `tf.function` with named inputs, for many callers at once."""

    def resources(self) -> list[Any]:
        """What else the graphs use, such as tokenizers."""

    def examples(self) -> dict[str, tf.Tensor]:
        """For each input's name, a batch with which a server warms up and `verify` calls it."""

    def manifest(self) -> dict[str, Any]:
        """Plain values that describe the model."""


@runtime_checkable
class Exportable(Protocol):
    """What `publish` asks of a model."""

    export: Callable[..., None]
    make_signatures: Callable[..., Signatures]


def signatures_of(model: Exportable, options: dict[str, Any]) -> Signatures:
    """Refuses an option that the model is not exported with."""
    if unknown := options.keys() - inspect.signature(model.make_signatures).parameters.keys():
        name = type(model).__name__
        raise InputError(f"A {name} is exported without `{min(unknown)}`. Leave it out.")
    return model.make_signatures(**options)


def write(signatures: Signatures, filepath: Any, queues: Queues) -> None:
    """Writes an export aside, verifies it, and only then puts it in place of any at `filepath`."""
    try:
        if not tensors.all_finite(signatures.weights):
            raise verification.Fault(verification.NOT_FINITE)
        with (
            export_folders.os_errors(f"Cannot write the export {filepath}"),
            export_folders.replacing(export_folders.as_folder(filepath)) as partial,
        ):
            distribute.outside_strategy(lambda: _write_files(partial, signatures, queues))
            distribute.outside_strategy(lambda: verification.check(partial))
    except verification.Fault as fault:
        raise InputError(f"The model cannot be exported: {fault}") from fault


def _write_files(path: str, signatures: Signatures, queues: Queues) -> None:
    root = tf.Module()  # A Keras model would bring its optimizer.
    served = signatures.served(queues)
    root.weights = [weight.value for weight in signatures.weights]
    root.resources, root.queues = signatures.resources(), queues.variables
    manifest = {
        "format_version": export_format.FORMAT_VERSION,
        **signatures.manifest(),
        "signatures": list(served),
        "max_wait": queues.max_wait,
        "batch_requests": queues.batch_requests,
        "libraries": {
            "ss-keras": importlib.metadata.version("ss-keras"),
            "tensorflow": tf.__version__,
            "tensorflow-text": text_ops().__version__,
            "keras": keras.__version__,
            "sentencepiece": sentencepiece.__version__,
        },
    }
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, path, served, options)
    make_lean(path)
    tf.io.gfile.makedirs(tf.io.gfile.join(path, os.path.dirname(MANIFEST)))
    with tf.io.TFRecordWriter(tf.io.gfile.join(path, WARM_UP)) as writer:
        for record in _warm_up_records(served, signatures.examples()):
            writer.write(record)
    with tf.io.gfile.GFile(tf.io.gfile.join(path, MANIFEST), "w") as file:
        # A setting may be a NumPy number, which `json` does not know.
        file.write(json.dumps(manifest, indent=2, default=lambda x: x.item()) + "\n")


def _warm_up_records(signatures: dict[str, Any], examples: dict[str, Any]) -> Iterator[bytes]:
    """A request for each signature."""
    from tensorflow_serving.apis import prediction_log_pb2

    for name, function in signatures.items():
        log = prediction_log_pb2.PredictionLog()
        request = log.predict_log.request
        request.model_spec.signature_name = name
        for spec in function.input_signature:
            request.inputs[spec.name].CopyFrom(tf.make_tensor_proto(examples[spec.name].numpy()))
        yield log.SerializeToString()


def is_saved_model(path: str) -> bool:
    return bool(tf.io.gfile.exists(tf.io.gfile.join(path, GRAPH)))


def load(path: str) -> Any:
    """The loaded SavedModel, whose `signatures` work for as long as it is kept."""
    read_manifest(path)
    text_ops()
    try:
        verification.check_weights(path)
        return tf.saved_model.load(path)
    except Exception as error:  # TensorFlow raises a dozen kinds for a damaged file.
        raise InputError(f"The export {path} is damaged: {reason(error)}") from error
