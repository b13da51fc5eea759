"""A comparison's results, as text for a terminal and as one self-contained page."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ss_keras import plots

_LABELS = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "sequence_error_rate": "sequence error rate",
    "symbol_error_rate": "symbol error rate",
    "character_error_rate": "character error rate",
    "length_ratio": "length ratio",
    "repeated_words": "% with a repeated word",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #1a1a1a; background: #fff; overflow-wrap: anywhere }
.scroll { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0;
         border-bottom: 1px solid #ddd }
pre { background: #f3f3f3; padding: .8rem; white-space: pre-wrap }
img { max-width: 100% }
"""
Rows = list[list[str]]


def text(results: dict[str, Any]) -> str:
    parts = []
    for table in results["tables"]:
        parts += [_title(table), *map(_aligned, _tables(table, results["monitor"]))]
    return "\n\n".join([*parts, _method(results), _conclusion(results), _command(results)])


def page(results: dict[str, Any]) -> str:
    """Text reaches the page only through `_tag`, which escapes it. The page may run no script."""
    body = [
        _tag("h1", "Recipes compared"),
        _tag("p", _conclusion(results)),
        _tag("pre", _command(results)),
        _table([["Recipe", "Flags"], *([r["name"], r["flags"]] for r in results["recipes"])]),
    ]
    for table in results["tables"]:
        body += [_tag("h2", _title(table)), *map(_table, _tables(table, results["monitor"]))]
    signatures = "; ".join(
        f"{_LABELS[k]} {v}" for k, v in results["tables"][0]["signatures"].items()
    )
    body += [_tag("p", _method(results)), _tag("p", signatures)]

    def curve(metric: str) -> Callable[[dict], list]:
        return lambda run: [[row["step"], row[f"val_{metric}"]] for row in run["metrics"]]

    monitor = results["monitor"]
    for heading, label, points in (
        (
            "Schedules",
            "teacher-forcing probability ε",
            lambda run: run["teacher_forcing_probability"],
        ),
        ("Learning curves", f"{_LABELS[monitor]} on valid, greedy", curve(monitor)),
        ("Output length", "length ratio on valid, greedy", curve("length_ratio")),
    ):
        lines = {r["name"]: [points(run) for run in r["runs"]] for r in results["recipes"]}
        body += [_tag("h2", heading), _image(plots.line_groups(lines, "step", label), label)]
    body.append(_tag("h2", "Sentences on which the recipes differ"))
    for example in results["examples"]:
        references = [["Reference", reference] for reference in example["references"]]
        body.append(
            _table([["Source", example["source"]], *references, *example["translations"].items()])
        )
    if not results["examples"]:
        body.append(_tag("p", "There are none."))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>Recipes compared</title>\n<style>{_STYLE}</style>\n" + "\n".join(body) + "\n"
    )


def _title(table: dict[str, Any]) -> str:
    return f"{table['search'].capitalize()} search on {table['split']}"


def _tables(table: dict[str, Any], monitor: str) -> tuple[Rows, Rows]:
    def cell(value: dict[str, Any], sign: str = "") -> str:
        spread = "" if value["spread"] is None else f" ± {value['spread']:.2f}"
        return f"{value['mean']:{sign}.2f}{spread}"

    metrics = list(dict.fromkeys([monitor, "bleu", "chrf", "length_ratio", "repeated_words"]))
    scores = [[name, *(cell(of[m]) for m in metrics)] for name, of in table["scores"].items()]
    differences = [
        [d["recipe"], d["against"], cell(d, "+"), f"{d['p_value']:.3f}", d["verdict"]]
        for d in table["differences"]
    ]
    return (
        [["Recipe", *(_LABELS[metric] for metric in metrics)], *scores],
        [["Recipe", "Against", _LABELS[monitor], "p", "Verdict"], *differences],
    )


def _method(results: dict[str, Any]) -> str:
    test = (
        "a paired randomisation test over the sentences gives p below "
        f"{results['tables'][0]['significance_level']:.3g}"
    )
    if results["seeds"] == 1:
        return (
            f"A difference counts if {test}. With one seed, that cannot tell a better recipe from "
            "a luckier run: use three."
        )
    return (
        f"Figures are the mean ± the standard deviation over {results['seeds']} seeds. A "
        f"difference counts if {test}, and a t-test over the seeds gives p below 0.05. More "
        "seeds can show a smaller one."
    )


def _conclusion(results: dict[str, Any]) -> str:
    best, search = (results["recommendation"][key] for key in ("recipe", "search"))
    baseline = results["recipes"][0]["name"]
    table = next(table for table in results["tables"] if table["search"] == search)
    where = f"With {search} search on valid,"
    if best == baseline:
        return f"{where} no recipe significantly beats “{baseline}”, so use that:"
    own = [d for d in table["differences"] if best in (d["recipe"], d["against"])]
    gain = next(abs(d["mean"]) for d in own if d["against"] == baseline)
    ties = [
        f"“{d['against'] if d['recipe'] == best else d['recipe']}”"
        for d in own
        if d["verdict"] == "within noise"
    ]
    caveat = f" It is within noise of {' and '.join(ties)}." if ties else ""
    label = _LABELS[results["monitor"]]
    return f"{where} “{best}” beats “{baseline}” by {gain:.2f} {label}.{caveat} To use it:"


def _command(results: dict[str, Any]) -> str:
    return f"ss-keras train ... {results['recommendation']['flags']}".strip()


def _aligned(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _tag(name: str, content: str) -> str:
    return f'<{name} dir="auto">{html.escape(content)}</{name}>'


def _table(rows: Iterable[Sequence[str]]) -> str:
    lines = (
        f"<tr>{''.join(_tag('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(rows)
    )
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _image(figure: Any, description: str) -> str:
    import matplotlib

    # Text stays text, so that the browser's fonts draw what Matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer := io.BytesIO(), format="svg")
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{data}">'
