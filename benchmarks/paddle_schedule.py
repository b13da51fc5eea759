"""What PaddlePaddle's schedule does to the attention of PaddlePaddle's model, on `valid`.

    python benchmarks/paddle_schedule.py multi30k

`Stuck` is the share of steps that attend most to the same source position as most other steps of
their sentence. At 100%, the decoder reads one fixed vector, as if it had no attention.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import numpy as np

import ss_keras
from ss_keras import feeding, schedules
from ss_keras.tokens.scoring import repeated_words

PADDLES = schedules.from_paddle("linear", 0.75, 1_000_000)
RECIPES = {
    "PaddlePaddle's": (PADDLES, feeding.Argmax()),
    "teacher forcing": (schedules.Constant(1.0), feeding.Argmax()),
    "PaddlePaddle's, guarded": (PADDLES, feeding.GuardedArgmax()),
}
SENTENCES = 200


def describe(model: ss_keras.Seq2Seq, valid: ss_keras.Corpus) -> str:
    sources, targets = zip(*itertools.islice(valid, SENTENCES), strict=True)
    rows = model.align(sources, beam_size=1)
    texts = [row["translation"] for row in rows]
    places = (row["attention"].argmax(-1) for row in rows if row["translation"])
    stuck = 100 * statistics.fmean(np.bincount(x).max() / len(x) for x in places)
    return f"{ss_keras.score(texts, targets).bleu:.1f} | {repeated_words(texts):.0f} | {stuck:.0f}"


def train(recipe: str, seed: int, arguments: argparse.Namespace) -> None:
    pairs, valid = (
        ss_keras.Corpus.from_files(*(arguments.folder / f"{part}.{x}" for x in ("de", "en")))
        for part in ("train", "valid")
    )
    model = ss_keras.Seq2Seq.from_corpus(pairs, preset="paddle", dtype=arguments.dtype, seed=seed)
    schedule, feed = RECIPES[recipe]
    model.compile(feed=feed)
    model.optimizer.learning_rate = arguments.learning_rate
    callbacks = [ss_keras.ScheduledSampling(schedule), ss_keras.RunLength(steps=arguments.steps)]
    model.fit(model.make_dataset(pairs), callbacks=callbacks, verbose=0)
    print(f"| {recipe} | {seed} | {describe(model, valid)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--dtype", default="mixed_bfloat16")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    ss_keras.tune_for_cpu()
    print("| Recipe | Seed | BLEU | Repeats, % | Stuck, % |\n" + "|---" * 5 + "|")
    for seed, recipe in itertools.product(arguments.seeds, arguments.recipes):
        train(recipe, seed, arguments)


if __name__ == "__main__":
    main()
