"""Calls an export from many threads, and reports errors, differences, memory and latency.

    python benchmarks/serving.py EXPORT --source test.de --target test.en

The calls are made in this process: the export queues them, but there is no server and no network.
It exits with 1 if a check fails. It reads the process's memory from /proc, so it needs Linux.
"""

import argparse
import json
import mmap
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import ss_keras
from ss_keras.serving import publishing, saved_model

SIGNATURE_SHARES = {"serving_default": 50, "greedy": 25, "n_best": 10, "score": 10, "align": 5}
ROW_SHARES = {1: 70, 2: 15, 4: 10, 8: 5}
AWKWARD = [b"", b" \t", b"\xff\xfe\xc3", b"a\x00b", "\N{DOG}".encode(), b"<s> </s> <pad> <unk>"]
AWKWARD_SHARE = 0.05
HOSTILE_SECONDS = 5
# The allocator's pool grows until it has met the busiest moment, so the first calls do not count.
SETTLING_SHARE = 0.2
MEMORY_GROWTH = 0.05

Outputs = dict[str, np.ndarray]


class Request(NamedTuple):
    signature: str
    pairs: list[tuple[bytes, bytes]]


class Reply(NamedTuple):
    seconds: float
    megabytes: float
    problem: str | None


def make_requests(pairs: list[tuple[bytes, bytes]], count: int, seed: int) -> list[Request]:
    rng = random.Random(seed)

    def draw(shares: dict):
        return rng.choices(list(shares), list(shares.values()))[0]

    def row() -> tuple[bytes, bytes]:
        return (rng.choice(AWKWARD),) * 2 if rng.random() < AWKWARD_SHARE else rng.choice(pairs)

    return [
        Request(draw(SIGNATURE_SHARES), [row() for _ in range(draw(ROW_SHARES))])
        for _ in range(count)
    ]


def call(signatures: dict[str, Callable], request: Request) -> Outputs:
    names = ["text", "translation"] if request.signature == "score" else ["text"]
    inputs = {
        name: tf.constant([pair[side] for pair in request.pairs], tf.string)
        for side, name in enumerate(names)
    }
    return {name: x.numpy() for name, x in signatures[request.signature](**inputs).items()}


def same(outputs: Outputs, expected: Outputs) -> bool:
    return all(
        np.allclose(outputs[name], x, rtol=0, atol=1e-4)
        if x.dtype.kind == "f"
        else np.array_equal(outputs[name], x)
        for name, x in expected.items()
    )


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def time_hostile_batch(signatures: dict[str, Callable], sentence: bytes) -> dict[str, float]:
    """Seconds for the awkward rows with two of 5 MB, and then an empty batch."""
    prose = (sentence + b" ") * (1 + 5_000_000 // (len(sentence) + 1))
    rows = [*AWKWARD, prose, random.Random(0).randbytes(5_000_000)]
    seconds = {}
    for name in SIGNATURE_SHARES:
        start = time.perf_counter()
        for batch in (rows, []):
            call(signatures, Request(name, [(row, row) for row in batch]))
        seconds[name] = round(time.perf_counter() - start, 2)
    return seconds


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}_ms": round(1000 * float(np.percentile(seconds, p)), 1) for p in (50, 99)}


def measure(
    signatures: dict[str, Callable], requests: list[Request], count: int, threads: int
) -> dict:
    """Answers each request on one thread, and then sends `count` of them from many."""
    expected, alone = [], []
    for request in requests:
        start = time.perf_counter()
        expected.append(call(signatures, request))
        alone.append(time.perf_counter() - start)

    def send(number: int) -> Reply:
        index, start = number % len(requests), time.perf_counter()
        try:
            outputs = call(signatures, requests[index])
        except tf.errors.OpError as error:
            print(error.message, file=sys.stderr)
            return Reply(time.perf_counter() - start, resident_megabytes(), "error")
        seconds = time.perf_counter() - start
        problem = None if same(outputs, expected[index]) else "difference"
        return Reply(seconds, resident_megabytes(), problem)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        replies = list(pool.map(send, range(count)))
    wall = time.perf_counter() - start

    single: dict[str, list[float]] = {}
    for request, seconds in zip(requests, alone, strict=True):
        if len(request.pairs) == 1:
            single.setdefault(request.signature, []).append(seconds)
    rows = sum(len(requests[number % len(requests)].pairs) for number in range(count))
    settled = replies[: 1 + int(SETTLING_SHARE * count)]
    return {
        "requests": count,
        "threads": threads,
        "errors": sum(reply.problem == "error" for reply in replies),
        "differences": sum(reply.problem == "difference" for reply in replies),
        "one_row_alone": {name: percentiles(single[name]) for name in sorted(single)},
        "mixed_alone": percentiles(alone),
        "mixed_together": percentiles([reply.seconds for reply in replies]),
        "requests_per_second": round(count / wall, 1),
        "rows_per_second": round(rows / wall, 1),
        "settled_mb": round(max(reply.megabytes for reply in settled)),
        "final_mb": round(replies[-1].megabytes),
    }


def failures(report: dict) -> list[str]:
    checks = {
        "some requests failed": report["errors"],
        "some results differ from one thread's": report["differences"],
        "memory grew": report["final_mb"] > (1 + MEMORY_GROWTH) * report["settled_mb"],
        "the hostile batch was slow": max(report["hostile_seconds"].values()) > HOSTILE_SECONDS,
    }
    return [message for message, failed in checks.items() if failed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("export", help="a version, or a folder of versions")
    parser.add_argument("--source", required=True, help="sentences to send")
    parser.add_argument("--target", required=True, help="their translations, for `score`")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--distinct", type=int, default=1000, help="how many differ")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    corpus = ss_keras.Corpus.from_files(arguments.source, arguments.target)
    pairs = [(source.encode(), target.encode()) for source, target in corpus]
    loaded = saved_model.load(publishing.resolve(arguments.export))
    signatures = dict(loaded.signatures)
    for name in signatures:  # as the server's warm-up does
        call(signatures, Request(name, pairs[:1]))
    hostile = time_hostile_batch(signatures, pairs[0][0])
    requests = make_requests(pairs, min(arguments.distinct, arguments.requests), arguments.seed)
    report = {
        "cores": len(os.sched_getaffinity(0)),
        **measure(signatures, requests, arguments.requests, arguments.threads),
        "hostile_seconds": hostile,
    }
    print(json.dumps(report, indent=2))
    if failed := failures(report):
        sys.exit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
