"""What a release stored opens, whole, in every later one. store.py made the files."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from store import (
    EPOCHS,
    LINES,
    SENTENCE_STEPS,
    STORED,
    TRAIN,
    VERSIONS,
    compare,
    logits,
    stored_versions,
)
from toy import assert_same_weights, command, metrics, toy_files

from ss_keras.callbacks import checkpoint_file
from ss_keras.runs import runner
from ss_keras.text import presets
from ss_keras.text.loading import load_model
from ss_keras.training.learning_rate import RateCurve

NAMES = sorted(path.parent.name for path in STORED.glob("*/expected.json"))


def slow_except(name):
    """A test that traces whole graphs takes one release's files in the first tier."""
    names = [x if x == name else pytest.param(x, marks=pytest.mark.slow) for x in NAMES]
    return pytest.mark.parametrize("stored", names, indirect=True)


@pytest.fixture(params=NAMES)
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "stored")


def renamed(value):
    """With the keys that a later release gave other names."""
    return json.loads(json.dumps(value).replace("word_error_rate", "sequence_error_rate"))


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_todays_formats_have_their_files():
    assert VERSIONS in stored_versions(".")


def test_every_keras_file_gives_its_logits(stored, expected):
    other_tasks = [path.parent.name for path in stored.glob("*/expected.json")]
    files = {str(path.relative_to(stored)) for path in stored.rglob("*.keras")}
    files = {name for name in files if name.split("/")[0] not in other_tasks}
    assert files == expected["logits"].keys()
    for name, values in expected["logits"].items():
        opened = keras.saving.load_model(stored / name)
        np.testing.assert_allclose(logits(opened), values, atol=1e-4, err_msg=name)


def test_a_model_keeps_its_text_and_its_training_state(stored, expected):
    opened = keras.saving.load_model(stored / "model.keras")
    assert opened.translate(LINES) == expected["translations"]
    assert expected["translations"][0] == "one two"
    assert int(opened.optimizer.iterations) == expected["steps"]
    assert opened.sampling_flags.counts.batches == expected["steps"]
    assert float(opened.sampling_flags.teacher_forcing_probability) < 1
    assert opened.decoder.feed.temperature == 0.7


@slow_except(NAMES[-1])
def test_an_export_verifies_and_answers(stored, expected):
    assert command("verify", stored / "export") == 0
    serve = tf.saved_model.load(stored / "export/1").signatures["serving_default"]
    translations = serve(text=tf.constant(LINES))["translation"].numpy()
    assert [text.decode() for text in translations] == expected["translations"]


@pytest.fixture
def _other_presets(monkeypatch):
    """What is stored holds its own values, whatever has become of its preset."""
    other = presets.Preset({"units": 3}, "symbols", "symbols", 9, 3, 1.0, {"monitor": "chrf"})
    monkeypatch.setitem(presets.PRESETS, "default", other)


@pytest.mark.usefixtures("_other_presets")
@slow_except(NAMES[0])
def test_a_run_resumes_where_it_was(stored, tmp_path):
    run, data = stored / "run", toy_files(tmp_path)
    train, rows = (*TRAIN, *data, "--output", run, "--epochs", EPOCHS), renamed(metrics(run))
    best = shutil.copy(run / "model.keras", tmp_path / "best.keras")

    assert command(*train, "--sentence-steps", SENTENCE_STEPS) == 0
    assert metrics(run) == rows
    assert_same_weights(run / "model.keras", Path(best))

    assert command(*train, "--sentence-steps", SENTENCE_STEPS + 1) == 0
    assert metrics(run)[: len(rows)] == rows
    assert metrics(run)[-1]["step"] == rows[-1]["step"] + 1


def assert_holds(found, stored):
    """A release may add a key at any depth, and move a class to another module."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"module"}:
            assert_holds(found[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(found, stored, strict=True):
            assert_holds(*pair)
    else:
        assert found == pytest.approx(stored)


@pytest.mark.usefixtures("_other_presets")
def test_a_comparison_is_found_again_and_keeps_its_keys(stored, monkeypatch):
    monkeypatch.setattr(runner, "train", None)
    results = json.loads((stored / "comparison/comparison.json").read_text("utf-8"))
    found = compare(stored / "comparison")
    for table in results["tables"]:
        table["signatures"] = {}  # They name sacreBLEU's version.
    assert_holds(found, renamed(results) | {"format_version": VERSIONS["comparison"]})


def test_schedules_feeds_and_layers_open_from_their_configs(expected):
    for config in expected["objects"]:
        opened = keras.saving.deserialize_keras_object(config)
        assert_holds(keras.saving.serialize_keras_object(opened), config)


@pytest.mark.usefixtures("_other_presets")
def test_a_model_keeps_the_values_that_its_preset_had(stored, expected):
    for name in ("deep", "paddle"):
        found = load_model(stored / f"{name}.keras").architecture
        for key in ("learning_rate", "batch_tokens", "batch_size"):
            assert getattr(found, f"usual_{key}") == expected["presets"][found.preset][key]


def test_a_run_of_format_1_keeps_its_monitor_under_the_new_name(tmp_path):
    run = shutil.copytree(STORED / "1/run", tmp_path / "run")
    for path in (run / "run.json", *run.rglob("checkpoint.keras")):
        monitored_by_rows(path)
    train = (*TRAIN, *toy_files(tmp_path), "--output", run, "--epochs", EPOCHS)
    assert command(*train, "--sentence-steps", 2, "--monitor", "sequence_error_rate") == 0
    assert "word_error_rate" not in (run / "run.json").read_text() + str(metrics(run))


def test_a_checkpoint_of_format_1_has_a_state_for_the_rates_curve():
    """Without one, a rate that a callback had set would end the curve at the resume."""
    state = checkpoint_file.read_state(STORED / "1/run")
    assert state["callbacks"][f"{RateCurve.state_key}_0"]["own"] == {"is_left": False}


def monitored_by_rows(path):
    """Makes a copy into what `--monitor word_error_rate` left."""

    def change(content):
        return content.replace(b'"monitor": "bleu"', b'"monitor": "word_error_rate"').replace(
            b'"best": 0.0', b'"best": 100.0'
        )

    if path.suffix == ".json":
        path.write_bytes(change(path.read_bytes()))
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if name.endswith(".json") else content)
