import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog
from toy import toy_model

from ss_keras import InputError, publishing, saved_model, verification
from ss_keras.publishing import publish, resolve, verify
from ss_keras.tokenizer import valid_utf8
from ss_keras.translating import Translator

SIGNATURES = ("serving_default", "greedy", "n_best", "score", "align")


def contents(folder):
    gfile = tf.io.gfile
    paths = (f"{parent}/{name}" for parent, _, names in gfile.walk(folder) for name in names)
    return {
        path.removeprefix(f"{folder}/"): gfile.GFile(path, "rb").read()
        for path in filter(gfile.exists, paths)
    }


def put(folder, files):
    for name, content in files.items():
        tf.io.gfile.makedirs(os.path.dirname(f"{folder}/{name}"))
        with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
            file.write(content)


@pytest.fixture
def base(exported, tmp_path):
    """A folder that already holds version 1."""
    shutil.copytree(exported, tmp_path / "base" / "1")
    return tmp_path / "base"


@pytest.fixture
def quick(corpus, exported, monkeypatch):
    """A model whose export is a copy, and is not verified: for the tests of placing it."""
    monkeypatch.setattr(saved_model, "_write_files", lambda path, *_: put(path, contents(exported)))
    monkeypatch.setattr(verification, "check", lambda path: None)
    return toy_model(corpus)


def test_publish_adds_the_next_version_with_its_settings(trained, base, exported):
    path = publish(trained, base, beam_size=np.int64(2), length_penalty=0.5, max_length=9)
    assert path == resolve(base) == str(base / "2")
    assert sorted(os.listdir(base)) == ["1", "2"]
    assert contents(base / "1") == contents(exported)
    manifest = saved_model.read_manifest(path)
    assert manifest["format_version"] == 1
    assert manifest["libraries"]["tensorflow"] == tf.__version__
    assert manifest["decoding"] == {
        "beam_size": 2,
        "length_penalty": 0.5,
        "max_length": 9,
        "max_input_bytes": 8192,
    }


def test_numbers_start_at_one_and_are_never_used_twice(quick, tmp_path):
    base = tmp_path / "new" / "base"
    assert publish(quick, base) == str(base / "1")
    for name in ("9", "2024-notes", "١٢٣"):
        (base / name).mkdir()
    assert publish(quick, f"{base}/") == resolve(base) == str(base / "10")
    (base / "10").rename(base / "10.withdrawn")
    assert publish(quick, f"file://{base}") == str(base / "11")


def test_two_exports_that_want_one_number_both_get_one(quick, base, exported, monkeypatch):
    both_have_chosen, rename, tried = threading.Barrier(2), tf.io.gfile.rename, []

    def rename_together(source, target):
        if (name := os.path.basename(target)).isdigit():
            tried.append(name)
        if name == "2":
            both_have_chosen.wait(60)
        rename(source, target)

    monkeypatch.setattr(tf.io.gfile, "rename", rename_together)
    with ThreadPoolExecutor(2) as pool:
        paths = sorted(pool.map(publish, [quick] * 2, [base] * 2))
    assert tried == ["2", "2", "3"]
    assert paths == [str(base / "2"), str(base / "3")]
    assert [contents(version) for version in base.iterdir()] == [contents(exported)] * 3


KILLED_PART_WAY = """
import os, signal, sys
import tensorflow as tf
from toy import toy_corpus, toy_model
from ss_keras.publishing import publish

# This is first used after the graph is written, and before the warm-up file and the manifest.
tf.io.TFRecordWriter = lambda path: os.kill(os.getpid(), signal.SIGKILL)
publish(toy_model(toy_corpus(), beam_size=1), sys.argv[1])
"""


def test_a_killed_publish_leaves_the_base_servable(base, exported, quick, monkeypatch):
    command = [sys.executable, "-c", KILLED_PART_WAY, base]
    killed = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    (left,) = (child for child in base.iterdir() if child.name != "1")
    assert (left / saved_model.GRAPH).exists()
    assert not left.name.isdigit()
    assert contents(base / "1") == contents(exported)
    assert resolve(base) == str(base / "1")

    assert publish(quick, base) == str(base / "2")
    assert left.exists(), "it might belong to an export that is still running"
    in_two_days = time.time() + 48 * 3600
    monkeypatch.setattr(time, "time", lambda: in_two_days)
    publish(quick, base)
    assert sorted(os.listdir(base)) == ["1", "2", "3"]


