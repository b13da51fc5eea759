"""The folder of one `ss-keras train` run."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from ss_keras.callbacks import checkpoint_file
from ss_keras.errors import InputError, check_unchanged, check_version
from ss_keras.ops.files import replacing
from ss_keras.runs import migrations
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import DATA, LENGTHS, Settings, flag
from ss_keras.text.loading import load_model
from ss_keras.text.seq2seq import Seq2Seq
from ss_keras.tokens.corpus import Corpus

FORMAT_VERSION = 2
MANIFEST, MODEL, METRICS, TENSORBOARD = "run.json", "model.keras", "metrics.jsonl", "tensorboard"
LOCK = ".run.lock"
# The checkpoint of the sequence-level training that follows a step. More epochs lead to a new one.
SEQUENCE_LEVEL = "last-phase-after-{}"
PARENT = "--init-from"
# These may change between starts. The data is known by its content, wherever it lies.
_FREE = (*DATA, "output", "init_from", "checkpoint_minutes", "xla")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
        check_version(f"The run folder {folder}", manifest.get("format_version"), FORMAT_VERSION)
        if not all(isinstance(manifest.get(key), dict) for key in ("data", "settings")):
            raise ValueError("it lacks its data or its settings")
        manifest = migrations.run_manifest(manifest)
        Defaults(**manifest["defaults"])
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged: {error}. Restore it from a copy, or name "
            f"{folder / MODEL} in place of the folder, also in --init-from."
        ) from error
    return manifest


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / METRICS).read_text().splitlines()
    return [checkpoint_file.renamed(json.loads(line)) for line in lines]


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
        if (path / METRICS).exists():
            raise InputError(f"{path} has lost its {MODEL}. {what_is_left(path)}")
        raise InputError(
            f"{path} has no {MODEL} yet: the run has not reached its first validation."
        )
    return path / MODEL


def open_model(path: Path, **changes: Any) -> Seq2Seq:
    return load_model(model_path(path), **changes)


def what_is_left(folder: Path) -> str:
    """Advice for a run without its best model."""
    found = [*folder.glob(f"{SEQUENCE_LEVEL.format('*')}/{checkpoint_file.FILE_NAME}")]
    found += folder.glob(checkpoint_file.FILE_NAME)
    if not found:
        return "No checkpoint is left either, so train it again."
    return f"The run's latest model is {found[0]}: use that file, or copy it to {folder / MODEL}."


def check_is_free(folder: Path) -> None:
    """Refuses a folder that holds something else than a run, which a run would overwrite."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output {folder} is a file, not a folder.")
    if not (folder / MANIFEST).exists():
        for name in (MODEL, METRICS, checkpoint_file.FILE_NAME):
            if (folder / name).exists():
                raise InputError(f"{folder} holds {name} but is no run folder. Choose another.")


def stored_defaults(folder: Path) -> Defaults | None:
    """Those of the run in `folder`, if there is one that would resume."""
    return Defaults(**read_manifest(folder)["defaults"]) if _holds_training(folder) else None


def _read_state(folder: Path) -> dict[str, Any] | None:
    read_manifest(folder)  # It is the first to say that the folder is from a newer release.
    return checkpoint_file.read_state(folder, f"The run cannot resume. {_way_on(folder)}")


def _way_on(folder: Path) -> str:
    if not (folder / MODEL).exists():
        return f"To start it anew, delete {folder / checkpoint_file.FILE_NAME}."
    return f"To go on from its best model, pass --init-from {folder} and another --output."


def _holds_training(folder: Path) -> bool:
    if not (folder / MANIFEST).exists():
        return False
    if (state := _read_state(folder)) and state["step"]:
        return True
    # Fine-tuning keeps its starting model before it has taken a step.
    is_start = (folder / METRICS).exists() and (folder / METRICS).read_bytes().count(b"\n") == 1
    return (folder / MODEL).exists() and not (is_start and not read_metrics(folder)[0]["step"])


def describe(
    settings: Settings, defaults: Defaults, train: Corpus, valid: Corpus, folder: Path | None = None
) -> dict[str, Any]:
    """The manifest of a run. If it is stored in `folder`, it needs its starting model no more."""
    settings = defaults.fill(settings)
    values = {k: v for k, v in dataclasses.asdict(settings).items() if k not in _FREE}
    data = {"the training data": train.summary, "the validation data": valid.summary}
    if folder and (parent := _lost_parent(settings, folder)):
        data[PARENT] = parent
    elif settings.init_from:
        with model_path(settings.init_from).open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        data[PARENT] = f"a model with checksum {checksum[:16]}"
    recorded = {"data": data, "settings": values, "defaults": dataclasses.asdict(defaults)}
    return {"format_version": FORMAT_VERSION, **recorded}


def _lost_parent(settings: Settings, folder: Path) -> str | None:
    """What the stored run knows of its starting model, if that is not to be had."""
    if not (folder / MANIFEST).exists() or not (folder / checkpoint_file.FILE_NAME).exists():
        return None
    if path := settings.init_from:
        if (path / MODEL if path.is_dir() else path).exists():
            return None
    elif not _holds_training(folder):
        return None
    return read_manifest(folder)["data"].get(PARENT)


def resumes(folder: Path, settings: Settings, manifest: dict[str, Any]) -> bool:
    """Whether the folder holds some training of this run. It refuses that of another run."""
    if not _holds_training(folder) and not _lost_parent(settings, folder):
        return False
    if _read_state(folder) is None:
        raise InputError(
            f"{folder} has lost its {checkpoint_file.FILE_NAME}, so the run cannot resume. "
            + _way_on(folder)
        )
    stored = read_manifest(folder)
    # A setting that is newer than the folder had its default.
    before = {k: stored["settings"].get(k, getattr(Settings, k)) for k in manifest["settings"]}
    del before["micro_batches"]  # It is the remedy for a lack of memory.
    if not any(folder.glob(SEQUENCE_LEVEL.format("*"))):  # It can change until it has begun.
        before = {name: value for name, value in before.items() if not name.startswith("sentence_")}
    for name in before.keys() & {*LENGTHS, "sentence_steps"}:
        if before[name] and (manifest["settings"][name] or 0) > before[name]:
            before[name] = manifest["settings"][name]
    check_unchanged(
        folder,
        {PARENT: None} | stored["data"] | {flag(name): value for name, value in before.items()},
        manifest["data"] | {flag(name): value for name, value in manifest["settings"].items()},
    )
    return True


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_text(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Writes the file whole or not at all."""
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")
