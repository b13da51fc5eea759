"""`Seq2Seq` does what a Keras user expects of a model."""

import json
import zipfile

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from toy import randomize, toy_corpus, toy_model, toy_pairs

import ss_keras
from ss_keras import InputError
from ss_keras.text.loading import load_model

SOURCES, TARGETS = map(list, zip(*toy_pairs(30, seed=1), strict=True))


def test_it_learns_the_task(trained):
    assert trained.translate(SOURCES) == TARGETS
    assert trained.predict(SOURCES).tolist() == TARGETS


def test_the_loss_is_per_token_and_uses_no_flags(corpus):
    model = randomize(toy_model(corpus, label_smoothing=0.0))
    model.compile(metrics=["sparse_categorical_accuracy"])
    model.sampling_flags.teacher_forcing_probability.assign(0.0)
    dataset = model.make_dataset(toy_corpus(11), batch_size=4, shuffle=False)
    y, weights = (np.concatenate([batch[part] for batch in dataset]) for part in (1, 2))
    logits = np.concatenate([model(x) for x, _, _ in dataset])
    losses = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True).numpy()
    found = model.evaluate(dataset, verbose=0, return_dict=True)
    assert found["loss"] == pytest.approx(losses[weights > 0].mean(), rel=1e-5)
    assert found["sparse_categorical_accuracy"] == pytest.approx(
        (logits.argmax(-1) == y)[weights > 0].mean()
    )


def test_a_keras_round_trip_changes_nothing(trained, tmp_path):
    trained.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_config() == trained.get_config()
    assert loaded.jit_compile
    pairs = zip(
        loaded.weights + loaded.optimizer.variables,
        trained.weights + trained.optimizer.variables,
        strict=True,
    )
    for after, before in pairs:
        np.testing.assert_array_equal(after.numpy(), before.numpy())
    assert loaded.translate(SOURCES) == TARGETS


def test_summary_counts_the_weights(trained):
    lines = []
    trained.summary(print_fn=lines.append)
    assert (
        f"Trainable params: {sum(w.numpy().size for w in trained.trainable_weights):,}" in lines[0]
    )


@pytest.mark.grappler
def test_stock_callbacks_optimizers_and_losses_work(corpus, tmp_path, caplog):
    model, valid = toy_model(corpus), toy_corpus(10, seed=1)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("rmsprop", loss, jit_compile=False, steps_per_execution=4)
    history = model.fit(
        model.make_dataset(toy_corpus(40), batch_size=4),
        validation_data=model.make_dataset(valid),
        epochs=5,
        verbose=2,
        callbacks=[
            # Listed before the score that it reads. Nothing can gain 1,000.
            keras.callbacks.EarlyStopping("val_chrf", mode="max", min_delta=1000, patience=1),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
            ss_keras.TranslationScore(valid),
        ],
    ).history
    assert "Training on CPU in float32, XLA off." in caplog.text
    assert model.optimizer.iterations.numpy() == 20
    assert history["val_loss"][1] < history["val_loss"][0]
    assert "val_bleu" in (tmp_path / "log.csv").read_text()


@pytest.mark.slow
def test_the_paddle_preset_trains_and_its_loss_falls(corpus):
    model = toy_model(corpus, preset="paddle", embedding_dim=32, units=32)
    model.compile(jit_compile=False)
    callback = ss_keras.ScheduledSampling(ss_keras.schedules.from_paddle("linear", 0.75, 1000))
    history = model.fit(
        model.make_dataset(corpus), epochs=3, callbacks=[callback], verbose=0
    ).history
    assert history["loss"][0] > history["loss"][1] > history["loss"][2]
    assert history["teacher_forcing_probability"][-1] == 0.75


def train_briefly(corpus, dtype="float32", **options):
    model = toy_model(corpus, dtype=dtype)
    model.compile(keras.optimizers.SGD(0.5), jit_compile=False, **options)
    model.sampling_flags.teacher_forcing_probability.assign(0.5)
    history = model.fit(
        model.make_dataset(toy_corpus(30), batch_size=10), epochs=1, verbose=0
    ).history
    return np.concatenate([w.numpy().ravel() for w in model.trainable_weights]), history["loss"]


@pytest.fixture(scope="module")
def plain(corpus):
    return train_briefly(corpus, run_eagerly=True)


def test_accumulating_a_batch_in_parts_changes_nothing(corpus, plain):
    weights, loss = train_briefly(corpus, micro_batches=3)
    np.testing.assert_allclose(weights, plain[0], atol=1e-5)
    assert loss == pytest.approx(plain[1], rel=1e-5)


@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_follows_float32(corpus, plain, dtype):
    weights, loss = train_briefly(corpus, dtype)
    first = np.concatenate([w.numpy().ravel() for w in toy_model(corpus).trainable_weights])
    assert 0 < np.linalg.norm(weights - plain[0]) < 0.25 * np.linalg.norm(first - plain[0])
    assert loss == pytest.approx(plain[1], rel=0.02)


@pytest.mark.parametrize("cell_type", ["gru", "lstm"])
def test_xla_stays_on_with_a_gpu_visible(corpus, monkeypatch, cell_type):
    gpu = [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: gpu)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: gpu)
    # The control: the mock is enough to make a stock layer give XLA up.
    assert not keras.layers.GRU(2).supports_jit
    model = toy_model(corpus, cell_type=cell_type)
    model.compile()
    model.make_train_function()
    assert model.describe_training() == "Training on GPU in float32, XLA on."
    assert model.step.compiled_gradients._jit_compile


