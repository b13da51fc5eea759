"""Loads a real TF Serving with requests, and reports its errors, differences and speed.

    python benchmarks/live_server.py CASE run/model.keras --source test.de --target test.en

The cases:
    traffic    Mixed requests over REST and gRPC, through two changes of version, against Python's
               results. Give it a Forecaster's or an EncoderDecoder's file for random inputs.
    batching   Requests a second from 1 and 16 clients, with and without `batch_requests`.
    overload   Requests at several times the rate that the server can answer.

It needs `tensorflow_model_server` on the PATH, and Linux. The clients share the server's cores.
It exits with 1 if a check fails.
"""

import argparse
import collections
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from model_server import PROTOCOLS, Request, Server
from serving import make_requests, percentiles, same

import ss_keras

CLIENTS = 16
EMPTY_SHARE = MISSHAPEN_SHARE = 0.02
# That of the clients in export/.
TIMEOUT = 10


def strings(rows) -> np.ndarray:
    return np.array(list(rows), object)


def valid_requests(model, pairs, count: int) -> list[tuple[Request, dict]]:
    """Each with what the model gives in Python, which merges nothing."""
    rng, signatures, found = np.random.default_rng(0), model.make_signatures(), []
    for name, rows in make_requests(pairs or [(b"", b"")], count, seed=0):
        if isinstance(model, ss_keras.Seq2Seq):
            sides = ("text", "translation")[: 1 + (name == "score")]
            inputs = {key: strings(row[side] for row in rows) for side, key in enumerate(sides)}
            outputs = signatures.functions[name](*map(tf.constant, inputs.values()))
        elif isinstance(model, ss_keras.Forecaster):
            name, specs = "serving_default", signatures.function.input_signature
            inputs = {x.name: rng.normal(size=(len(rows), *x.shape[1:])).round(3) for x in specs}
            inputs["history"][rng.random(inputs["history"].shape) < 0.02] = np.nan
            outputs = signatures.function(*inputs.values())
        else:
            name = "n_best" if name == "n_best" else "serving_default"
            shape = [len(rows), *(n or rng.integers(20, 100) for n in model.features.shape)]
            inputs = {"features": rng.random(shape).round(3).astype(model.features.dtype)}
            search = signatures.n_best if name == "n_best" else signatures.best
            outputs = search(signatures.encode(inputs["features"]))
        found.append((Request(name, inputs), {key: x.numpy() for key, x in outputs.items()}))
    return found


def mixed_requests(model, pairs, count: int) -> list[tuple[Request, dict | None]]:
    """Some have no rows. Some have an axis too many, and None for their results."""
    rng, found = random.Random(0), []
    for request, outputs in valid_requests(model, pairs, count):
        if (draw := rng.random()) < EMPTY_SHARE:
            inputs, outputs = ({k: x[:0] for k, x in y.items()} for y in (request.inputs, outputs))
            request = Request(request.signature, inputs)
        elif draw < EMPTY_SHARE + MISSHAPEN_SHARE:
            inputs, outputs = {k: x[:, None] for k, x in request.inputs.items()}, None
            request = Request(request.signature, inputs)
        found.append((request, outputs))
    return found


def verdict(request: Request, reply, expected: dict | None) -> str:
    # JSON cannot give the shape of a row when there is none.
    lost_shape = reply.protocol == "rest" and any(
        x.ndim > 1 and not len(x) for x in request.inputs.values()
    )
    if reply.status == "INVALID_ARGUMENT" and (expected is None or lost_shape):
        return "refused as misshapen"
    if reply.status != "OK" or expected is None:
        return f"failed: {reply.status}"
    return "same" if same(reply.outputs(expected), expected) else "failed: different"


