"""A worker's measurements, and the command line through which `speed.py` asks for them.

    python SYSTEM_worker.py COMMAND DATA_FOLDER SYSTEM_FOLDER

`train` and `decode` warm up and print one line of JSON. Then they stay idle, and answer each line
on their standard input with one more measurement.
"""

import itertools
import json
import os
import resource
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import task

WARM_UP_BATCHES, TIMED_BATCHES = 10, 40
LATENCY_SENTENCES = 100
BATCH_SIZES = (32, 64, 128, 256, 512, 1024)

Report = dict[str, Any]
Command = Callable[[Path, Path], Iterator[Report] | None]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def training_reports(steps: Iterator[int], parameters: int) -> Iterator[Report]:
    """Times an endless run of steps, each of which yields its real target tokens."""
    warm_up_tokens = sum(itertools.islice(steps, WARM_UP_BATCHES))
    yield {"parameters": parameters, "warm_up_tokens": warm_up_tokens}
    while True:
        start = perf_counter()
        tokens = sum(itertools.islice(steps, TIMED_BATCHES))
        yield {
            "tokens_per_second": tokens / (perf_counter() - start),
            "tokens_per_batch": tokens / TIMED_BATCHES,
        }


def _sentences_per_second(translate: task.Translate, lines: list[str], size: int) -> float:
    start = perf_counter()
    task.in_sorted_batches(translate, lines, size)
    return len(lines) / (perf_counter() - start)


def _latency_ms(translate: task.Translate, lines: list[str]) -> float:
    return statistics.median(1000 / _sentences_per_second(translate, [x], 1) for x in lines)


def _batch_size_file(folder: Path) -> Path:
    return folder / "export" / f"batch_sizes_on_{cores()}_cores.json"


def choose_batch_size(load: Callable[[], task.Translate], data: Path, folder: Path) -> None:
    """Doubles the batch until two sizes bring no gain, and keeps the speeds beside the export."""
    if _batch_size_file(folder).exists():
        return
    translate, lines = load(), task.read_lines(data / "valid.de")
    translate(lines[:8])
    speeds: dict[int, float] = {}
    for size in BATCH_SIZES:
        speeds[size] = max(_sentences_per_second(translate, lines, size) for _ in range(2))
        if max(list(speeds.values())[-2:]) < max(speeds.values()):
            break
    _batch_size_file(folder).write_text(json.dumps(speeds))


def decoding_reports(translate: task.Translate, data: Path, folder: Path) -> Iterator[Report]:
    speeds = json.loads(_batch_size_file(folder).read_text())
    size, lines = int(max(speeds, key=speeds.get)), task.read_lines(data / "test.de")
    singles = lines[:: len(lines) // LATENCY_SENTENCES]
    score = task.bleu(task.in_sorted_batches(translate, lines, size), data / "test.en")
    _latency_ms(translate, singles)
    yield {"batch_size": size, "bleu": score.score, "output_words": score.sys_len}
    while True:
        yield {
            "sentences_per_second": _sentences_per_second(translate, lines, size),
            "latency_ms": _latency_ms(translate, singles),
        }


def main(commands: dict[str, Command], load: Callable[[Path, Path], task.Translate]) -> None:
    """Runs one of a worker's own `commands`, or one that decodes with the export from `load`."""
    name, data, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    commands = {
        **commands,
        "tune": lambda *paths: choose_batch_size(lambda: load(*paths), *paths),
        "decode": lambda *paths: decoding_reports(load(*paths), *paths),
    }
    # Whatever a library prints must not pass for a report.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for report in commands[name](data, folder) or ():
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
            print(json.dumps({**report, "peak_mb": peak_mb}), file=replies, flush=True)
            if not sys.stdin.readline():
                break
