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
        options = {"units": 5, "mix_channels": True, "season": 3}
        return ss_keras.Forecaster.from_series(self.series, 6, 4, **options)

    def one_step_at_a_time(self, model, runs_free):
        cell, (kernel, correction) = model.network.cell, model.network.linear.get_weights()
        scale = model.network.scale_of(self.x)
        values = scale.scale(np.concatenate([self.x["history"], self.y], 1)).numpy()
        hints = np.stack([scale.level, scale.spread, np.zeros((3, 1, 2))], -1).reshape(3, 6)
        states, outputs, recent = cell.get_initial_state(3), [], np.zeros((3, 2, 6))
        for time in range(9):
            fed = outputs[-1] if runs_free and time >= 6 else values[:, time]
            recent = np.concatenate([recent[:, :, 1:], fed[:, :, None]], -1)
            pull = np.nan_to_num(scale.anchor[:, 0] - recent.mean(-1)).clip(-10, 10)
            linear = recent @ kernel[:6, 0] + pull * kernel[6] + kernel[7]
            inputs = np.hstack([fed, hints, linear, recent[:, :, -3], np.zeros((3, 1))])
            output, states = cell(np.float32(inputs), states)
            outputs.append(linear + output.numpy() * (correction if runs_free else 1))
        return scale.unscale(np.stack(outputs[5:], 1)).numpy()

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
