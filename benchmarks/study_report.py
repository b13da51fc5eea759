"""Prints the study's tables as Markdown, from the recorded runs. All figures are on `test`.

python benchmarks/study_report.py

It also draws docs/gain.svg.
"""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import forecasting
import frame_labels
import matplotlib
import records
import study_text
from matplotlib.figure import Figure
from study_text import BASELINE

from ss_keras.tokens.significance import LEVEL, p_over_seeds

CONTROLS = (
    *study_text.CONTROLS,
    "free running",
    "linear",
    "Theta",
    "AutoETS",
    "NHITS",
    "no feedback",
)
MEASURES = {"accuracy": "right, %", "bleu": "BLEU", "repeated_words": "repeats, %"}
HEADLINES = (
    "Mackey-Glass",
    "ETTh1",
    "M3 monthly",
    "Frame labels",
    study_text.TASKS["inflection-100"].title,
)
PLOT = Path(__file__).resolve().parents[1] / "docs" / "gain.svg"
PLOTTED = (study_text.SAMPLING, study_text.SEQUENCE_LEVEL, "word dropout")
ALL_PAIRS = 29_000  # of Multi30k


class Row(NamedTuple):
    """One task by one measure."""

    task: str
    measure: str
    default: str
    values: dict[str, dict[int | str | None, float]]  # by recipe, and then by seed or language
    higher_is_better: bool = False

    @property
    def title(self) -> str:
        return f"{self.task}: {self.measure} {'↑' if self.higher_is_better else '↓'}"

    def mean(self, recipe: str) -> float:
        return statistics.fmean(self.values[recipe].values())

    @property
    def best_control(self) -> str | None:
        controls = [recipe for recipe in self.values if recipe in CONTROLS]
        return (max if self.higher_is_better else min)(controls, key=self.mean, default=None)

    def changes(self, recipe: str) -> list[float]:
        """From the baseline with the same seed or language, or else from its mean."""
        baseline = {None: self.mean(BASELINE), **self.values[BASELINE]}
        return [x - baseline[key] for key, x in self.values[recipe].items()]

    def show(self, values: Iterable[float], sign: str = "", spread: bool = True) -> str:
        """To three digits of the baseline, with the standard deviation."""
        values, size = list(values), self.mean(BASELINE)
        digits = 1 + sum(size < limit for limit in (10, 1, 0.1))
        text = f"{statistics.fmean(values):{sign}.{digits}f}"
        has_spread = spread and len(values) > 1
        return text + (f"±{statistics.stdev(values):.{digits}f}" if has_spread else "")

    def result(self, recipe: str, spread: bool = True) -> str:
        return self.show(self.values[recipe].values(), spread=spread)

    def change(self, recipe: str) -> str:
        """In bold if a paired t-test finds it."""
        changes = self.changes(recipe)
        text = self.show(changes, "+")
        return f"**{text}**" if len(changes) > 1 and p_over_seeds(changes) < LEVEL else text


def _grouped(runs: Iterable[tuple]) -> dict[str, dict]:
    """From `(recipe, repeat, value)`. Only the repeats that have their baseline count."""
    values: dict[str, dict] = {}
    for recipe, repeat, value in runs:
        values.setdefault(recipe, {})[repeat] = value
    paired = {None, *values.get(BASELINE, ())}
    kept = {name: {k: v for k, v in x.items() if k in paired} for name, x in values.items()}
    return {name: x for name, x in kept.items() if x}


def _forecast_rows(folder: Path) -> Iterator[Row]:
    lines = [x for x in records.read(folder / forecasting.FILE_NAME) if x["part"] == "test"]
    for series, measure in forecasting.MEASURES.items():
        runs = ((x["method"], x["seed"], x["error"]) for x in lines if x["series"] == series)
        yield Row(series, measure, "scheduled", _grouped(runs))


def _forecast_table(folder: Path) -> str:
    """The coverage of each method's 80% interval, and the seconds of those that were timed."""
    lines = [x for x in records.read(folder / forecasting.FILE_NAME) if x["part"] == "test"]

    def means(series: str, key: str, form: str) -> str:
        runs = [x for x in lines if x["series"] == series and key in x]
        found = {x["method"]: [y[key] for y in runs if y["method"] == x["method"]] for x in runs}
        return "; ".join(f"{name} {statistics.fmean(x):{form}}" for name, x in found.items())

    rows = [
        [x, means(x, "coverage", ".0%"), means(x, "seconds", ".1f")] for x in forecasting.MEASURES
    ]
    return _table(("Series", "An 80% interval covers", "Processor seconds"), rows)


