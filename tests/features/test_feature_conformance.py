import keras
import numpy as np
import pytest
from conformance import Case, StepTests, WholeModelTests, decode
from token_batch import FLAGS, IS_TOKEN, TARGET, X
from toy_features import toy_features, toy_reader


def steady_encoder():
    """It gives the same states in training as outside it."""
    gru = keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True))
    return keras.Sequential([keras.layers.Conv1D(4, 2, strides=2), gru])


class Features(Case):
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


CASES = {"own encoder": Features(aligned=False), "aligned": Features(aligned=True)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
class TestSteps(StepTests):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
class TestWholeModel(WholeModelTests):
    pass
