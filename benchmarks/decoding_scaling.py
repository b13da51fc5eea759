"""Measures how the time and memory of translating grow with the number and the length of lines.

    python benchmarks/decoding_scaling.py run/model.keras train.de

A model of short sentences would end early on a long line, which would hide the cost. So the end
token is forbidden here, and every output runs to its limit. Each case has a process of its own.
Memory is what translating adds to the peak of a process that has loaded the model. It needs Linux.

It exits with 1 if ten times the lines take more time for each token, or much more memory. Ten times
the length may take ten times the memory, and four times the time for each token: attention, which
has to grow with the source, is under a third of the usual step.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

from ss_keras.text.loading import load_model

CASES = {"The usual": (1, 1), "Ten times the lines": (10, 1), "Ten times the length": (1, 10)}
# The most that each case may multiply the time for a token, and the memory, with room for noise.
BOUNDS = ((1.3, 2), (4, 10))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def measure(path: Path, lines: list[str]) -> tuple[int, float, float]:
    """The output tokens, the seconds, and the added megabytes."""
    from ss_keras.errors import MAX_LENGTH
    from ss_keras.text.signatures import LENGTH_MARGIN
    from ss_keras.tokens.special_tokens import END_ID

    model = load_model(path, dtype="float32", max_length=MAX_LENGTH)
    bias = model.decoder.output_bias.numpy()
    bias[END_ID] = -1e9
    model.decoder.output_bias.assign(bias)
    model.splitter = None  # A long line is to be read whole.
    model.translate_with_scores(lines[:1])
    before, began = peak_megabytes(), time.perf_counter()
    found = model.translate_with_scores(lines)
    seconds = time.perf_counter() - began
    if not all(row["truncated"] for row in found):
        raise RuntimeError("Some outputs ended before their limit.")
    lengths = model.source_tokenizer.tokenize(lines).row_lengths().numpy() + 1
    limits = lengths * (model.architecture.max_length_ratio or MAX_LENGTH) + LENGTH_MARGIN
    tokens = int(limits.astype(int).clip(max=MAX_LENGTH).sum())
    return tokens, seconds, peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a .keras file")
    parser.add_argument("source", type=Path, help="sentences, one on each line")
    parser.add_argument("--lines", type=int, default=256, help="the usual number")
    arguments = parser.parse_args()
    sentences = [line for line in arguments.source.read_text("utf-8").splitlines() if line.strip()]

    print("| Input | Lines | Output tokens | Seconds | µs a token | Added memory, MB |")
    print("|---" * 6 + "|")
    costs, peaks = [], []
    for name, (more, longer) in CASES.items():
        lines = [
            " ".join(sentences[(row + n) % len(sentences)] for n in range(longer))
            for row in range(arguments.lines * more)
        ]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tokens, seconds, megabytes = pool.apply(measure, (arguments.model, lines))
        costs.append(seconds / tokens)
        peaks.append(megabytes)
        print(
            f"| {name} | {len(lines):,} | {tokens:,} | {seconds:.1f} | {costs[-1] * 1e6:.0f} "
            f"| {megabytes:,.0f} |",
            flush=True,
        )
    for name, cost, peak, bound in zip([*CASES][1:], costs[1:], peaks[1:], BOUNDS, strict=True):
        if cost > bound[0] * costs[0] or peak > bound[1] * peaks[0]:
            sys.exit(f"Failed: {name.lower()} cost more than the job needs.")


if __name__ == "__main__":
    main()
