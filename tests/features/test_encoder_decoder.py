"""A user's own encoder, with the whole toolkit. test_conformance.py has the shared identities."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from token_batch import assert_close
from toy import randomize, toy_corpus
from toy_features import speech_encoder, toy_features, toy_reader, words

import ss_keras
from ss_keras import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*cut")
FEATURES, TEXTS = toy_features()
_, LABELS = toy_features(labels=True)


def gradients(model, dataset, key=1):
    batch = model.step.objective.read(next(iter(dataset)), training=True)
    return model.step.gradients(batch, tf.constant(key, tf.uint32))


def test_a_pretrained_encoder_keeps_its_weights_and_what_is_frozen(tmp_path):
    encoder = randomize(keras.Sequential([keras.Input((None, 3)), *speech_encoder().layers[:2]]))
    encoder.layers[0].trainable, before = False, encoder.get_weights()
    model = ss_keras.EncoderDecoder(encoder, words(), units=4, embedding_dim=4)
    np.testing.assert_equal(encoder.get_weights(), before)
    model.compile(run_eagerly=True)
    model.fit(model.make_dataset(FEATURES, TEXTS), verbose=0)
    moved = [np.any(x != y) for x, y in zip(before, encoder.get_weights(), strict=True)]
    assert moved == [False] * 2 + [True] * 4  # The last two are the moving mean and variance.
    encoder.layers[0].trainable = True
    encoder.layers[1].trainable = False
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    assert [x.trainable for x in opened.encoder.layers] == [True, False]
    np.testing.assert_equal(*([x.numpy() for x in m.optimizer.variables] for m in (model, opened)))


def test_dropout_follows_the_key_and_a_regulariser_is_added_once():
    dense = layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.5))
    model = toy_reader(keras.Sequential([dense, layers.Dropout(0.5)]), dropout=0.0)
    model.compile(run_eagerly=True)
    dataset = model.make_dataset(FEATURES, TEXTS, shuffle=False)
    first, other, again = (float(gradients(model, dataset, key)[0].loss) for key in (1, 2, 1))
    assert first == again != other
    with_penalty, dense.kernel.regularizer = model.evaluate(dataset, verbose=0), None
    assert_close(with_penalty - model.evaluate(dataset, verbose=0), 0.5 * np.sum(dense.kernel**2))


def test_the_first_data_builds_a_compiled_model_on_ids_with_the_users_cell(tmp_path):
    encoder = keras.Sequential([layers.Embedding(4, 3, mask_zero=True)])
    model = toy_reader(encoder, None, cell=layers.LSTMCell(3))
    model.compile(feed=ss_keras.feeding.Sample(), run_eagerly=True)
    ids = [1 + x.argmax(1) for x in FEATURES]
    model.fit(dataset := model.make_dataset(ids, TEXTS), verbose=0)
    assert isinstance(model.decoder.feed, ss_keras.feeding.Sample)
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    assert opened.features == model.features
    assert model.features.dtype == "int32"
    assert opened.evaluate(dataset, verbose=0) == model.evaluate(dataset, verbose=0)
    with pytest.raises(InputError, match=r"row at index 1, .*is not in \[0, 4\)"):
        model.make_dataset([ids[0], np.int32([9])], ["a", "b"])


def test_a_checkpoint_knows_an_encoder_whatever_keras_has_named_it():
    def identity(rate):
        model = toy_reader(keras.Sequential([layers.Dense(4), layers.Dropout(rate)]))
        model.compile()
        return {**model.identity(), "feed": None}

    assert identity(0.1) == identity(0.1) != identity(0.2)


def test_only_the_data_that_builds_or_trains_a_model_changes_its_config():
    model = toy_reader(shape=None)
    model.compile(run_eagerly=True)
    training = model.make_dataset([np.ones((7, 3))], ["red"])
    before, other = model.get_config(), model.make_dataset([np.ones((4, 3))], ["red"])
    assert model.get_config() == before
    for dataset, length in ((other, 4), (training, 7)):
        model.fit(dataset, epochs=0, verbose=0)
        assert model.make_signatures().examples()["features"].shape == (1, length, 3)


def test_a_waveform_may_be_long_in_any_type_and_ids_may_not():
    for wave in (np.ones((20_000, 1), "int16"), np.ones((20_000, 2), "int32")):
        model = toy_reader(layers.Conv1D(2, 50, 50), None)
        assert len(model.make_dataset([wave], ["red"])) == 1
        assert model.features.dtype == "int32"
    with pytest.raises(InputError, match="`max_source_length` is 16,384"):
        toy_reader(layers.Embedding(2, 2), None).make_dataset([np.ones(20_000, "int16")], ["red"])


def test_rows_that_cannot_be_aligned_are_named():
    model = toy_reader(layers.Conv1D(4, 3), aligned=True)
    labels = ["  ".join(text.split()[2:]) for text in LABELS]
    assert len(model.make_dataset(FEATURES, labels)) == 1
    count = len(FEATURES[3])
    for row, text, message in [
        (FEATURES[3], LABELS[3], f"index 3 has {count} labels, .* {count - 2} positions"),
        (FEATURES[3][:4], "red pink", "index 3 has a label that the tokenizer lacks, 'pink'"),
        (FEATURES[3][:4], "red pink", "Learn it from"),
        (FEATURES[3][:4], "red a▁b", "'a▁b'. SentencePiece reserves .* Rename it"),
        (FEATURES[3][:4], "red <0x0A>", "Rename it"),
        (FEATURES[3][:2], "", "the row at index 3"),
    ]:
        with pytest.raises(InputError, match=message):
            model.make_dataset([*FEATURES[:3], row], [*labels[:3], text])
    with pytest.raises(InputError, match="aligned"):
        model.compile(loss=ss_keras.SentenceLoss())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss_keras.EncoderDecoder(len, words()), "`encoder` must be"),
        (lambda: ss_keras.EncoderDecoder(layers.Dense(2), TEXTS), "`tokenizer` must be"),
        (lambda: toy_reader(unit=3), "Did you mean 'units'"),
        (lambda: toy_reader(cell=layers.GRU(2)), "RNN cell"),
        (lambda: toy_reader().fit(FEATURES, TEXTS), "make_dataset"),
        (lambda: toy_reader().generate(FEATURES[0]), r"index 0 has the shape \[3\]"),
        (lambda: toy_reader().make_dataset(FEATURES, ["red " * 6] * 12), "`max_length`"),
        (lambda: ss_keras.diagnose(toy_reader(), toy_corpus(3)), "no Corpus"),
        (lambda: ss_keras.publish(toy_reader(shape=None), "unused"), "seen no features"),
        (lambda: ss_keras.publish(toy_reader(), "unused", preprocess=len), "`example`"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_default_loop_has_the_fast_gradient(fast_loops):
    for aligned in (False, True):
        model = toy_reader(aligned=aligned, max_length=20)
        model.compile()
        batch = model.step.objective.read(next(iter(model.make_dataset(FEATURES, LABELS))), True)
        tf.function(model.step.gradients, autograph=False).get_concrete_function(batch, 1)
    assert len(fast_loops) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_it_learns_and_gets_the_whole_toolkit_with_a_gpu_in_sight(tmp_path, monkeypatch):
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
    keras.utils.set_random_seed(0)
    model = toy_reader(speech_encoder(), None, units=16, embedding_dim=16, max_length=8)
    model.compile(keras.optimizers.Adam(0.01))
    valid = toy_features(30, seed=1)
    scoring = ss_keras.TranslationScore(valid, best_path=tmp_path / "best.keras", every_steps=200)
    callbacks = [ss_keras.ScheduledSampling(), scoring, ss_keras.RunLength(steps=600)]
    dataset = model.make_dataset(*toy_features(600))
    history = model.fit(dataset, callbacks=callbacks, verbose=0).history
    assert not model.encoder.layers[-1].forward_layer.supports_jit  # Keras has seen the GPU.
    assert model.step.compiled_gradients._jit_compile
    assert history["val_symbol_error_rate"][-1] < 20

    best = keras.saving.load_model(tmp_path / "best.keras")
    texts, weights = best.generate(valid[0], return_attention=True)
    assert texts == best.predict(valid[0]).tolist()
    for text, row, attention in zip(texts, valid[0], weights, strict=True):
        assert attention.shape == (len(text.split()) + 1, len(row) // 2)
        assert_close(attention.sum(1), 1)
    assert ss_keras.diagnose(best, valid)["teacher_forced"] > 80
    logits = model.predict(model.make_dataset(*valid), verbose=0)
    assert (
        logits[:, 0].argmax(-1) == words().tokenize(valid[1]).to_tensor()[:, 0]
    ).numpy().mean() > 0.8
    ss_keras.publish(best, tmp_path / "export")  # It refuses an op of cuDNN.

    best.compile(loss=ss_keras.SentenceLoss(num_samples=2), jit_compile=False)
    assert best.fit(dataset.take(1), verbose=0).history["sentence_score"][0] > 0.3


@pytest.mark.slow
def test_labels_are_learned_on_their_own_schedule_and_scored_one_by_one(tmp_path):
    keras.utils.set_random_seed(0)
    options = {"aligned": True, "units": 16, "embedding_dim": 16, "dtype": "mixed_bfloat16"}
    model = toy_reader(layers.Dense(8, dtype="mixed_bfloat16"), None, **options)
    model.compile(keras.optimizers.Adam(0.02))
    spoiled = [" ".join(["red", *text.split()[1:]]) for text in LABELS]
    scoring = ss_keras.TranslationScore((FEATURES, spoiled), every_steps=999)
    callbacks = [ss_keras.ScheduledSampling(), scoring, ss_keras.RunLength(steps=150)]
    dataset = model.make_dataset(*toy_features(200, seed=1, labels=True))
    history = model.fit(dataset, callbacks=callbacks, verbose=0).history
    assert set(history["teacher_forcing_probability"]) == {0.25}
    assert model.generate(FEATURES, beam_size=1) == model.generate(FEATURES) == LABELS
    wrong = sum(not text.startswith("red") for text in LABELS) / sum(map(len, FEATURES))
    assert scoring.monitor == "label_error_rate"
    assert history["val_label_error_rate"][-1] == pytest.approx(100 * wrong)
    assert model.inference.model().encoder.compute_dtype == "float32"
    assert ss_keras.diagnose(model, (FEATURES, LABELS))["free_running"] == 100


def test_what_was_adapted_reaches_the_float32_copy_and_its_graphs():
    rows, normalize = np.int32([[7, 9, 9], [40, 7, 40]]), layers.Normalization(None)
    lookup = layers.IntegerLookup()
    lookup.adapt(rows)
    normalize.adapt(rows[..., None])
    encoder = keras.Sequential([lookup, layers.Reshape((-1, 1)), normalize, layers.Dense(3)])
    model = toy_reader(encoder, None, dtype="mixed_bfloat16", aligned=True)
    model.compile(metrics=["accuracy"])
    assert not model.jit_compile
    model.make_dataset(rows, ["red red blue"] * 2)

    def states(model):
        function = tf.function(lambda: model.encode({"source": tf.constant(rows)}).states)
        return function.get_concrete_function()

    for data in (rows, 3 * rows):
        normalize.adapt(data[..., None])
        found = model.inference.traced("states", lambda x: tf.function(lambda: states(x)()))()
        np.testing.assert_allclose(found, states(model)(), atol=1e-5)
