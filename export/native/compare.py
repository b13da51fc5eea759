"""Compares the native caller with Python, on a small export for each kind of tokenizer."""

import argparse
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import sentencepiece
import tensorflow as tf

import ss_keras
from ss_keras.text.sentences import Language, Splitter
from ss_keras.tokens.learn_vocabulary import KINDS

WORDS = ["ein", "Hund", "läuft", "über", "die", "große", "Wiese", "zwei", "Kinder", "spielen", "狗"]
AWKWARD = [
    b"",
    b"  ",
    b"ein \xff\xfe Hund\x00",
    "u\u0308ber \N{DOG} \u2581 ﬁ".encode(),
    b"<s> </s> <unk> <0x41>",
    b"Hund " * 5000,
    "die Kinder spielen. Dr. Hund läuft! 狗。狗".encode(),
]
# Between them, these use every op that an export can hold.
NETWORKS = [{}, {"cell_type": "lstm"}, {"attention": "dot"}, {"preset": "paddle"}]
OUTPUTS = [
    ("greedy", "translation"),
    ("n_best", "scores"),
    ("score", "log_probability"),
    ("align", "source_tokens"),
]


def make_model(sentences: list[str], vocabulary: str, network: dict) -> ss_keras.Seq2Seq:
    """Untrained, with weights large enough that the output depends on the source."""
    model = ss_keras.Seq2Seq.from_corpus(
        ss_keras.Corpus.from_lists(sentences, [sentence.upper() for sentence in sentences]),
        source_vocabulary=vocabulary,
        target_vocabulary=vocabulary,
        embedding_dim=16,
        units=16,
        max_length=16,
        **network,
    )
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.5, weight.shape))
    # Random byte pieces would nearly all read as U+FFFD, and so hide a difference.
    is_byte = [piece.startswith("<0x") for piece in model.target_tokenizer.pieces]
    model.decoder.output_bias.assign_sub(np.where(is_byte, 3.0, 0.0))
    return model


def differences(caller: str, model: ss_keras.Seq2Seq, path: Path, rows: list[bytes]) -> list[str]:
    def native(lines: list[bytes], *arguments: str) -> list[bytes]:
        text = b"".join(line + b"\n" for line in lines)
        done = subprocess.run([caller, path, *arguments], input=text, capture_output=True)
        if done.returncode:
            sys.exit(f"The caller failed on {path.name}:\n{done.stderr.decode(errors='replace')}")
        return done.stdout.split(b"\n")[:-1]

    model.export(path)
    translations = [line.encode() for line in model.translate(rows)]
    if len(set(translations)) < 5:
        sys.exit(f"The {path.name} model ignores its source, so a comparison would show nothing.")
    found = [] if native(rows) == translations else ["serving_default"]
    loaded = tf.saved_model.load(str(path))
    for name, output in OUTPUTS:
        inputs = {"text": rows} | ({"translation": rows[::-1]} if name == "score" else {})
        tensors = {key: tf.constant(column) for key, column in inputs.items()}
        expected = loaded.signatures[name](**tensors)[output].numpy().reshape(len(rows), -1)
        lines = native(
            [b"\t".join(row) for row in zip(*inputs.values(), strict=True)], name, output
        )
        if expected.dtype == np.float32:
            values = np.loadtxt(lines, ndmin=2)
            same = values.shape == expected.shape and np.allclose(values, expected, atol=1e-4)
        else:
            same = lines == [b"\t".join(row) for row in expected]
        found += [] if same else [name]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caller", help="the binary from build.sh")
    parser.add_argument("folder", type=Path, help="where to write the exports")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", message=".* cut at ")  # an untrained model seldom ends a line

    rng = random.Random(0)
    sentences = [" ".join(rng.choices(WORDS, k=rng.randint(1, 6))) for _ in range(300)]
    # Unlike our own vocabularies, this one is BPE, normalises its text and has no byte fallback.
    own = arguments.folder / "own"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences + [sentence.upper() for sentence in sentences]),
        model_prefix=own,
        model_type="bpe",
        vocab_size=100,
        minloglevel=2,
    )
    vocabularies = {kind: kind for kind in KINDS} | {"own-sentencepiece": f"{own}.model"}
    rows = AWKWARD + [sentence.encode() for sentence in sentences[:34]]
    failed = False
    for index, (kind, vocabulary) in enumerate(vocabularies.items()):
        model = make_model(sentences, vocabulary, NETWORKS[index % len(NETWORKS)])
        if kind == "subwords":
            model.splitter = Splitter(*[Language.learn(sentences)] * 2)
        found = differences(arguments.caller, model, arguments.folder / kind, rows)
        verdict = f"DIFFERENT in {', '.join(found)}" if found else "the same in every signature"
        print(f"{kind}: {len(rows)} rows, {verdict}", flush=True)
        failed |= bool(found)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
