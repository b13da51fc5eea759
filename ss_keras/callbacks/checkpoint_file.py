"""What `checkpoint.keras` holds beside the model, in today's format and in earlier ones."""

import json
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ss_keras.errors import check_version
from ss_keras.ops.files import replacing
from ss_keras.training import keras_file

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.keras"
STATE = "ss_keras_checkpoint.json"
_RENAMED_IN_2 = {"word_error_rate": "sequence_error_rate"}


def default_remedy(folder: Path) -> str:
    return f"Restore it from a copy, or delete it to start the run in {folder} anew."


def read_state(folder: Path, remedy: str = "") -> dict[str, Any] | None:
    """What the checkpoint in `folder` says of its run, if there is one."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    with keras_file.opening(path, remedy or default_remedy(folder)) as archive:
        state = dict(json.loads(archive.read(STATE)))
        check_version(str(path), state.get("format_version"), FORMAT_VERSION)
        return state if state["format_version"] > 1 else _from_format_1(state)


def forget(folder: Path, names: Collection[str]) -> None:
    """Lets the run in `folder` resume with other values of some settings."""
    path = folder / FILE_NAME
    with (
        replacing(path) as partial,
        keras_file.opening(path) as old,
        zipfile.ZipFile(partial, "w") as new,
    ):
        state = json.loads(old.read(STATE))
        state["identity"] = {k: v for k, v in state["identity"].items() if k not in names}
        for member in old.namelist():
            new.writestr(member, json.dumps(state) if member == STATE else old.read(member))


def without_modules(identity: dict[str, Any]) -> dict[str, Any]:
    """As plain JSON. A feed or a loss is the same one after its class moves to another file."""

    def strip(config: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in config.items() if k != "module" or "class_name" not in config}

    return json.loads(json.dumps(identity), object_hook=strip)


def renamed(values: dict[str, Any]) -> dict[str, Any]:
    """Settings or logs with today's names of the scores. Rows of logs carry no version."""
    logs = {f"val_{old}": f"val_{new}" for old, new in _RENAMED_IN_2.items()}
    return {
        logs.get(name, name): _RENAMED_IN_2.get(value, value) if name == "monitor" else value
        for name, value in values.items()
    }


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    identity = renamed(without_modules(state["identity"]))
    for free in ("micro_batches", "optimizer_map"):
        identity.pop(free, None)
    # Its batches may be cut otherwise now, and it did not record what was asked of them.
    epoch_steps = identity.pop("batches in an epoch")
    for saved in state["callbacks"].values():
        own = saved["own"] or {}
        if "clock" in own:
            epoch, batch = divmod(own["step"], epoch_steps)
            state["run"], saved["own"] = {**own, "place": [epoch, batch, epoch_steps]}, None
        elif "latest" in own:
            own["latest"], best = renamed(own["latest"]), saved["stock"].get("best")
            own["kept"] = None if best is None else [None, best]
            if "rows" in own:
                own["rows"], key = list(map(renamed, own["rows"])), f"val_{identity['monitor']}"
                for row in own["rows"]:
                    own["kept"] = [row["step"], best] if row[key] == best else own["kept"]
            own |= {"start": None, "leader": None}
    state["callbacks"]["RateCurve_0"] = {"stock": {}, "own": {"is_left": False}}
    return {**state, "identity": identity}
