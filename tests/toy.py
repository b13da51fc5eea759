"""A task that a tiny model learns in seconds: German number words to English ones."""

import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ss_keras
from ss_keras.cli import app
from ss_keras.text.loading import load_model

WORDS = {
    "eins": "one",
    "zwei": "two",
    "drei": "three",
    "vier": "four",
    "fünf": "five",
    "sechs": "six",
    "sieben": "seven",
    "acht": "eight",
}


def toy_pairs(count=400, seed=0):
    rng = random.Random(seed)
    sentences = [rng.choices(list(WORDS), k=rng.randint(1, 5)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def toy_corpus(count=400, seed=0):
    return ss_keras.Corpus.from_lists(*zip(*toy_pairs(count, seed), strict=True))


def toy_model(corpus, **options):
    small = {"embedding_dim": 8, "units": 8, "dropout": 0.0, "max_length": 24}
    symbols = {"source_vocabulary": "symbols", "target_vocabulary": "symbols"}
    return ss_keras.Seq2Seq.from_corpus(corpus, **{**small, **symbols, **options})


def randomize(layer, seed=0, scale=0.5):
    """Fresh weights have zero biases, which hide faults of masking."""
    rng = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(0, scale, weight.shape))
    return layer


TINY = (
    *("--embedding-dim", "8", "--units", "8", "--max-length", "24", "--batch-size", "8"),
    *("--source-vocabulary", "symbols", "--target-vocabulary", "symbols", "--no-xla"),
)


def toy_files(folder):
    """The data options of a run with five batches in an epoch."""
    for name, pairs in (("train", toy_pairs(40)), ("valid", toy_pairs(8, seed=1))):
        (folder / f"{name}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in pairs), "utf-8")
    return "--pairs", str(folder / "train.tsv"), "--valid-pairs", str(folder / "valid.tsv")


def command(*arguments):
    """Runs `ss-keras` in this process, and returns its exit code."""
    with pytest.raises(SystemExit) as stop:
        app.main(list(map(str, arguments)))
    return stop.value.code


def run_on_two_devices(function):
    """Calls a function of a test module in a process of its own, which has two CPU devices."""
    program = (
        "import runpy, tensorflow as tf; cpu = tf.config.list_physical_devices('CPU')[0];"
        "two = [tf.config.LogicalDeviceConfiguration()] * 2;"
        "tf.config.set_logical_device_configuration(cpu, two);"
        f"runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}]()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(first, second):
    """Takes models, or the paths of `.keras` files."""
    models = (load_model(m) if isinstance(m, Path) else m for m in (first, second))
    for a, b in zip(*(model.trainable_weights for model in models), strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-5, rtol=0, err_msg=a.path)
