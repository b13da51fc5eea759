import numpy as np
import pytest
import tensorflow as tf
import toy_transformer
from conformance import Case, StepTests, WholeModelTests

import ss_keras


class Parallel(Case):
    """Its first pass reads the truth, so it never runs free. Its user exports it."""

    runs_free = can_be_published = False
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


@pytest.mark.parametrize("case", [Parallel()], ids=["two passes"])
class TestSteps(StepTests):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("case", [Parallel()], ids=["two passes"])
class TestWholeModel(WholeModelTests):
    pass
