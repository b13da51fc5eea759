"""The bare cell, inside a stock `keras.layers.RNN` in a user's own model."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from toy import randomize

import ss_keras
from ss_keras import Attention, InputError, SamplingFlags, ScheduledSamplingCell
from ss_keras.cell import StepInputs, sampling_step

SIZE, UNITS, START, END = 11, 6, 1, 2
_rng = np.random.default_rng(0)
TOKENS = np.pad(_rng.integers(3, SIZE, (4, 5)), ((0, 0), (1, 0)), constant_values=START)
FLAGS = np.pad(_rng.integers(0, 2, (4, 5)), ((0, 0), (1, 0)))
REGIONS = _rng.normal(size=(4, 3, 5)).astype("float32")
register = keras.saving.register_keras_serializable("test_cell")


@register
class OwnCell(keras.layers.Layer):
    """As users write them: no `output_size`, `get_initial_state` or `training`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.state_size = UNITS
        self.dense = keras.layers.Dense(UNITS, "tanh")

    def build(self, input_shape):
        self.dense.build((None, input_shape[-1] + UNITS))

    def call(self, inputs, states):
        output = self.dense(keras.ops.concatenate([inputs, states[0]], -1))
        return output, [output]


CELLS = {
    "gru": lambda: keras.layers.GRUCell(UNITS),
    "lstm": lambda: keras.layers.LSTMCell(UNITS, dropout=0.5, recurrent_dropout=0.5),
    "stacked": lambda: keras.layers.StackedRNNCells(
        [keras.layers.GRUCell(UNITS), keras.layers.LSTMCell(UNITS, dropout=0.5)]
    ),
    "own": OwnCell,
}


def functional(inner):
    """Tokens to logits, from a first state that depends on the regions."""
    regions, tokens = keras.Input(REGIONS.shape[1:]), keras.Input((None,), dtype="int32")
    cell = ScheduledSamplingCell(inner, SIZE, 4)
    summary = keras.layers.Flatten()(regions)
    first = [keras.layers.Dense(n)(summary) for n in keras.tree.flatten(inner.state_size)]
    inputs = keras.ops.stack([tokens, SamplingFlags(0.5)(tokens)], axis=-1)
    rnn = keras.layers.RNN(cell, return_sequences=True)
    return keras.Model((regions, tokens), rnn(inputs, initial_state=cell.start_state(first)))


@register
class Captioner(keras.Model):
    """A subclassed model with a memory, and no `build` method."""

    def __init__(self, inner="gru", attend="before", kind="additive"):
        super().__init__()
        self.options = {"inner": inner, "attend": attend, "kind": kind}
        self.flags = SamplingFlags(0.5)
        self.cell = ScheduledSamplingCell(CELLS[inner](), SIZE, 4, Attention(3, 5, kind), attend)

    def get_config(self):
        return dict(self.options)

    def call(self, inputs, training=False):
        regions, tokens = inputs
        rnn = keras.layers.RNN(self.cell.bind(regions), return_sequences=True)
        return rnn(keras.ops.stack([tokens, self.flags(tokens)], axis=-1))


def run(cell, tokens=TOKENS, flags=FLAGS, **options):
    rnn = keras.layers.RNN(cell, return_sequences=True)
    return rnn(np.stack([tokens, flags], -1), **options).numpy().astype("float32")


def ready(cell):
    run(cell if cell.attention is None else cell.bind(REGIONS), TOKENS[:, :1], FLAGS[:, :1])
    return randomize(cell, scale=1)


def assert_close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=1e-5)


def test_flags_pick_the_embeddings_that_a_numpy_loop_picks():
    cell = ready(ScheduledSamplingCell(keras.layers.SimpleRNNCell(UNITS), SIZE, 4))
    table, output, offset, kernel, recurrent, bias = cell.get_weights()
    expected, differed = np.zeros((*TOKENS.shape, SIZE)), 0
    for row in range(len(TOKENS)):
        state = np.zeros(UNITS)
        for time, token in enumerate(TOKENS[row]):
            fed = expected[row, time - 1].argmax() if FLAGS[row, time] else token
            differed += fed != token
            state = np.tanh(table[fed] @ kernel + state @ recurrent + bias)
            expected[row, time] = output @ state + offset
    assert differed
    assert_close(run(cell), expected)