def test_a_write_that_runs_out_of_room_leaves_nothing(corpus, base, exported):
    model, limits = toy_model(corpus, beam_size=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # the weights, not the graph
    try:
        with pytest.raises(OSError, match="File too large"):
            publish(model, base)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(base) == ["1"]
    assert contents(base / "1") == contents(exported)


def test_a_diverged_model_does_not_go_live(corpus, base, exported):
    model = toy_model(corpus, beam_size=1)
    model.decoder.output_bias.assign(np.full(model.decoder.output_bias.shape, np.nan))
    with pytest.raises(InputError, match=r"Nothing was published.*not finite"):
        publish(model, base)
    with pytest.raises(InputError, match="not finite"):
        model.export(base / "1")
    assert os.listdir(base) == ["1"]
    assert contents(base / "1") == contents(exported)


OLD = {
    saved_model.GRAPH: b"old graph",
    saved_model.MANIFEST: b"old manifest",
    "variables/variables.index": b"old index",
    "variables/variables.data-00001-of-00002": b"an old shard",
}
THEIRS = dict.fromkeys(("notes.txt", "variables/list.csv", "assets.extra/card.md"), b"keep")


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path):
    name = f"{tmp_path.parent.name}-{tmp_path.name}"
    return str(tmp_path / "model") if request.param == "disk" else f"ram://{name}/model"


@pytest.mark.parametrize("before", [{}, OLD, THEIRS, OLD | THEIRS])
def test_export_replaces_an_export_and_no_other_file(quick, exported, folder, before):
    put(folder, before)
    quick.export(folder)
    assert contents(folder) == contents(exported) | {k: before[k] for k in THEIRS if k in before}


def test_export_keeps_a_link_and_the_working_folder(quick, exported, tmp_path, monkeypatch):
    put(tmp_path / "real", OLD)
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    for path in (tmp_path / "link", "."):
        quick.export(path)
    assert (tmp_path / "link").is_symlink()
    assert contents(".") == contents(exported)


def test_an_export_that_fails_verification_leaves_the_old_one(quick, folder, monkeypatch):
    def refuse(path):
        assert contents(folder).items() >= OLD.items()
        raise verification.Fault("the signature greedy fails")

    put(folder, OLD)
    monkeypatch.setattr(verification, "check", refuse)
    with pytest.raises(InputError, match="greedy fails"):
        quick.export(folder)
    assert contents(folder) == OLD


def test_a_failure_at_any_move_leaves_the_old_export(quick, exported, folder, monkeypatch):
    rename = tf.io.gfile.rename

    def move(*arguments):
        if next(moves) in failing:
            raise tf.errors.UnavailableError(None, None, "the store is down")
        rename(*arguments)
        found = {name: x for name, x in contents(folder).items() if name[0] != "."}
        assert saved_model.GRAPH not in found or found == OLD | THEIRS, "a mixture could load"

    put(folder, OLD | THEIRS)
    monkeypatch.setattr(tf.io.gfile, "rename", move)
    for turn in range(len(OLD) + len(contents(exported))):
        moves, failing = itertools.count(), [turn]
        with pytest.raises(OSError, match="the store is down"):
            quick.export(folder)
        assert contents(folder) == OLD | THEIRS

    moves, failing = itertools.count(), range(len(OLD) + 1, 100)
    with pytest.raises(OSError, match="move the files under") as failure:
        quick.export(folder)
    assert contents(re.search(r"under (\S+) into", str(failure.value))[1]) == OLD


