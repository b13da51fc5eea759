import re

import keras
import pytest
import tensorflow as tf
from toy import assert_same_weights
from toy_sentences import PAIRS, corpus_of

import ss_keras
from ss_keras.callbacks import checkpoint_file
from ss_keras.text.migrations import EARLIER_OPTIONS
from ss_keras.text.text_rules import TextRules
from ss_keras.text.words import MARKER

TINY = {"units": 8, "embedding_dim": 8}
VERBS = ["walk", "jump", "talk", "play", "look", "help", "paint", "climb", "watch", "work"]


def pairs_of(model, dataset):
    tokenizers = model.source_tokenizer, model.target_tokenizer
    batches = (
        map(ss_keras.Tokenizer.detokenize, tokenizers, (x["source"], y)) for x, y, _ in dataset
    )
    rows = (zip(*(side.numpy() for side in batch), strict=True) for batch in batches)
    return [(a.decode(), b.decode()) for batch in rows for a, b in batch if a]


@pytest.fixture(scope="module")
def sentences():
    """One long pair leaves the others room for made-up spans."""
    long = tuple(" ".join(side).replace(".", ",") for side in zip(*PAIRS[:2], strict=True))
    return corpus_of(PAIRS * 4 + [long])


@pytest.fixture(scope="module")
def untrained(sentences):
    return ss_keras.Seq2Seq.from_corpus(sentences, **TINY)


def test_made_up_spans_stand_on_both_sides_and_follow_from_the_seed(untrained, sentences):
    pairs = pairs_of(untrained, untrained.make_dataset(sentences))
    assert pairs == pairs_of(untrained, untrained.make_dataset(sentences))
    markers = [[sorted(re.findall(MARKER, side)) for side in pair] for pair in pairs]
    assert all(source == target for source, target in markers)
    assert len({x for source, _ in markers for x in source}) > 12
    assert any(re.search(f"in the {MARKER}\\.$", target) for _, target in pairs)
    assert set(pairs_of(untrained, untrained.make_dataset(sentences, shuffle=False))) == {
        *sentences
    }


def test_evaluation_sees_only_the_real_pairs(untrained, sentences):
    untrained.compile(jit_compile=False)
    datasets = (untrained.make_dataset(sentences, shuffle=x, batch_size=200) for x in (True, False))
    shuffled, plain = (untrained.evaluate(dataset, verbose=0) for dataset in datasets)
    assert shuffled == pytest.approx(plain)


def test_made_up_stems_keep_the_endings():
    corpus = corpus_of([(f"{x} PAST", f"{x}ed") for x in VERBS] * 3)
    model = ss_keras.Seq2Seq.from_corpus(
        corpus, source_vocabulary="characters", target_vocabulary="characters", **TINY
    )
    pairs = pairs_of(model, model.make_dataset(corpus))
    assert all(source.replace(" PAST", "ed") == target for source, target in pairs)
    assert len(set(pairs) - set(corpus)) > 10


def test_phonemes_and_labels_get_no_made_up_pairs():
    for pairs in ([(x, " ".join(x.upper())) for x in VERBS], [(a, "good") for a, _ in PAIRS]):
        model = ss_keras.Seq2Seq.from_corpus(corpus := corpus_of(pairs), **TINY)
        assert sorted(pairs_of(model, model.make_dataset(corpus))) == sorted(pairs)


def test_coverage_is_for_text_and_takes_several_samples_of_a_source(sentences):
    symbols = ss_keras.Seq2Seq.from_corpus(sentences, target_vocabulary="symbols", **TINY)
    model = ss_keras.Seq2Seq.from_corpus(sentences, **TINY)
    assert (model.architecture.coverage, symbols.architecture.coverage) == (True, False)
    model.compile(loss=ss_keras.SentenceLoss(), jit_compile=False)
    model.fit(model.make_dataset(sentences).take(1), epochs=1, verbose=0)
    assert model.is_trained


