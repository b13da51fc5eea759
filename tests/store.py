"""Makes the tiny files that test_stored.py opens, and records what they answer.

    python tests/store.py tests/stored/NAME

Run it once for a release that changes a stored format. Never change a folder that was released.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from toy import command, randomize, toy_corpus, toy_files, toy_model
from toy_features import speech_encoder, words

import ss_keras
from ss_keras import feeding, schedules
from ss_keras.callbacks import checkpoint_file
from ss_keras.runs import run_folder
from ss_keras.runs.compare import comparison
from ss_keras.serving import export_format
from ss_keras.text import presets, signatures

LINES = ["eins zwei", "fünf", "acht sieben drei eins", "", "neun ☃"]
TOKENS = np.array([[1, 4, 3, 5], [1, 6, 0, 0]], "int32")
# Everything else is a default, so a release that changes one must still resume this run.
TRAIN = (
    *("train", "--embedding-dim", "8", "--units", "8", "--max-length", "24"),
    *("--batch-size", "8", "--averaging", "0.5", "--no-xla"),
)
EPOCHS, SENTENCE_STEPS = 2, 2
VERSIONS = {
    "model": ss_keras.Seq2Seq.format_version,
    "run folder": run_folder.FORMAT_VERSION,
    "checkpoint": checkpoint_file.FORMAT_VERSION,
    "export": signatures.FORMAT_VERSION,
    "comparison": comparison.FORMAT_VERSION,
}
FORECASTER_VERSIONS = {
    "model": ss_keras.Forecaster.format_version,
    "export": export_format.FORMAT_VERSION,
}
RETROFIT_VERSIONS = {"two passes": ss_keras.retrofit.two_pass.FORMAT_VERSION}
ENCODER_VERSIONS = {
    "model": ss_keras.EncoderDecoder.format_version,
    "export": export_format.FORMAT_VERSION,
}
FRAMES = np.float32(np.arange(24).reshape(2, 4, 3) % 5)
VALUES = np.float32([[[0.5, 0], [2, 1], [-1, 0]]])


def logits(model):
    """A fixed slice of the teacher-forced logits, which every weight has a part in."""
    if isinstance(model, ss_keras.Seq2Seq):
        return model({"source": TOKENS + 3, "decoder_input": TOKENS}).numpy()[:, -1, :7].tolist()
    return model(TOKENS).numpy()[:, -1].tolist()


def own_model():
    tokens = keras.Input((None,), dtype="int32")
    cell = ss_keras.ScheduledSamplingCell(keras.layers.LSTMCell(4), 7, 3, feed=feeding.Mixture(0.5))
    inputs = keras.ops.stack([tokens, ss_keras.SamplingFlags(0.5)(tokens)], axis=-1)
    return keras.Model(tokens, keras.layers.RNN(cell, return_sequences=True)(inputs))


def small_objects():
    """What a user's own model or program may store by its config."""
    attention = ss_keras.Attention(4, 5, "dot", context_dim=3)
    return [
        schedules.Constant(0.5),
        schedules.Linear(0.5, start=0.2),
        schedules.Exponential(0.5, length=10),
        schedules.InverseSigmoid(0.5, length=10, unit="tokens"),
        schedules.from_paddle("exponential", 0.5, 10),
        schedules.from_paper("linear", 1, 0.1, floor=0.5),
        *(feeding.Argmax(), feeding.RandomToken(), feeding.WordDropout()),
        ss_keras.SentenceLoss(30, score="edit_distance"),
        ss_keras.ScheduledSamplingCell(keras.layers.GRUCell(4), 7, 3, attention, attend="after"),
    ]


def compare(folder):
    recipes = {"a": {"schedule": "none"}, "b": {"decay_a": 0.5, "decay_b": 100}}
    sizes = {"embedding_dim": 8, "units": 8, "max_length": 24, "batch_size": 8, "epochs": 1}
    data = toy_corpus(40), toy_corpus(8, seed=1)
    return ss_keras.compare(*data, folder, recipes, seeds=1, xla=False, **sizes)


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


