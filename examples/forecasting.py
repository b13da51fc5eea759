"""Trains one forecaster three ways: by teacher forcing, running free, and with scheduled sampling.

python examples/forecasting.py
python examples/forecasting.py --csv load.csv --targets load

Without a file it makes a chaotic series, so it downloads nothing.
"""

import argparse
import io
import os
import re
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its banner ignores the log level

import numpy as np
import pandas as pd

import ss_keras
from ss_keras.schedules import Constant

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--csv", help="your own series, with a header and a row for each time")
parser.add_argument("--encoding", default="utf-8-sig", help="its encoding (default: UTF-8)")
parser.add_argument("--time-column", help="its column of times (default: its one column of dates)")
parser.add_argument("--targets", nargs="+", help="its columns to forecast (default: all)")
parser.add_argument("--context", type=int, default=48, help="steps to read (default: 48)")
parser.add_argument("--horizon", type=int, default=96, help="steps to predict (default: 96)")
parser.add_argument("--steps", type=int, help="batches for each way (default: as suits the data)")
parser.add_argument("--plot", default="forecast.png", help="where to draw the last forecast")
args = parser.parse_args()


def mackey_glass(length):
    """A delay equation whose small errors grow, which is where scheduled sampling pays."""
    x = [1.2] * 171
    for _ in range(10 * length + 10_000):
        x.append(x[-1] + 0.1 * (0.2 * x[-171] / (1 + x[-171] ** 10) - 0.1 * x[-1]))
    return np.array(x[-10 * length :: 10])


def read_csv(path):
    """As a spreadsheet may have saved it: with semicolons, decimal commas or a title."""
    lines = Path(path).read_text(args.encoding).rstrip().splitlines() or [""]
    mark = next((x for x in "\t;|," if 2 * sum(x in line for line in lines) > len(lines)), None)
    if not mark:  # In a file of one column, an empty line is a missing value.
        return pd.read_csv(io.StringIO("\n".join(lines)), skip_blank_lines=False)
    # A title fills only the first cell.
    is_row = (any(line.split(mark)[1:]) for line in lines)
    header = next((row for row, found in enumerate(is_row) if found), 0)
    text = "\n".join(lines[header:])
    decimal = "," if mark != "," and re.search(r"\d,\d", text) else "."
    return pd.read_csv(io.StringIO(text), sep=mark, decimal=decimal).dropna(how="all")


def compare(series):
    # The last fifth is held out. Its first window starts from the end of the training part.
    cut = int(0.8 * len(series))
    train, test = series[:cut], series[max(0, cut - args.context) :]
    columns = {"targets": args.targets, "time_column": args.time_column}
    ways = {"Teacher forcing": Constant(1.0), "Free running": Constant(0.0), "Scheduled": None}
    results = {}
    for name, schedule in ways.items():
        model = ss_keras.Forecaster.from_series(train, args.context, args.horizon, **columns)
        model.make_dataset(test)  # A held-out part that is too short is refused before training.
        print(f"Training: {name.lower()}", flush=True)
        model.compile()
        callbacks = [ss_keras.ScheduledSampling(schedule)]
        if args.steps is not None:
            callbacks.append(ss_keras.RunLength(steps=args.steps))
        model.fit(model.make_dataset(train), callbacks=callbacks, verbose=0)
        results[name] = ss_keras.diagnose(model, test)

    print("\nMean squared error on the held-out part, in standardised units")
    print(f"{'':24}" + "".join(f"{name:>17}" for name in results))
    for label, key in (("Forecasting", "free_running"), ("Fed the true values", "teacher_forced")):
        print(f"{label:24}" + "".join(f"{found[key]:17.5f}" for found in results.values()))
    if len({found["free_running"] for found in results.values()}) < len(results):
        print("Scores are equal where the GRU did not help, so that only the linear path is used.")
    print(f"Repeating the last value scores {results['Scheduled']['last_value']:.5f}.")
    if len(series) - cut >= args.horizon:
        print(f"\nThe scheduled model's backtest\n{ss_keras.backtest(model, series)}\n")
    ss_keras.plots.forecast(model, test).savefig(args.plot)
    print(f"{args.plot} shows the scheduled model's last forecast and interval against the truth.")


try:
    Path(args.plot).parent.mkdir(parents=True, exist_ok=True)
    compare(read_csv(args.csv) if args.csv else mackey_glass(10_000))
except UnicodeError:
    parser.error(f"{args.csv} is not {args.encoding}. Give its --encoding, such as cp1252.")
except (ValueError, OSError) as error:  # ss_keras.InputError is a ValueError
    parser.error(str(error))
