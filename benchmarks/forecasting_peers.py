"""StatsForecast's AutoETS and Theta, and NeuralForecast's NHITS, each with its defaults.

PEER/bin/python benchmarks/forecasting_peers.py FOLDER

PEER is an environment with `pip install statsforecast neuralforecast`. The runs are added to the
results of forecasting.py. Their seconds are processor time, on one thread.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import records
from forecasting_tasks import Monthly, Task, load

RUNS = {
    "Airline": ("Theta", "AutoETS"),
    "M3 monthly": ("Theta", "AutoETS", "NHITS"),
    "ETTh1": ("NHITS",),
}


def long_table(task: Task | Monthly, frame: pd.DataFrame) -> pd.DataFrame:
    if isinstance(task, Task):
        frame = frame.melt(var_name="id")
    steps = frame.groupby("id").cumcount()
    return pd.DataFrame({"unique_id": frame.id, "ds": steps, "y": frame.value.astype(float)})


def statistical(task: Monthly, method: str) -> tuple[np.ndarray, float, dict[str, float]]:
    from statsforecast import StatsForecast, models

    peer = StatsForecast([getattr(models, method)(season_length=12)], freq=1)
    start = time.process_time()
    found = peer.forecast(task.horizon, long_table(task, task.training("test")), level=[80])
    seconds, truth = time.process_time() - start, task.truth("test")
    forecast, low, high = (
        found[method + x].to_numpy().reshape(truth.shape) for x in ("", "-lo-80", "-hi-80")
    )
    return forecast - truth, seconds, {"coverage": np.mean((low <= truth) & (truth <= high))}


def nhits(task: Any, steps: int) -> tuple[np.ndarray, float, dict[str, float]]:
    import torch
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    torch.set_num_threads(1)
    quiet = {"enable_progress_bar": False, "logger": False, "enable_checkpointing": False}
    options = {"max_steps": steps, "scaler_type": "standard", "start_padding_enabled": True}
    peer = NeuralForecast([NHITS(task.horizon, task.context, **options, **quiet)], freq=1)
    start = time.process_time()
    peer.fit(long_table(task, task.training("test")))
    seconds = time.process_time() - start
    if isinstance(task, Monthly):
        truth = task.truth("test")
        return peer.predict().NHITS.to_numpy().reshape(truth.shape) - truth, seconds, {}
    size = task.context + task.horizon
    windows = np.lib.stride_tricks.sliding_window_view(task.part("test").to_numpy(), size, 0)
    contexts, truth = np.split(windows.reshape(-1, size), [task.context], 1)
    found = peer.predict(long_table(task, pd.DataFrame(contexts.T))).NHITS.to_numpy()
    errors = (found.reshape(truth.shape) - truth).reshape(*windows.shape[:2], -1)
    return errors.swapaxes(1, 2), seconds, {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, default=records.FOLDER / "forecasts.jsonl")
    parser.add_argument("--series", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=1000, help="of NHITS")
    args = parser.parse_args()
    done = {(row["series"], row["method"]) for row in records.read(args.results)}
    for name in args.series:
        task = load(name, args.folder)
        for method in (x for x in RUNS[name] if (name, x) not in done):
            errors, seconds, more = (
                nhits(task, args.steps) if method == "NHITS" else statistical(task, method)
            )
            row = {"part": "test", "series": name, "method": method, "seed": None}
            row |= {"error": task.score(errors, "test"), "seconds": round(seconds, 1), **more}
            print(row, flush=True)
            records.add(args.results, row)


if __name__ == "__main__":
    main()
