"""What splitting gains on lines of several sentences, and what it costs on lines of one.

    python benchmarks/several_sentences.py run/model.keras test.de test.en

The files have one sentence a line. The model is compared with itself without its splitter.
"""

import argparse
import statistics
import time
from pathlib import Path

import ss_keras
from ss_keras.text.loading import load_model

TIMED_LINES = 200


def grouped(lines: list[str], size: int) -> list[str]:
    return [" ".join(lines[start : start + size]) for start in range(0, len(lines), size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs=2)
    args = parser.parse_args()
    sources, targets = (path.read_text("utf-8").splitlines() for path in args.files)
    split, whole = (load_model(args.model, dtype="float32") for _ in range(2))
    if split.splitter is None:
        parser.error("this model does not split its lines")
    whole.splitter = None
    alone = whole.translate(sources)

    print("| Sentences a line | BLEU, one by one | Split | Whole |\n|---|---|---|---|")
    for size in (1, 2, 4):
        lines, references = grouped(sources, size), grouped(targets, size)
        found = grouped(alone, size), split.translate(lines), whole.translate(lines)
        scores = (f"{ss_keras.score(x, references).bleu:.1f}" for x in found)
        print(f"| {size} | {' | '.join(scores)} |")

    def seconds(model: ss_keras.Seq2Seq, line: str) -> float:
        start = time.perf_counter()
        model.translate([line])
        return time.perf_counter() - start

    ratios = [seconds(split, x) / seconds(whole, x) for x in sources[:TIMED_LINES]]
    print(f"\nOne sentence takes {statistics.median(ratios):.2f} times as long with the splitter.")


if __name__ == "__main__":
    main()