@pytest.mark.parametrize("inner", CELLS)
def test_no_flags_is_teacher_forcing_with_the_wrapped_cell(inner):
    cell = ready(ScheduledSamplingCell(CELLS[inner](), SIZE, 4))
    table, output, offset = cell.get_weights()[:3]
    states = keras.layers.RNN(cell.cell, return_sequences=True)(table[TOKENS]).numpy()
    assert_close(run(cell, flags=0 * FLAGS), states @ output.T + offset)


@pytest.mark.parametrize(
    ("inner", "attend", "tie"),
    [
        ("gru", None, False),
        ("own", None, True),
        ("lstm", "before", False),
        ("stacked", "before", True),
        ("stacked", "after", False),
    ],
)
def test_all_flags_is_greedy_search_and_a_beam_scores_as_the_layer_does(inner, attend, tie):
    attention = Attention(3, 5, context_dim=2) if attend else None
    cell = ready(ScheduledSamplingCell(CELLS[inner](), SIZE, 4, attention, attend or "after", tie))
    rng = np.random.default_rng(1)
    first = [
        rng.normal(size=(4, n)).astype("float32") for n in keras.tree.flatten(cell.cell.state_size)
    ]
    bound, start = cell.bind(REGIONS) if attend else cell, cell.start_state(first)
    memory = cell.prepare_memory(REGIONS) if attend else None
    # No token is this end token, so every sequence is as long as the layer's.
    search = {"start_id": START, "end_id": SIZE, "max_length": 6, "memory": memory}

    greedy = ss_keras.greedy_search(cell.search_step, cell.search_state(first), **search)
    logits = run(bound, flags=TOKENS != START, initial_state=start)
    np.testing.assert_array_equal(logits.argmax(-1), greedy.tokens)

    beam = ss_keras.beam_search(cell.search_step, cell.search_state(first), beam_size=3, **search)
    tokens = beam.tokens.numpy()[:, 0]
    logits = run(bound, np.c_[TOKENS[:, 0], tokens[:, :-1]], 0 * FLAGS, initial_state=start)
    losses = keras.losses.sparse_categorical_crossentropy(tokens, logits, from_logits=True)
    assert_close(beam.scores[:, 0], -np.mean(losses, -1))


@pytest.mark.parametrize("kind", ["additive", "dot"])
def test_attention_reads_the_top_hidden_state_and_no_masked_position(kind):
    cell = ready(ScheduledSamplingCell(CELLS["stacked"](), SIZE, 4, Attention(3, 5, kind)))
    below, hidden, carry = np.random.default_rng(1).normal(size=(3, 4, UNITS)).astype("float32")
    memory = cell.prepare_memory(REGIONS, np.tile([True, False, True], (4, 1)))
    state = cell.named_state(*cell.start_state([below, hidden, carry]))
    step = sampling_step(cell, TOKENS[:, 0], FLAGS[:, 0], state, StepInputs(memory))

    query_kernel, key_kernel, *v = cell.attention.get_weights()
    query, keys = (hidden @ query_kernel)[:, None], REGIONS @ key_kernel
    scores = np.tanh(query + keys) @ v[0][:, 0] if v else (query * keys).sum(-1) / 3**0.5
    weights = np.exp(scores) * [1, 0, 1]
    assert_close(step.weights, weights / weights.sum(-1, keepdims=True))


