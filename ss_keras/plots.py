"""Matplotlib figures. Call `savefig` on one, or let a notebook show it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from ss_keras import schedules
from ss_keras.errors import InputError, check_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["attention", "diagnosis", "forecast", "schedule"]

_DASHES = ("-", "--", ":", "-.")


class Aligns(Protocol):
    align: Callable[[list[str]], list[dict[str, Any]]]


@runtime_checkable
class Forecasts(Protocol):
    against_truth: Callable[[Any, int | None, Any], dict[Any, tuple]]


def schedule(schedule: Callable[[float], float], until: float | None = None) -> "Figure":
    """ε against progress.

    Args:
        schedule: A schedule, or any function from progress to ε.
        until: Where the plot ends, for a schedule that counts batches or tokens.

    Returns:
        A Matplotlib figure.
    """
    unit = getattr(schedule, "unit", "progress")
    if until is None and unit != "run":
        raise InputError(f"The schedule counts {unit}, so say with `until` how far to plot it.")
    until = check_number("until", until, above=0, optional=True) or 1
    figure = _figure(6, 3.5)
    axes, progress = figure.subplots(), np.linspace(0, until, 201)
    axes.plot(progress, [schedules.probability_at(schedule, x) for x in progress.tolist()])
    axes.set(xlabel="share of the run" if unit == "run" else unit, ylabel="ε", ylim=(-0.02, 1.02))
    return figure


def attention(model: Aligns, text: str) -> "Figure":
    """Where the decoder looks, in `text`, for each token of its translation.

    Args:
        model: A trained `Seq2Seq`.
        text: One source sentence.

    Returns:
        A Matplotlib figure of the weights, `[target tokens, source tokens]`.
    """
    if not isinstance(text, str):
        raise InputError(f"`text` must be one sentence. Received: {text!r}")
    (found,) = model.align([text])
    source, target = found["source_tokens"], found["target_tokens"]
    if not target:
        raise InputError(f"`text` must be one sentence, and this is blank: {text!r}")
    if found["truncated"]:
        warnings.warn("The source or its translation was cut, or lacks a part.", stacklevel=2)
    figure = _figure(2.5 + 0.3 * len(source), 1.5 + 0.3 * len(target))
    axes = figure.subplots()
    image = axes.imshow(found["attention"], cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="attention")
    axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)
    axes.set_yticks(range(len(target)), target, parse_math=False)
    return figure


def forecast(
    model: Forecasts, series: Any, *, start: int | None = None, targets: Any = None
) -> "Figure":
    """A free-running forecast and its interval against the truth, after their context.

    Args:
        model: A trained `Forecaster`.
        series: One series, `[time]` or `[time, columns]`, of more than `horizon` steps.
        start: The step of `series`, from 0, that is forecast first. By default the forecast ends
            where the series does.
        targets: A list of the targets to draw. By default the first eight.

    Returns:
        A Matplotlib figure with a panel for each target, in the data's units.
    """
    if not isinstance(model, Forecasts):
        raise InputError(f"`model` must be a Forecaster. Received: {type(model).__name__}")
    lines = model.against_truth(series, start, targets)
    figure = _figure(9, 1 + 2 * len(lines))
    panels = figure.subplots(len(lines), sharex=True, squeeze=False)[:, 0]
    for axes, (name, (truth, predicted, *interval)) in zip(panels, lines.items(), strict=True):
        steps = np.arange(1 - len(truth), 1) + len(predicted)
        axes.plot(steps, truth, ".-", color="0.4", ms=3, label="truth")
        axes.plot(steps[steps > 0], predicted, ".-", ms=3, label="forecast")
        if interval:
            axes.fill_between(steps[steps > 0], *interval, alpha=0.2, lw=0, label="80% interval")
        axes.axvline(0.5, color="0.8")
        axes.set_ylabel(name if isinstance(name, str) else f"channel {name}", parse_math=False)
    panels[0].legend()
    panels[-1].set_xlabel("steps ahead")
    return figure


def diagnosis(results: Mapping[str, Any]) -> "Figure":
    """Token accuracy by position and after a wrong token, or a forecaster's error by step.

    Args:
        results: What `ss_keras.diagnose` returned.

    Returns:
        A Matplotlib figure of two panels, or of one for a forecaster.
    """
    if "by_step" in results:
        lines = {
            name.replace("_", " "): [[(row["step"], row[name]) for row in results["by_step"]]]
            for name in ("teacher_forced", "free_running", "last_value")
        }
        figure = line_groups(lines, "steps ahead", "mean squared error, standardised")
        if any(results[name] for name in ("teacher_forced", "free_running")):
            figure.axes[0].set_yscale("log")
        return figure
    figure = _figure(10, 3.8)
    panels = (
        ("by_position", "position", ("teacher_forced", "free_running")),
        ("recovery", "tokens_later", ("undisturbed", "after_wrong_token")),
    )
    for axes, (table, x, columns) in zip(figure.subplots(1, 2), panels, strict=True):
        for column in columns:
            points = [[row[key] for row in results[table]] for key in (x, column)]
            axes.plot(*points, marker=".", label=column.replace("_", " "))
        axes.set(xlabel=x.replace("_", " "), ylabel="accuracy, %", ylim=(0, 102))
        axes.locator_params(axis="x", integer=True)
        axes.legend()
    return figure


def line_groups(groups: Mapping[str, Sequence[Sequence]], x_label: str, y_label: str) -> "Figure":
    """Several lines of `[x, y]` points for each name, in one style."""
    figure = _figure(9, 3.8)
    axes, handles = figure.subplots(), []
    for index, lines in enumerate(groups.values()):
        dashes = _DASHES[index % len(_DASHES)]
        style: dict[str, Any] = {"color": f"C{index}", "linestyle": dashes, "alpha": 0.8}
        for points in lines:
            marker = "." if len(points) < 50 else ""
            (line,) = axes.plot(*zip(*points, strict=True), marker=marker, **style)
        handles.append(line)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    # Set afterwards, since Matplotlib reads a meaning into "_" and "$" in a label.
    legend = figure.legend(handles, ["-"] * len(groups), loc="outside right upper")
    for label, name in zip(legend.get_texts(), groups, strict=True):
        label.set(text=name if len(name) <= 40 else f"{name[:39]}…", parse_math=False)
    return figure


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # On first use: it takes half a second.

    return Figure((width, height), layout="constrained")
