"""What the benchmarks rest on: their baseline, and the route to a GPU through jaxlib."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import forecasting
import gpu
import numpy as np
import pytest
import records
import stablehlo
import study_report
import study_text
import tensorflow as tf
from teacher_forcing import model_of_ids
from toy import randomize
from toy_series import toy_frame

import ss_keras
from ss_keras.text.architecture import Architecture
from ss_keras.training.step import Batch


@pytest.mark.parametrize("preset", ["default", "paddle"])
def test_the_teacher_forced_baseline_has_our_loss_and_gradients(preset):
    ids = tf.constant([[5, 9, 7, 2], [8, 2, 0, 0]])
    x = {"source": ids, "decoder_input": tf.roll(ids, 1, 1), "flags": 0 * ids}
    results = []
    for teacher_forced in (False, True):
        architecture = Architecture.create(preset, embedding_dim=5, units=6, dropout=0.2)
        model = randomize(model_of_ids((11, 11), architecture, teacher_forced))
        model.compile(jit_compile=False)
        weights, key = tf.cast(ids > 0, tf.float32), tf.constant(1, tf.uint32)
        results.append(tf.nest.flatten(model.step.gradients(Batch(x, ids, weights), key)))
    for ours, baseline in zip(*results, strict=True):
        np.testing.assert_allclose(baseline, ours, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_jaxlib_runs_our_step_without_tensorflow_and_notices_a_wrong_gradient(
    tmp_path, monkeypatch
):
    monkeypatch.delitem(gpu.FORMS, "teacher forcing")
    small = ["--presets", "default", "--width", "6", "--vocabulary-size", "20", "--length", "4"]
    gpu.main([*small, "--dump", str(tmp_path)])
    (path,) = tmp_path.iterdir()
    step = json.loads(path.read_text())
    assert "[DEFAULT, DEFAULT]" in step["text"]
    step["outputs"][-1] = [1.01 * value for value in step["outputs"][-1]]
    (tmp_path / "wrong.json").write_text(json.dumps(step))

    code = "import runpy, sys; sys.modules['tensorflow'] = None; runpy.run_path({!r}, None, {!r})"
    command = [sys.executable, "-c", code.format(stablehlo.__file__, "__main__"), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "| default, sampling, float32 |" in done.stdout
    assert done.returncode == 1
    assert done.stderr.endswith("on the CPU: wrong\n")


def test_what_the_scripts_beside_the_package_import_from_it_exists():
    root = Path(__file__).parents[1]
    imports = [
        ast.unparse(node)
        for folder in ("benchmarks", "examples", "export")
        for path in (root / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("ss_keras", "teacher_"))
    ]
    assert imports
    exec("\n".join(imports), {})


def test_the_study_report_pairs_the_repeats_and_marks_only_steady_changes(tmp_path):
    values = {
        ("multi30k", study_text.BASELINE): [40, 41, 42],
        ("multi30k", study_text.SAMPLING): [41, 42.1, 42.9, 99],  # The last has no baseline.
        ("multi30k", "word dropout"): [30, 30, 30],
        ("inflection-100", study_text.BASELINE): [90, 70],
        ("inflection-100", study_text.SAMPLING): [88, 60],
        ("tatoeba-3000", study_text.BASELINE): [30],
    }
    for (task, recipe), repeats in values.items():
        for repeat, value in enumerate(repeats):
            scores = {"test beam": {"bleu": value, "sequence_error_rate": value}}
            scores["test beam"]["repeated_words"] = value / 10
            line = {"task": task, "recipe": recipe, "repeat": repeat, "scores": scores}
            records.add(tmp_path / study_text.FILE_NAME, line)
    errors = {"teacher forcing": 0.5, "scheduled": 0.3, "free running": 0.4, "linear": 0.2}
    for method, error in errors.items():
        line = {"part": "test", "series": "ETTh1", "method": method}
        seed = None if method == "linear" else 0
        records.add(tmp_path / forecasting.FILE_NAME, {**line, "seed": seed, "error": error})
    short, _, translations, whole, _, _ = study_report.tables(tmp_path)
    assert whole.splitlines()[2:] == [
        "| ETTh1: MSE ↓ | 0.500 | 0.300 | 0.200, linear | -0.200 | 1 |",
        "| Word forms, 100 rows: right, % ↑ | 20.0±14.1 | 26.0±19.8 |  | +6.0±5.7 | 2 |",
    ]
    assert short.splitlines()[2:] == ["| German to English, all pairs | 41.0 | +1.0 |"]
    assert translations.splitlines()[2:] == [
        "| German to English, all pairs | teacher forcing | 41.0±1.0 |  | 4.1 | 3 |",
        "|  | sampling (default) | 42.0±1.0 | **+1.0±0.1** | 4.2 | 3 |",
        "|  | word dropout | 30.0±0.0 | **-11.0±1.0** | 3.0 | 3 |",
    ]
    study_report.plot_gains(tmp_path, tmp_path / "gain.svg")
    assert "German to English: word dropout" in (tmp_path / "gain.svg").read_text()


def test_the_manual_has_the_tables_of_the_recorded_runs():
    root = Path(__file__).parents[1]
    pages = ["README.md"] * 2 + ["docs/study.md"] * 4
    for page, table in zip(pages, study_report.tables(), strict=True):
        assert f"\n{table}\n\n" in (root / page).read_text("utf-8")


def test_the_forecasting_baselines_score_the_windows_that_a_forecaster_does():
    task = forecasting.Task(toy_frame()[["load"]], (70, 90, 120), 6, 4)
    model = ss_keras.Forecaster.from_series(task.part("train"), 6, 4)
    ours = ss_keras.diagnose(model, task.part("test"))
    found = forecasting.baselines(task, "test")
    assert ours["windows"] == 30 - 4 + 1
    assert found["last value"] == pytest.approx(ours["last_value"])
    assert found["linear"] < found["last value"] / 5