def test_a_memory_brings_the_mask_that_keras_attached_to_it():
    cell = ready(ScheduledSamplingCell(CELLS["gru"](), SIZE, 4, Attention(3, 5)))
    embed, ids = keras.layers.Embedding(SIZE, 5, mask_zero=True), TOKENS[:, :3]
    padded = np.pad(ids, ((0, 0), (0, 2)))
    expected = run(cell.bind(embed(ids)))
    assert_close(run(cell.bind(embed(padded))), expected)
    np.testing.assert_array_equal(cell.prepare_memory(embed(padded)).mask, padded != 0)
    assert not np.allclose(run(cell.bind(embed(padded), np.ones_like(padded))), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32", "float64"])
def test_ids_may_have_any_type(dtype):
    cell = ready(plain())
    assert_close(run(cell, TOKENS.astype(dtype), FLAGS.astype(dtype)), run(cell))
    ids, state = TOKENS[:, 1], cell.search_state(np.ones((4, UNITS), dtype))
    assert_close(cell.search_step(ids.astype(dtype), state)[0], cell.search_step(ids, state)[0])


def test_a_step_gives_back_its_softmax_and_the_token_that_it_fed():
    cell = ready(ScheduledSamplingCell(CELLS["gru"](), SIZE, 4))
    states = [tf.one_hot([7, 8], SIZE), tf.zeros([2, UNITS])]
    with tf.GradientTape() as tape:
        tape.watch(states)
        step = sampling_step(
            cell, tf.constant([3, 4]), tf.constant([0, 1]), cell.named_state(*states), StepInputs()
        )
    assert step.fed.numpy().tolist() == [3, 8]
    assert_close(step.state.previous_softmax, tf.nn.softmax(step.logits))
    softmax, table = tape.gradient(step.logits, [states[0], cell.embeddings])
    assert softmax is None
    assert np.flatnonzero(np.any(tf.convert_to_tensor(table), 1)).tolist() == [3, 8]


@pytest.mark.parametrize("bind", [False, True])
def test_dropout_in_the_wrapped_cell_follows_training_and_survives_a_second_trace(bind):
    cell = ready(ScheduledSamplingCell(CELLS["lstm"](), SIZE, 4, Attention(3, 5) if bind else None))

    def call(inputs, training):
        rnn = keras.layers.RNN(cell.bind(REGIONS) if bind else cell, return_sequences=True)
        return rnn(inputs, training=training)

    inputs, traced = np.stack([TOKENS, 0 * FLAGS], -1), tf.function(call, autograph=False)
    assert not np.allclose(traced(inputs, True), traced(inputs, True))
    assert not np.allclose(traced(inputs[:, :3], True), call(inputs[:, :3], False))
    np.testing.assert_array_equal(call(inputs, False), call(inputs, False))


@pytest.mark.parametrize(
    "make",
    [
        lambda: functional(CELLS["stacked"]()),
        lambda: Captioner("lstm", "after", "dot"),
        lambda: Captioner("own"),
    ],
    ids=["functional-stacked", "subclassed-lstm", "subclassed-own"],
)
def test_a_keras_file_changes_nothing(make, tmp_path):
    model = make()
    model((REGIONS, TOKENS), training=True)
    randomize(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded((REGIONS, TOKENS)), model((REGIONS, TOKENS)))
    counts = [
        [layer.counts for layer in m.layers if isinstance(layer, SamplingFlags)]
        for m in (model, loaded)
    ]
    assert counts[0] == counts[1]
    assert counts[0][0].tokens == TOKENS[:, 1:].size


def test_numpy_numbers_build_a_model_that_saves(tmp_path):
    three, tokens = np.int64(3), keras.Input((None,), dtype="int64")
    feed = ss_keras.feeding.Sample(np.float32(0.5), three)
    cell = ScheduledSamplingCell(
        CELLS["gru"](), TOKENS.max() + 1, tf.constant(4), tie_embeddings=np.True_, feed=feed
    )
    flags = SamplingFlags(np.float32(0.5), three, np.int64(0))(tokens)
    model = keras.Model(tokens, keras.layers.RNN(cell)(keras.ops.stack([tokens, flags], axis=-1)))
    model(TOKENS, training=True)
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("whole", "real"), [(np.int64, np.float32), (np.array, np.array), (tf.constant, tf.constant)]
)
def test_a_config_holds_python_numbers_whatever_was_given(whole, real):
    def configs(whole, real):
        two, half, schedules = whole(2), real(0.5), ss_keras.schedules
        objects = [
            Attention(two, two, context_dim=two, name="attention"),
            SamplingFlags(half, two, two, name="flags"),
            ss_keras.feeding.Sample(half, two),
            ss_keras.feeding.Mixture(half),
            ss_keras.SentenceLoss(half, two, half, two),
            schedules.Constant(half),
            schedules.Exponential(half, start=two, length=two),
            schedules.from_paddle("linear", half, two),
            schedules.from_paper("linear", half, half, half),
        ]
        return json.dumps([x.get_config() for x in objects])

    assert configs(whole, real) == configs(int, float)


