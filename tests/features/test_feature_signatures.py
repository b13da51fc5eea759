"""The export of a user's encoder: rows of any length, and no bad one that fails another."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from toy_features import toy_features, toy_reader
from toy_server import served

import ss_keras
from ss_keras.serving import publishing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*cut")]
FEATURES = toy_features(8)[0]


@pytest.fixture(scope="module")
def model():
    """Its convolutions see past a row's end, so padding would change their result."""
    convolutions = [layers.Conv1D(4, 3, padding="same"), layers.Conv1D(4, 3)]
    return toy_reader(keras.Sequential(convolutions), max_source_length=20)


@pytest.fixture(scope="module")
def call(model, tmp_path_factory):
    path = ss_keras.publish(model, tmp_path_factory.mktemp("export"))
    assert publishing.verify(path)["features"] == {"shape": [None, 3], "dtype": "float32"}
    return served(path)


def test_callers_with_rows_of_any_length_get_what_python_gives(model, call):
    texts, weights = model.generate(FEATURES, return_attention=True)
    assert len(set(texts)) > 1
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda row: call(features=row[None]), FEATURES * 3))
    assert [reply["text"][0].decode() for reply in replies] == texts * 3
    padded = keras.utils.pad_sequences(FEATURES * 5, None, "float32", "post", value=7.0)
    together = call("padded", features=padded, lengths=np.int32(list(map(len, FEATURES * 5))))
    np.testing.assert_allclose(together["score"][:24], [x["score"][0] for x in replies], atol=1e-5)
    assert call("n_best", features=FEATURES[0][None])["texts"][0, 0].decode() == texts[0]
    aligned = call("align", features=FEATURES[0][None])
    np.testing.assert_allclose(aligned["attention"][0], weights[0], atol=1e-5)


def test_a_bad_row_is_marked_and_fails_no_other(call):
    features, lengths = np.ones((8, 30, 3), "float32"), np.int32([5, 5, 5, 2, 0, -3, 21, 31])
    features[1, 2], features[2] = np.nan, 1e37
    reply = call("padded", features=features, lengths=lengths)
    assert reply["valid"].tolist() == [True] + [False] * 7
    assert reply["text"].tolist() == [call(features=features[:1, :5])["text"][0]] + [b""] * 7
    assert not call(features=features[:2, :0])["valid"].any()


def test_a_request_of_the_wrong_shape_is_refused(call):
    with pytest.raises(tf.errors.InvalidArgumentError, match="`lengths` must have the same number"):
        call("padded", features=np.ones((2, 5, 3), "f"), lengths=np.int32([5]))
    for shape in ((), (3,), (5, 3), (1, 5, 4), (1, 5, 3, 1)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[rows, length, 3\]"):
            call(features=np.ones(shape, "f"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 16 rows"):
        call("align", features=np.ones((17, 5, 3), "f"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 100,000 rows"):
        call(features=np.ones((100_001, 1, 3), "f"))


def test_fractions_are_not_cut_to_the_whole_numbers_that_a_model_takes(tmp_path):
    model = toy_reader(keras.Sequential([layers.Rescaling(0.5), layers.Dense(2)]), None)
    model.make_dataset(np.ones((1, 4, 1), "int16"), ["red"])

    def preprocess(row):
        return tf.strings.to_number(tf.strings.split(row))[:, None]

    with pytest.raises(ss_keras.InputError, match="trained on int32"):
        ss_keras.publish(model, tmp_path, preprocess=preprocess, example=b"0.5 0.25")
    call = served(ss_keras.publish(model, tmp_path, preprocess=preprocess, example=b"0 0"))
    assert call(input_bytes=["1 -2", "1 0.5", "1 1e12"])["valid"].tolist() == [True, False, False]


def test_the_manuals_log_mel_marks_a_file_at_another_rate(tmp_path):
    page, names = (Path(__file__).parents[2] / "docs/encoders.md").read_text(), {"tf": tf}
    exec(re.search(r"(?m)^def log_mel.*\n(?:    .*\n)+", page)[0], names)
    files = [tf.audio.encode_wav(tf.ones([800, 1]) / 2, rate).numpy() for rate in (8000, 44100)]
    model = toy_reader(shape=(None, None, 24))
    call = served(ss_keras.publish(model, tmp_path, preprocess=names["log_mel"], example=files[0]))
    assert call(input_bytes=files)["valid"].tolist() == [True, False]


def test_preprocessing_goes_into_the_export_with_its_tables(tmp_path):
    model = toy_reader(layers.Embedding(4, 3), (None, None), aligned=True)
    vectorize = layers.TextVectorization(vocabulary=["a", "b", "c"])

    def preprocess(row):
        return vectorize(tf.io.decode_base64(row)[None])[0]

    with pytest.raises(ss_keras.InputError, match="`preprocess` must turn"):
        ss_keras.publish(model, tmp_path, preprocess=preprocess, example=b"!")
    rows = tf.io.encode_base64(["a b a", "b", "c"])
    path = ss_keras.publish(model, tmp_path, preprocess=preprocess, example=rows[0].numpy())
    export = tf.saved_model.load(path)
    reply = export.signatures["serving_default"](input_bytes=tf.concat([["!"], rows], 0))
    assert reply["valid"].numpy().tolist() == [False, True, True, False]  # The last id is too high.
    assert [x.decode() for x in reply["text"].numpy()[1:3]] == model.generate([[2, 3, 2], [3]])
