"""Trains several recipes over several seeds, and says which differences are more than noise."""

import dataclasses
import gc
import itertools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ss_keras import comparison_report, run_folder, significance, storage
from ss_keras.architecture import MAX_BEAM_SIZE
from ss_keras.corpus import Corpus
from ss_keras.errors import InputError, check_number, check_version, local_path
from ss_keras.forking import Runs
from ss_keras.options import as_flags, recipe_settings, settings_for
from ss_keras.overlap import report_overlap
from ss_keras.recipes import schedule
from ss_keras.scoring import merged_signature, score
from ss_keras.settings import LENGTHS, MONITORS, Settings

FORMAT_VERSION = 2
RESULTS, PAGE = "comparison.json", "comparison.html"
# Apart from the run folders, which a fork copies whole.
CACHE = "translations"
_EXAMPLES = 10
_CURVE_POINTS = 100

_log = logging.getLogger("ss_keras")


def compare(
    train: Corpus,
    valid: Corpus,
    output: str | os.PathLike[str],
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    seeds: int = 3,
    test: Corpus | None = None,
    beam_size: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains each recipe with each seed, and returns what it writes to `comparison.json`.

    Called again with the same `output`, it resumes, and trains only what is missing.

    >>> recipes = {"teacher forcing": {"schedule": "none"}, "linear": {"schedule": "linear"}}
    >>> compare(train, valid, "study", recipes, epochs=5)["recommendation"]["flags"]

    Args:
        train: The training pairs.
        valid: The pairs that the recipes are judged on.
        output: The folder for the runs, `comparison.json` and `comparison.html`.
        recipes: By name, each one's options of `ss-keras train`, such as `{"floor": 0.9}`. The
            first is the baseline. By default: teacher forcing, the default schedule, and the
            last phase with its control.
        seeds: How many, counted up from the `seed` setting.
        test: Pairs to score as well. They have no say in the recommendation.
        beam_size: The search that is scored besides greedy search. By default, the model's own.
        **settings: Options that all recipes share.
    """
    for name, corpus in (("train", train), ("valid", valid), ("test", test or valid)):
        if not isinstance(corpus, Corpus):
            raise InputError(f"`{name}` must be a Corpus. Received: {type(corpus).__name__}")
    check_number("seeds", seeds, 1, whole=True)
    if beam_size is not None:
        check_number("beam_size", beam_size, 1, MAX_BEAM_SIZE, whole=True)
    if os.environ.get("TF_CONFIG"):
        raise InputError("A comparison runs on one machine. Unset TF_CONFIG.")
    recipe_settings(recipes, settings)  # Refuses a wrong one before anything is read.
    folder = local_path("output", output)
    _check_folder(folder)
    length: dict[str, Any] = {name: settings.get(name) for name in LENGTHS}
    runs = Runs(folder / "runs", (train, valid), Settings(**length))
    asked = recipe_settings(
        recipes, settings, lambda own: settings_for(own, runs.defaults(settings_for(own)).preset)
    )
    chosen = {name: runs.defaults(recipe).fill(recipe) for name, recipe in asked.items()}
    plan = {
        name: [dataclasses.replace(recipe, seed=recipe.seed + i) for i in range(seeds)]
        for name, recipe in chosen.items()
    }
    runs.planned = list(itertools.chain(*plan.values()))
    entries = [_describe(name, asked[name], recipe) for name, recipe in chosen.items()]
    if test:
        report_overlap(train, test.references(), "test")
    splits = {"valid": valid} | ({"test": test} if test else {})
    searches = {"greedy": 1} | ({} if beam_size == 1 else {"beam": beam_size})
    outputs: dict[tuple[str, str], dict[str, list[list[str]]]] = {
        key: {name: [] for name in plan} for key in itertools.product(splits, searches)
    }
    with storage.locking(folder / ".comparison.lock"):
        for index, entry in itertools.product(range(seeds), entries):
            name, run = entry["name"], plan[entry["name"]][index]
            _log.info(f"\n{name}, seed {run.seed} ({index + 1} of {seeds})")
            for key, lines in _translations(runs, run, splits, searches, folder / CACHE).items():
                outputs[key][name].append(lines)
            entry["runs"].append(_describe_run(run, runs.folder(run), folder))
        monitor = str(next(iter(chosen.values())).monitor)
        tables = [
            {"split": split, "search": search}
            | _judge(outputs[split, search], list(splits[split].references().values()), monitor)
            for split, search in outputs
        ]
        deciding = tables[len(searches) - 1]
        best = _recommend(deciding, monitor)
        results = {
            "format_version": FORMAT_VERSION,
            "monitor": monitor,
            "seeds": int(seeds),
            "data": {"train": len(train)} | {name: len(pairs) for name, pairs in splits.items()},
            "recipes": entries,
            "tables": tables,
            "recommendation": {
                "recipe": best,
                "search": deciding["search"],
                "flags": as_flags(asked[best]),
            },
            "examples": _examples(valid, outputs["valid", deciding["search"]]),
        }
        files = {
            RESULTS: json.dumps(results, indent=2, ensure_ascii=False) + "\n",
            PAGE: comparison_report.page(results),
        }
        for name, text in files.items():
            with storage.replacing(folder / name) as partial:
                partial.write_text(text, "utf-8")
    return results


def _check_folder(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file, not a folder.")
    if (path := folder / RESULTS).exists():
        check_version(str(path), _read(path, dict).get("format_version"), FORMAT_VERSION)


def _read(path: Path, kind: type) -> Any:
    """A JSON file that a comparison can make again."""
    try:
        return kind(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and start again.") from error


def _describe(name: str, asked: Settings, settings: Settings) -> dict[str, Any]:
    return {
        "name": name,
        "flags": as_flags(asked),
        "schedule": repr(schedule(settings)),
        "runs": [],
    }


def _describe_run(settings: Settings, run: Path, output: Path) -> dict[str, Any]:
    rows = run_folder.read_metrics(run)
    last = max(
        (row for row in rows if "teacher_forcing_probability" in row), key=lambda row: row["step"]
    )
    curve = schedule(settings)
    reached = {"run": _share_run(settings, last), "batches": last["step"], "tokens": last["tokens"]}
    end = reached[curve.unit]
    shares = [point / _CURVE_POINTS for point in range(_CURVE_POINTS + 1)]
    return {
        "seed": settings.seed,
        "folder": run.relative_to(output).as_posix(),
        "metrics": rows,
        "teacher_forcing_probability": [[s * last["step"], curve(s * end)] for s in shares],
    }


def _share_run(settings: Settings, last: dict[str, Any]) -> float:
    """How much of its planned length a run took, which is less than all if it stopped early."""
    if not settings.patience:
        return 1
    if settings.minutes:
        return min(1, last["seconds"] / (60 * settings.minutes))
    if settings.steps:
        return last["step"] / settings.steps
    return last["epoch"] / settings.epochs


def _translations(
    runs: Runs,
    settings: Settings,
    splits: dict[str, Corpus],
    searches: Mapping[str, int | None],
    cache: Path,
) -> dict[tuple[str, str], list[str]]:
    """What the run's last model makes of each split. Its best one would flatter `valid`."""
    model, translations = None, {}
    cache.mkdir(exist_ok=True)
    for (split, corpus), (search, beam_size) in itertools.product(splits.items(), searches.items()):
        name = f"{runs.folder(settings).name}-{corpus._fingerprint[:10]}"
        path = cache / f"{name}-beam-{beam_size or 'default'}.json"
        if not path.exists():
            gc.collect()  # The models before this one.
            model = model or runs.train(settings)
            lines = model.translate(corpus.references(), beam_size=beam_size)
            with storage.replacing(path) as partial:
                partial.write_text(json.dumps(lines))
        translations[split, search] = _read(path, list)
    return translations


def _judge(
    outputs: dict[str, list[list[str]]], references: list[list[str]], monitor: str
) -> dict[str, Any]:
    """Each recipe's scores, and how each differs from every recipe before it."""
    scores = {
        name: [score(lines, references) for lines in seeds] for name, seeds in outputs.items()
    }
    level = significance.LEVEL / (len(outputs) - 1)
    differences = []
    for against, name in itertools.combinations(outputs, 2):
        pairs = zip(scores[name], scores[against], strict=True)
        changes = [getattr(new, monitor) - getattr(old, monitor) for new, old in pairs]
        p = significance.p_value(outputs[against], outputs[name], references, monitor)
        verdict = significance.verdict([MONITORS[monitor] * x for x in changes], p, level)
        differences.append(
            {"recipe": name, "against": against, **significance.summary(changes)}
            | {"p_value": p, "verdict": verdict}
        )
    first = next(iter(scores.values()))[0]
    return {
        "signatures": {
            name: merged_signature(signature, sum(map(len, references)), len(references))
            for name, signature in (("bleu", first.bleu_signature), ("chrf", first.chrf_signature))
        },
        "significance_level": level,
        "scores": {
            name: {
                metric: significance.summary([getattr(seed, metric) for seed in seeds])
                for metric in (*MONITORS, "length_ratio")
            }
            for name, seeds in scores.items()
        },
        "differences": differences,
    }


def _recommend(table: dict[str, Any], monitor: str) -> str:
    """The best of the recipes that beat the baseline beyond noise, or else the baseline."""
    baseline = next(iter(table["scores"]))
    better = [
        d for d in table["differences"] if d["against"] == baseline and d["verdict"] == "better"
    ]
    return (
        max(better, key=lambda d: MONITORS[monitor] * d["mean"])["recipe"] if better else baseline
    )


def _examples(valid: Corpus, outputs: dict[str, list[list[str]]]) -> list[dict[str, Any]]:
    """Rows from all over the file on which the first seed's translations differ."""
    rows = [
        {
            "source": source,
            "references": references,
            "translations": {name: seeds[0][row] for name, seeds in outputs.items()},
        }
        for row, (source, references) in enumerate(valid.references().items())
        if len({seeds[0][row] for seeds in outputs.values()}) > 1
    ]
    return rows[:: max(1, len(rows) // _EXAMPLES)][:_EXAMPLES]
