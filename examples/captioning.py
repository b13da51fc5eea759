"""Captions images with the bare cell and attention, inside a Keras model of your own.

The images are drawn here: one to three coloured shapes, to be named from left to right.

    python examples/captioning.py
"""

import argparse
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf

import ss_keras

CELL = 8  # An image is a grid of 2 by 4 cells, each this many pixels wide.
_y, _x = np.abs(np.mgrid[:7, :7] - 3)
SHAPES = {"square": _x >= 0, "diamond": _x + _y <= 3, "cross": _x * _y == 0, "bar": _y <= 1}
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
WORDS = ["<pad>", "<s>", "</s>", "a", "and", *COLOURS, *SHAPES]
START, END = 1, 2  # and 0 pads
MAX_LENGTH = 12


def draw(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy images, and their captions as ids from the start token to the end token."""
    rng = np.random.default_rng(seed)
    images = rng.normal(0, 0.1, (count, 2 * CELL, 4 * CELL, 3)).astype("float32")
    captions = np.zeros((count, 1 + MAX_LENGTH), "int32")
    for image, caption in zip(images, captions, strict=True):
        phrases = []
        for column in sorted(rng.choice(4, rng.integers(1, 4), replace=False)):
            colour, shape = rng.choice(list(COLOURS)), rng.choice(list(SHAPES))
            top, left = CELL * np.array([rng.integers(2), column]) + rng.integers(2, size=2)
            image[top : top + 7, left : left + 7][SHAPES[shape]] += COLOURS[colour]
            phrases.append(f"a {colour} {shape}")
        ids = [START, *map(WORDS.index, " and ".join(phrases).split()), END]
        caption[: len(ids)] = ids
    return images, captions


def spell(ids: np.ndarray) -> str:
    return " ".join(WORDS[i] for i in ids if i > END)


class Captioner(keras.Model):
    def __init__(self, units: int = 64, **kwargs) -> None:
        super().__init__(**kwargs)
        self.patches = keras.layers.Conv2D(units, CELL, strides=CELL, activation="relu")
        self.places = self.add_weight((8, units), "random_normal", name="places")
        self.bridge = keras.layers.Dense(units, activation="tanh")
        self.flags = ss_keras.SamplingFlags()
        self.cell = ss_keras.ScheduledSamplingCell(
            keras.layers.GRUCell(units),
            vocabulary_size=len(WORDS),
            embedding_dim=16,
            attention=ss_keras.Attention(units, memory_dim=units),
        )

    def encode(self, images):
        """The regions to attend to, `[batch, 8, units]`, and the decoder's first state."""
        regions = keras.ops.reshape(self.patches(images), (-1, *self.places.shape)) + self.places
        return regions, self.bridge(keras.ops.mean(regions, axis=1))

    def call(self, inputs, training=False):
        images, tokens = inputs
        regions, state = self.encode(images)
        flags = self.flags(tokens, training=training)
        decoder = keras.layers.RNN(self.cell.bind(regions), return_sequences=True)
        return decoder(
            keras.ops.stack([tokens, flags], axis=-1), initial_state=self.cell.start_state(state)
        )

    def caption(self, images: np.ndarray) -> list[str]:
        regions, state = self.encode(images)
        found = ss_keras.beam_search(
            self.cell.search_step,
            self.cell.search_state(state),
            memory=self.cell.prepare_memory(regions),
            start_id=START,
            end_id=END,
            max_length=MAX_LENGTH,
            beam_size=3,
        )
        return [spell(ids) for ids in found.tokens[:, 0].numpy()]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)

    images, captions = draw(6400, seed=0)
    inputs, targets = captions[:, :-1], captions[:, 1:]
    # The weights leave the padding out of the loss.
    rows = ((images, inputs), targets, (targets != 0).astype("float32"))
    dataset = tf.data.Dataset.from_tensor_slices(rows).shuffle(len(images)).batch(64)

    model = Captioner()
    loss = keras.losses.SparseCategoricalCrossentropy(
        from_logits=True, reduction="mean_with_sample_weight"
    )
    model.compile(keras.optimizers.Adam(5e-3, global_clipnorm=1), loss, jit_compile=True)
    schedule = ss_keras.schedules.InverseSigmoid(floor=0.75)
    callbacks = [ss_keras.ScheduledSampling(schedule)]
    model.fit(dataset, epochs=args.epochs, callbacks=callbacks, shuffle=False, verbose=2)

    images, captions = draw(500, seed=1)
    pairs = list(zip(model.caption(images), map(spell, captions), strict=True))
    for guess, truth in pairs[:5]:
        print(f"\nDrawn:   {truth}\nCaption: {guess}")
    right = sum(guess == truth for guess, truth in pairs)
    print(f"\n{right} of {len(pairs)} new images have exactly the right caption.")


if __name__ == "__main__":
    main()
