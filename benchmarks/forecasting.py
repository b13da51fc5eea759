"""The default forecaster beside its controls, on six sets of series. docs/study.md has the results.

python benchmarks/forecasting.py FOLDER

FOLDER holds the files that forecasting_tasks.py names. Each finished run is added to the results
file, and is not run again. Choose settings with `--part valid` and a results file of your own.
"""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import pandas as pd
import records
from forecasting_tasks import MEASURES, Monthly, Task, load

import ss_keras
from ss_keras.schedules import Constant

FILE_NAME = "forecasts.jsonl"
SCHEDULES = {"scheduled": None, "teacher forcing": Constant(1.0), "free running": Constant(0.0)}


def plain_windows(task: Task, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Standardised contexts and futures, `[windows * channels, time]`, cut without ss_keras."""
    train = task.part("train")[task.targets]
    values = ((task.part(part)[task.targets] - train.mean()) / train.std(ddof=0)).to_numpy()
    rows = np.lib.stride_tricks.sliding_window_view(values, task.context + task.horizon, 0)
    rows = rows.reshape(-1, rows.shape[-1])
    rows = rows[~np.isnan(rows[:, : task.context]).all(1)]
    return rows[:, : task.context], rows[:, task.context :]


def baselines(task: Task, part: str) -> dict[str, float]:
    """The last known value, and ridge regression on the centred context and its mean."""

    def features(context: np.ndarray) -> np.ndarray:
        mean = np.nanmean(context, 1, keepdims=True)
        filled = pd.DataFrame(context).ffill(axis=1).to_numpy()
        return np.hstack([np.nan_to_num(filled - mean), np.ones_like(mean), mean])

    def error(weights: np.ndarray, part: str) -> float:
        context, future = plain_windows(task, part)
        x = features(context)
        return float(np.nanmean((x[:, -1:] + x @ weights - future) ** 2))

    context, future = plain_windows(task, "train")
    is_whole = ~np.isnan(future).any(1)
    x, y = features(context[is_whole]), future[is_whole]
    products = x.T @ x / len(x), x.T @ (y - x[:, -1:]) / len(x)
    ridges = [penalty * np.eye(x.shape[1]) for penalty in 10.0 ** np.arange(-8, 1)]
    fits = [np.linalg.solve(products[0] + ridge, products[1]) for ridge in ridges]
    context, future = plain_windows(task, part)
    last = pd.DataFrame(context).ffill(axis=1).to_numpy()[:, -1:]
    return {
        "linear": error(min(fits, key=lambda weights: error(weights, "valid")), part),
        "last value": float(np.nanmean((last - future) ** 2)),
    }


def scores(model: ss_keras.Forecaster, task: Task | Monthly, part: str) -> dict[str, float]:
    """The error, and the share of values in the 80% interval."""
    if isinstance(task, Monthly):
        truth, table = task.truth(part), model.forecast(task.training(part), quantiles=(0.1, 0.9))
        found = table.iloc[:, 2:].to_numpy().reshape(*truth.shape, 3)
    else:
        batches = list(model.make_dataset(task.part(part), shuffle=False).as_numpy_iterator())
        truth = np.concatenate([y for _, y in batches])
        found = np.concatenate([model.forecast_windows(x, (0.1, 0.9)) for x, _ in batches])
    is_covered = (found[..., 1] <= truth) & (truth <= found[..., 2])
    coverage = float(is_covered[~np.isnan(truth)].mean())
    return {"error": task.score(found[..., 0] - truth, part), "coverage": coverage}


def train(task: Task | Monthly, methods: list[str], seed: int, part: str) -> Iterator[dict]:
    """Each method starts from the same weights, and sees the same batches.

    The first has its processor seconds: from the data frame to a calibrated model, with compiling.
    """
    series, start = task.training(part), time.process_time()
    model = ss_keras.Forecaster.from_series(
        series, task.context, task.horizon, seed=seed, **task.roles
    )
    model.compile()
    variables = [*model.weights, *model.optimizer.variables]
    first, dataset = [variable.numpy() for variable in variables], model.make_dataset(series)
    for method in methods:
        for variable, value in zip(variables, first, strict=True):
            variable.assign(value)
        model.fit(dataset, callbacks=[ss_keras.ScheduledSampling(SCHEDULES[method])], verbose=0)
        row = {"seconds": round(time.process_time() - start, 1)} if method == methods[0] else {}
        row |= {"steps": int(model.optimizer.iterations), "season": model.options.season}
        row |= {"correction": float(model.network.linear.correction.numpy())}
        yield {
            "method": method,
            "seed": seed,
            **scores(model, task, part),
            **row,
            "calendar": model.options.calendar,
        }


def new_results(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    rows = [row for row in records.read(args.results) if row["part"] == args.part]
    done = {(row["series"], row["method"], row["seed"]) for row in rows}
    for name in args.series:
        task, row = load(name, args.folder), {"part": args.part, "series": name}
        if isinstance(task, Task) and (name, "last value", None) not in done:
            for method, error in baselines(task, args.part).items():
                yield {**row, "method": method, "seed": None, "error": error}
        for seed in range(args.seeds):
            if left := [x for x in args.methods if (name, x, seed) not in done]:
                yield from ({**row, **found} for found in train(task, left, seed, args.part))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, default=records.FOLDER / FILE_NAME)
    parser.add_argument("--part", choices=("valid", "test"), default="test")
    parser.add_argument("--series", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--methods", nargs="+", choices=SCHEDULES, default=list(SCHEDULES))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(arguments)
    for row in new_results(args):
        print(row, flush=True)
        records.add(args.results, row)


if __name__ == "__main__":
    main()
