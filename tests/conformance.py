"""The identities that hold for every model.

A kind of model writes a `Case` in its own folder of tests, and subclasses the suites there:

    @pytest.mark.parametrize("case", [MyCase()], ids=["mine"])
    class TestConformance(StepTests, WholeModelTests):
        pass
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from token_batch import FLAGS, IS_TOKEN, TARGET, X, assert_close

import ss_keras
from ss_keras.serving.manifest import read_manifest
from ss_keras.tokens.special_tokens import START_ID
from ss_keras.training import default_schedule
from ss_keras.training.metadata import metadata_of
from ss_keras.training.run import Run


class Case:
    """A model with random weights, one batch, and the model's results by other routes."""

    x: dict  # A batch of at least two rows, with the true values that the model may be fed
    y: np.ndarray
    flags: np.ndarray  # (rows, steps): 1 where the model is fed its own output
    counted: np.ndarray  # Picks the outputs that are not padding
    runs_free = can_be_published = True

    def make(self):
        """A new model."""
        raise NotImplementedError

    def one_step_at_a_time(self, model, runs_free):
        """The outputs for `x` from a plain loop, fed its own outputs or else the truth."""
        raise NotImplementedError

    def alone(self, row):
        """One row of `x` and its flags, with no padding."""
        raise NotImplementedError

    def dataset(self, model):
        """A few batches for `fit`. This and the next two are for `WholeModelTests`."""
        raise NotImplementedError

    def in_python(self, model):
        """The model's answer to some request."""
        raise NotImplementedError

    def served(self, signature):
        """The answer of an export's default signature to the same request."""
        raise NotImplementedError


class TokenCase(Case):
    """For a `SequenceModel` that reads ids."""

    x, y, flags, counted = X, TARGET, FLAGS, IS_TOKEN

    def one_step_at_a_time(self, model, runs_free):
        return decode(model, *model.decoder.start(model.encoder(X["source"])), runs_free)

    def alone(self, row):
        x = {**X, "flags": FLAGS}
        return {k: v[row, (v if k == "source" else TARGET)[row] != 0][None] for k, v in x.items()}


def decode(model, state, memory, runs_free):
    """The outputs of the inference step, fed the truth or else what it gave."""
    own, outputs = np.full(len(TARGET), START_ID), []
    for true in X["decoder_input"].T:
        step = model.decoder.step(own if runs_free else true, state, memory)
        state, own = step.state, np.argmax(step.logits, -1)
        outputs.append(step.logits)
    return np.stack(outputs, 1)


class StepTests:
    """What one batch gives."""

    @pytest.mark.parametrize("probability", [1, 0], ids=["teacher forcing", "free running"])
    def test_the_ends_of_a_schedule_are_the_inference_step(self, case, probability):
        if not (probability or case.runs_free):
            pytest.skip("It does not run free.")
        model = case.make()
        model.sampling_flags.teacher_forcing_probability.assign(probability)
        found = model(case.x, training=True).numpy()[case.counted]
        assert_close(found, case.one_step_at_a_time(model, not probability)[case.counted])
        assert not np.allclose(found, case.one_step_at_a_time(model, probability)[case.counted])

    def test_padding_and_other_rows_change_nothing(self, case):
        model, x = case.make(), {**case.x, "flags": case.flags}
        with_empty_row = {name: np.concatenate([part, 0 * part[:1]]) for name, part in x.items()}
        together = model(with_empty_row).numpy()
        assert np.isfinite(together).all()
        for row in (0, 1):
            outputs = model(case.alone(row))[0]
            assert_close(outputs, together[row, : len(outputs)])

    def test_the_traced_step_has_the_gradients_of_the_eager_one(self, case):
        model = case.make()
        model.compile("sgd")
        batch = model.step.objective.read(({**case.x, "flags": case.flags}, case.y), training=True)
        functions = (tf.function(model.step.gradients, autograph=False), model.step.gradients)
        traced, eager = (tf.nest.flatten(f(batch, tf.constant(1, tf.uint32))) for f in functions)
        assert any(np.any(gradient) for gradient in eager[3:])
        for pair in zip(traced, eager, strict=True):
            assert_close(*pair)


