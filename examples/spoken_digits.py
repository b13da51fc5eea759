"""From spoken digits to text, or to a label for each frame, through an encoder of your own.

FOLDER holds the Free Spoken Digit Dataset's recordings, named DIGIT_SPEAKER_N.wav
(github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0).

    python examples/spoken_digits.py FOLDER
    python examples/spoken_digits.py FOLDER --frames
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import ss_keras

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
PARTS = {"test": range(5), "valid": range(5, 10), "train": range(10, 50)}  # by each file's N
RATE, HOP, BANDS = 8000, 160, 24  # a frame every 20 ms
DELAY = 5  # A frame's label comes this many frames later, so that a live model has heard more.


@tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
def log_mel(wave):
    power = tf.abs(tf.signal.stft(wave, 256, HOP, pad_end=True)) ** 2
    mel = tf.signal.linear_to_mel_weight_matrix(BANDS, 129, RATE, 60, 3900)
    return tf.math.log(power @ mel + 1e-6) / 4 + 1


def read_wav(data):
    wave, rate = tf.audio.decode_wav(data, 1)
    tf.debugging.assert_equal(rate, RATE, f"The recording must have {RATE} samples a second.")
    return wave[:, 0]


def from_wav(data):
    """What the export does with the bytes of a file."""
    return log_mel(read_wav(data))


def joined(folder: Path, part: str, count: int, digits: int, seed: int = 0) -> list[list[tuple]]:
    """Each row is some recordings of one speaker, as (digit, wave)."""
    speakers = {}
    for path in sorted(folder.glob("*.wav")):
        digit, speaker, number = path.stem.split("_")
        if int(number) in PARTS[part]:
            wave = read_wav(path.read_bytes()).numpy()
            speakers.setdefault(speaker, []).append((int(digit), wave))
    if not speakers:
        raise SystemExit(f"{folder} holds no recordings such as 7_theo_{PARTS[part][0]}.wav.")
    rng, groups = np.random.default_rng(seed), list(speakers.values())
    chosen = (groups[index] for index in rng.integers(len(groups), size=count))
    return [[clips[i] for i in rng.integers(len(clips), size=digits)] for clips in chosen]


def wave_of(row: list[tuple]) -> np.ndarray:
    return np.concatenate([wave for _, wave in row])


def with_texts(rows: list[list[tuple]]) -> tuple[list, list[str]]:
    features = [log_mel(wave_of(row)).numpy() for row in rows]
    return features, [" ".join(WORDS[digit] for digit, _ in row) for row in rows]


def with_labels(rows: list[list[tuple]]) -> tuple[list, list[str]]:
    """A recording's thirds are its labels: 7a, 7b and 7c."""
    features, texts = [], []
    for row in rows:
        features.append(log_mel(np.pad(wave_of(row), (0, DELAY * HOP))).numpy())
        names = [f"{digit}{third}" for digit, _ in row for third in "abc"]
        ends = np.cumsum([len(wave) / 3 for _, wave in row for _ in "abc"])
        places = np.searchsorted(ends[:-1], HOP * np.arange(len(features[-1]) - DELAY), "right")
        texts.append(" ".join(["wait"] * DELAY + [names[place] for place in places]))
    return features, texts


def transcriber(texts: list[str]) -> ss_keras.EncoderDecoder:
    encoder = keras.Sequential(
        [
            layers.Conv1D(96, 5, strides=2, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Conv1D(96, 5, strides=2, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Bidirectional(layers.GRU(96, return_sequences=True)),
        ]
    )
    tokenizer = ss_keras.Tokenizer.learn(texts, kind="symbols")
    return ss_keras.EncoderDecoder(encoder, tokenizer, units=128, embedding_dim=64)


def labeller(texts: list[str], seed: int = 0) -> ss_keras.EncoderDecoder:
    """It hears one frame at a time, so all that it remembers is in the decoder."""
    tokenizer = ss_keras.Tokenizer.learn(texts, kind="symbols")
    encoder = layers.Dense(64, activation="relu")
    return ss_keras.EncoderDecoder(
        encoder, tokenizer, aligned=True, units=64, embedding_dim=32, seed=seed
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", action="store_true", help="label each frame")
    parser.add_argument("--output", type=Path, default=Path("runs/digits"))
    parser.add_argument("--minutes", type=float, default=4)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--part", choices=("valid", "test"), default="test", help="to score")
    args = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)
    output = args.output / ("frames" if args.frames else "text")
    pairs_of, digits = (with_labels, 6) if args.frames else (with_texts, 3)
    features, texts = pairs_of(joined(args.folder, "train", args.rows, digits))
    valid = pairs_of(joined(args.folder, "valid", args.rows // 100 + 1, digits))
    rows = joined(args.folder, args.part, args.rows // 20 + 1, digits, seed=1)

    model = labeller(texts) if args.frames else transcriber(texts)
    model.compile()
    callbacks = [
        ss_keras.ScheduledSampling(),
        ss_keras.RunLength(minutes=args.minutes),
        ss_keras.TranslationScore(valid, every_steps=2000),
        ss_keras.Checkpoint(output / "run"),
    ]
    model.fit(model.make_dataset(features, texts), callbacks=callbacks, verbose=2)

    features, texts = pairs_of(rows)
    found = model.generate(features)
    print(f"\nSaid:  {texts[0]}\nHeard: {found[0]}")
    if args.frames:
        wrong = np.array(" ".join(found).split()) != " ".join(texts).split()
        print(f"{100 * wrong.mean():.1f}% of the frames have a wrong label.")
        return
    print(f"{ss_keras.score(found, texts).symbol_error_rate:.2f}% of the words are wrong.")
    files = [tf.audio.encode_wav(wave_of(row)[:, None], RATE).numpy() for row in rows]
    path = ss_keras.publish(model, output / "export", preprocess=from_wav, example=files[0])
    export = tf.saved_model.load(path)
    served = export.signatures["serving_default"](input_bytes=tf.constant(files))["text"].numpy()
    same = sum(ours == theirs.decode() for ours, theirs in zip(found, served, strict=True))
    print(f"From WAV files, {path} gives the same text for {same} of {len(found)} rows.")


if __name__ == "__main__":
    ss_keras.tune_for_cpu()
    main()
