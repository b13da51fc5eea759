"""Makes the stored files of an `EncoderDecoder`. ../store.py runs it."""

import json

import keras
import numpy as np
from store import EPOCHS, TOKENS
from toy_features import speech_encoder, words

import ss_keras
from ss_keras.serving import export_format

FOLDER = "encoder"
VERSIONS = {
    "model": ss_keras.EncoderDecoder.format_version,
    "export": export_format.FORMAT_VERSION,
}
FRAMES = np.float32(np.arange(24).reshape(2, 4, 3) % 5)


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


def main(folder):
    models = [fit_encoder(folder, EPOCHS, aligned) for aligned in (False, True)]
    ss_keras.publish(models[1], folder / "export")
    expected = {
        "versions": VERSIONS,
        "logits": list(map(frame_logits, models)),
        "labels": models[1].generate(FRAMES),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
