"""The `ScheduledSampling` callback, in a user's own model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from ss_keras import InputError, SamplingFlags, ScheduledSampling, schedules

TOKENS = np.tile(np.array([1, 4, 4, 4, 4, 4, 0], "int32"), (40, 1))
BATCH_TOKENS = 40 * 5


class Recorder(keras.Model):
    """Notes the ε that each training step reads, from inside the graph."""

    def __init__(self, draws=True):
        super().__init__()
        self.flags, self.draws, self.traces = SamplingFlags(), draws, 0
        self.scale = self.add_weight(())
        self.seen = self.add_weight((12,), "zeros", trainable=False)
        self.built = True

    def call(self, tokens):
        return self.flags(tokens, training=self.draws)

    def train_step(self, data):
        self.traces += 1
        now = self.flags.teacher_forcing_probability.value
        self.seen.assign(tf.concat([self.seen[1:], now[None]], 0))
        self(data[0])
        return {"loss": self.scale.value * 0}


def batches(count=4):
    return tf.data.Dataset.from_tensors((TOKENS, TOKENS)).repeat(count)


def recorder(draws=True, **options):
    model = Recorder(draws)
    model.compile(**{"run_eagerly": True, "jit_compile": False, **options})
    return model


def fit(model, callback, data=None, after=(), **options):
    data = batches() if data is None else data
    return model.fit(data, callbacks=[callback, *after], shuffle=False, verbose=0, **options)


def assert_seen(model, expected):
    assert model.flags.counts.batches == len(expected)
    assert model.seen.numpy()[-len(expected) :] == pytest.approx(expected)


def falling(batch_numbers):
    """ε for a fall from 1 to 0 over 8 batches."""
    return [1 - number / 8 for number in batch_numbers]


EACH_UNIT = {
    "run": (schedules.Linear(0),),
    "batches": (schedules.Linear(0, length=8),),
    "tokens": (schedules.from_paddle("linear", 0, 8 * BATCH_TOKENS),),
    "function": (lambda batch: 1 - batch / 8,),
    "function of tokens": (lambda tokens: 1 - tokens / (8 * BATCH_TOKENS), "tokens"),
    "function of the run": (lambda share: 1 - share, "run"),
}


@pytest.mark.parametrize("unit", EACH_UNIT)
def test_each_batch_reads_its_epsilon(unit):
    model = recorder()
    fit(model, ScheduledSampling(*EACH_UNIT[unit]), epochs=2)
    assert_seen(model, falling(range(8)))


def test_epsilon_changes_with_no_retrace():
    model, traces = recorder(run_eagerly=False), []
    count = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: traces.append(model.traces)
    )
    fit(model, ScheduledSampling(schedules.Linear(0)), after=[count], epochs=2)
    assert_seen(model, falling(range(8)))
    assert set(traces) == {1}


@pytest.mark.parametrize("unit", ["run", "batches", "tokens"])
def test_epsilon_is_constant_within_a_group_of_steps(unit):
    model = recorder(steps_per_execution=3, run_eagerly=False)
    fit(model, ScheduledSampling(*EACH_UNIT[unit]), epochs=2)
    assert_seen(model, falling([0, 0, 0, 3, 4, 4, 4, 7]))


@pytest.mark.parametrize("unit", ["run", "batches"])
def test_initial_epoch_places_a_new_model_in_the_run(unit):
    model = recorder()
    fit(model, ScheduledSampling(*EACH_UNIT[unit]), initial_epoch=1, epochs=2)
    assert_seen(model, falling(range(4, 8)))


@pytest.mark.parametrize("unit", ["batches", "tokens"])
@pytest.mark.parametrize("second", [{"initial_epoch": 1, "epochs": 2}, {"epochs": 1}], ids=str)
def test_a_second_fit_goes_on_counting(unit, second):
    model, callback = recorder(), ScheduledSampling(*EACH_UNIT[unit])
    fit(model, callback)
    fit(model, callback, **second)
    assert_seen(model, falling(range(8)))


def test_the_logs_have_epsilon_and_the_share_that_each_epoch_sampled():
    model, batch_logs = recorder(), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch_logs.append(dict(logs))
    )
    callback = ScheduledSampling(lambda batch: [0, 1, 0, 0, 1, 1, 1, 0][batch])
    history = fit(model, callback, after=[note], epochs=2).history
    assert history["teacher_forcing_probability"] == [0, 0]
    assert history["sampled_share"] == [0.75, 0.25]
    assert batch_logs[1] == {"loss": 0, "teacher_forcing_probability": 1, "sampled_share": 0.5}


def test_every_flags_layer_is_found_however_deep():
    model = recorder()
    nested = SamplingFlags()
    model.inner = keras.Sequential([keras.Sequential([nested])])
    seen = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(float(nested.teacher_forcing_probability))
    )
    fit(model, ScheduledSampling(schedules.Constant(0.25)), after=[note])
    assert seen == [0.25]


def test_a_later_fit_without_the_callback_has_the_layers_own_epsilon(tmp_path):
    model, path = recorder(), tmp_path / "model.weights.h5"
    saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    fit(model, ScheduledSampling(schedules.Constant(0.25)), after=[saving])
    for _ in ("in memory", "from the file"):
        fit(model, keras.callbacks.Callback())
        assert_seen(model, [0.25] * 4 + [1] * 4)
        model.load_weights(path)


def test_a_schedule_cannot_count_the_tokens_among_floats():
    floats = tf.data.Dataset.from_tensors((TOKENS.astype("float32"), TOKENS))
    with pytest.raises(InputError, match="integer ids"):
        fit(recorder(), ScheduledSampling(*EACH_UNIT["tokens"]), floats)


def test_a_layer_made_in_build_has_its_epsilon_after_the_first_batch():
    class Lazy(keras.Model):
        def build(self, shape):
            self.flags = SamplingFlags()

        def call(self, tokens):
            return self.flags(tokens, training=True)

        def train_step(self, data):
            self(data[0])
            return {}

    model = Lazy()
    model.compile(run_eagerly=True)
    fit(model, ScheduledSampling(schedules.Constant(0)))
    assert model.flags.counts.sampled_tokens >= 3 * BATCH_TOKENS


def test_a_model_with_nothing_to_schedule_is_refused():
    model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(7)])
    model.compile(loss="mse")
    with pytest.raises(InputError, match="nothing to schedule"):
        fit(model, ScheduledSampling())


def test_a_flags_layer_that_never_draws_is_refused():
    with pytest.raises(InputError, match="not called with training=True"):
        fit(recorder(draws=False), ScheduledSampling())


def test_a_schedule_that_leaves_zero_to_one_stops_the_run():
    model = recorder()
    with pytest.raises(InputError, match=r"in \[0, 1\].*returned -0.5 at 3"):
        fit(model, ScheduledSampling(lambda batch: 1 - batch / 2))
    assert_seen(model, [1, 0.5, 0])


def test_a_schedule_over_the_run_needs_to_know_its_length():
    unknown = batches().filter(tf.autograph.experimental.do_not_convert(lambda x, y: True))
    with pytest.raises(InputError, match="size is unknown"):
        fit(recorder(), ScheduledSampling(schedules.Linear(0)), unknown)
    model = recorder()
    fit(model, ScheduledSampling(schedules.Linear(0)), unknown.repeat(), steps_per_epoch=8)
    assert_seen(model, falling(range(8)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.75,), "must be a callable"),
        ((schedules.Linear,), "must be a callable"),
        ((schedules.Linear(), "tokens"), "counts 'run'"),
        ((lambda _: 1, "epochs"), "`unit` must be one of"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        ScheduledSampling(*arguments)
