"""What a release stored opens, whole, in every later one. store_forecaster.py made the files."""

import json
import shutil

import h5py
import keras
import numpy as np
import pytest
import store_forecaster as store
import tensorflow as tf
from store import EPOCHS, STORED, stored_folders, stored_versions
from toy import command

import ss_keras


def test_todays_formats_have_their_files():
    assert store.VERSIONS in stored_versions(store.FOLDER)


@pytest.mark.parametrize("path", stored_folders(store.FOLDER))
def test_a_forecaster_opens_serves_and_resumes(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "forecaster")
    expected = json.loads((folder / "expected.json").read_text())
    model, own = (keras.saving.load_model(folder / f"{x}.keras") for x in ("model", "own"))
    np.testing.assert_allclose(own(store.VALUES), expected["own"], atol=1e-4)
    assert command("verify", folder / "export") == 0
    rows = tf.constant(store.series().to_numpy("float64")[None])
    export = tf.saved_model.load(folder / "export/1")
    served = export.signatures["serving_default"](
        history=rows[:, :4], future_inputs=rows[:, 4:7, 3:]
    )
    resumed = store.fit_forecaster(folder, EPOCHS)
    for found in (store.forecasts(model), served["forecast"][0], store.forecasts(resumed)):
        np.testing.assert_allclose(found, expected["forecasts"], atol=1e-4)
    model.save(folder / "again.keras")
    again = keras.saving.load_model(folder / "again.keras")
    assert store.forecasts(again) == store.forecasts(model)
    assert int(store.fit_forecaster(folder, EPOCHS + 1).optimizer.iterations) == EPOCHS + 1


def test_a_forecaster_of_format_1_keeps_its_scaling_and_its_loss():
    """The figures are those of the release that stored it."""
    model = keras.saving.load_model(STORED / "2/forecaster/model.keras")
    series = store.series().astype(float)
    series.iloc[2], series["b"] = 999, series.b / 1000
    found = model.forecast(series[:4], series).to_numpy()[-1]
    loss = model.train_step(next(iter(model.make_dataset(series, shuffle=False))))["loss"]
    np.testing.assert_allclose([*found, loss], [8.89113, 0.0180604, 6.12618], rtol=1e-4)


def test_a_new_model_takes_the_weights_of_format_1(tmp_path):
    path = STORED / "2/forecaster/model.keras"
    keras.saving.load_model(path).save_weights(tmp_path / "old.weights.h5")
    with h5py.File(tmp_path / "old.weights.h5", "a") as file:
        del file["vars/notes"]  # The release wrote none.
    expected = json.loads(path.with_name("expected.json").read_text())["forecasts"]
    for weights in (path, tmp_path / "old.weights.h5"):
        roles = {"past_inputs": "past", "future_inputs": "future"}
        model = ss_keras.Forecaster.from_series(store.series(), 4, 3, units=4, **roles)
        model.compile("adam")
        model.load_weights(weights)
        np.testing.assert_allclose(store.forecasts(model), expected, atol=1e-4)
    with pytest.raises(ss_keras.InputError, match="Train a new one"):
        model.forecast(store.series()[:4], store.series(), quantiles=0.9)
