"""The manifest of a text model's export, and the outputs of its signatures."""

import numpy as np

from ss_keras.serving.manifest import Arrays, Manifest, Part
from ss_keras.tokens.decoding import DecodingPart

_BEST = {"translation": object, "score": np.float32, "truncated": bool}
_TOKENS = {"source_tokens": object, "target_tokens": object}
_LENGTHS = {"source_length": np.int32, "target_length": np.int32}
_OUTPUTS: dict[str, dict] = {
    "serving_default": _BEST,
    "greedy": _BEST,
    "n_best": {"translations": object, "scores": np.float32, "truncated": bool},
    "score": {"log_probability": np.float32, "score": np.float32, "truncated": bool},
    "align": {**_BEST, **_TOKENS, **_LENGTHS, "attention": np.float32},
}


class _Model(Part):
    preset: str
    cell_type: str
    attention: str
    embedding_dim: int
    units: int
    num_encoder_layers: int
    num_decoder_layers: int
    source_dropout: float
    encoder_dropout: float
    target_dropout: float
    output_dropout: float
    label_smoothing: float
    beam_size: int
    max_length: int
    max_length_ratio: float | None


class TextManifest(Manifest):
    kind = None  # Format 1 had no other kind.
    decoding: DecodingPart
    model: _Model

    def check_replies(self, signature: str, alone: Arrays, together: Arrays) -> None:
        for name, dtype in _OUTPUTS.get(signature, {}).items():
            if name not in together or together[name].dtype != dtype:
                raise ValueError(f"it has no {np.dtype(dtype).name} output {name}.")
