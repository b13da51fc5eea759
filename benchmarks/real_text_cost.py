"""What the text rules, coverage and attention to words add to a step and to one sentence's time.

    python benchmarks/real_text_cost.py train.de train.en

Two models take turns. For the latency, each writes about 15 tokens, whatever it has learned.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ss_keras
from ss_keras.tokens.special_tokens import END_ID

PLAIN = {"text_rules": False, "coverage": False, "attends_to_words": False}
ROUNDS, STEPS, LINES = 5, 20, 200


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs=2)
    ss_keras.tune_for_cpu()
    corpus = ss_keras.Corpus.from_files(*parser.parse_args().files)
    models = [ss_keras.Seq2Seq.from_corpus(corpus, max_length_ratio=0.3, **x) for x in ({}, PLAIN)]

    def steps_of(model: ss_keras.Seq2Seq) -> Callable[[], object]:
        model.compile()
        # Both get the same shapes in each round, after one pass that compiles them.
        model.pass_number = lambda: 0
        batches = model.make_dataset(corpus).take(STEPS)
        model.fit(batches, epochs=1, verbose=0)
        return partial(model.fit, batches, epochs=1, verbose=0)

    new, plain = map(steps_of, models)
    ratios = [seconds(new) / seconds(plain) for _ in range(ROUNDS)]
    print(f"A training step takes {statistics.median(ratios):.2f} times as long.")

    for model in models:
        bias = model.decoder.output_bias.numpy()
        bias[END_ID] = -1e4
        model.decoder.output_bias.assign(bias)
    lines = [source for source, _ in corpus.sample(LINES)]
    for beam_size in (5, 1):
        calls = [model.signature("serving_default", beam_size) for model in models]
        ratios = [
            seconds(partial(calls[0], [line])) / seconds(partial(calls[1], [line]))
            for line in lines
        ]
        ratio = statistics.median(ratios)
        print(f"One sentence, with a beam of {beam_size}, takes {ratio:.2f} times as long.")


if __name__ == "__main__":
    main()
