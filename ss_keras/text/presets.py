"""The presets. Each holds only what it changes; docs/seq2seq.md describes them.

A model and a run record the values that they took from one, so these may change.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ss_keras.errors import check_choice
from ss_keras.options import LATE_FLOOR, LATE_START
from ss_keras.tokens.optimizers import LEARNING_RATE

BATCH_TOKENS = 1100
# The default schedule of fine-tuning, as options of `ss-keras train`.
LATE_SCHEDULE: dict[str, Any] = {
    "schedule": "linear",
    "floor": LATE_FLOOR,
    "decay_start": LATE_START,
}
LITTLE_TEXT_PAIRS = 200
# PaddlePaddle's model. Every other preset has the defaults of `Architecture`.
PADDLE_WIRING: Mapping[str, Any] = {
    **dict.fromkeys(("residual", "normalize", "reset_after"), False),
    **dict.fromkeys(("narrow_attention", "tie_embeddings", "attends_to_words", "coverage"), False),
    **{"bridge": "backward", "attend": "before", "usual_optimizer": "constant"},
}


class Preset(NamedTuple):
    network: Mapping[str, Any] = {}  # options of `Seq2Seq`
    source_vocabulary: str = "subwords"
    target_vocabulary: str = "subwords"
    batch_tokens: int = BATCH_TOKENS  # A corpus of under 25 such batches gets smaller ones.
    batch_size: int | None = None  # in place of `batch_tokens`
    learning_rate: float = LEARNING_RATE
    run: Mapping[str, Any] = {}  # options of `ss-keras train`
    follows_data: bool = False  # Words and short phrases get other vocabularies.


PRESETS = {
    "default": Preset(follows_data=True),
    "small_corpus": Preset(
        network={"dropout": 0.35},
        batch_tokens=1500,
        learning_rate=2e-3,
        run={"epochs": 40, "schedule": "none", "sentence_steps": 500},
    ),
    "phonemes": Preset(
        network={"num_encoder_layers": 3, "dropout": 0.2},
        source_vocabulary="characters",
        target_vocabulary="symbols",
        batch_tokens=2000,
        learning_rate=1.5e-3,
        run={"epochs": 20, "monitor": "sequence_error_rate", "schedule": "none"},
    ),
    "paddle": Preset(
        network={
            "embedding_dim": 512,
            "units": 512,
            "dropout": 0.0,
            "label_smoothing": 0.0,
            "beam_size": 3,
            "max_length_ratio": None,
            **PADDLE_WIRING,
        },
        batch_size=32,
        learning_rate=1e-4,
        run={"schedule": "none"},
    ),
}


def preset_named(name: str) -> Preset:
    check_choice("preset", name, PRESETS)
    return PRESETS[name]
