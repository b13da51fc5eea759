"""The folder of one `ss-keras train` run."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from ss_keras import checkpoint, storage
from ss_keras.corpus import Corpus
from ss_keras.errors import InputError, check_unchanged, check_version
from ss_keras.settings import Settings, flag

FORMAT_VERSION = 1
MANIFEST, MODEL, METRICS, TENSORBOARD = "run.json", "model.keras", "metrics.jsonl", "tensorboard"
LOCK = ".run.lock"
LAST_PHASE = "last-phase-after-{}"
_LENGTHS = ("epochs", "steps", "minutes")
# These may change between starts. The data is known by its content, wherever it lies.
_FREE = ("output", "init_from", "checkpoint_minutes", "xla")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged: {error}") from error
    check_version(f"The run folder {folder}", manifest.get("format_version"), FORMAT_VERSION)
    if not all(isinstance(manifest.get(key), dict) for key in ("data", "settings")):
        raise InputError(f"{folder / MANIFEST} is damaged: it lacks its data or its settings.")
    return manifest


def model_path(path: Path) -> Path:
    """The `.keras` file that `path` is or, if it is a run folder, holds."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return path
    if not (path / MANIFEST).exists():
        raise InputError(
            f"{path} is neither a run folder (it has no {MANIFEST}) nor a .keras file."
        )
    read_manifest(path)
    if not (path / MODEL).exists():
        raise InputError(
            f"{path} has no {MODEL} yet: the run has not reached its first validation."
        )
    return path / MODEL


def last_phase(folder: Path, step: int) -> Path:
    """Where the last phase keeps its checkpoint. More epochs lead to a new one."""
    return folder / LAST_PHASE.format(step)


def check_is_free(folder: Path) -> None:
    """Refuses a folder that holds something else than a run, which a run would overwrite."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output {folder} is a file, not a folder.")
    if not (folder / MANIFEST).exists():
        for name in (MODEL, METRICS, checkpoint.FILE_NAME):
            if (folder / name).exists():
                raise InputError(f"{folder} holds {name} but is no run folder. Choose another.")


def describe(settings: Settings, train: Corpus, valid: Corpus) -> dict[str, Any]:
    """The manifest of a run."""
    settings = settings.spelled_out()
    values = {
        field.name: getattr(settings, field.name)
        for field in dataclasses.fields(settings)
        if field.metadata["group"] != "Data" and field.name not in _FREE
    }
    data = {"the training data": train._summary, "the validation data": valid._summary}
    if settings.init_from:
        with model_path(settings.init_from).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        data["--init-from"] = f"a model with checksum {checksum[:16]}"
    return {"format_version": FORMAT_VERSION, "data": data, "settings": values}


def resumes(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether the folder holds some training of this run. It refuses that of another run."""
    if not (folder / MANIFEST).exists():
        return False
    stored, state = read_manifest(folder), checkpoint.read_state(folder)
    if not (folder / MODEL).exists() and not (state and state["step"]):
        return False
    if state is None:
        raise InputError(
            f"{folder} has lost its {checkpoint.FILE_NAME}, so the run cannot resume. To go on "
            f"from its best model, pass --init-from {folder} and another --output."
        )
    # A setting that is newer than the folder had its default.
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    before = {name: stored["settings"].get(name, defaults[name]) for name in manifest["settings"]}
    if not before["sentence_steps"]:  # A last phase can be added to any run.
        before = {name: value for name, value in before.items() if not name.startswith("sentence_")}
    for name in before.keys() & {*_LENGTHS, "sentence_steps"}:
        if before[name] and (manifest["settings"][name] or 0) > before[name]:
            before[name] = manifest["settings"][name]
    check_unchanged(
        folder,
        {"--init-from": None}
        | stored["data"]
        | {flag(name): value for name, value in before.items()},
        manifest["data"] | {flag(name): value for name, value in manifest["settings"].items()},
    )
    return True


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with storage.replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=2) + "\n")
