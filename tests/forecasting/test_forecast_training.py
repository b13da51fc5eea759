"""What the shared training code does for a forecaster."""

import numpy as np
import pytest
from conformance import assert_xla_knows_how_often_each_loop_runs, default_schedule_of
from toy_series import toy_forecaster, toy_frame

import ss_keras
from ss_keras.schedules import Constant, Linear

FALLING = Linear(0.0, initial=0.5, length=0.6, unit="run")


@pytest.mark.parametrize(
    ("horizon", "values_per_step", "expected"),
    [(5, 1, Constant(0.75)), (6, 1, FALLING), (20, 4, Constant(0.75)), (21, 4, FALLING)],
)
def test_a_forecast_in_few_steps_is_sampled_less(horizon, values_per_step, expected):
    options = {"values_per_step": values_per_step, "units": 2}
    model = ss_keras.Forecaster.from_series(np.arange(40.0), 4, horizon, **options)
    assert default_schedule_of(model) == repr(expected)


def test_xla_knows_how_often_each_loop_runs():
    model = toy_forecaster()
    assert_xla_knows_how_often_each_loop_runs(model, model.make_dataset(toy_frame()))