def test_fit_trains_every_weight_of_a_functional_model():
    """test_examples.py fits a subclassed model with a memory, under XLA."""
    keras.utils.set_random_seed(0)
    model, x, y = functional(CELLS["gru"]()), (REGIONS, TOKENS[:, :-1]), TOKENS[:, 1:]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    before, weights = loss(y, model(x)), [w.numpy() for w in model.trainable_weights]
    model.compile(keras.optimizers.SGD(0.5), loss, jit_compile=False)
    callback = ss_keras.ScheduledSampling(ss_keras.schedules.Constant(0.5))
    data = tf.data.Dataset.from_tensors((x, y)).repeat(60)
    history = model.fit(data, callbacks=[callback], shuffle=False, verbose=0).history
    assert loss(y, model(x)) < 0.85 * before
    assert all(
        np.any(w.numpy() != old) for w, old in zip(model.trainable_weights, weights, strict=True)
    )
    assert history["sampled_share"][0] == pytest.approx(0.5, abs=0.06)


@pytest.fixture(params=["everywhere", "on the cell alone"])
def bfloat16(request):
    keras.config.set_dtype_policy("mixed_bfloat16" if request.param == "everywhere" else "float32")
    yield "mixed_bfloat16"
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("attend", [None, "before", "after"])
def test_bfloat16_keeps_ids_above_256(bfloat16, attend):
    attention = Attention(3, 5) if attend else None
    cell = ScheduledSamplingCell(
        CELLS["gru"](), 3010, 4, attention, attend or "before", dtype=bfloat16
    )
    ready(cell).output_bias.assign(100 * np.eye(1, 3010, 3001)[0])
    bound = cell.bind(REGIONS[[0] * 4]) if attend else cell
    # In bfloat16, 3001 is 3008. The last row feeds its own token, which the bias makes 3001.
    tokens = np.array([[START, 3001], [START, 3008], [START, 3001], [START, 5]])
    logits = run(bound, tokens, np.array([[0, 0]] * 3 + [[0, 1]]))[:, 1]
    assert not np.allclose(logits[0], logits[1], atol=0.1)
    assert_close(logits[3], logits[0])

    search = tf.function(ss_keras.greedy_search, autograph=False)
    memory = cell.prepare_memory(REGIONS) if attend else None
    state = cell.search_state(tf.zeros([4, UNITS]))
    found = search(cell.search_step, state, start_id=START, end_id=END, max_length=2, memory=memory)
    assert found.tokens.numpy().tolist() == [[3001, 3001]] * 4


def test_ids_that_half_precision_has_rounded_are_refused_when_they_are_run():
    cell = ScheduledSamplingCell(CELLS["gru"](), 300, 4, dtype="mixed_bfloat16")
    rnn, inputs = keras.layers.RNN(cell), np.array([[[299, 0]]], "float32")
    with pytest.raises(InputError, match="as bfloat16"):
        rnn(inputs)
    traced = tf.function(lambda x: rnn(x), autograph=False).get_concrete_function(inputs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="as bfloat16"):
        traced(inputs)


