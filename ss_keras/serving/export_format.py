"""The files of an export, and what its manifest has to hold."""

import dataclasses
import json
import re
from typing import Any

import tensorflow as tf

from ss_keras.errors import InputError, check_choice, check_version
from ss_keras.tokens.decoding import Decoding

# Version 2 added the `kind`.
FORMAT_VERSION = 2
GRAPH = "saved_model.pb"
WEIGHTS = "variables/variables"
MANIFEST = "assets.extra/ss_keras_manifest.json"
WARM_UP = "assets.extra/tf_serving_warmup_requests"

_NUMBER = (int, float)
# What every manifest has held. A release may add to it at any depth.
_PARTS = {
    "format_version": (int,),
    "decoding": {
        **dict.fromkeys(("beam_size", "max_length", "max_input_bytes"), (int,)),
        "length_penalty": _NUMBER,
    },
    "model": {
        **dict.fromkeys(("preset", "cell_type", "attention"), (str,)),
        **dict.fromkeys(("embedding_dim", "units", "beam_size", "max_length"), (int,)),
        **{f"num_{side}_layers": (int,) for side in ("encoder", "decoder")},
        **{f"{part}_dropout": _NUMBER for part in ("source", "encoder", "target", "output")},
        "label_smoothing": _NUMBER,
        "max_length_ratio": (*_NUMBER, type(None)),
    },
    "signatures": [(str,)],
    "libraries": dict.fromkeys(
        ("ss-keras", "tensorflow", "tensorflow-text", "keras", "sentencepiece"), (str,)
    ),
}
_COMMON = {name: _PARTS[name] for name in ("format_version", "signatures", "libraries")}
_KINDS: dict[str, dict[str, Any]] = {
    "text": _PARTS,
    "features": {
        **_COMMON,
        "decoding": _PARTS["decoding"],
        "model": {"aligned": (bool,), "max_source_length": (int,)},
        "features": {"shape": [(int, type(None))], "dtype": (str,)},
    },
    "forecast": {
        **_COMMON,
        "model": dict.fromkeys(("context", "horizon"), (int,)),
        "columns": {name: [(str, int)] for name in ("names", "targets")},
    },
}


def kind_of(manifest: dict[str, Any]) -> Any:
    return manifest.get("kind", "text")


def read_manifest(path: str) -> dict[str, Any]:
    try:
        with tf.io.gfile.GFile(tf.io.gfile.join(path, MANIFEST), "rb") as file:
            manifest = dict(json.loads(file.read()))
    except (tf.errors.OpError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged or is not an ss_keras export: {MANIFEST} is missing or unreadable."
        ) from error
    check_version(f"The export {path}", manifest.get("format_version"), FORMAT_VERSION)
    try:
        check_choice("kind", kind_of(manifest), _KINDS)
        _check_part("", manifest, form := _KINDS[kind_of(manifest)])
        if "decoding" in form:
            Decoding(*(manifest["decoding"][field.name] for field in dataclasses.fields(Decoding)))
    except InputError as error:
        raise InputError(
            f"The export {path} is damaged, so export the model again. In {MANIFEST}, {error}"
        ) from error
    return manifest


def _check_part(name: str, value: Any, form: Any) -> None:
    """`form` is a tuple of types, a list of the form of each item, or a dict of forms."""
    if type(value) not in (form if isinstance(form, tuple) else [type(form)]) or value == []:
        raise InputError(f"`{name}` cannot be {json.dumps(value)[:40]}.")
    if isinstance(form, list):
        for index, item in enumerate(value):
            _check_part(f"{name}[{index}]", item, form[0])
    elif isinstance(form, dict):
        for key in form:
            inner = f"{name}.{key}".lstrip(".")
            if key not in value:
                raise InputError(f"`{inner}` is missing.")
            _check_part(inner, value[key], form[key])


def reason(error: BaseException) -> str:
    """One line of an error's text, without the names of TensorFlow's functions and nodes."""
    # A session wraps the cause in an account of where in the graph it arose.
    while isinstance(error.__context__, tf.errors.OpError) and type(error.__context__) is type(
        error
    ):
        error = error.__context__
    text = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", str(error))
    return text.strip().partition("\n")[0].strip()
