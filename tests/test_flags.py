import keras
import numpy as np
import pytest
import tensorflow as tf

from ss_keras import InputError, SamplingFlags, append_flags, schedules
from ss_keras.ops import randomness

# 200 rows: the start token, 50 tokens, and padding.
TOKENS = np.tile(np.array([1] + [5] * 50 + [0] * 9, "int32"), (200, 1))
NUM_COINS = 200 * 50


def rate(flags):
    flags = np.asarray(flags)
    assert (flags.dtype, flags.shape) == ("int32", TOKENS.shape)
    assert not flags[:, 0].any()
    assert not flags[:, 51:].any()
    return flags.sum() / NUM_COINS


def near(share):
    """Four standard deviations, which is exact at 0 and 1."""
    return pytest.approx(share, abs=4 * (share * (1 - share) / NUM_COINS) ** 0.5)


def draw(layer):
    return layer(TOKENS, training=True).numpy()


@pytest.mark.parametrize("probability", [0, 0.1, 0.75, 1])
def test_the_flag_rate_is_one_less_epsilon(probability):
    assert rate(draw(SamplingFlags(probability))) == near(1 - probability)


def test_each_token_has_its_own_coin():
    layer = SamplingFlags(0.5)
    first, second, other_seed = draw(layer), draw(layer), draw(SamplingFlags(0.5, seed=1))
    along_time = first.copy()
    along_time[:, 1:51] = np.roll(first[:, 1:51], 1, axis=1)
    for other in (second, other_seed, np.roll(first, 1, axis=0), along_time):
        assert rate(first & other) == near(0.25)


def test_the_draws_go_on_from_the_saved_weights():
    layer, resumed = SamplingFlags(0.5), SamplingFlags()
    draw(layer)
    resumed.set_weights(layer.get_weights())
    np.testing.assert_array_equal(draw(resumed), draw(layer))


def test_only_training_draws_and_counts():
    layer = SamplingFlags(0.5)
    assert rate(layer(TOKENS)) == 0
    assert layer.counts == (0, 0, 0)
    sampled = draw(layer).sum() + draw(layer).sum()
    assert layer.counts == (2, 2 * NUM_COINS, sampled)


def test_given_flags_are_used_and_counted_but_not_on_the_start_or_padding():
    layer = SamplingFlags(1.0)
    flags = layer(np.array([[1, 4, 4, 0]]), np.array([[1, 0, 1, 1]]), training=True)
    assert flags.numpy().tolist() == [[0, 0, 1, 0]]
    assert layer.counts == (1, 2, 1)


@pytest.mark.parametrize(("padding_id", "expected"), [(None, [0, 1, 1]), (7, [0, 1, 0])])
def test_the_padding_id_can_be_another_or_none(padding_id, expected):
    layer = SamplingFlags.from_config(SamplingFlags(0.0, padding_id=padding_id).get_config())
    assert layer(np.array([[1, 0, 7]]), training=True).numpy().tolist() == [expected]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (np.zeros((2, 3, 3), "float32"), [[0, 1, 1]] * 2),
        (np.array([[0.5, 0, -1.25, 0]]), [[0, 1, 1, 1]]),
        (np.array([[3.0, 0, 2, 1]]), [[0, 1, 1, 1]]),
        (np.array([[1, 4, 0, 0], [1, 4, 5, 0]], "float32"), [[0, 1, 1, 1]] * 2),
        (np.array([[[1, 1], [4, 0], [0, 0]]]), [[0, 1, 1]]),
        (np.array([[1, 4, 0]]), [[0, 1, 0]]),
    ],
    ids=["features", "real values", "a zero inside", "whole floats", "counts", "ids"],
)
def test_flags_are_batch_by_time_and_only_integer_ids_have_padding(inputs, expected):
    layer = SamplingFlags(0.0)
    assert layer(inputs, training=True).numpy().tolist() == expected
    assert layer.counts.tokens == np.sum(expected)
    np.testing.assert_array_equal(layer(inputs), np.multiply(expected, inputs.ndim == 3))
    assert layer(keras.Input(inputs.shape[1:])).shape == (None, inputs.shape[1])