def test_an_object_store_gets_the_graph_last_and_no_failed_version(
    quick, exported, tmp_path, monkeypatch
):
    base, rename, moved = f"ram://{tmp_path.name}", tf.io.gfile.rename, []

    def move(source, target, overwrite):
        if target == f"{base}/2/{saved_model.GRAPH}":
            raise tf.errors.UnavailableError(None, None, "the store is down")
        rename(source, target, overwrite)
        moved.extend([target] * (".partial" not in target))

    monkeypatch.setattr(tf.io.gfile, "rename", move)
    assert publish(quick, base) == f"{base}/1"
    assert moved[-1] == f"{base}/1/{saved_model.GRAPH}"
    assert sorted(moved) == sorted(f"{base}/1/{name}" for name in contents(exported))
    with pytest.raises(OSError, match="the store is down"):
        publish(quick, base)
    assert tf.io.gfile.listdir(base) == ["1", "2.withdrawn"]


def test_the_next_publish_to_a_store_clears_a_killed_one(quick, exported, tmp_path):
    base, whole = f"ram://{tmp_path.name}", contents(exported)
    put(f"{base}/1", whole)
    put(f"{base}/2", {name: x for name, x in whole.items() if name != saved_model.GRAPH})
    put(f"{base}/3", THEIRS)
    assert publish(quick, base) == resolve(base) == f"{base}/4"
    assert tf.io.gfile.listdir(base) == ["1", "2.withdrawn", "3", "4"]
    assert [contents(f"{base}/{number}") for number in (1, 3, 4)] == [whole, THEIRS, whole]


@pytest.mark.parametrize("slow_at", ["variables/variables.index", saved_model.GRAPH])
def test_a_publish_to_a_store_that_is_overtaken_still_ends_whole(
    quick, exported, tmp_path, monkeypatch, slow_at
):
    base, rename, published = f"ram://{tmp_path.name}", tf.io.gfile.rename, []

    def move(source, target, overwrite):
        if target == f"{base}/1/{slow_at}":
            published.append(publish(quick, base))
        rename(source, target, overwrite)

    monkeypatch.setattr(tf.io.gfile, "rename", move)
    published.append(publish(quick, base))
    assert published == [f"{base}/2", f"{base}/3"]
    assert tf.io.gfile.listdir(base) == ["1.withdrawn", "2", "3"]
    assert [contents(version) for version in published] == [contents(exported)] * 2


def test_mistakes_are_refused_before_anything_is_written(quick, base, exported):
    file = base / "1" / saved_model.GRAPH
    for model, path, settings, message in (
        (quick, base / "1", {}, "one version of an export"),
        (quick, file, {}, "is a file"),
        (quick, file / "below", {}, "is a file"),
        (quick, "", {}, "must be a folder's name"),
        (quick, "nosuchscheme://models", {}, "no file system"),
        (quick, base / "new", {"beam_size": 0}, "beam_size"),
        ("model.keras", base / "new", {}, "must be an ss_keras.Seq2Seq"),
    ):
        with pytest.raises(InputError, match=message):
            publish(model, path, **settings)
    assert os.listdir(base) == ["1"]
    assert contents(base / "1") == contents(exported)


def test_resolve_picks_what_a_server_would(base):
    assert resolve(base) == resolve(base / "1") == str(base / "1")
    for path, message in ((base / "2", "does not exist"), (base.parent, "not an export")):
        with pytest.raises(InputError, match=message):
            resolve(path)
    (base / "2").mkdir()
    with pytest.raises(InputError, match=r"highest version, .*2, has no saved_model"):
        resolve(base)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (saved_model.GRAPH, halve, "saved_model.pb is damaged"),
        (saved_model.GRAPH, lambda path: path.write_bytes(b""), "saved_model.pb is damaged"),
        ("variables", shutil.rmtree, "weights are missing or damaged"),
        ("variables/variables.data-00000-of-00001", halve, "weights are missing or damaged"),
        (saved_model.WARM_UP, os.remove, "warmup_requests is missing or damaged"),
        (saved_model.WARM_UP, halve, "warmup_requests is missing or damaged"),
        (saved_model.WARM_UP, lambda path: path.write_bytes(b""), "has 0 requests"),
        (saved_model.MANIFEST, halve, "manifest.json is missing or unreadable"),
        (saved_model.MANIFEST, lambda path: path.write_text('{"format_version": 2}'), "Upgrade"),
    ],
)
def test_verify_names_a_damaged_file(base, name, damage, message):
    damage(base / "1" / name)
    with pytest.raises(InputError, match=message):
        verify(base)


