"""The identities that hold for every model. A new kind of model adds a case to `CASES`."""

from typing import ClassVar

import keras
import numpy as np
import pytest
import tensorflow as tf
import toy_transformer
from token_batch import FLAGS, IS_TOKEN, TARGET, BagEncoder, X, assert_close, make
from toy import randomize, toy_corpus
from toy_features import toy_features, toy_reader

import ss_keras
from ss_keras.serving.manifest import read_manifest
from ss_keras.tokens.decoder import RNNDecoder
from ss_keras.tokens.sequence_model import SequenceModel
from ss_keras.tokens.special_tokens import START_ID


def decode(model, state, memory, runs_free):
    """The outputs of the inference step, fed the truth or else what it gave."""
    own, outputs = np.full(len(TARGET), START_ID), []
    for true in X["decoder_input"].T:
        step = model.decoder.step(own if runs_free else true, state, memory)
        state, own = step.state, np.argmax(step.logits, -1)
        outputs.append(step.logits)
    return np.stack(outputs, 1)


def steady_encoder():
    """It gives the same states in training as outside it."""
    gru = keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True))
    return keras.Sequential([keras.layers.Conv1D(4, 2, strides=2), gru])


class OwnParts:
    """A case gives a model with random weights, one batch, and its results by other routes."""

    x, y, flags, counted = X, TARGET, FLAGS, IS_TOKEN  # `counted` picks the outputs that matter
    can_be_saved = False

    def make(self):
        decoder = RNNDecoder(keras.layers.GRUCell(4), 12, 3, ss_keras.Attention(3, 4))
        return randomize(SequenceModel(BagEncoder(), decoder))

    def one_step_at_a_time(self, model, runs_free):
        return decode(model, *model.decoder.start(model.encoder(X["source"])), runs_free)

    def alone(self, row):
        """One row of `x` and its flags, with no padding."""
        x = {**X, "flags": FLAGS}
        return {k: v[row, (v if k == "source" else TARGET)[row] != 0][None] for k, v in x.items()}


class Text(OwnParts):
    can_be_saved = True
    lines = ("eins zwei", "", "acht sieben drei eins")

    def __init__(self, variant):
        self.variant = variant

    def make(self):
        return make(self.variant, max_length=8)

    def dataset(self, model):
        return model.make_dataset(toy_corpus(12), batch_size=4)

    def in_python(self, model):
        return [line.encode() for line in model.translate(self.lines)]

    def served(self, signature):
        return signature(text=tf.constant(self.lines))["translation"].numpy().tolist()


class Features:
    can_be_saved = True
    rows, y, flags, counted = toy_features(3)[0], TARGET, FLAGS, IS_TOKEN

    def __init__(self, aligned):
        self.aligned = aligned
        lengths = IS_TOKEN.sum(1) if aligned else 2 * (X["source"] != 0).sum(1)
        is_frame = np.arange(max(lengths)) < lengths[:, None]
        frames = np.random.default_rng(0).normal(size=(*is_frame.shape, 3)) * is_frame[..., None]
        self.x = {**X, "source": np.float32(frames), "source_length": np.int32(lengths)}

    def make(self):
        encoder = keras.layers.GRU(3, return_sequences=True) if self.aligned else steady_encoder()
        return toy_reader(encoder, aligned=self.aligned, dropout=0)

    def one_step_at_a_time(self, model, runs_free):
        state, memory = model.decoder.start(model.encode(model.read_source(self.x)))
        return decode(model, state, memory, runs_free)

    def alone(self, row):
        steps = {"source": self.x["source_length"][row]}
        x = {**self.x, "flags": FLAGS}
        del x["source_length"]
        return {k: v[row : row + 1, : steps.get(k, IS_TOKEN[row].sum())] for k, v in x.items()}

    def dataset(self, model):
        return model.make_dataset(*toy_features(labels=self.aligned), batch_size=4)

    def in_python(self, model):
        return [line.encode() for line in model.generate(self.rows)]

    def served(self, signature):
        return [signature(features=row[None])["text"].numpy()[0] for row in self.rows]


class Values:
    can_be_saved = True
    series = np.random.default_rng(0).normal(size=(21, 2))
    inputs: ClassVar = {"history": series[:18].reshape(3, 6, 2)}
    y, flags = series[:12].reshape(3, 4, 2), np.int32([[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 0]])
    x, counted = {**inputs, "truth": y}, np.ones(y.shape, bool)

    def make(self):
        return ss_keras.Forecaster.from_series(self.series, 6, 4, units=5, mix_channels=True)

    def one_step_at_a_time(self, model, runs_free):
        cell = model.network.cell
        frame = model.network.scaling.frame(self.x["history"], [0, 1], "standardize")
        values = np.float32(frame.scale(np.concatenate([self.x["history"], self.y], 1)))
        known = np.float32(np.stack([frame.level, frame.spread], -1).reshape(3, 4))
        states, outputs = cell.get_initial_state(3), []
        for time in range(9):
            fed = outputs[-1] if runs_free and time >= 6 else values[:, time]
            output, states = cell(tf.concat([fed, known, tf.zeros([3, 1])], -1), states)
            outputs.append(output)
        return frame.unscale(np.stack(outputs[5:], 1)).numpy()

    def alone(self, row):
        return {name: x[row : row + 1] for name, x in {**self.x, "flags": self.flags}.items()}

    def dataset(self, model):
        return model.make_dataset(self.series, batch_size=4)

    def in_python(self, model):
        return np.float32(model.predict(self.inputs))

    def served(self, signature):
        return np.float32(signature(history=tf.constant(self.x["history"]))["forecast"])


