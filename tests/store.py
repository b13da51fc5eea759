"""Makes the tiny files that test_stored.py opens, and records what they answer.

    python tests/store.py tests/stored/NAME

Run it once for a release that changes a stored format. Never change a folder that was released.
"""

import json
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from toy import command, randomize, toy_corpus, toy_files, toy_model

import ss_keras
from ss_keras import checkpoint, feeding, run_folder, saved_model

LINES = ["eins zwei", "fünf", "acht sieben drei eins", "", "neun ☃"]
TOKENS = np.array([[1, 4, 3, 5], [1, 6, 0, 0]], "int32")
# Everything else is a default, so a release that changes one must still resume this run.
TRAIN = (
    *("train", "--embedding-dim", "8", "--units", "8", "--max-length", "24"),
    *("--batch-size", "8", "--averaging", "0.5", "--no-xla"),
)
EPOCHS, SENTENCE_STEPS = 2, 2
VERSIONS = {
    "model": ss_keras.model.FORMAT_VERSION,
    "run folder": run_folder.FORMAT_VERSION,
    "checkpoint": checkpoint.FORMAT_VERSION,
    "export": saved_model.FORMAT_VERSION,
}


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
    for number, events in enumerate(sorted(folder.rglob("events.out.tfevents.*"))):
        events.rename(events.with_name(f"events.out.tfevents.{number}"))  # It named the host.

    files = sorted(folder.rglob("*.keras"))
    expected = {
        "versions": VERSIONS,
        "translations": model.translate(LINES),
        "steps": int(model.optimizer.iterations),
        "logits": {
            str(path.relative_to(folder)): logits(keras.saving.load_model(path)) for path in files
        },
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
