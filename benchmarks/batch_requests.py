"""Times a text model's default export beside one with `batch_requests=True`.

    python benchmarks/batch_requests.py run/model.keras test.de

Threads of this process send one sentence a request, so there is no server and no network. Each
round times both exports, and the figures are the medians of the rounds.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import tensorflow as tf

import ss_keras
from ss_keras.serving import saved_model

CALLERS = (1, 4, 16, 64)


def requests_per_second(export, lines: list[str], callers: int) -> float:
    signature, start = export.signatures["serving_default"], time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda line: signature(text=tf.constant([line])), lines))
    return len(lines) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a .keras file")
    parser.add_argument("source", type=Path, help="sentences to send")
    parser.add_argument("--requests", type=int, default=256, help="in each timing")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = keras.saving.load_model(arguments.model)
    lines = arguments.source.read_text("utf-8").splitlines()[: arguments.requests]
    with tempfile.TemporaryDirectory() as base:
        # A long `max_wait`, so that a slow machine refuses nothing.
        exports = [
            saved_model.load(ss_keras.publish(model, base, max_wait=600, batch_requests=merges))
            for merges in (False, True)
        ]
    for export in exports:
        requests_per_second(export, lines, max(CALLERS))
    print("| Callers | Default: requests a second | With `batch_requests` | Ratio |")
    print("|---|---|---|---|")
    for callers in CALLERS:
        rounds = [
            [requests_per_second(export, lines, callers) for export in exports]
            for _ in range(arguments.rounds)
        ]
        default, batched = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        print(f"| {callers} | {default:.0f} | {batched:.0f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