def test_the_rules_are_saved_and_an_earlier_model_has_none(untrained, sentences):
    config = untrained.get_config()
    assert ss_keras.Seq2Seq.from_config(config).text_rules == untrained.text_rules != TextRules()
    del config["text_rules"]
    assert ss_keras.Seq2Seq.from_config(config | {"format_version": 2}).text_rules == TextRules()
    assert ss_keras.Seq2Seq.from_corpus(sentences, text_rules=False).text_rules == TextRules()


def fit(corpus, folder, *callbacks, **options):
    model = ss_keras.Seq2Seq.from_corpus(corpus, **TINY, **options)
    model.compile(jit_compile=False)
    callbacks = [*callbacks, ss_keras.Checkpoint(folder, every_minutes=0)]
    model.fit(model.make_dataset(corpus, batch_size=50), epochs=1, callbacks=callbacks, verbose=0)
    return model


@pytest.mark.slow
def test_a_resumed_run_gets_the_same_made_up_pairs(sentences, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                raise ConnectionError

    with pytest.raises(ConnectionError):
        fit(sentences, tmp_path / "broken", Crash())
    assert_same_weights(fit(sentences, tmp_path / "broken"), fit(sentences, tmp_path / "whole"))


@pytest.mark.slow
def test_an_earlier_checkpoint_resumes_only_with_the_model_that_it_had(sentences, tmp_path):
    earlier = fit(sentences, tmp_path, **EARLIER_OPTIONS)
    checkpoint_file.forget(tmp_path, EARLIER_OPTIONS)
    with pytest.raises(ss_keras.InputError, match=r"coverage was False.*text_rules was False"):
        fit(sentences, tmp_path)
    assert_same_weights(fit(sentences, tmp_path, **EARLIER_OPTIONS), earlier)


def test_a_row_with_no_word_is_its_own_translation(untrained):
    rows = ["...", "1234", "😀 https://example.org", ""]
    found = untrained.translate_with_scores([*rows, "Ein Hund liest 876."], beam_size=1)
    assert [(x["translation"], x["truncated"]) for x in found[:-1]] == [(x, False) for x in rows]
    assert found[-1]["truncated"]  # An untrained model loses the number.


def test_a_translation_of_half_its_usual_length_is_short(untrained):
    source, target = (tf.constant([f"{a} {b}"]) for a, b in zip(*PAIRS[:2], strict=True))
    is_short = untrained.text_rules.length_check.is_short
    assert is_short(source, [PAIRS[0][1]]).numpy().all()
    assert not is_short(source, target).numpy().any()


@pytest.mark.slow
def test_a_trained_model_and_its_export_copy_what_the_corpus_never_had(sentences, tmp_path):
    model = ss_keras.Seq2Seq.from_corpus(sentences, units=64, embedding_dim=32, dropout=0.0)
    model.compile(jit_compile=False)
    model.fit(model.make_dataset(sentences, batch_size=32), epochs=150, verbose=0)
    wanted = {
        "Ein Mann kocht im Prater.": "A man cooks in the Prater.",
        "Ein Hund liest im {place}.": "A dog reads in the {place}.",
        "EINE FRAU SINGT IM 876.": "A woman sings in the 876.",
        "Ein Mann kocht im Haus\nDas Kind singt im Park.😀 Ein Hund rennt im Park.": None,
    }
    rows = list(wanted)
    found = model.translate(rows)
    assert found[:3] == list(wanted.values())[:3]
    assert re.search("man cooks.*child sings.*dog runs", found[3])
    assert [x["translations"][0] for x in model.n_best(rows)] == found
    assert [x["translation"] for x in model.align(rows)] == found
    right, wrong = model.score_pairs(rows[:1] * 2, [found[0], "A man cooks in the Anna."])
    assert right["score"] > -0.5 > wrong["score"]
    model.export(tmp_path / "export")
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    assert [x.decode() for x in serve(text=tf.constant(rows))["translation"].numpy()] == found
