"""A task that a tiny model learns in seconds: German number words to English ones."""

import random

import numpy as np

import ss_keras

WORDS = {
    "eins": "one",
    "zwei": "two",
    "drei": "three",
    "vier": "four",
    "fünf": "five",
    "sechs": "six",
    "sieben": "seven",
    "acht": "eight",
}


def toy_pairs(count=400, seed=0):
    rng = random.Random(seed)
    sentences = [rng.choices(list(WORDS), k=rng.randint(1, 5)) for _ in range(count)]
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in sentences]


def toy_corpus(count=400, seed=0):
    return ss_keras.Corpus.from_lists(*zip(*toy_pairs(count, seed), strict=True))


def toy_model(corpus, **options):
    small = {"embedding_dim": 8, "units": 8, "dropout": 0.0, "max_length": 24}
    symbols = {"source_vocabulary": "symbols", "target_vocabulary": "symbols"}
    return ss_keras.Seq2Seq.from_corpus(corpus, **{**small, **symbols, **options})


def randomize(layer, seed=0, scale=0.5):
    """Fresh weights have zero biases, which hide faults of masking."""
    rng = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        weight.assign(rng.normal(0, scale, weight.shape))
    return layer
