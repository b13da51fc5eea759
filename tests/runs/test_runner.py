"""`ss-keras train`, from the first start to the last resume."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from toy import TINY, assert_same_weights, command, metrics, toy_files, toy_model

import ss_keras
from ss_keras.ops.files import locking
from ss_keras.runs import run_folder
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.settings import Settings
from ss_keras.text.loading import load_model
from ss_keras.tokens.optimizers import FINE_TUNING
from ss_keras.tokens.scoring import MONITORS

pytestmark = pytest.mark.slow

RECIPE = ("--epochs", "3", "--schedule", "linear", "--floor", "0.3", "--seed", "4")
PHASE = ("--sentence-steps", "6")
LAST = "last-phase-after-15/checkpoint.keras"
# The command, in a process that sends itself SIGKILL after a given step of either phase.
KILLED = """
import os, signal, sys
from ss_keras.cli import app
from ss_keras.runs import progress_bar

def kill(self, batch, logs=None):
    if self.model.sampling_flags.counts.batches == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

progress_bar.ProgressBar.on_train_batch_end = kill
app.main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return ("train", *toy_files(tmp_path_factory.mktemp("data")), *TINY)


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert command(*train, *RECIPE, *PHASE, "--output", run) == 0
    return run


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def test_a_run_that_is_killed_in_each_phase_ends_as_the_unbroken_one(
    train, unbroken, tmp_path, capsys
):
    arguments = [*train, *RECIPE, *PHASE, "--output", str(tmp_path), "--checkpoint-minutes", "0"]
    for step in ("8", "18"):
        done = subprocess.run([sys.executable, "-c", KILLED, step, *arguments], capture_output=True)
        assert done.returncode == -signal.SIGKILL, done.stderr.decode()
    assert b"Resuming from step 7" in done.stderr
    assert command(*arguments) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    for name in (LAST, "model.keras"):
        assert_same_weights(tmp_path / name, unbroken / name)
    for row, expected in zip(metrics(tmp_path), metrics(unbroken), strict=True):
        assert {**row, "seconds": 0} == pytest.approx({**expected, "seconds": 0})


def test_the_command_trains_what_python_does(train, unbroken):
    corpus = ss_keras.Corpus.from_table(train[2])
    model = toy_model(corpus, dropout=None, seed=4, epochs=3)
    model.compile(jit_compile=False)
    sampling = ss_keras.ScheduledSampling(ss_keras.schedules.Linear(floor=0.3))
    model.fit(model.make_dataset(corpus, batch_size=8), epochs=3, callbacks=[sampling], verbose=0)
    assert_same_weights(model, unbroken / "checkpoint.keras")


def test_the_folder_holds_the_best_model_the_metrics_and_tensorboard(unbroken):
    rows = metrics(unbroken)
    assert [row["step"] for row in rows] == [5, 10, 15, 20, 21]
    assert rows[0]["sampled_share"] < rows[2]["sampled_share"]
    assert 0 <= rows[-1]["sentence_score"] <= 1
    best = min(row["val_character_error_rate"] for row in rows)
    saved_at = load_model(unbroken / "model.keras").sampling_flags.counts.batches
    assert {row["step"]: row["val_character_error_rate"] for row in rows}[saved_at] == best
    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("val_bleu")] == [5, 10, 15, 20, 21]
    assert events.Tensors("teacher_forcing_probability")
    assert b"reference: " in events.Tensors("translations")[0].tensor_proto.string_val[0]


def test_more_epochs_extend_a_finished_run(train, copy):
    assert command(*train, *RECIPE, *PHASE, "--epochs", 4, "--output", copy) == 0
    assert [row["epoch"] for row in metrics(copy) if "epoch" in row] == [1, 2, 3, 4]
    assert [path.name for path in copy.glob("last-phase*")] == ["last-phase-after-20"]


@pytest.mark.parametrize(
    "change", [("--floor", "0.4"), ("--epochs", "2"), ("--units", "9"), ("--sentence-weight", "1")]
)
def test_another_setting_is_refused_by_name(train, copy, capsys, change):
    before = {path: path.read_bytes() for path in copy.rglob("*.*") if path.is_file()}
    assert command(*train, *RECIPE, *PHASE, *change, "--output", copy) == 2
    assert f"{change[0]} was" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in before}


def test_other_data_and_a_second_run_are_refused(train, copy, capsys):
    assert command(*train, *RECIPE, *PHASE, "--pairs", train[4], "--output", copy) == 2
    assert "the training data was 40 pairs" in capsys.readouterr().err
    with locking(copy / ".run.lock"):
        assert command(*train, *RECIPE, *PHASE, "--output", copy) == 2
    assert "Another run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", json.dumps({"format_version": 99}), "format version 99"),
        ("run.json", "{", "run.json is damaged"),
        ("checkpoint.keras", "", "checkpoint.keras is damaged"),
        ("checkpoint.keras", "", "To go on from its best model, pass --init-from"),
    ],
)
def test_a_newer_or_damaged_folder_says_so(train, copy, capsys, name, content, cause):
    (copy / name).write_text(content)
    assert command(*train, *RECIPE, *PHASE, "--output", copy) == 2
    assert cause in capsys.readouterr().err


