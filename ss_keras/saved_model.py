"""Writes a SavedModel for TF Serving, and reads one back."""

import dataclasses
import importlib.metadata
import json
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import sentencepiece
import tensorflow as tf

from ss_keras import export_folders, verification
from ss_keras.errors import InputError
from ss_keras.export_format import FORMAT_VERSION, GRAPH, MANIFEST, WARM_UP, read_manifest, reason
from ss_keras.merging import merged
from ss_keras.network import Network
from ss_keras.signatures import MAX_INPUT_BYTES, Decoding, Signatures
from ss_keras.tokenizer import Tokenizer, text_ops


def write(
    path: str, network: Network, tokenizers: tuple[Tokenizer, Tokenizer], decoding: Decoding
) -> None:
    """Writes an export aside, verifies it, and only then puts it in place of any at `path`."""
    try:
        weights = network.encoder.weights + network.decoder.weights
        if not all(np.isfinite(weight.numpy()).all() for weight in weights):
            raise verification.Fault(verification.NOT_FINITE)
        with (
            export_folders.os_errors(f"Cannot write the export {path}"),
            export_folders.replacing(export_folders.as_folder(path)) as partial,
        ):
            _write_files(partial, network, tokenizers, decoding)
            read_manifest(partial)
            verification.check(partial)
    except verification.Fault as fault:
        raise InputError(f"The model cannot be exported: {fault}") from fault


def _write_files(
    path: str, network: Network, tokenizers: tuple[Tokenizer, Tokenizer], decoding: Decoding
) -> None:
    functions = Signatures(network, tokenizers, decoding).functions
    signatures = {name: merged(name, function) for name, function in functions.items()}
    # Only what inference reads. A Keras model would bring its optimizer along.
    root = tf.Module()
    root.weights = [weight.value for weight in network.encoder.weights + network.decoder.weights]
    root.tokenizers = [tokenizer._resource for tokenizer in tokenizers]
    # Python's loader merges resources whose ops have one name, and tensorflow-text gives every
    # tokenizer the same. Both sides would then be read with one vocabulary.
    for index, tokenizer in enumerate(root.tokenizers):
        tokenizer._model_resource._name = f"tokenizer_{index}"
    manifest = {
        "format_version": FORMAT_VERSION,
        "decoding": {**dataclasses.asdict(decoding), "max_input_bytes": MAX_INPUT_BYTES},
        "model": dataclasses.asdict(network.architecture),
        "signatures": list(signatures),
        "libraries": {
            "ss-keras": importlib.metadata.version("ss-keras"),
            "tensorflow": tf.__version__,
            "tensorflow-text": text_ops().__version__,
            "keras": keras.__version__,
            "sentencepiece": sentencepiece.__version__,
        },
    }
    tf.saved_model.save(root, path, signatures)
    tf.io.gfile.makedirs(tf.io.gfile.join(path, os.path.dirname(MANIFEST)))
    with tf.io.TFRecordWriter(tf.io.gfile.join(path, WARM_UP)) as writer:
        for record in _warm_up_records(signatures, tokenizers):
            writer.write(record)
    with tf.io.gfile.GFile(tf.io.gfile.join(path, MANIFEST), "w") as file:
        # A setting may be a NumPy number, which `json` does not know.
        file.write(json.dumps(manifest, indent=2, default=lambda x: x.item()) + "\n")


def _warm_up_records(
    signatures: dict[str, Any], tokenizers: tuple[Tokenizer, Tokenizer]
) -> Iterator[bytes]:
    """A request for each signature. The text is pieces of the vocabulary, not training data."""
    from tensorflow_serving.apis import prediction_log_pb2

    texts = [t.detokenize([range(t.vocabulary_size)[-8:]]).numpy() for t in tokenizers]
    for name, function in signatures.items():
        log = prediction_log_pb2.PredictionLog()
        request = log.predict_log.request
        request.model_spec.signature_name = name
        for spec, text in zip(function.input_signature, texts, strict=False):
            request.inputs[spec.name].CopyFrom(tf.make_tensor_proto(text, tf.string))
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
