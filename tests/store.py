"""Makes the tiny files that test_stored.py opens, and records what they answer.

    python tests/store.py tests/stored/NAME [TASK ...]

Run it once for a release that changes a stored format. Never change a folder that was released.
Each other task has a store_*.py in its own folder of tests, with a `FOLDER` and a `main`.
"""

import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
from toy import command, randomize, toy_corpus, toy_files, toy_model

import ss_keras
from ss_keras import feeding, schedules
from ss_keras.callbacks import checkpoint_file
from ss_keras.runs import run_folder
from ss_keras.runs.compare import comparison
from ss_keras.text import presets, signatures

STORED = Path(__file__).parent / "stored"
LINES = ["eins zwei", "fünf", "acht sieben drei eins", "", "neun ☃"]
TOKENS = np.array([[1, 4, 3, 5], [1, 6, 0, 0]], "int32")
# Everything else is a default, so a release that changes one must still resume this run.
TRAIN = (
    *("train", "--embedding-dim", "8", "--units", "8", "--max-length", "24"),
    *("--batch-size", "8", "--averaging", "0.5", "--no-xla"),
)
EPOCHS, SENTENCE_STEPS = 2, 2
VERSIONS = {
    "model": ss_keras.Seq2Seq.format_version,
    "run folder": run_folder.FORMAT_VERSION,
    "checkpoint": checkpoint_file.FORMAT_VERSION,
    "export": signatures.FORMAT_VERSION,
    "comparison": comparison.FORMAT_VERSION,
}


def logits(model):
    """A fixed slice of the teacher-forced logits, which every weight has a part in."""
    if isinstance(model, ss_keras.Seq2Seq):
        return model({"source": TOKENS + 3, "decoder_input": TOKENS}).numpy()[:, -1, :7].tolist()
    return model(TOKENS).numpy()[:, -1].tolist()


def own_model():
    tokens = keras.Input((None,), dtype="int32")
    cell = ss_keras.ScheduledSamplingCell(keras.layers.LSTMCell(4), 7, 3, feed=feeding.Mixture(0.5))
    inputs = keras.ops.stack([tokens, ss_keras.SamplingFlags(0.5)(tokens)], axis=-1)
    return keras.Model(tokens, keras.layers.RNN(cell, return_sequences=True)(inputs))


def small_objects():
    """What a user's own model or program may store by its config."""
    attention = ss_keras.Attention(4, 5, "dot", context_dim=3)
    return [
        schedules.Constant(0.5),
        schedules.Linear(0.5, start=0.2),
        schedules.Exponential(0.5, length=10),
        schedules.InverseSigmoid(0.5, length=10, unit="tokens"),
        schedules.from_paddle("exponential", 0.5, 10),
        schedules.from_paper("linear", 1, 0.1, floor=0.5),
        *(feeding.Argmax(), feeding.RandomToken(), feeding.WordDropout()),
        ss_keras.SentenceLoss(30, score="edit_distance"),
        ss_keras.ScheduledSamplingCell(keras.layers.GRUCell(4), 7, 3, attention, attend="after"),
    ]


def compare(folder):
    recipes = {"a": {"schedule": "none"}, "b": {"decay_a": 0.5, "decay_b": 100}}
    sizes = {"embedding_dim": 8, "units": 8, "max_length": 24, "batch_size": 8, "epochs": 1}
    data = toy_corpus(40), toy_corpus(8, seed=1)
    return ss_keras.compare(*data, folder, recipes, seeds=1, xla=False, **sizes)


def stored_folders(name):
    """Every release's folder of this name, as parameters of a test."""
    return [pytest.param(path, id=path.parent.name) for path in sorted(STORED.glob(f"*/{name}"))]


def stored_versions(name):
    """The format versions that the folders of this name were stored in."""
    return [json.loads(x.read_text())["versions"] for x in STORED.glob(f"*/{name}/expected.json")]


def store_text(folder):
    other_tasks = set(folder.rglob("*.keras"))
    corpus = toy_corpus()
    model = toy_model(corpus, embedding_dim=16, units=16)
    model.compile(feed=feeding.Sample(0.7))
    model.fit(model.make_dataset(corpus), epochs=40, callbacks=[ss_keras.ScheduledSampling()])
    model.save(folder / "model.keras")
    ss_keras.publish(model, folder / "export")

    deep = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    others = {
        "paddle": toy_model(corpus, preset="paddle"),
        "deep": toy_model(corpus, cell_type="lstm", attention="dot", **deep),
        "own": own_model(),
    }
    for name, other in others.items():
        randomize(other).save(folder / f"{name}.keras")

    with tempfile.TemporaryDirectory() as data:
        length = ("--epochs", EPOCHS, "--sentence-steps", SENTENCE_STEPS)
        assert command(*TRAIN, *length, *toy_files(Path(data)), "--output", folder / "run") == 0
    compare(folder / "comparison")
    (folder / "comparison" / comparison.PAGE).unlink()
    # `run` stands for its run folders. A finished comparison reads only their names and metrics.
    for path in folder.glob("comparison/runs/*/*"):
        if path.name not in (run_folder.MANIFEST, run_folder.METRICS):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for number, events in enumerate(sorted(folder.rglob("events.out.tfevents.*"))):
        events.rename(events.with_name(f"events.out.tfevents.{number}"))  # It named the host.

    files = sorted(set(folder.rglob("*.keras")) - other_tasks)
    expected = {
        "versions": VERSIONS,
        "translations": model.translate(LINES),
        "presets": {name: preset._asdict() for name, preset in presets.PRESETS.items()},
        "objects": list(map(keras.saving.serialize_keras_object, small_objects())),
        "steps": int(model.optimizer.iterations),
        "logits": {
            str(path.relative_to(folder)): logits(keras.saving.load_model(path)) for path in files
        },
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main(folder, *tasks):
    folder.mkdir(parents=True, exist_ok=bool(tasks))
    if not tasks or "text" in tasks:
        store_text(folder)
    for path in sorted(STORED.parent.glob("*/store_*.py")):
        if not tasks or path.parent.name in tasks:
            task = runpy.run_path(str(path))
            (folder / task["FOLDER"]).mkdir()
            task["main"](folder / task["FOLDER"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
