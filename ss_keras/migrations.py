"""Brings what an earlier release stored up to today's formats, as it is read.

The values here are that release's own, whatever the presets and the defaults have become.
"""

from typing import Any

Json = dict[str, Any]

_RENAMED_IN_2 = {"word_error_rate": "sequence_error_rate"}
# For each preset of format 1: its learning rate, its batch in tokens and in pairs, and its run.
_PRESETS_1: dict[str, tuple[float, int, int | None, Json]] = {
    "default": (3e-3, 1100, None, {}),
    "small_corpus": (2e-3, 1500, None, {"epochs": 40, "schedule": "none", "sentence_steps": 500}),
    "phonemes": (
        *(1.5e-3, 2000, None),
        {"epochs": 20, "monitor": "sequence_error_rate", "schedule": "none"},
    ),
    "paddle": (1e-4, 1100, 32, {}),
}
_DEFAULT_MODEL_1 = {
    **dict.fromkeys(("source_vocabulary", "target_vocabulary"), "subwords"),
    **{"embedding_dim": 128, "units": 256, "rare_spaces": ""},
}


def model_config(config: Json) -> Json:
    if config["format_version"] > 1:
        return config
    names = ("usual_learning_rate", "usual_batch_tokens", "usual_batch_size")
    return dict(zip(names, _PRESETS_1[config["preset"]], strict=False)) | config


def run_manifest(manifest: Json) -> Json:
    if manifest["format_version"] > 1:
        return manifest
    settings = manifest["settings"]
    is_default = not settings["preset"] and "--init-from" not in manifest["data"]
    defaults = {
        "preset": _PRESETS_1[settings["preset"] or "default"][-1],
        "model": _DEFAULT_MODEL_1 if is_default else {},
        "sampling": {"schedule": "linear", "floor": 0.85, "decay_start": 0.6},
        "epochs": 12,
        "validate_every": None,
        "monitor": "bleu",
        "batch_size": None,
        "optimizer": {},
        "scores_start": False,
        "least_held_out": 0,
        "keeps_latest": False,
    }
    return {**manifest, "settings": _with_monitor(settings), "defaults": defaults}


def checkpoint_state(state: Json) -> Json:
    if state["format_version"] > 1:
        return state
    identity = _with_monitor(state["identity"])
    for free in ("micro_batches", "optimizer_map"):
        identity.pop(free, None)
    # Its batches may be cut otherwise now, and it did not record what was asked of them.
    epoch_steps = identity.pop("batches in an epoch")
    for saved in state["callbacks"].values():
        own = saved["own"] or {}
        if "clock" in own:
            epoch, batch = divmod(own["step"], epoch_steps)
            own |= {"place": [epoch, batch, epoch_steps], "leaves_rate": False}
        elif "latest" in own:
            own["latest"], best = scores(own["latest"]), saved["stock"].get("best")
            own["kept"] = None if best is None else [None, best]
            if "rows" in own:
                own["rows"], key = list(map(scores, own["rows"])), f"val_{identity['monitor']}"
                for row in own["rows"]:
                    own["kept"] = [row["step"], best] if row[key] == best else own["kept"]
            own |= {"start": None, "leader": None}
    return {**state, "identity": identity}


def scores(logs: Json) -> Json:
    """A row of `metrics.jsonl`, which has no version of its own."""
    renamed = {f"val_{old}": f"val_{new}" for old, new in _RENAMED_IN_2.items()}
    return {renamed.get(name, name): value for name, value in logs.items()}


def _with_monitor(values: Json) -> Json:
    return {k: _RENAMED_IN_2.get(v, v) if k == "monitor" else v for k, v in values.items()}
