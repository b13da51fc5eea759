"""Freezing, penalties, averages and optimizers work in a `Seq2Seq` as in any Keras model."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from toy import assert_same_weights, toy_corpus, toy_model

import ss_keras
from ss_keras.text.loading import load_model
from ss_keras.tokens.optimizers import FINE_TUNING
from ss_keras.tokens.scoring import MONITORS
from ss_keras.training import keras_file


@pytest.mark.parametrize("before_compile", [True, False])
def test_frozen_parts_and_the_optimizers_state_are_saved(corpus, tmp_path, before_compile):
    model = toy_model(corpus)
    model.compile()
    model.encoder.trainable = model.decoder.embeddings.trainable = False
    model.encoder.forward_cells[0].trainable = True
    if before_compile:
        model.compile()
    for variable in model.optimizer.variables:
        variable.assign(variable + 3)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [w.trainable for w in loaded.weights] == [w.trainable for w in model.weights]
    assert not loaded.encoder.trainable
    for after, before in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(after, before)


def test_penalties_and_loss_weights_count_once_in_the_loss_and_the_gradient(corpus):
    def step(factor, **options):
        model = toy_model(corpus)
        kernel = model.encoder.bridge_kernel
        kernel.regularizer, first = keras.regularizers.L2(factor), kernel.numpy()
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True, **options)
        logs = model.fit(
            model.make_dataset(toy_corpus(9), batch_size=9), epochs=1, verbose=0
        ).history
        return logs["loss"][0], first - kernel.numpy(), first

    loss, gradient, kernel = step(0.0)
    found = step(0.1, loss_weights=[3.0], micro_batches=2)
    assert found[0] == pytest.approx(3 * loss + 0.1 * (kernel**2).sum(), rel=1e-5)
    np.testing.assert_allclose(found[1], 3 * gradient + 0.2 * kernel, atol=1e-5)


def test_what_is_kept_is_the_average_that_was_scored(corpus, tmp_path):
    model, valid = toy_model(corpus), toy_corpus(4, seed=1)
    model.compile(keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.8), run_eagerly=True)
    steps, held_out = [], model.make_dataset(valid)
    first_is_best = {"monitor": "val_loss", "mode": "max"}
    history = model.fit(
        model.make_dataset(toy_corpus(8), batch_size=4),
        validation_data=held_out,
        epochs=2,
        verbose=0,
        callbacks=[
            keras.callbacks.LambdaCallback(
                on_train_batch_begin=lambda *_, **__: steps.append(
                    model.decoder.output_bias.numpy()
                ),
                on_train_batch_end=lambda *_, **__: steps.append(model.decoder.output_bias.numpy()),
            ),
            keras.callbacks.SwapEMAWeights(),
            keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True, **first_is_best),
        ],
    ).history
    np.testing.assert_array_equal(steps[3], steps[4])  # Training goes on from the weights.
    np.testing.assert_allclose(
        model.decoder.output_bias, 0.8 * steps[1] + 0.2 * steps[3], atol=1e-6
    )
    assert_same_weights(model, tmp_path / "1.keras")
    assert model.evaluate(held_out, verbose=0) == pytest.approx(history["val_loss"][0])


@pytest.mark.slow
def test_a_run_with_two_optimizers_resumes(corpus, tmp_path):
    def fit(folder, epochs):
        shares = keras.optimizers.OptimizerMap(
            keras.optimizers.SGD(0.1), {".*kernel": keras.optimizers.Adam(0.01)}
        )
        model = toy_model(corpus)
        model.compile(keras.optimizers.MultiOptimizer(shares), jit_compile=False)
        dataset = model.make_dataset(toy_corpus(8), batch_size=4)
        for count in epochs:
            model.fit(dataset, epochs=count, callbacks=[ss_keras.Checkpoint(folder)], verbose=0)
        return model

    fit(tmp_path / "a", [1])
    assert_same_weights(fit(tmp_path / "a", [2]), fit(tmp_path / "b", [1, 2]))


@pytest.mark.parametrize(
    ("rows", "loss", "bleu", "is_beaten"),
    [
        (50, 1, 29, True),
        (50, 2, 31, False),
        (50, 3, 31, False),
        (150, 1, 29, False),
        (150, 1, 31, True),
    ],
)
def test_on_few_rows_the_loss_can_show_what_the_score_hides(
    trained, tmp_path, monkeypatch, caplog, rows, loss, bleu, is_beaten
):
    valid = ss_keras.Corpus.from_lists([f"eins {n}" for n in range(rows)], ["one"] * rows)
    losses, scores, saved = iter([2, loss]), iter([30, bleu]), []
    monkeypatch.setattr(type(trained), "pair_losses", lambda *_: [next(losses)] * rows)
    monkeypatch.setattr(keras_file, "save_model", lambda *_: saved.append(True))
    monkeypatch.setattr(
        "ss_keras.tokens.translation_score.score",
        lambda *_: SimpleNamespace(**dict.fromkeys([*MONITORS, "length_ratio"], next(scores))),
    )
    callback = ss_keras.TranslationScore(valid, monitor="bleu", best_path=tmp_path / "best.keras")
    callback.set_model(trained)
    callback.set_params({"epochs": 1})
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    callback.run.step = 1
    callback._score({})
    assert len(saved) == 1 + is_beaten
    callback.on_train_end()
    assert ("Nothing beat the starting model" in caplog.text) != is_beaten


def test_compiling_again_forgets_the_earlier_loss():
    model = toy_model(toy_corpus(8))
    model.compile()
    first = model.identity()
    model.compile(loss=ss_keras.SentenceLoss())
    model.compile()
    assert model.loss is first["loss"] is model.identity()["loss"] is None


@pytest.mark.slow
def test_a_trained_model_stays_the_best_until_a_real_change_beats_it(trained, tmp_path):
    def changed(count, seed):
        pairs = [(a, b.replace("two", "six")) for a, b in toy_corpus(count, seed)]
        return ss_keras.Corpus.from_lists(*zip(*pairs, strict=True))

    trained.save(tmp_path / "start.keras")
    model, best = load_model(tmp_path / "start.keras"), tmp_path / "best.keras"
    model.compile(jit_compile=False)
    assert model.optimizer.epsilon == FINE_TUNING["epsilon"]
    dataset = model.make_dataset(changed(200, 2))

    # Two rows cannot show that a gain is more than luck.
    few = ss_keras.Corpus.from_lists(["zwei", "eins zwei"], ["six", "one six"])
    callbacks = [
        ss_keras.TranslationScore(few, best_path=tmp_path / "few.keras"),
        ss_keras.TranslationScore(changed(60, 3), best_path=best),
    ]
    model.fit(dataset, epochs=6, callbacks=callbacks, verbose=0)
    assert model.translate(["zwei", "eins zwei"], beam_size=1) == ["six", "one six"]
    assert_same_weights(tmp_path / "few.keras", trained)
    assert not np.allclose(load_model(best).decoder.embeddings, trained.decoder.embeddings)
