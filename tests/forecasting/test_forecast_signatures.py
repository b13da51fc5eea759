"""A forecaster's export, called through a session as a server calls it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from toy import command, toy_files
from toy_series import first_batch, toy_forecaster, toy_frame
from toy_server import served

import ss_keras
from ss_keras.serving import export_format, publishing

MODEL = toy_forecaster()
MODEL.calibrate(toy_frame(seed=2))
HISTORY, FUTURE = map(first_batch(MODEL, toy_frame(320), 300)[0].get, ("history", "future_inputs"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return ss_keras.publish(MODEL, tmp_path_factory.mktemp("load"))


@pytest.fixture(scope="module")
def call(published):
    server = served(published)
    return lambda history, future: server(history=history, future_inputs=future)["forecast"]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_the_export_equals_python(call):
    assert_close(call(HISTORY, FUTURE), MODEL.forecast(HISTORY, FUTURE))
    assert call(HISTORY[:0], FUTURE[:0]).shape == (0, 4, 2)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.0, 5.0, 1.7e308, [[1e308], [-1e308]] * 3])
def test_an_awkward_row_gets_nan_only_if_it_is_empty_and_changes_no_other(call, value):
    history, future = HISTORY[:3].copy(), FUTURE[:3].copy()
    history[1], future[1] = value, np.ravel(value)[0]
    found = call(history, future)
    assert (np.isfinite(found[1]) == np.isfinite(value).all()).all()
    np.testing.assert_array_equal(found[::2], call(HISTORY[:3], FUTURE[:3])[::2])


def test_a_history_may_have_any_length(call):
    longer = np.concatenate([HISTORY[5:8], HISTORY[:3]], 1)
    assert_close(call(longer, FUTURE[:3]), call(HISTORY[:3], FUTURE[:3]))
    assert_close(call(HISTORY[:3, 3:], FUTURE[:3]), MODEL.forecast(HISTORY[:3, 3:], FUTURE[:3]))
    assert np.isnan(call(HISTORY[:3, :0], FUTURE[:3])).all()


def test_publish_takes_other_levels(tmp_path):
    version = publishing.publish(MODEL, tmp_path, quantiles=(0.25, 0.75))
    assert publishing.verify(version)["quantiles"] == [0.25, 0.75]


def test_quantiles_have_a_signature_of_their_own(published):
    server, inputs = served(published), {"history": HISTORY[:9], "future_inputs": FUTURE[:9]}
    assert server(**inputs).keys() == {"forecast"}
    found, levels = server("quantiles", **inputs), publishing.verify(published)["quantiles"]
    expected = MODEL.forecast(*inputs.values(), quantiles=levels)
    assert_close(found["forecast"], expected[..., 0])
    assert_close(found["quantiles"], expected[..., 1:])


def test_future_inputs_have_the_order_of_the_frame():
    model, frame = (
        toy_forecaster(past_inputs=None, future_inputs=["weather", "price"]),
        toy_frame(10),
    )
    signatures, rows = model.make_signatures(), frame.to_numpy()[None]
    assert signatures.manifest()["columns"]["future_inputs"] == ["price", "weather"]
    found = signatures.function(rows[:, :6], rows[:, 6:, [0, 2]])["forecast"][0]
    assert_close(found, model.forecast(frame[:6], frame))


def test_a_misshapen_request_is_refused_and_fails_no_other(call):
    history, future = HISTORY[:2], FUTURE[:2]
    wrong = [1.0, history[0], history[..., None], history[:, :, 1:]]
    requests = [(x, future, r"`history` must be \[rows, steps, 4 columns\]") for x in wrong]
    requests += [
        (history, future[:, 1:], "`future_inputs` must"),
        (history, future[:1], "same number"),
    ]
    expected = call(history, future)

    def send(request):
        with pytest.raises(tf.errors.InvalidArgumentError, match=request[2]):
            call(*request[:2])
        assert_close(call(history, future), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, requests * 4))


def test_verify_reads_the_manifest_and_holds_the_export_to_it(published, tmp_path):
    manifest = publishing.verify(published)
    assert manifest["columns"]["targets"] == ["load", "sales"]
    assert manifest["format_version"] > 1  # The releases for text alone refuse it.
    assert manifest["kind"] == "forecast"
    path = Path(shutil.copytree(published, tmp_path / "1"), export_format.MANIFEST)
    for change, message in (
        ({"horizon": 5}, "as its manifest says"),
        ({"context": "6"}, "damaged"),
    ):
        path.write_text(json.dumps({**manifest, "model": manifest["model"] | change}))
        with pytest.raises(ss_keras.InputError, match=message):
            publishing.verify(tmp_path)


def test_what_is_for_text_is_refused(published, tmp_path, capsys):
    with pytest.raises(ss_keras.InputError, match="without `beam_size`"):
        ss_keras.publish(MODEL, tmp_path / "none", beam_size=2)
    assert not (tmp_path / "none").exists()
    MODEL.save(tmp_path / "model.keras")
    for path in (published, tmp_path / "model.keras"):
        assert command("evaluate", path, *toy_files(tmp_path)[:2]) == 2
        assert "Forecaster" in capsys.readouterr().err