def test_mistakes_get_clear_errors(corpus, trained):
    with pytest.raises(InputError, match="make_dataset"):
        trained.fit(corpus)
    with pytest.raises(InputError, match="list of strings"):
        trained.translate("eins")
    with pytest.raises(InputError, match="Unknown option 'unit'"):
        toy_model(corpus, unit=3)
    with pytest.raises(InputError, match="gives logits"):
        toy_model(corpus).compile(loss="sparse_categorical_crossentropy")


def test_translate_warns_of_a_cut(trained):
    with pytest.warns(UserWarning, match="Line 2 was cut"):
        trained.translate(["eins", "zwei " * 99])


def rewritten(model, path, change):
    model.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    saved = json.loads(members["config.json"])
    change(saved)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "config.json": json.dumps(saved)}.items():
            archive.writestr(name, content)
    return path


def test_a_file_from_a_newer_release_says_so(trained, tmp_path):
    path = rewritten(trained, tmp_path / "m.keras", lambda s: s["config"].update(format_version=99))
    for load in (load_model, keras.saving.load_model):
        with pytest.raises((InputError, TypeError), match=r"format version 99.*Upgrade"):
            load(path)


def test_a_damaged_file_says_so(trained, tmp_path):
    trained.save(path := tmp_path / "m.keras")
    whole = path.read_bytes()
    middle = len(whole) // 2
    for damaged in (b"", whole[:middle], whole[:middle] + b"\xff" * 9 + whole[middle + 9 :]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            load_model(path)


def test_loading_runs_no_code_from_the_file(trained, tmp_path):
    call = {"module": "os", "class_name": "function", "config": "getcwd"}
    path = rewritten(trained, tmp_path / "m.keras", lambda s: s["config"].update(dtype=call))
    with pytest.raises(InputError, match="not plain values"):
        load_model(path)


def test_a_run_leaves_the_learning_rate_whole(trained):
    assert trained.optimizer.factor.numpy() == 1


def test_a_corpus_in_place_of_batches_is_refused_before_training(trained, corpus):
    for data in ({"x": corpus}, {"x": trained.make_dataset(corpus), "validation_data": corpus}):
        with pytest.raises(ss_keras.InputError, match="make_dataset"):
            trained.fit(**data)


def test_a_byte_order_mark_changes_no_translation(trained):
    assert trained.translate(["\ufeffeins zwei", "\ufeff"]) == [
        *trained.translate(["eins zwei"]),
        "",
    ]


def test_predict_gives_one_row_for_each_pair_in_order(trained):
    dataset = trained.make_dataset(toy_corpus(30, seed=1), batch_tokens=4)
    best = trained.predict(dataset, verbose=0).argmax(-1)
    assert [x.decode() for x in trained.target_tokenizer.detokenize(best).numpy()] == TARGETS
    with pytest.raises(InputError, match="lost the pairs' order"):
        trained.predict(dataset.take(2))
    too_long = ss_keras.Corpus.from_lists(["eins", "eins " * 99], ["one"] * 2)
    with pytest.raises(InputError, match="Pair 2 has more than 24 tokens"):
        trained.predict(trained.make_dataset(too_long))


def test_predict_takes_text_in_any_container(trained):
    texts = tf.data.Dataset.from_tensor_slices(SOURCES[:3])
    for x in (pd.Series(SOURCES[:3]), np.array(SOURCES[:3]), texts, texts.batch(2)):
        assert trained.predict(x).tolist() == TARGETS[:3]
    with pytest.raises(InputError):
        trained.predict(pd.DataFrame({"a": SOURCES, "b": SOURCES}))


def test_numpy_numbers_are_options_too(corpus):
    numbers = {"units": np.int64(4), "dropout": np.float32(0.5), "seed": np.int64(1)}
    model = toy_model(corpus, vocabulary_size=np.int64(300), **numbers)
    assert len(model.make_dataset(corpus, batch_size=np.int32(100))) == 4
    assert json.loads(json.dumps(model.get_config()))["units"] == 4


def test_weights_that_are_not_finite_are_refused(corpus, tmp_path):
    model = toy_model(corpus)
    model.decoder.output_bias.assign(model.decoder.output_bias * np.nan)
    model.save(tmp_path / "m.keras")
    with pytest.raises(InputError, match="NaN"):
        load_model(tmp_path / "m.keras")
    with pytest.raises(InputError, match="NaN"):
        model.translate(["eins"], beam_size=1)


def test_a_weights_path_names_the_model_and_the_part(corpus):
    model = toy_model(corpus, name="mine")
    assert model.encoder.gain.path == "mine/encoder/gain"
    assert model.decoder.embeddings.path == "mine/decoder/embeddings"


def test_a_subclass_with_its_own_arguments_has_a_float32_copy(corpus):
    class Mine(ss_keras.Seq2Seq):
        def __init__(self, tokenizer):
            super().__init__(tokenizer, tokenizer, units=4, embedding_dim=4, dtype="mixed_bfloat16")

    model = Mine(toy_model(corpus).source_tokenizer)
    copy = model.inference.model()
    assert copy.compute_dtype == "float32"
    np.testing.assert_array_equal(copy.decoder.embeddings, model.decoder.embeddings)