@pytest.mark.slow
def test_the_bare_cell_needs_no_tensorflow_text():
    script = """
import sys
sys.modules["tensorflow_text"] = None
import keras, numpy as np, ss_keras
cell = ss_keras.ScheduledSamplingCell(keras.layers.GRUCell(2), 5, 2)
tokens = np.ones((1, 2), "int32")
keras.layers.RNN(cell)(keras.ops.stack([tokens, ss_keras.SamplingFlags()(tokens)], axis=-1))
state = cell.search_state(keras.ops.zeros((1, 2)))
ss_keras.beam_search(cell.search_step, state, start_id=1, end_id=2, max_length=2)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def plain(attention=None, **options):
    return ScheduledSamplingCell(CELLS["gru"](), SIZE, 4, attention, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ScheduledSamplingCell(keras.layers.Dense(3), SIZE, 4), "must be an RNN cell"),
        (lambda: ScheduledSamplingCell(keras.layers.GRU(3), SIZE, 4), "must be an RNN cell"),
        (lambda: plain(attend="during"), "`attend` must be one of"),
        (lambda: plain(keras.layers.Attention()), "must be an ss_keras.Attention"),
        (lambda: Attention(3, 5, context_dim=-1), "`context_dim` must be"),
        (lambda: keras.layers.RNN(plain())(REGIONS), "stacked with its flag"),
        (lambda: plain(Attention(3, 5)).bind(REGIONS, TOKENS), r"mask must be .* \(4, 3\)"),
        (lambda: plain(Attention(3, 5)).bind(tf.ragged.constant([[[1.0]]])), "Pad it"),
        (lambda: plain(Attention(3, 5)).search_step(TOKENS[:, 0], [], REGIONS), "prepare_memory"),
        (lambda: plain().search_state(np.zeros(UNITS)), "a row for each sequence"),
        (lambda: run(plain(Attention(3, 5))), r"cell\.bind\(memory\)"),
        (lambda: plain().bind(REGIONS), "has no `attention`"),
        (lambda: plain(Attention(3, 7)).bind(REGIONS), r"\[batch, positions, 7\]"),
        (lambda: plain(Attention(3, 5)).bind(REGIONS[:, 0]), r"\[batch, positions, 5\]"),
        (lambda: plain(Attention(3, 5)).bind(keras.Input((3, 5))), "`call` method"),
        (lambda: plain().start_state([REGIONS[:, 0]] * 2), "has 1 states"),
        (lambda: plain().start_state([None]), "with zeros for a layer that starts from none"),
        (lambda: plain().start_state([None, REGIONS[:, 0]]), "A state is None"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_subclassed_model_with_a_memory_exports(tmp_path):
    """Keras traces a subclassed model on float ids too, whatever the signature says."""
    model, inputs = Captioner(), (REGIONS, np.int32(TOKENS))
    expected = model(inputs)
    signature = [tuple(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs)]
    model.export(tmp_path, verbose=False, input_signature=signature)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(inputs), expected)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_a_memory_whose_mask_an_rnn_dropped_is_refused(is_traced, is_bidirectional):
    cell = ScheduledSamplingCell(CELLS["gru"](), SIZE, 4, Attention(3, 4))
    embed, ids = (
        keras.layers.Embedding(SIZE, 5, mask_zero=True),
        tf.constant([[3, 4, 5], [6, 7, 0]]),
    )
    rnn = keras.layers.SimpleRNN(2 if is_bidirectional else 4, return_sequences=True)
    rnn = keras.layers.Bidirectional(rnn) if is_bidirectional else rnn

    def mask(ids, given):
        return cell.prepare_memory(rnn(embed(ids)), given).mask

    mask = tf.function(mask, autograph=False) if is_traced else mask
    assert mask(ids, True).numpy().all()
    with pytest.raises(InputError, match="no mask"):
        mask(ids, None)


def test_a_memory_of_any_length_is_refused_only_once_it_is_padded():
    cell = ScheduledSamplingCell(CELLS["gru"](), SIZE, 4, Attention(3, 5))
    prepare = tf.function(cell.prepare_memory, [tf.TensorSpec([None, None, 5])], autograph=False)
    for memory in (REGIONS, REGIONS[:, :1], np.zeros_like(REGIONS)):
        assert prepare(memory).mask.numpy().all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="no mask"):
        prepare(np.pad(REGIONS, ((0, 0), (0, 1), (0, 0))))