def test_fine_tuning_keeps_its_start_and_resumes_without_it(train, unbroken, tmp_path, capsys):
    settings, run = tmp_path / "run.toml", tmp_path / "run"
    settings.write_text("validate-every = 2\nsteps = 9\nxla = false\n")
    parent = shutil.copy(unbroken / "model.keras", tmp_path / "parent.keras")
    few = tmp_path / "few.tsv"  # Three rows cannot show that a gain is more than luck.
    few.write_text("eins\tone\nzwei\ttwo\ndrei\tthree\n")
    tune = (*train[:4], few, "--init-from", parent, "--config", settings, "--output", run)
    assert command(*tune, "--steps", 4) == 0
    err = capsys.readouterr().err
    assert (
        "--batch-size 32 --monitor character_error_rate --schedule linear --floor 0.85 "
        "--decay-start 0.6 --precision float32, and the optimizer for fine-tuning"
    ) in err
    assert "Nothing beat the starting model significantly" in err
    parent.unlink()
    assert command(*tune, "--steps", 6, "--micro-batches", 2) == 0
    assert "Resuming from step 4" in capsys.readouterr().err
    assert [row["step"] for row in metrics(run)] == [0, 2, 4, 6]
    assert_same_weights(run / "model.keras", unbroken / "model.keras")
    kept = load_model(run / "model.keras")
    kept.compile(jit_compile=False)
    assert kept.optimizer.epsilon == FINE_TUNING["epsilon"]


def test_a_lost_best_model_is_written_again_or_named(train, tmp_path, monkeypatch, capsys):
    def scripted(*_):
        return types.SimpleNamespace(**dict.fromkeys([*MONITORS, "length_ratio"], next(errors)))

    errors, best = iter([5, 6, 7]), tmp_path / "model.keras"
    monkeypatch.setattr("ss_keras.tokens.translation_score.score", scripted)
    run = (*train, "--averaging", 0.5, "--patience", 1, "--output", tmp_path)
    assert command(*run, "--epochs", 1) == 0
    whole = shutil.copy(best, tmp_path / "whole.keras")
    best.write_bytes(best.read_bytes()[:999])
    assert command(*run, "--epochs", 1) == 0
    assert_same_weights(best, whole)

    best.unlink()
    capsys.readouterr()
    assert command(*run, "--epochs", 9) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "Stopped early" in err
    assert f"step 5, is missing or damaged. The run's latest model is {tmp_path}/checkpoint" in err


def test_a_full_disk_is_not_called_a_lack_of_memory(train, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "events; No space left on device")

    monkeypatch.setattr(tf.summary, "scalar", fail)
    assert command(*train, "--steps", 1, "--output", tmp_path) == 1
    assert f"{tmp_path}/tensorboard: No space left on device" in capsys.readouterr().err


def test_the_best_model_holds_the_averaged_weights(train, tmp_path, monkeypatch):
    steps = []
    monkeypatch.setattr(
        "ss_keras.runs.progress_bar.ProgressBar.on_train_batch_end",
        lambda bar, *_, **__: steps.append(bar.model.decoder.embeddings.numpy()),
    )
    assert command(*train, "--steps", 3, "--averaging", 0.5, "--output", tmp_path) == 0
    saved = load_model(tmp_path / "model.keras").decoder.embeddings.numpy()
    np.testing.assert_allclose(saved, np.average(steps, 0, [1, 1, 2]), atol=1e-6)
    assert not np.allclose(saved, steps[-1], atol=1e-4)


def test_a_run_that_diverges_fails_plainly(train, tmp_path, capsys):
    assert command(*train, "--learning-rate", 1e30, "--output", tmp_path) == 1
    assert "finite" in (err := capsys.readouterr().err) or "The loss is" in err
    weights = load_model(tmp_path / "checkpoint.keras").get_weights()
    assert all(np.isfinite(weight).all() for weight in weights)


def test_a_terminal_shows_the_bar(train, tmp_path, monkeypatch, capsys):
    for name, value in (("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "100")):
        monkeypatch.setenv(name, value)
    assert command(*train[:3], *TINY, "--steps", 20, "--output", tmp_path) == 0
    out, err = capsys.readouterr()
    assert out == f"{tmp_path}/model.keras\n"
    for words in ("to validate on", "on CPU in float32, XLA off", "loss", "ε", "tokens/s", "left"):
        assert words in err


def test_the_clock_leaves_time_for_sequence_level_training(train, tmp_path, monkeypatch, capsys):
    # Each reading of the clock takes ten minutes, so that real seconds do not count.
    monkeypatch.setattr("ss_keras.training.run.monotonic", itertools.count(0, 600).__next__)
    options = ("--minutes", 85, "--sentence-steps", 50, "--sentence-weight", 0)
    assert command(*train, *options, "--output", tmp_path) == 0
    *_, first, last = metrics(tmp_path)
    assert (first["step"], last["step"]) == (7, 9)
    assert "ran out after 2 of the 50 sequence-level steps" in capsys.readouterr().err


def test_a_typed_length_replaces_the_files(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.toml").write_text('epochs = 9\noutput = "~/run"\n')
    assert command(*train, "--config", tmp_path / "run.toml", "--steps", 1) == 0
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1]


def test_a_starting_model_cannot_be_added_to_a_run(train, unbroken, copy):
    data = [ss_keras.Corpus.from_table(path) for path in (train[2], train[4])]
    settings = Settings(init_from=unbroken)
    manifest = run_folder.describe(settings, Defaults(), *data)
    with pytest.raises(ss_keras.InputError, match="--init-from was not given"):
        run_folder.resumes(copy, settings, manifest)
