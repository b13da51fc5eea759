"""Brings a `run.json` that an earlier release stored up to today's format, as it is read.

The values here are that release's own, whatever the presets and the defaults have become.
"""

from typing import Any

from ss_keras.callbacks.checkpoint_file import renamed

_PRESETS_1 = {
    "small_corpus": {"epochs": 40, "schedule": "none", "sentence_steps": 500},
    "phonemes": {"epochs": 20, "monitor": "sequence_error_rate", "schedule": "none"},
}
_DEFAULT_MODEL_1 = {
    **dict.fromkeys(("source_vocabulary", "target_vocabulary"), "subwords"),
    **{"embedding_dim": 128, "units": 256, "rare_spaces": ""},
}


def run_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["format_version"] > 1:
        return manifest
    settings = manifest["settings"]
    is_default = not settings["preset"] and "--init-from" not in manifest["data"]
    defaults = {
        "preset": _PRESETS_1.get(settings["preset"], {}),
        "model": _DEFAULT_MODEL_1 if is_default else {},
        "sampling": {"schedule": "linear", "floor": 0.85, "decay_start": 0.6},
        "epochs": 12,
        "monitor": "bleu",
    }
    return {**manifest, "settings": renamed(settings), "defaults": defaults}
