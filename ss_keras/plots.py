"""Matplotlib figures. Call `savefig` on one, or let a notebook show it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from ss_keras import schedules
from ss_keras.errors import InputError, check_number
from ss_keras.model import Seq2Seq
from ss_keras.signatures import Signatures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["attention", "diagnosis", "schedule"]

_DASHES = ("-", "--", ":", "-.")


def schedule(schedule: Callable[[float], float], until: float | None = None) -> "Figure":
    """ε against progress.

    Args:
        schedule: A schedule, or any function from progress to ε.
        until: Where the plot ends, for a schedule that counts batches or tokens.
    """
    unit = getattr(schedule, "unit", "progress")
    if until is None and unit != "run":
        raise InputError(f"The schedule counts {unit}, so say with `until` how far to plot it.")
    until = 1 if until is None else until
    check_number("until", until, above=0)
    figure = _figure(6, 3.5)
    axes, progress = figure.subplots(), np.linspace(0, until, 201)
    axes.plot(progress, [schedules.probability_at(schedule, x) for x in progress.tolist()])
    axes.set(xlabel="share of the run" if unit == "run" else unit, ylabel="ε", ylim=(-0.02, 1.02))
    return figure


def attention(model: Seq2Seq, text: str) -> "Figure":
    """Where the decoder looks, in `text`, for each token of its translation."""
    if not isinstance(text, str):
        raise InputError(f"`text` must be one sentence. Received: {text!r}")
    signatures = Signatures(model._inference.network(), model._tokenizers, model._decoding(None))
    found = signatures.functions["align"](tf.constant([text]))
    found = {name: rows[0].numpy() for name, rows in found.items()}
    if not found["target_length"]:
        raise InputError(f"`text` must be one sentence, and this is blank: {text!r}")
    if found["truncated"]:
        warnings.warn("The source or its translation met the length limit.", stacklevel=2)
    source, target = (
        [token.decode() for token in found[f"{side}_tokens"][: found[f"{side}_length"]]]
        for side in ("source", "target")
    )
    figure = _figure(2.5 + 0.3 * len(source), 1.5 + 0.3 * len(target))
    axes = figure.subplots()
    weights = found["attention"][: len(target), : len(source)]
    figure.colorbar(axes.imshow(weights, cmap="Blues", vmin=0, vmax=1), label="attention")
    axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)
    axes.set_yticks(range(len(target)), target, parse_math=False)
    return figure


def diagnosis(results: Mapping[str, Any]) -> "Figure":
    """The accuracies that `ss_keras.diagnose` returned."""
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


def _lines(groups: Mapping[str, Sequence[Sequence]], x_label: str, y_label: str) -> "Figure":
    """Several lines of `[x, y]` points for each name, in one style."""
    figure = _figure(9, 3.8)
    axes, handles = figure.subplots(), []
    for index, lines in enumerate(groups.values()):
        dashes = _DASHES[index % len(_DASHES)]
        style: dict[str, Any] = {"color": f"C{index}", "linestyle": dashes, "alpha": 0.8}
        for points in lines:
            (line,) = axes.plot(
                *zip(*points, strict=True), marker="." * (len(points) < 50), **style
            )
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
