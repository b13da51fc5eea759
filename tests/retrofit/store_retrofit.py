"""Makes the stored files of `TwoPass` and of a cell on trained layers. ../store.py runs it."""

import json

import keras
from store import EPOCHS, TOKENS, logits
from toy import randomize

import ss_keras
from ss_keras import feeding, schedules

FOLDER = "retrofit"
VERSIONS = {"two passes": ss_keras.retrofit.two_pass.FORMAT_VERSION}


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


def main(folder):
    trainer, tokens = fit_two_pass(folder, EPOCHS), keras.Input((None,), dtype="int32")
    cell = ss_keras.ScheduledSamplingCell.from_layers(*trained_layers()[1])
    inputs = keras.ops.stack([tokens, ss_keras.SamplingFlags(0.5)(tokens)], axis=-1)
    own = keras.Model(tokens, keras.layers.RNN(cell, return_sequences=True)(inputs))
    own.save(folder / "cell.keras")
    expected = {
        "versions": VERSIONS,
        "two passes": trainer({"decoder_input": TOKENS}).numpy()[:, -1].tolist(),
        "cell": logits(own),
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
