"""The series of the forecasting benchmarks and their scores. It imports no model."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

PARTS = ("train", "valid", "test")
MEASURES = {
    **dict.fromkeys(("ETTh1", "Laser", "Beijing", "Mackey-Glass"), "MSE"),
    **dict.fromkeys(("M3 monthly", "Airline"), "MASE"),
}
WEATHER = ["DEWP", "TEMP", "PRES", "Iws"]


class Task(NamedTuple):
    """One long series, scored by the standardised MSE of every window of a part."""

    frame: pd.DataFrame
    ends: tuple[int, int, int]  # of train, valid and test
    context: int
    horizon: int
    roles: dict[str, Any] = {}  # noqa: RUF012

    @property
    def targets(self) -> list[str]:
        return [x for x in self.frame if x not in self.roles.get("past_inputs", ())]

    def part(self, name: str) -> pd.DataFrame:
        """A held-out part's first context reaches back into the part before."""
        index = PARTS.index(name)
        return self.frame[self.ends[index - 1] - self.context if index else 0 : self.ends[index]]

    def training(self, part: str) -> pd.DataFrame:
        return self.part("train")

    def score(self, errors: np.ndarray, part: str) -> float:
        deviation = self.part("train")[self.targets].std(ddof=0).to_numpy()
        return float(np.nanmean((errors / deviation) ** 2))


class Monthly(NamedTuple):
    """A table of series, scored by the MASE of one forecast at the end of each."""

    frame: pd.DataFrame
    context: int
    horizon: int
    roles: dict[str, Any] = {"id_column": "id", "time_column": "month"}  # noqa: RUF012

    def training(self, part: str) -> pd.DataFrame:
        return self.frame.groupby("id").head(-self.horizon * (2 if part == "valid" else 1))

    def truth(self, part: str) -> np.ndarray:
        later = self.frame.drop(self.training(part).index).groupby("id").head(self.horizon)
        return later.value.to_numpy().reshape(-1, self.horizon, 1)

    def score(self, errors: np.ndarray, part: str) -> float:
        units = self.training(part).groupby("id").value.agg(lambda x: x.diff(12).abs().mean())
        return float(np.mean(abs(errors).mean((1, 2)) / units))


def mackey_glass() -> np.ndarray:
    x = [1.2] * 171  # a delay of 17, in Euler steps of 0.1
    for _ in range(130_000):
        x.append(x[-1] + 0.1 * (0.2 * x[-171] / (1 + x[-171] ** 10) - 0.1 * x[-1]))
    return np.array(x[171 + 10_000 :: 10])


def load(name: str, folder: Path) -> Task | Monthly:
    if name == "ETTh1":
        frame = pd.read_csv(folder / "ETTh1.csv", index_col="date", parse_dates=True)
        return Task(frame, (8640, 11_520, 14_400), 96, 96)
    if name == "Laser":
        frame = pd.read_csv(folder / "laser.csv")
        return Task(frame, (int(0.7 * len(frame)), int(0.8 * len(frame)), len(frame)), 48, 100)
    if name == "Beijing":
        frame = pd.read_csv(folder / "beijing.csv")
        train, valid, test = (int((frame.year <= year).sum()) for year in (2012, 2013, 2014))
        frame.index = pd.to_datetime(frame[["year", "month", "day", "hour"]])
        return Task(
            frame[["pm2.5", *WEATHER]], (train, valid, test), 72, 24, {"past_inputs": WEATHER}
        )
    if name == "M3 monthly":
        return Monthly(pd.read_csv(folder / "m3-monthly.csv").sort_values(["id", "month"]), 48, 18)
    if name == "Airline":
        frame = pd.read_csv(folder / "airline.csv", parse_dates=["month"])
        return Monthly(frame.rename(columns={"passengers": "value"}).assign(id="airline"), 48, 12)
    return Task(pd.DataFrame({"x": mackey_glass()}), (8000, 10_000, 12_000), 48, 112)
