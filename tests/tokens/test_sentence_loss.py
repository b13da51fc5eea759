"""The sentence-level last phase."""

import collections
import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from rapidfuzz.distance import Levenshtein
from token_batch import TARGET, X, assert_close, make, step_gradients
from toy import toy_model

import ss_keras
from ss_keras import InputError, SentenceLoss
from ss_keras.tokens import rewards
from ss_keras.tokens.special_tokens import END_ID, START_ID


def overlap(sample, reference):
    matches = total = 0
    for n in range(1, 5):
        ours, theirs = (
            collections.Counter(tuple(ids[i : i + n]) for i in range(len(ids) - n + 1))
            for ids in (sample, reference)
        )
        matches += (ours & theirs).total()
        total += max(ours.total(), theirs.total())
    return matches / max(1, total)


@pytest.mark.parametrize(
    ("name", "plain"), [("overlap", overlap), ("edit_distance", Levenshtein.normalized_similarity)]
)
def test_the_scores_in_the_graph_match_a_plain_count(name, plain):
    rng = random.Random(0)
    sides = [[rng.choices([3, 4, 5], k=rng.randint(0, n)) for _ in range(500)] for n in (9, 7)]
    padded = [tf.ragged.constant(side, tf.int32).to_tensor() for side in sides]
    found = tf.function(rewards.SCORES[name], jit_compile=True)(*padded)
    assert_close(found, list(map(plain, *sides)))


def gradients(loss):
    model = make()
    model.compile("sgd", loss)
    totals, found = step_gradients(model, flags=None, weights=None)
    return totals.loss, np.concatenate([np.ravel(gradient) for gradient in found])


def test_equal_scores_add_no_gradient_and_weight_zero_is_teacher_forcing():
    loss, expected = gradients(None)
    for same in (
        SentenceLoss(100, score=lambda samples, references: 0.3 * tf.cast(references[:, 0], float)),
        SentenceLoss(0),
    ):
        found = gradients(same)
        assert_close(found[0], loss)
        assert_close(found[1], expected)


def test_each_sample_is_weighted_by_its_score_less_its_groups_mean():
    seen = []

    def first_id(samples, references):
        seen.append(samples.numpy())
        return samples[:, 0] % 7

    _, found = gradients(SentenceLoss(2.0, num_samples=3, score=first_id))
    model, (samples,) = make(), seen
    # A sample counts up to its end token, or one token past the longest reference.
    lengths = np.count_nonzero(samples, 1)
    samples = samples[:, : TARGET.shape[1] + 1]
    targets = np.where(np.arange(samples.shape[1]) == lengths[:, None], END_ID, samples)
    fed = np.pad(samples[:, :-1], ((0, 0), (1, 0)), constant_values=START_ID)
    scores = (samples[:, 0] % 7).reshape(-1, 3)
    advantages = (scores - scores.mean(1, keepdims=True)).ravel()
    assert advantages.any()
    with tf.GradientTape() as tape:
        logits = model({"source": X["source"].repeat(3, 0), "decoder_input": fed})
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits) * (targets != 0)
        loss = 2.0 / 3 * tf.reduce_sum(surprise * advantages[:, None])
    extra = [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_weights)]
    expected = gradients(None)[1] + np.concatenate([np.ravel(gradient) for gradient in extra])
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-3)


@keras.saving.register_keras_serializable("tests")
def brevity(samples, references):
    return -tf.math.count_nonzero(samples, 1, dtype=tf.float32) / 5


@pytest.mark.slow
def test_the_phase_raises_the_expected_score_beyond_its_control():
    # Likelihood keeps a third of the mass on the rarer answer, where the score gains nothing.
    corpus = ss_keras.Corpus.from_lists(["x"] * 60, ["a b c", "a b c", "d e f"] * 20)
    model = toy_model(corpus, label_smoothing=0.0)
    model.compile(keras.optimizers.Adam(0.05), jit_compile=False)
    dataset = model.make_dataset(corpus, batch_size=60)
    model.fit(dataset.repeat(80), verbose=0)
    start = model.get_weights()
    # A score of zero is the control here, so that the runs share one compiled step.
    scale = tf.Variable(1.0)
    loss = SentenceLoss(score=lambda *sides: scale * rewards.overlap(*sides))
    model.compile(keras.optimizers.SGD(0.02, global_clipnorm=1.0), loss)

    def expected_score(steps, weight):
        model.set_weights(start)
        scale.assign(weight)
        model.optimizer.learning_rate = 0.02
        model.fit(dataset.repeat(steps), verbose=0)
        scale.assign(1)
        model.optimizer.learning_rate = 0.0
        return model.fit(dataset.repeat(10), verbose=0).history["sentence_score"][0]

    before, control, after = expected_score(1, 0), expected_score(30, 0), expected_score(30, 1)
    assert [before, control] == pytest.approx([5 / 9, 5 / 9], abs=0.03)
    assert after > 0.63  # of at most 2/3
    assert "sentence_score" not in model.evaluate(dataset, verbose=0, return_dict=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "mixed_float16"])
def test_the_samples_move_the_weights_in_mixed_precision(dtype):
    scale = tf.Variable(0.0)
    model = make(dtype=dtype)
    loss = SentenceLoss(1, score=lambda samples, _: scale * tf.cast(samples[:, 0] % 2, float))
    optimizer = keras.optimizers.SGD(0.1)
    model.compile(optimizer, loss, jit_compile=dtype == "mixed_bfloat16", auto_scale_loss=False)
    data = tf.data.Dataset.from_tensors((X, TARGET, np.float32(TARGET != 0)))
    start = model.get_weights()

    def after_a_step(weight):
        model.set_weights(start)
        scale.assign(weight)
        model.fit(data, verbose=0)
        return np.concatenate([w.numpy().ravel() for w in model.trainable_weights])

    control = after_a_step(0)
    assert np.array_equal(after_a_step(0), control)
    assert 1e-3 < np.linalg.norm(after_a_step(1) - control) < np.inf


def test_your_own_score_saves_and_loads(tmp_path):
    model = make()
    model.compile(loss=SentenceLoss(5, 3, temperature=0.5, score=tf.function(brevity)))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss.get_config() == model.loss.get_config()
    assert loaded.loss.score is brevity


def test_the_schedule_does_not_reach_the_anchor():
    model = make()
    model.compile(keras.optimizers.SGD(0.0), ss_keras.SentenceLoss(), run_eagerly=True)
    model.sampling_flags.teacher_forcing_probability.assign(0)
    batch = X, tf.constant(TARGET)
    loss = model.train_step(batch)["loss"]
    model.reset_metrics()
    assert_close(loss, model.test_step(batch)["loss"])


def test_mistakes_get_clear_errors():
    with pytest.raises(InputError, match="saved with the model"):
        SentenceLoss(score=functools.partial(brevity))
    for options in ({"weight": -1}, {"num_samples": 1}, {"score": "bleu"}, {"temperature": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            SentenceLoss(**options)
    with pytest.raises(InputError, match="one number a row"):
        gradients(SentenceLoss(score=lambda samples, references: samples))