def _frame_rows(folder: Path) -> Iterator[Row]:
    lines = [x for x in records.read(folder / frame_labels.FILE_NAME) if x["part"] == "test"]
    for key, measure in (("frames", "wrong frames, %"), ("edits", "digit edits, %")):
        values = _grouped((x["method"], x["seed"], x[key]) for x in lines)
        yield Row("Frame labels", measure, "scheduled", values)


def _text_row(folder: Path, name: str, metric: str = "") -> Row:
    task, runs = study_text.TASKS[name], []
    metric = metric or task.metric
    for line in (x for x in records.read(folder / study_text.FILE_NAME) if x["task"] == name):
        scores = line["scores"]["test beam"]
        scores["accuracy"] = 100 - scores["sequence_error_rate"]
        runs.append((line["recipe"], line["repeat"], scores[metric]))
    is_score = metric in ("accuracy", "bleu")
    return Row(task.title, MEASURES[metric], task.default, _grouped(runs), is_score)


def _translations(folder: Path) -> dict[str, Row]:
    rows = {name: _text_row(folder, name) for name in study_text.TASKS}
    return {k: x for k, x in rows.items() if x.measure == "BLEU" and x.default in x.values}


def _translation_tables(folder: Path) -> list[str]:
    """The README's, and the study's, which has each recipe's gain and its repeated words."""
    short, whole = [], []
    for name, row in _translations(folder).items():
        gain = row.show(row.changes(row.default), "+", spread=False)
        if not study_text.TASKS[name].settings:
            short.append([row.task, row.result(BASELINE, False), gain])
        repeats = _text_row(folder, name, "repeated_words")
        for recipe in (x for x in study_text.RECIPES if x in row.values):
            first = recipe == BASELINE
            scores = [row.result(recipe), "" if first else row.change(recipe)]
            counts = [f"{repeats.mean(recipe):.1f}", str(len(row.values[recipe]))]
            label = recipe + " (default)" * (recipe == row.default)
            whole.append([row.task if first else "", label, *scores, *counts])
    return [
        _table(("Translation", "BLEU with teacher forcing", "Gain with the defaults"), short),
        _table(("Corpus", "Recipe", "BLEU", "Gain", "Repeats, %", "Seeds"), whole),
    ]


def plot_gains(folder: Path = records.FOLDER, path: Path = PLOT) -> None:
    """Each recipe's gain against the size of the corpus, with the deviation over the seeds."""
    points: dict[str, list[tuple[int, float, float]]] = {}
    for name, row in _translations(folder).items():
        task = study_text.TASKS[name]
        for recipe in (x for x in row.values if x in PLOTTED):
            if len(changes := row.changes(recipe)) > 1 and not task.settings:
                spread = statistics.fmean(changes), statistics.stdev(changes)
                label = f"{row.task.partition(',')[0]}: {recipe}"
                points.setdefault(label, []).append((task.rows or ALL_PAIRS, *spread))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (label, line) in enumerate(sorted(points.items())):
        sizes, gains, spreads = zip(*line, strict=True)
        apart = [size * 1.05**place for size in sizes]
        axes.errorbar(apart, gains, spreads, marker="o", capsize=3, label=label)
    axes.axhline(0, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="Training pairs", ylabel="BLEU over teacher forcing")
    axes.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "study"}):
        figure.savefig(path, metadata={"Date": None})


def rows_in(folder: Path) -> list[Row]:
    words = (_text_row(folder, k) for k, task in study_text.TASKS.items() if task.metric != "bleu")
    rows = (*_forecast_rows(folder), *_frame_rows(folder), *words)
    return [row for row in rows if {BASELINE, row.default} <= row.values.keys()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _results(row: Row, spread: bool) -> list[str]:
    control = row.best_control
    third = f"{row.result(control, spread)}, {control}" if control else ""
    return [row.title, row.result(BASELINE, spread), row.result(row.default, spread), third]


def tables(folder: Path = records.FOLDER) -> list[str]:
    """The two of the README, and the four of docs/study.md."""
    rows, header = rows_in(folder), ("Task", "Teacher forcing", "Default", "Best control")
    whole = [[*_results(x, True), x.change(x.default), str(len(x.values[x.default]))] for x in rows]
    others = []
    for row in rows:
        rest = [x for x in row.values if x not in (BASELINE, row.default, row.best_control)]
        if rest:
            others.append([row.title, "; ".join(f"{x} {row.change(x)}" for x in rest)])
    short, translations = _translation_tables(folder)
    return [
        short,
        _table(header, (_results(row, False) for row in rows if row.task in HEADLINES)),
        translations,
        _table((*header, "Default − teacher forcing", "Runs"), whole),
        _table(("Task", "Other recipes − teacher forcing"), others),
        _forecast_table(folder),
    ]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
    plot_gains()