class Parallel:
    """Its first pass reads the truth, so it never runs free. Its user exports it."""

    can_be_saved, runs_free, can_be_published = True, False, False
    x, y = toy_transformer.X, toy_transformer.TARGET
    flags, counted = np.int32(y % 2 * np.arange(5) > 0), y != 0

    def make(self):
        model = toy_transformer.transformer()
        model.compile(loss=toy_transformer.LOSS)
        return ss_keras.TwoPass(model)

    def one_step_at_a_time(self, model, runs_free):
        true = self.x["decoder_input"]
        prefix, outputs = true[:, :1], []
        for time in range(1, 6):
            outputs.append(model.model({**self.x, "decoder_input": prefix})[:, -1])
            own = np.int32(np.argmax(outputs[-1], -1))[:, None]
            prefix = np.concatenate([prefix, own if runs_free else true[:, time : time + 1]], 1)
        return np.stack(outputs, 1)

    def alone(self, row):
        x = {**self.x, "flags": self.flags}
        return {k: v[row, (v if k == "source" else self.y)[row] != 0][None] for k, v in x.items()}

    def dataset(self, model):
        return tf.data.Dataset.from_tensor_slices((self.x, self.y)).batch(2)


CASES = {
    "own parts": OwnParts(),
    "own encoder": Features(aligned=False),
    "aligned": Features(aligned=True),
    "forecaster": Values(),
    "two passes": Parallel(),
    **{name: Text(name) for name in ("default", "deep-lstm-dot", "deep-gru", "paddle")},
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# These trace whole graphs, so the first tier takes only the default models.
every_whole_model = pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=name, marks=() if name in ("default", "forecaster") else pytest.mark.slow
        )
        for name, case in CASES.items()
        if case.can_be_saved and name != "deep-gru"
    ],
)


@every_case
@pytest.mark.parametrize("probability", [1, 0], ids=["teacher forcing", "free running"])
def test_the_ends_of_a_schedule_are_the_inference_step(case, probability):
    if not (probability or getattr(case, "runs_free", True)):
        pytest.skip("It does not run free.")
    model = case.make()
    model.sampling_flags.teacher_forcing_probability.assign(probability)
    found = model(case.x, training=True).numpy()[case.counted]
    assert_close(found, case.one_step_at_a_time(model, not probability)[case.counted])
    assert not np.allclose(found, case.one_step_at_a_time(model, probability)[case.counted])


@every_case
def test_padding_and_other_rows_change_nothing(case):
    model, x = case.make(), {**case.x, "flags": case.flags}
    with_empty_row = {name: np.concatenate([part, 0 * part[:1]]) for name, part in x.items()}
    together = model(with_empty_row).numpy()
    assert np.isfinite(together).all()
    for row in (0, 1):
        outputs = model(case.alone(row))[0]
        assert_close(outputs, together[row, : len(outputs)])


@every_case
def test_the_traced_step_has_the_gradients_of_the_eager_one(case):
    model = case.make()
    model.compile("sgd")
    batch = model.step.objective.read(({**case.x, "flags": case.flags}, case.y), training=True)
    functions = (tf.function(model.step.gradients, autograph=False), model.step.gradients)
    traced, eager = (tf.nest.flatten(f(batch, tf.constant(1, tf.uint32))) for f in functions)
    assert any(np.any(gradient) for gradient in eager[3:])
    for pair in zip(traced, eager, strict=True):
        assert_close(*pair)


@every_whole_model
@pytest.mark.filterwarnings("ignore:.*cut")
def test_a_saved_model_and_a_published_one_answer_as_python_does(case, tmp_path):
    model = case.make()
    model.save(tmp_path / "model.keras")
    opened = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(opened(case.x), model(case.x))
    if not getattr(case, "can_be_published", True):
        return
    path = ss_keras.publish(opened, tmp_path / "base", max_wait=7, batch_requests=True)
    assert read_manifest(path)["max_wait"] == 7
    assert read_manifest(path)["batch_requests"] is True
    export = tf.saved_model.load(path)
    np.testing.assert_equal(
        case.served(export.signatures["serving_default"]), case.in_python(model)
    )


@every_whole_model
def test_a_resumed_run_is_the_unbroken_one(case, tmp_path):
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
        callbacks = [sampling, ss_keras.RunLength(steps=7), ss_keras.Checkpoint(folder, 0), *extra]
        model.fit(dataset, callbacks=callbacks, verbose=0)
        return [variable.numpy() for variable in variables]

    unbroken = fit(tmp_path / "a")
    with pytest.raises(MemoryError):
        fit(tmp_path / "b", keras.callbacks.LambdaCallback(on_train_batch_end=crash))
    for resumed, expected in zip(fit(tmp_path / "b"), unbroken, strict=True):
        np.testing.assert_allclose(resumed, expected, atol=1e-6)
    assert model.sampling_flags.counts.batches == 7
