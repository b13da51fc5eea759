"""Measures how the time and memory of translating grow with the number and the length of lines.

    python benchmarks/decoding_scaling.py run/model.keras test.de

A model of short sentences would end early on a long line, which would hide the cost. So the end
token is forbidden here, and every output runs to its limit. Each case has a process of its own.
It exits with 1 if ten times the lines cost more for each, or if an output token's cost grows as
fast as the length: only its attention should. It needs Linux.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

CASES = {"The usual": (1, 1), "Ten times the lines": (10, 1), "Ten times the length": (1, 10)}
NOISE = 1.3


def measure(path: Path, lines: list[str]) -> tuple[int, float, float]:
    """The output tokens, the seconds, and the peak megabytes."""
    from ss_keras import storage
    from ss_keras.architecture import MAX_LENGTH
    from ss_keras.signatures import LENGTH_MARGIN, run_signature
    from ss_keras.tokenizer import END_ID

    model = storage.load_model(path, dtype="float32", max_length=MAX_LENGTH)
    bias = model.decoder.output_bias.numpy()
    bias[END_ID] = -1e9
    model.decoder.output_bias.assign(bias)
    signature = model._signature(None)
    run_signature(signature, lines[:1])
    began = time.perf_counter()
    _, cut = run_signature(signature, lines)
    seconds = time.perf_counter() - began
    if len(cut) < len(lines):
        raise RuntimeError("Some outputs ended before their limit.")
    lengths = model.source_tokenizer.tokenize(lines).row_lengths().numpy() + 1
    limits = lengths * (model.architecture.max_length_ratio or MAX_LENGTH) + LENGTH_MARGIN
    tokens = int(limits.astype(int).clip(max=MAX_LENGTH).sum())
    return tokens, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path, help="a .keras file")
    parser.add_argument("source", type=Path, help="sentences, one on each line")
    parser.add_argument("--lines", type=int, default=256, help="the usual number")
    arguments = parser.parse_args()
    sentences = [line for line in arguments.source.read_text("utf-8").splitlines() if line.strip()]

    print("| Input | Lines | Output tokens | Seconds | µs a token | Peak memory, MB |")
    print("|---" * 6 + "|")
    costs, peaks = [], []
    for name, (more, longer) in CASES.items():
        lines = [
            " ".join(sentences[(row + n) % len(sentences)] for n in range(longer))
            for row in [*range(arguments.lines)] * more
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
    if costs[1] > NOISE * costs[0] or costs[2] > 10 * costs[0]:
        sys.exit("Failed: the time grew faster than the job.")
    if max(peaks) > NOISE * peaks[0]:
        sys.exit(f"Failed: the memory grew {max(peaks) / peaks[0]:.2f} times.")


if __name__ == "__main__":
    main()
