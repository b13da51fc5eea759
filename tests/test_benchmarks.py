"""What the benchmarks rest on: their baseline, and the route to a GPU through jaxlib."""

import json
import subprocess
import sys

import gpu
import numpy as np
import pytest
import stablehlo
import study
import study_report
import tensorflow as tf
from teacher_forcing import TeacherForced
from toy import randomize

from ss_keras.architecture import Architecture
from ss_keras.trainer import Trainer


@pytest.mark.parametrize("preset", ["default", "paddle"])
def test_the_teacher_forced_baseline_has_our_loss_and_gradients(preset):
    ids = tf.constant([[5, 9, 7, 2], [8, 2, 0, 0]])
    x = {"source": ids, "decoder_input": tf.roll(ids, 1, 1), "flags": 0 * ids}
    results = []
    for kind in (Trainer, TeacherForced):
        architecture = Architecture.create(preset, embedding_dim=5, units=6, dropout=0.2)
        model = randomize(kind((11, 11), architecture, seed=0))
        model.compile(jit_compile=False)
        weights, key = tf.cast(ids > 0, tf.float32), tf.constant(1, tf.uint32)
        results.append(tf.nest.flatten(model._gradients(x, ids, weights, key, 1.0)))
    for ours, baseline in zip(*results, strict=True):
        np.testing.assert_allclose(baseline, ours, atol=2e-5, rtol=1e-4)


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


def study_line(task, seed, recipe, value):
    scores = {study.TASKS[task].settings["monitor"]: value}
    columns = [f"{split} {search}" for split in ("valid", "test") for search in ("greedy", "beam")]
    slowness = 7 if (recipe, seed) == ("steady", 2) else 2**seed
    seconds = (100 if recipe == study.BASELINE else 110) * slowness
    line = {"task": task, "seed": seed, "recipe": recipe, "seconds": seconds, "processor": slowness}
    return json.dumps({**line, "scores": dict.fromkeys(columns, scores)}) + "\n"


def test_the_study_report_pairs_the_seeds_and_marks_only_steady_gains(tmp_path, capsys):
    values = {
        ("multi30k", study.BASELINE): [10, 40, 41, 42],
        ("multi30k", "steady"): [11, 41, 42.1, 42.9],
        ("multi30k", "lucky"): [12, 43, 41, 42],
        ("multi30k", study.CONTROL): [10, 41.5, 42.6],
        ("cmudict", study.BASELINE): [9, 5, 5, 5],
        ("cmudict", "steady"): [9, 4.5, 4.5, 4.5],
    }
    results, plot = tmp_path / "study.jsonl", tmp_path / "study.svg"
    results.write_text(
        "".join(
            study_line(task, seed, recipe, value)
            for (task, recipe), by_seed in values.items()
            for seed, value in enumerate(by_seed)
        )
    )
    study_report.main(["--results", str(results), "--plot", str(plot)])
    screen, multi30k, _, gains = capsys.readouterr().out.split("\n\n")
    assert "| lucky | 12.00 / 12.00 |  |  |" in screen
    assert f"| teacher forcing | 3 | 1.00 |{' 41.00 ± 1.00 |' * 4}" in multi30k
    assert f"| steady | 3 | 1.10 |{' 42.00 ± 0.95 |' * 4}" in multi30k
    steady = "**+1.00** / **+1.00** | **+10.00%** / **+10.00%**"
    assert f"| steady | teacher forcing | {steady} |" in gains
    assert "| lucky | teacher forcing | +1.00 / +1.00 |  |" in gains
    assert "| steady | random token | **-0.50** / **-0.50** |  |" in gains
    assert "Fewer symbol errors" in plot.read_text()