def parts(value, place=()):
    """The keys that lead to each part of a manifest."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*place, key)
        yield from parts(inner, (*place, key))


def test_a_manifest_with_a_missing_or_ill_typed_part_is_refused(base):
    file = base / "1" / saved_model.MANIFEST
    text = (Path(__file__).parent / "stored/1/export/1" / saved_model.MANIFEST).read_text()
    changes = [(keys, x) for keys in parts(json.loads(text)) for x in (..., True, [], [1])]
    changes += [(("decoding", "beam_size"), x) for x in (0, 2.5, "5", None)]
    for (*outer, key), value in [*changes, (("decoding", "length_penalty"), float("nan"))]:
        manifest = json.loads(text)
        part = manifest[outer[0]] if outer else manifest
        part.pop(key)
        part.update({} if value is ... else {key: value})
        file.write_text(json.dumps(manifest))
        for use in (verify, lambda path: Translator(str(path), None, None)):
            with pytest.raises(InputError, match=f"is damaged.*{key.replace('_', '.')}"):
                use(base)


def test_an_export_with_weights_that_are_not_finite_is_refused(base):
    diverged = tf.train.Checkpoint(weights=[tf.Variable([1.0, np.inf])])
    diverged.write(str(base / "1" / "variables" / "variables"))
    for use in (verify, lambda path: Translator(str(path), None, None)):
        with pytest.raises(InputError, match="not finite"):
            use(base)


def on_gpu(x):
    with tf.device("/GPU:0"):
        return x + 1


def with_cudnn(x):
    steps = x[:, None, None]
    return tf.raw_ops.CudnnRNN(input=steps, input_h=steps, input_c=steps, params=x).output


def rewrite(version, score=tf.identity, spell=valid_utf8, names=SIGNATURES):
    """Swaps in a small graph, whose score is a function of each row's length."""

    def answer(text):
        lengths = tf.cast(tf.strings.length(text), tf.float32)
        return {"translation": spell(text), "score": score(lengths), "truncated": lengths > 9}

    function = tf.function(answer, [tf.TensorSpec([None], tf.string, "text")], autograph=False)
    options = tf.saved_model.SaveOptions(experimental_variable_policy="save_variable_devices")
    tf.saved_model.save(tf.Module(), str(version), dict.fromkeys(names, function), options)
    log = PredictionLog()
    log.predict_log.request.inputs["text"].CopyFrom(tf.make_tensor_proto(["eins"]))
    with tf.io.TFRecordWriter(str(version / saved_model.WARM_UP)) as writer:
        writer.write(log.SerializeToString())


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (tf.function(lambda x: x + 1, jit_compile=True, autograph=False), "needs XLA"),
        (lambda x: tf.numpy_function(np.sqrt, [x], tf.float32), "a Python function"),
        (with_cudnn, "a cuDNN op"),
        (on_gpu, "to the device .*GPU"),
        (lambda x: tf.gather([0.0], tf.cast(x, tf.int32)), "warm-up request for serving_default"),
        (lambda x: tf.cast(x, tf.bfloat16), "no float32 output score"),
        (tf.reduce_sum, "a row for each input"),
        (tf.math.log, "score is not finite"),
    ],
)
def test_verify_names_what_a_server_could_not_run(base, score, message):
    rewrite(base / "1", score)
    with pytest.raises(InputError, match=message):
        verify(base)


def test_verify_needs_valid_utf8(base):
    rewrite(base / "1", spell=tf.identity)
    with pytest.raises(InputError, match="serving_default fails: 'utf-8'"):
        verify(base)


def test_verify_needs_every_signature(base):
    rewrite(base / "1", names=["serving_default"])
    with pytest.raises(InputError, match="no signature greedy"):
        verify(base)


def test_a_base_that_a_server_would_take_for_a_version_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match="one version"):
        publishing.publish(trained, tmp_path / "2")
    assert not list(tmp_path.iterdir())
