import itertools
import os
import re
import resource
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
from toy import toy_model

from ss_keras import InputError
from ss_keras.serving import publishing, saved_model, verification
from ss_keras.serving.publishing import publish, resolve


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
def quick(corpus, exported, monkeypatch):
    """A model whose export is a copy, and is not verified: for the tests of placing it."""
    monkeypatch.setattr(saved_model, "_write_files", lambda path, *_: put(path, contents(exported)))
    monkeypatch.setattr(verification, "check", lambda path: None)
    return toy_model(corpus)


@pytest.mark.slow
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
from ss_keras.serving.publishing import publish

# This is first used after the graph is written, and before the warm-up file and the manifest.
tf.io.TFRecordWriter = lambda path: os.kill(os.getpid(), signal.SIGKILL)
publish(toy_model(toy_corpus(), beam_size=1), sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_publish_leaves_the_base_servable(base, exported, quick, monkeypatch):
    command = [sys.executable, "-c", KILLED_PART_WAY, base]
    killed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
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


@pytest.mark.slow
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


@pytest.mark.parametrize("first_is_done", [False, True])
def test_two_publishes_to_a_store_that_want_one_number_both_get_one(
    quick, exported, tmp_path, monkeypatch, first_is_done
):
    """Both list the store before either writes. Like a real one, it overwrites in silence."""
    base, published = f"ram://{tmp_path.name}", []
    rename, makedirs = tf.io.gfile.rename, tf.io.gfile.makedirs
    both_have_chosen, turn, waited = threading.Barrier(2), threading.Lock(), threading.local()

    def make_together(path):
        if re.match(rf"{base}/(.*\.)?1(/|$)", path) and not vars(waited):
            waited.once = both_have_chosen.wait(60)
            if first_is_done:
                turn.acquire()
        makedirs(path)

    def run(_):
        try:
            published.append(publish(quick, base))
        finally:
            if first_is_done:
                turn.release()

    monkeypatch.setattr(tf.io.gfile, "makedirs", make_together)
    monkeypatch.setattr(tf.io.gfile, "rename", lambda old, new, _=0: rename(old, new, True))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    assert len(set(published)) == 2
    assert [contents(version) for version in published] == [contents(exported)] * 2
    assert not [name for name in tf.io.gfile.listdir(base) if name.startswith(".")]


def test_mistakes_are_refused_before_anything_is_written(quick, base, exported):
    file = base / "1" / saved_model.GRAPH
    for model, path, settings, message in (
        (quick, base / "1", {}, "one version of an export"),
        (quick, file, {}, "is a file"),
        (quick, file / "below", {}, "is a file"),
        (quick, "", {}, "must be a folder's name"),
        (quick, "nosuchscheme://models", {}, "no file system"),
        (quick, base / "new", {"beam_size": 0}, "beam_size"),
        ("model.keras", base / "new", {}, "such as a Seq2Seq. Received: str"),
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


def test_a_base_that_a_server_would_take_for_a_version_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match="one version"):
        publishing.publish(trained, tmp_path / "2")
    assert not list(tmp_path.iterdir())
