"""What stock callbacks see of scores that are taken every so many steps."""

import csv
import types

import keras
import pytest
from toy import toy_corpus, toy_model

import ss_keras
from ss_keras.tokens.scoring import MONITORS


@pytest.mark.parametrize(
    ("is_monitored", "expected"), [(False, [1, 1, 3, 4]), (True, [1, 2, 3, 4])]
)
def test_every_epoch_logs_a_score_and_a_monitor_gets_a_new_one(
    tmp_path, monkeypatch, is_monitored, expected
):
    def step_as_score(*_):
        return types.SimpleNamespace(**dict.fromkeys([*MONITORS, "length_ratio"], model.run.step))

    monkeypatch.setattr("ss_keras.tokens.translation_score.score", step_as_score)
    monkeypatch.setattr(ss_keras.Seq2Seq, "generate_texts", lambda *_: [])
    model = toy_model(corpus := toy_corpus(4))
    model.compile(run_eagerly=True)
    callbacks = [
        ss_keras.TranslationScore(toy_corpus(2, seed=1), every_steps=3),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    if is_monitored:
        callbacks.append(keras.callbacks.EarlyStopping("val_bleu", mode="max", patience=1))
    model.fit(model.make_dataset(corpus, batch_size=4), epochs=4, callbacks=callbacks, verbose=0)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["val_bleu"]) for row in rows] == expected
