"""What the shared training code does for a forecaster."""

import numpy as np
from conformance import assert_xla_knows_how_often_each_loop_runs, default_schedule_of
from toy_series import toy_forecaster, toy_frame

import ss_keras
from ss_keras.schedules import Constant, Linear

FALLING = Linear(0.0, initial=0.5, length=0.6, unit="run")


def test_a_forecaster_has_its_schedule_and_one_of_format_1_keeps_those_that_it_had():
    model = ss_keras.Forecaster.from_series(np.arange(40.0), 4, 6, units=2)
    assert default_schedule_of(model) == repr(Linear(0.5))
    for horizon, expected in ((5, Constant(0.75)), (6, FALLING)):
        old = ss_keras.Forecaster(model.columns, context=4, horizon=horizon, is_format_1=True)
        assert default_schedule_of(old) == repr(expected)


def test_xla_knows_how_often_each_loop_runs():
    model = toy_forecaster()
    assert_xla_knows_how_often_each_loop_runs(model, model.make_dataset(toy_frame()))
