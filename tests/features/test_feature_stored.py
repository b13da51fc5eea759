"""What a release stored opens, whole, in every later one. store_encoder.py made the files."""

import json
import shutil

import keras
import numpy as np
import pytest
import store_encoder as store
import tensorflow as tf
from store import EPOCHS, stored_folders, stored_versions
from toy import command


def test_todays_formats_have_their_files():
    assert store.VERSIONS in stored_versions(store.FOLDER)


@pytest.mark.slow
@pytest.mark.parametrize("path", stored_folders(store.FOLDER))
def test_an_own_encoder_opens_serves_and_resumes(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "encoder")
    expected = json.loads((folder / "expected.json").read_text())
    for aligned in (False, True):
        opened = keras.saving.load_model(folder / f"run-{aligned}/checkpoint.keras")
        for model in (opened, store.fit_encoder(folder, EPOCHS, aligned)):
            found = store.frame_logits(model)
            np.testing.assert_allclose(found, expected["logits"][aligned], atol=1e-4)
    assert int(store.fit_encoder(folder, EPOCHS + 1, True).optimizer.iterations) == EPOCHS + 1
    assert command("verify", folder / "export") == 0
    export = tf.saved_model.load(folder / "export/1")
    labels = export.signatures["serving_default"](features=store.FRAMES)["text"].numpy()
    assert [line.decode() for line in labels] == expected["labels"]
