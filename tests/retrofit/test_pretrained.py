"""`TwoPass` on KerasHub's language models, against their own `call` and `generate`."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_hub
from toy import command, randomize, toy_corpus, toy_pairs
from toy_server import served

import ss_keras
from ss_keras import Corpus, InputError, TwoPass

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.* cut at ", "ignore:.build.. was called")
KINDS = ["gpt2", pytest.param("bart", marks=slow), pytest.param("llama", marks=slow)]
SOURCES = [*(source for source, _ in toy_pairs(12, seed=1)), "zwei! 狗"]


def sampling(probability=0.5):
    return ss_keras.ScheduledSampling(ss_keras.schedules.Constant(probability))


@functools.cache
def tuned(kind):
    """It has learned much of the toy task. It is shared, so do not change it."""
    trainer = TwoPass(getattr(toy_hub, kind)())
    trainer.compile(keras.optimizers.Adam(0.01))
    batches = trainer.make_dataset(toy_corpus(), batch_size=20)
    trainer.fit(batches, epochs=20, callbacks=[sampling(0.9)], verbose=0)
    return trainer


def generated(model, sources):
    options = {} if "Bart" in type(model).__name__ else {"strip_prompt": True}
    return [text.strip() for text in model.generate(sources, **options)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_translation_is_what_generate_writes_whatever_the_other_rows(kind):
    trainer = tuned(kind)
    found = trainer.translate(SOURCES)
    assert len(set(found)) > 6
    assert found == generated(trainer.model, SOURCES)
    assert found[:4] == [trainer.translate([source])[0] for source in SOURCES[:4]]
    assert trainer.translate(["", " ", f" {SOURCES[0]}\n"]) == ["", "", found[0]]


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("bart", marks=slow)])
def test_the_loss_is_the_models_own_on_the_target_alone(kind):
    model, pairs = randomize(getattr(toy_hub, kind)()), [("eins! zwei", "!"), ("drei", "one two")]
    trainer, losses = TwoPass(model), []
    for source, target in pairs:
        text = {"encoder_text": [source], "decoder_text": [target]}
        x, y, is_token = model.preprocessor(text if kind == "bart" else [f"{source}\n{target}"])
        by_token = keras.losses.sparse_categorical_crossentropy(y, model(x), from_logits=True)
        prompt = 1 if kind == "bart" else len(model.preprocessor.tokenizer(source))
        losses += list(by_token[is_token][prompt:])
    trainer.compile(jit_compile=False)
    batches = trainer.make_dataset(Corpus.from_lists(*zip(*pairs, strict=True)))
    assert trainer.evaluate(batches, verbose=0) == pytest.approx(np.mean(losses), rel=1e-5)


def test_only_a_target_is_replaced(monkeypatch):
    trainer, seen = tuned("gpt2"), []
    x, _, weights = next(iter(trainer.make_dataset(toy_corpus(6), shuffle=False)))
    backbone, call = type(trainer.model.backbone), trainer.model.backbone.call
    monkeypatch.setattr(backbone, "call", lambda _, x, **__: seen.append(x["token_ids"]) or call(x))
    monkeypatch.setattr(trainer, "feed", ss_keras.feeding.RandomToken())
    flags = trainer.with_flags({**x, "flags": tf.ones_like(weights)}, False)
    trainer.outputs_for(trainer.mixed_inputs(flags, tf.constant(1, tf.uint32)), False)
    is_changed = seen[0] != seen[-1]
    assert np.any(is_changed)
    assert not np.any(is_changed & (x["source"] >= 0))


def test_long_pairs_are_skipped_and_long_sources_are_flagged(caplog):
    trainer, words = tuned("gpt2"), lambda count: " ".join(["eins"] * count)
    # With the start token, the line break and the end token, 29 words fill the 32 positions.
    corpus = Corpus.from_lists([words(20), words(20), "a" * 400], [words(9), words(10), "one"])
    ((_, _, weights),) = trainer.make_dataset(corpus)
    assert weights.numpy().sum(1).tolist() == [11]
    assert "Skipped 2 of 3 pairs" in caplog.text
    with pytest.raises(InputError, match="Every pair has more tokens"):
        trainer.make_dataset(Corpus.from_lists([words(40)], ["one"]))
    with pytest.warns(UserWarning, match=r"2 lines \(2, 3\) were cut"):
        trainer.translate(["eins", words(40), "eins " + "a" * 400])


def test_an_empty_translation_of_a_source_is_flagged():
    trainer = TwoPass(toy_hub.gpt2())
    backbone, end = trainer.model.backbone, trainer.model.preprocessor.tokenizer.end_token_id
    table = backbone.token_embedding.embeddings
    table.assign(tf.one_hot(end, table.shape[0])[:, None] * tf.ones(table.shape))
    backbone.layer_norm.beta.assign(tf.ones(table.shape[1]))  # It ends every text at once.
    with pytest.warns(UserWarning, match="Line 2 .* seems incomplete"):
        assert trainer.translate(["", "eins"]) == ["", ""]


def test_what_cannot_take_text_is_told_so_and_a_key_still_means_ids():
    model = toy_hub.gpt2()
    assert type(TwoPass(model, key="token_ids")) is TwoPass
    with pytest.raises(InputError, match="make_dataset"):
        tuned("gpt2").fit(toy_corpus(4))
    model.preprocessor = None
    with pytest.raises(InputError, match="needs its `preprocessor`"):
        TwoPass(model)


@slow
@pytest.mark.parametrize(("kind", "beam_size"), [("gpt2", 1), ("bart", 3), ("llama", 3)])
def test_a_published_version_answers_as_python_does(kind, beam_size, tmp_path, capsys):
    trainer = tuned(kind)
    trainer.model.preprocessor.tokenizer("confidential")
    path = ss_keras.publish(trainer, tmp_path, beam_size=beam_size, batch_requests=kind == "gpt2")
    files = (file for file in Path(path).rglob("*") if file.is_file())
    assert not any(b"c o n f i" in file.read_bytes() for file in files)
    call = served(path)
    rows = [*(source.encode() for source in SOURCES), b"", b"\xff", b"eins " * 9000]
    reply = call(text=np.array(rows, object))
    assert [x.decode() for x in reply["translation"]] == trainer.translate(
        rows, beam_size=beam_size
    )
    assert reply["truncated"][[0, -3, -1]].tolist() == [False, False, True]
    assert call(text=rows[:1])["score"] == pytest.approx(reply["score"][:1], abs=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="flat list of strings"):
        call(text=[[b"eins"]])
    assert command("verify", tmp_path) == 0
    assert json.loads(capsys.readouterr().out)["kind"] == "pretrained"
    (lines := tmp_path / "lines.txt").write_text("\n".join(SOURCES))
    assert command("translate", tmp_path, lines) == 0
    printed = capsys.readouterr().out.splitlines()
    assert printed == [x.decode().replace("\n", " ") for x in reply["translation"][:-3]]
    assert command("translate", tmp_path, lines, "--n-best", 1) == 2
    assert "one translation of each line" in capsys.readouterr().err


@slow
def test_a_tokenizer_that_a_server_cannot_run_is_refused(tmp_path, monkeypatch):
    model = toy_hub.llama()
    tokenize = model.preprocessor.tokenizer.tokenize

    def in_python(_, text):
        return tokenize(tf.ensure_shape(tf.py_function(tf.identity, [text], tf.string), [None]))

    monkeypatch.setattr(type(model.preprocessor.tokenizer), "tokenize", in_python)
    with pytest.raises(InputError, match=r"Nothing was published.*EagerPyFunc"):
        ss_keras.publish(TwoPass(model), tmp_path)


@slow
@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_the_diagnosis_runs_free_as_a_search_does(kind):
    trainer = tuned(kind)
    own = Corpus.from_lists(SOURCES[:12], trainer.translate(SOURCES[:12]))
    found = ss_keras.diagnose(trainer, own)
    assert [found[x] for x in ("pairs", "teacher_forced", "free_running")] == [12, 100, 100]
    found = ss_keras.diagnose(trainer, toy_corpus(60, seed=2))
    assert found["by_position"][0]["teacher_forced"] == found["by_position"][0]["free_running"]
    if kind == "gpt2":  # BART hardly errs, whichever way it is fed.
        assert found["teacher_forced"] != found["free_running"]


@slow
def test_a_run_with_lora_is_scored_resumed_and_opened(tmp_path):
    def make():
        model = randomize(toy_hub.gpt2(dropout=0.1, dtype="mixed_bfloat16"), scale=0.2)
        model.backbone.enable_lora(2)
        trainer = TwoPass(model)
        trainer.compile(jit_compile=False)
        return trainer

    def fit(trainer, folder, *callbacks):
        callbacks = [sampling(), ss_keras.Checkpoint(tmp_path / folder), *callbacks]
        return trainer.fit(trainer.make_dataset(toy_corpus(32)), callbacks=callbacks, verbose=0)

    def crash(epoch, logs):
        if epoch == 1:
            raise MemoryError

    unbroken, resumed = make(), make()
    before = [weight.numpy() for weight in unbroken.model.weights]
    score = ss_keras.TranslationScore(toy_corpus(4, seed=1), best_path=tmp_path / "best.keras")
    assert len(fit(unbroken, "a", score).history["val_chrf"]) == 3
    for weight, first in zip(unbroken.model.weights, before, strict=True):
        assert np.array_equal(weight, first) != weight.trainable
    with pytest.raises(MemoryError):
        fit(make(), "b", keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    fit(resumed, "b")
    opened = keras.saving.load_model(tmp_path / "b" / "checkpoint.keras")
    for other in (resumed, opened):
        np.testing.assert_equal(other.get_weights(), unbroken.get_weights())
    assert opened.optimizer.iterations == 6
    assert opened.identity().keys() == unbroken.identity().keys()
    assert opened.identity()["model"] == unbroken.identity()["model"]
    assert opened.translate(SOURCES) == unbroken.translate(SOURCES)
