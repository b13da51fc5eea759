"""Opens a `Seq2Seq` from a file that is not trusted."""

import json
from pathlib import Path
from typing import Any

import keras

from ss_keras.errors import InputError, check_version
from ss_keras.ops import tensors
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.training.keras_file import opening


def load_model(path: Path, **changes: Any) -> Seq2Seq:
    """Opens a `Seq2Seq`, uncompiled, with `changes` to its config.

    It builds this one class from plain values, and so runs no code that the file names.
    """
    with opening(path) as archive:
        saved = json.loads(archive.read("config.json"))
        if saved["registered_name"] != keras.saving.get_registered_name(Seq2Seq):
            raise InputError(
                f"{path} holds a {saved['class_name']}, not an ss_keras.Seq2Seq. Open it in Python "
                "with `keras.saving.load_model`, and export it with `ss_keras.publish`."
            )
        if path.suffix != ".keras":
            raise InputError(f"Rename {path}: Keras opens a model only if its name ends in .keras.")
        config = saved["config"]
        check_version(str(path), config.get("format_version"), Seq2Seq.format_version)
        if any(isinstance(value, dict | list) for value in config.values()):
            raise ValueError("its settings are not plain values")
        model = Seq2Seq.from_config({**config, **changes})
        model.load_weights(path)
        if not tensors.all_finite(model.weights):
            raise ValueError("some of its weights are NaN or infinite")
    return model