class WholeModelTests:
    """Saving, publishing and resuming. These trace whole graphs, so mark variants `slow`."""

    @pytest.mark.filterwarnings("ignore:.*cut")
    def test_a_saved_model_and_a_published_one_answer_as_python_does(self, case, tmp_path):
        model = case.make()
        model.save(tmp_path / "model.keras")
        opened = keras.saving.load_model(tmp_path / "model.keras")
        np.testing.assert_array_equal(opened(case.x), model(case.x))
        if not case.can_be_published:
            return
        path = ss_keras.publish(opened, tmp_path / "base", max_wait=7, batch_requests=True)
        assert read_manifest(path)["max_wait"] == 7
        assert read_manifest(path)["batch_requests"] is True
        export = tf.saved_model.load(path)
        np.testing.assert_equal(
            case.served(export.signatures["serving_default"]), case.in_python(model)
        )

    def test_a_resumed_run_is_the_unbroken_one(self, case, tmp_path):
        model = case.make()
        model.compile("adam", jit_compile=False)
        dataset, variables = case.dataset(model), [*model.weights, *model.optimizer.variables]
        first = [variable.numpy() for variable in variables]

        def crash(*_, **__):
            if model.run.step == 5:
                raise MemoryError

        def fit(folder, *extra):
            for variable, value in zip(variables, first, strict=True):
                variable.assign(value)
            sampling = ss_keras.ScheduledSampling(ss_keras.schedules.Linear(0.2))
            callbacks = [
                sampling,
                ss_keras.RunLength(steps=7),
                ss_keras.Checkpoint(folder, 0),
                *extra,
            ]
            model.fit(dataset, callbacks=callbacks, verbose=0)
            return [variable.numpy() for variable in variables]

        unbroken = fit(tmp_path / "a")
        with pytest.raises(MemoryError):
            fit(tmp_path / "b", keras.callbacks.LambdaCallback(on_train_batch_end=crash))
        for resumed, expected in zip(fit(tmp_path / "b"), unbroken, strict=True):
            np.testing.assert_allclose(resumed, expected, atol=1e-6)
        assert model.sampling_flags.counts.batches == 7


def assert_a_checkpoint_knows_the_layers(wrap, folder):
    """For a model that `wrap` makes around a user's layers. A `.keras` file changes nothing."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def identity(model):
        model.compile(loss=loss)
        return {**model.identity(), "feed": None}

    pooled = ([keras.Input((None, 3)), keras.layers.MaxPooling1D(n)] for n in (2, 3))
    model, other = (wrap(keras.Sequential([*x, keras.layers.Dense(2)])) for x in pooled)
    model.save(folder / "model.keras")
    opened = keras.saving.load_model(folder / "model.keras")
    assert identity(opened) == identity(model) != identity(other)


def assert_xla_knows_how_often_each_loop_runs(model, dataset):
    model.compile()
    model.make_train_function()
    batch = model.step.objective.read(next(iter(dataset)), training=True)
    function = model.step.compiled_gradients.experimental_get_compiler_ir
    lines = function(batch, tf.constant(1, tf.uint32), 1.0)("optimized_hlo").splitlines()
    loops = [line for line in lines if " while(" in line]
    assert len(loops) >= 2
    assert all("known_trip_count" in line for line in loops)


def default_schedule_of(model, dataset=None):
    return repr(default_schedule.choose(model, Run(metadata=metadata_of(dataset))).schedule)


def spoiled(ids, value):
    ids = np.array(ids)
    ids[0, 1] = value
    return ids


def assert_refused(model, x, y, message):
    before = model.get_weights()
    with pytest.raises(ss_keras.InputError, match=message):
        model.train_on_batch(x, y)
    np.testing.assert_equal(model.get_weights(), before)
