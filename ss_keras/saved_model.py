"""Writes a SavedModel for TF Serving, and reads one back."""

import dataclasses
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import keras
import sentencepiece
import tensorflow as tf

from ss_keras.errors import InputError, check_version
from ss_keras.network import Network
from ss_keras.signatures import MAX_INPUT_BYTES, Decoding, Signatures
from ss_keras.tokenizer import Tokenizer, text_ops

FORMAT_VERSION = 1
GRAPH = "saved_model.pb"
MANIFEST = "assets.extra/ss_keras_manifest.json"
WARM_UP = "assets.extra/tf_serving_warmup_requests"


def write(
    path: str, network: Network, tokenizers: tuple[Tokenizer, Tokenizer], decoding: Decoding
) -> None:
    """Writes the signatures, the warm-up requests and, last of all, the manifest."""
    signatures = Signatures(network, tokenizers, decoding).functions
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
    try:
        tf.saved_model.save(root, path, signatures)
        tf.io.gfile.makedirs(tf.io.gfile.join(path, os.path.dirname(MANIFEST)))
        with tf.io.TFRecordWriter(tf.io.gfile.join(path, WARM_UP)) as writer:
            for record in _warm_up_records(signatures, tokenizers):
                writer.write(record)
        with tf.io.gfile.GFile(tf.io.gfile.join(path, MANIFEST), "w") as file:
            # A setting may be a NumPy number, which `json` does not know.
            file.write(json.dumps(manifest, indent=2, default=lambda x: x.item()) + "\n")
    except tf.errors.OpError as error:
        raise OSError(f"Cannot write the export {path}: {reason(error)}") from error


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


def read_manifest(path: str) -> dict[str, Any]:
    try:
        with tf.io.gfile.GFile(tf.io.gfile.join(path, MANIFEST), "rb") as file:
            manifest = dict(json.loads(file.read()))
    except (tf.errors.OpError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged or is not an ss_keras export: {MANIFEST} is missing or unreadable."
        ) from error
    check_version(f"The export {path}", manifest.get("format_version"), FORMAT_VERSION)
    return manifest


def load(path: str) -> Any:
    """The loaded SavedModel, whose `signatures` work for as long as it is kept."""
    read_manifest(path)
    text_ops()
    try:
        return tf.saved_model.load(path)
    except Exception as error:  # TensorFlow raises a dozen kinds for a damaged file.
        raise InputError(f"The export {path} is damaged: {reason(error)}") from error


def reason(error: Exception) -> str:
    """One line of an error's text, without the names of TensorFlow's functions and nodes."""
    text = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", str(error))
    return text.strip().partition("\n")[0].strip()
