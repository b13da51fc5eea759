from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf
from conformance import Case, StepTests, WholeModelTests

import ss_keras


class Values(Case):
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


@pytest.mark.parametrize("case", [Values()], ids=["forecaster"])
class TestConformance(StepTests, WholeModelTests):
    pass
