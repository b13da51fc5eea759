"""Makes the stored files of a forecaster. ../store.py runs it."""

import json

import keras
import numpy as np
import pandas as pd
from store import EPOCHS
from toy import randomize

import ss_keras
from ss_keras.serving import export_format

FOLDER = "forecaster"
VERSIONS = {
    "model": ss_keras.Forecaster.format_version,
    "export": export_format.FORMAT_VERSION,
}
VALUES = np.float32([[[0.5, 0], [2, 1], [-1, 0]]])


def series():
    """Whole numbers, which are the same on every machine."""
    steps = np.arange(24)
    columns = {"a": steps * 7 % 11, "b": steps % 4, "past": steps % 3, "future": steps % 5}
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=24, freq="h"))


def fit_forecaster(folder, epochs):
    roles = {"past_inputs": "past", "future_inputs": "future"}
    model = ss_keras.Forecaster.from_series(series(), 4, 3, units=4, **roles)
    model.compile(run_eagerly=True)
    callbacks = [ss_keras.ScheduledSampling(), ss_keras.Checkpoint(folder / "run")]
    model.fit(model.make_dataset(series()), epochs=epochs, callbacks=callbacks, verbose=0)
    return model


def forecasts(model):
    return model.forecast(series()[:4], series()).to_numpy().tolist()


def main(folder):
    model = fit_forecaster(folder, EPOCHS)
    values = keras.Input((None, 2))
    cell = ss_keras.ScheduledSamplingValueCell(keras.layers.LSTMCell(3), 1)
    own = randomize(keras.Model(values, keras.layers.RNN(cell)(values)))
    model.save(folder / "model.keras")
    own.save(folder / "own.keras")
    ss_keras.publish(model, folder / "export")
    expected = {
        "versions": VERSIONS,
        "forecasts": forecasts(model),
        "own": own(VALUES).numpy().tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
