"""What a release stored opens, whole, in every later one. store_retrofit.py made the files."""

import json
import shutil

import keras
import numpy as np
import pytest
import store_retrofit as store
from store import EPOCHS, TOKENS, logits, stored_folders, stored_versions


def test_todays_formats_have_their_files():
    assert store.VERSIONS in stored_versions(store.FOLDER)


@pytest.mark.parametrize("path", stored_folders(store.FOLDER))
def test_a_retrofitted_cell_opens_and_a_two_pass_run_resumes(path, tmp_path):
    folder = shutil.copytree(path, tmp_path / "retrofit")
    expected = json.loads((folder / "expected.json").read_text())
    own = keras.saving.load_model(folder / "cell.keras")
    np.testing.assert_allclose(logits(own), expected["cell"], atol=1e-4)
    opened = keras.saving.load_model(folder / "run/checkpoint.keras")
    assert opened.feed.temperature == 0.7
    for trainer in (opened, store.fit_two_pass(folder, EPOCHS)):
        found = trainer.model({"decoder_input": TOKENS})[:, -1]
        np.testing.assert_allclose(found, expected["two passes"], atol=1e-5)
    assert int(store.fit_two_pass(folder, EPOCHS + 1).optimizer.iterations) == EPOCHS + 1
