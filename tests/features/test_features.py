"""Features as users give them, and their batches."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from toy_features import toy_features

from ss_keras import InputError, Tokenizer
from ss_keras.features.feature_batches import FeatureBatches
from ss_keras.features.feature_spec import FeatureSpec
from ss_keras.tokens.examples import Examples
from ss_keras.training.batches import as_dataset

ROWS = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "features",
    [list(ROWS), ROWS.tolist(), tf.constant(ROWS), pd.DataFrame(ROWS), pd.Series(list(ROWS))],
)
def test_every_container_gives_the_same_rows(features):
    found = Examples(features, pd.Series([" a\n", b"e\xcc\x81"], index=[7, 3]))
    assert (
        found.summary == Examples(ROWS, ["a", "é"]).summary != Examples(-ROWS, ["a", "é"]).summary
    )


@pytest.mark.parametrize(
    ("features", "texts", "message"),
    [
        (ROWS, ["a"], "Received: 2 and 1"),
        (ROWS, "ab", "`texts` must be a list"),
        (ROWS, ["a", float("nan")], "text at index 1"),
        (ROWS, [["a"], ["b"]], "joined by spaces"),
        (["a.png", "b.png"], ["a", "b"], "index 0 is 'a.png'"),
        ([[1], []], ["a", "b"], "index 1"),
        ({"x": ROWS}, ["a"], "must be an array"),
    ],
)
def test_bad_examples_are_named(features, texts, message):
    with pytest.raises(InputError, match=message):
        Examples(features, texts)


@pytest.mark.parametrize(
    ("dtype", "row", "message"),
    [
        ("float32", np.ones((3, 1)), r"shape \[3, 1\], and the encoder takes \[any length, 2\]"),
        ("float32", np.ones((6, 2)), "`max_source_length` is 5"),
        ("float32", np.full((1, 2), 1e300), "finite"),
        ("int32", np.full((1, 2), 0.5), "whole"),
        ("int32", np.full((1, 2), 2**40), "fit int32"),
    ],
)
def test_a_row_that_does_not_fit_is_named(dtype, row, message):
    with pytest.raises(InputError, match=f"index 1 .*{message}"):
        FeatureSpec((None, 2), dtype).check([np.ones((2, 2)), row], 5)


def test_equal_features_have_several_references():
    references = Examples(ROWS[[0, 1, 0]], ["a", "b", "c"]).references()
    assert list(references.values()) == [["a", "c"], ["b"]]


def test_a_pass_has_each_row_once_in_a_few_shapes_and_a_long_row_widens_no_other():
    rows = [*toy_features(400)[0], np.ones((900, 3))]
    targets = [np.int32([index + 3]) for index in range(len(rows))]
    batches = FeatureBatches(FeatureSpec((None, 3), "float32"), rows, targets)
    dataset, seen, shapes = as_dataset(batches.source(5, multiple=2), 0, lambda: 0), [], []
    for x, y, weights in dataset.as_numpy_iterator():
        shapes.append(x["source"].shape)
        assert np.abs(x["source"]).sum((1, 2)).all()  # Batch normalisation meets no row of zeros.
        for place in np.flatnonzero(weights):
            seen.append(y[place, 0] - 3)
            unpadded = x["source"][place, : x["source_length"][place]]
            np.testing.assert_array_equal(unpadded, rows[seen[-1]])
    assert seen != sorted(seen) == list(range(len(rows)))
    assert len(set(shapes)) == 4
    assert [shape for shape in shapes if shape[0] % 2 or shape[1] > 10] == [(2, 900, 3)]


def test_a_learned_vocabulary_has_one_piece_for_each_label():
    labels = ["B-PER", "7a", "<unk>", "a_label_of_far_more_than_sixteen_letters", "日本", "1.5"]
    text = " ".join(labels * 2000)
    tokenizer = Tokenizer.learn([text, ""], kind="symbols")
    ids = tokenizer.tokenize(text)
    assert len(ids) == len(labels) * 2000
    assert tokenizer.detokenize(ids).numpy().decode() == text
    with pytest.raises(InputError, match="`kind` must be"):
        Tokenizer.learn(labels, kind="words")