def traffic(model, pairs, folder: Path, count: int, flags: list[str], **options) -> dict:
    cases = mixed_requests(model, pairs, min(count, 1000))
    first = Path(ss_keras.publish(model, folder / "base", **options))
    aside, second = shutil.copytree(first, folder / "aside"), first.with_name("2")
    changes = {
        count // 5: (aside, second),
        3 * count // 5: (second, second.with_suffix(".withdrawn")),
    }
    with Server(first.parent, *flags) as server:
        calls = {x: [server.prepared(x, request) for request, _ in cases] for x in PROTOCOLS}
        changed, memory = [], {}

        def send(number: int):
            if number in changes:
                changes[number][0].rename(changes[number][1])
                changed.append(time.perf_counter())
                memory.setdefault("before the changes", server.megabytes())
            return calls[PROTOCOLS[(number + number // len(cases)) % 2]][number % len(cases)]()

        start = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            replies = list(pool.map(send, range(count)))
        seconds = time.perf_counter() - start
        memory |= {"at the end": server.megabytes(), "peak": server.megabytes("VmHWM")}

    verdicts = collections.Counter(
        verdict(cases[n % len(cases)][0], reply, cases[n % len(cases)][1])
        for n, reply in enumerate(replies)
    )
    versions = [(x.ended, x.version()) for x in replies if (x.protocol, x.status) == ("grpc", "OK")]
    new = [ended for ended, version in versions if version == 2]
    is_back = bool(new) and max(versions)[1] == 1
    delays = [min(new) - changed[0], max(new) - changed[1]] if is_back else []
    return {
        "replies": verdicts,
        **percentiles([reply.seconds for reply in replies]),
        "requests_per_second": round(count / seconds, 1),
        "seconds_to_change_version": [round(x, 1) for x in delays],
        "megabytes": memory,
        "failed": [x for x in verdicts if x.startswith("failed")]
        + ["the run ended before a change of version"] * (not is_back),
    }


def closed_loop(calls: list, clients: int, count: int) -> dict:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda n: calls[n % len(calls)](), range(count)))
    if failed := {reply.status for reply in replies} - {"OK"}:
        sys.exit(f"Some requests failed: {failed}")
    rate = round(count / (time.perf_counter() - start), 1)
    return {"requests_per_second": rate, **percentiles([reply.seconds for reply in replies])}


def sentences(server: Server, pairs, protocol: str, name="serving_default", rows=1) -> list:
    texts = [[source for source, _ in pairs[n : n + rows]] for n in range(0, len(pairs), rows)]
    return [server.prepared(protocol, Request(name, {"text": strings(x)})) for x in texts]


def batching(model, pairs, folder: Path, count: int, flags: list[str], **_) -> dict:
    """Three rounds, each of which times both exports."""
    ss_keras.publish(model, folder / "batched", batch_requests=True)
    ss_keras.publish(model, folder / "plain")
    rounds = collections.defaultdict(list)
    with Server(folder / "batched", *flags) as batched, Server(folder / "plain", *flags) as plain:
        cases = [(x, "serving_default", n) for x in ("batched", "plain") for n in (1, CLIENTS)]
        cases += [("batched", "greedy", n) for n in (1, CLIENTS)]
        for export, name, clients in 3 * cases:
            calls = sentences(batched if export == "batched" else plain, pairs, "rest", name)
            closed_loop(calls, clients, 2 * CLIENTS)
            found = closed_loop(calls, clients, count // (40 if clients == 1 else 10))
            rounds[f"{export}, {name}, {clients}"].append(found)
    gains = [
        round(ours["requests_per_second"] / other["requests_per_second"], 2)
        for ours, other in zip(
            *(rounds[f"{x}, serving_default, {CLIENTS}"] for x in ("batched", "plain")), strict=True
        )
    ]
    medians = {
        case: {key: statistics.median(x[key] for x in found) for key in found[0]}
        for case, found in rounds.items()
    }
    return {**medians, "gain": gains}


def open_loop(calls: list, rate: float, seconds: float) -> dict:
    """Sends at a steady rate, whatever comes back."""
    futures, start = [], time.perf_counter()
    with ThreadPoolExecutor(int(rate * TIMEOUT) + 1) as pool:
        for number in range(int(rate * seconds)):
            time.sleep(max(0.0, start + number / rate - time.perf_counter()))
            futures.append(pool.submit(calls[number % len(calls)], TIMEOUT))
        report = {"sent_per_second": round(len(futures) / (time.perf_counter() - start), 1)}
    waits = collections.defaultdict(list)
    for future in futures:
        waits[future.result().status].append(future.result().seconds)
    return report | {k: {"count": len(x), "longest_s": round(max(x), 1)} for k, x in waits.items()}


def overload(model, pairs, folder: Path, count: int, flags: list[str], **options) -> dict:
    ss_keras.publish(model, folder / "base", **options)
    paragraphs = [
        (b" ".join(x for x, _ in pairs[n : n + 50]), b"") for n in range(0, len(pairs), 50)
    ]
    kinds = {"a sentence": (pairs, 1), "32 sentences": (pairs, 32), "a long row": (paragraphs, 1)}
    report = {}
    with Server(folder / "base", *flags) as server:
        for kind, (rows, size) in kinds.items():
            calls = sentences(server, rows, "grpc", rows=size)
            clients, sent = (128, count // 5) if kind == "a sentence" else (4, 20)
            most = closed_loop(calls, clients, sent)["requests_per_second"]
            for protocol in PROTOCOLS:
                found = open_loop(sentences(server, rows, protocol, rows=size), 3 * most, 30)
                report[f"{kind}, {protocol}"] = {"can_answer_per_second": most, **found}
        peak = server.megabytes("VmHWM")
    failed = [x for x in report if report[x].keys() & {"DEADLINE_EXCEEDED", "CONNECTION_LOST"}]
    return {**report, "peak_megabytes": peak, "failed": failed}


def main() -> None:
    cases = {case.__name__: case for case in (traffic, batching, overload)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=cases)
    parser.add_argument("model", help="a .keras file")
    parser.add_argument("--source", help="for a text model: sentences to send")
    parser.add_argument("--target", help="their translations, for `score`")
    parser.add_argument("--requests", type=int, default=10_000, help="for `traffic`; others scale")
    parser.add_argument("--flag", action="append", default=[], help="one more for the server")
    parser.add_argument("--batch-requests", action="store_true", help="export with that option")
    args = parser.parse_args()
    model, pairs = keras.saving.load_model(args.model), []
    if isinstance(model, ss_keras.Seq2Seq) != bool(args.source and args.target):
        parser.error("--source and --target go with a text model, which needs both.")
    if args.source:
        corpus = ss_keras.Corpus.from_files(args.source, args.target)
        pairs = [(source.encode(), target.encode()) for source, target in corpus]
    elif args.case != "traffic":
        parser.error(f"{args.case} needs a text model.")
    with tempfile.TemporaryDirectory() as folder:
        case, options = cases[args.case], {"batch_requests": args.batch_requests}
        report = case(model, pairs, Path(folder), args.requests, args.flag, **options)
    print(json.dumps(report, indent=2))
    if report.get("failed"):
        sys.exit(1)


if __name__ == "__main__":
    main()