def store_forecaster(folder):
    model = fit_forecaster(folder, EPOCHS)
    values = keras.Input((None, 2))
    cell = ss_keras.ScheduledSamplingValueCell(keras.layers.LSTMCell(3), 1)
    own = randomize(keras.Model(values, keras.layers.RNN(cell)(values)))
    model.save(folder / "model.keras")
    own.save(folder / "own.keras")
    ss_keras.publish(model, folder / "export")
    expected = {
        "versions": FORECASTER_VERSIONS,
        "forecasts": forecasts(model),
        "own": own(VALUES).numpy().tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def trained_layers():
    embedding = keras.layers.Embedding(7, 3, mask_zero=True)
    gru = keras.layers.GRU(4, return_sequences=True)
    dense = keras.layers.Dense(7, "softmax")
    tokens = keras.Input((None,), dtype="int32", name="decoder_input")
    model = keras.Model({"decoder_input": tokens}, dense(gru(embedding(tokens))))
    return randomize(model), (embedding, gru, dense)


def fit_two_pass(folder, epochs):
    trainer, loss = ss_keras.TwoPass(trained_layers()[0], seed=2), "sparse_categorical_crossentropy"
    trainer.compile("adam", loss, feed=feeding.Sample(0.7), run_eagerly=True)
    sampling = ss_keras.ScheduledSampling(schedules.Constant(0.5))
    callbacks = [sampling, ss_keras.Checkpoint(folder / "run")]
    trainer.fit({"decoder_input": TOKENS}, TOKENS, epochs=epochs, callbacks=callbacks, verbose=0)
    return trainer


def store_retrofit(folder):
    trainer, tokens = fit_two_pass(folder, EPOCHS), keras.Input((None,), dtype="int32")
    cell = ss_keras.ScheduledSamplingCell.from_layers(*trained_layers()[1])
    inputs = keras.ops.stack([tokens, ss_keras.SamplingFlags(0.5)(tokens)], axis=-1)
    own = keras.Model(tokens, keras.layers.RNN(cell, return_sequences=True)(inputs))
    own.save(folder / "cell.keras")
    expected = {
        "versions": RETROFIT_VERSIONS,
        "two passes": trainer({"decoder_input": TOKENS}).numpy()[:, -1].tolist(),
        "cell": logits(own),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def fit_encoder(folder, epochs, aligned):
    sizes = {"units": 4, "embedding_dim": 4, "max_length": 4}
    cell = keras.layers.LSTMCell(4) if aligned else None
    model = ss_keras.EncoderDecoder(speech_encoder(), words(), aligned=aligned, cell=cell, **sizes)
    model.compile(run_eagerly=True)
    dataset = model.make_dataset(FRAMES, ["red blue", "green red"])
    callbacks = [ss_keras.ScheduledSampling(), ss_keras.Checkpoint(folder / f"run-{aligned}")]
    model.fit(dataset, epochs=epochs, callbacks=callbacks, verbose=0)
    return model


def frame_logits(model):
    return model({"source": FRAMES, "decoder_input": TOKENS[:, :2]}).numpy()[:, -1, :7].tolist()


def store_encoder(folder):
    models = [fit_encoder(folder, EPOCHS, aligned) for aligned in (False, True)]
    ss_keras.publish(models[1], folder / "export")
    expected = {
        "versions": ENCODER_VERSIONS,
        "logits": list(map(frame_logits, models)),
        "labels": models[1].generate(FRAMES),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main(folder):
    folder.mkdir(parents=True)
    corpus = toy_corpus()
    model = toy_model(corpus, embedding_dim=16, units=16)
    model.compile(feed=feeding.Sample(0.7))
    model.fit(model.make_dataset(corpus), epochs=40, callbacks=[ss_keras.ScheduledSampling()])
    model.save(folder / "model.keras")
    ss_keras.publish(model, folder / "export")

    deep = {"num_encoder_layers": 2, "num_decoder_layers": 2}
    others = {
        "paddle": toy_model(corpus, preset="paddle"),
        "deep": toy_model(corpus, cell_type="lstm", attention="dot", **deep),
        "own": own_model(),
    }
    for name, other in others.items():
        randomize(other).save(folder / f"{name}.keras")

    with tempfile.TemporaryDirectory() as data:
        length = ("--epochs", EPOCHS, "--sentence-steps", SENTENCE_STEPS)
        assert command(*TRAIN, *length, *toy_files(Path(data)), "--output", folder / "run") == 0
    compare(folder / "comparison")
    (folder / "comparison" / comparison.PAGE).unlink()
    # `run` stands for its run folders. A finished comparison reads only their names and metrics.
    for path in folder.glob("comparison/runs/*/*"):
        if path.name not in (run_folder.MANIFEST, run_folder.METRICS):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for number, events in enumerate(sorted(folder.rglob("events.out.tfevents.*"))):
        events.rename(events.with_name(f"events.out.tfevents.{number}"))  # It named the host.

    files = sorted(folder.rglob("*.keras"))
    expected = {
        "versions": VERSIONS,
        "translations": model.translate(LINES),
        "presets": {name: preset._asdict() for name, preset in presets.PRESETS.items()},
        "objects": list(map(keras.saving.serialize_keras_object, small_objects())),
        "steps": int(model.optimizer.iterations),
        "logits": {
            str(path.relative_to(folder)): logits(keras.saving.load_model(path)) for path in files
        },
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
    store_forecaster(folder / "forecaster")
    store_retrofit(folder / "retrofit")
    store_encoder(folder / "encoder")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