@pytest.mark.filterwarnings("error")
def test_a_keras_mask_marks_the_padding_of_real_values():
    values = keras.layers.Masking(-1.0)(np.array([[[0.5], [0.0], [-1.0]]]))
    assert SamplingFlags(0.0)(values, training=True).numpy().tolist() == [[0, 1, 0]]


@pytest.mark.filterwarnings("error")
def test_outside_training_values_run_free_unless_their_row_ends_in_nan():
    nan, padding = np.nan, -1.0
    rows = [
        [1, 2, 3, 4],
        [1, nan, 3, 4],
        [1, 2, nan, nan],
        [1, 2, nan, padding],
        [1, 2, 3, padding],
    ]
    values = keras.layers.Masking(padding)(np.array(rows)[:, :, None])
    expected = [[0, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 1, 0]]
    layer = SamplingFlags()
    assert SamplingFlags.from_config(layer.get_config())(values).numpy().tolist() == expected
    stored = {k: v for k, v in layer.get_config().items() if k != "free_running"}
    assert not SamplingFlags.from_config(stored)(values).numpy().any()


def test_flags_need_a_batch_and_a_whole_padding_id():
    with pytest.raises(InputError, match=r"\[batch, time\]"):
        SamplingFlags()(TOKENS[0])
    with pytest.raises(InputError, match="`padding_id` must be a whole number"):
        SamplingFlags(padding_id="<pad>")


def test_dropout_drops_at_its_rate_and_keeps_the_mean():
    ones, key = tf.ones([NUM_COINS]), randomness.fold(0, 1)
    first, second = (randomness.dropout(ones, 0.2, key, stream).numpy() for stream in (0, 1))
    assert set(first) == {0, 1.25}
    assert np.mean(first == 0) == near(0.2)
    assert np.mean(first + second == 0) == near(0.04)
    assert randomness.dropout(ones, 0.2, None, 0) is ones


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.from_paddle("linear", 0.25, 4 * NUM_COINS),
        schedules.Linear(0.25, length=3),
        lambda tokens: max(0.25, 1 - tokens / (4 * NUM_COINS)),
    ],
    ids=["tokens", "batches", "function"],
)
def test_append_flags_follows_the_schedule_from_one_pass_to_the_next(schedule):
    dataset = tf.data.Dataset.from_tensors(({"decoder_input": TOKENS}, TOKENS)).repeat(3)
    dataset = append_flags(dataset, schedule)
    assert len(dataset) == 3
    flags = [x["flags"].numpy() for _ in range(2) for x, _ in dataset]
    assert list(map(rate, flags)) == list(map(near, [0, 0.25, 0.5, 0.75, 0.75, 0.75]))
    assert (flags[-1] != flags[-2]).any()


def test_append_flags_keeps_the_rest_of_the_batch():
    def flagged(batch, **options):
        dataset = append_flags(tf.data.Dataset.from_tensors(batch), lambda _: 0, **options)
        return tf.nest.map_structure(lambda x: x.numpy().tolist(), next(iter(dataset)))

    tokens, flags = [[1, 4, 0]], [[0, 1, 0]]
    assert flagged((tokens, 8)) == ((tokens, flags), 8)
    assert flagged(((7, tokens), 8, 9)) == ((7, tokens, flags), 8, 9)
    assert flagged({"ids": tokens}, key="ids") == {"ids": tokens, "flags": flags}


@pytest.mark.parametrize(
    ("batch", "schedule", "message"),
    [
        (TOKENS, schedules.Linear(), "Give the schedule a `length`"),
        (TOKENS, 0.75, "must be a callable"),
        (TOKENS[0], schedules.Constant(1), r"\[batch, time\]"),
        ({"ids": TOKENS}, schedules.Constant(1), "`key` must be one of ids"),
    ],
)
def test_mistakes_are_named(batch, schedule, message):
    with pytest.raises(InputError, match=message):
        append_flags(tf.data.Dataset.from_tensors(batch), schedule)
