"""Trains several recipes over several seeds, and says which differences are more than noise."""

import dataclasses
import gc
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ss_keras.errors import MAX_BEAM_SIZE, InputError, check_number, check_version, local_path, log
from ss_keras.ops.files import locking
from ss_keras.runs import run_folder
from ss_keras.runs.building import schedule
from ss_keras.runs.compare import comparison_report
from ss_keras.runs.compare.shared_runs import Runs
from ss_keras.runs.defaults import Defaults
from ss_keras.runs.merge_settings import as_flags, recipe_settings, settings_for
from ss_keras.runs.settings import Settings
from ss_keras.tokens import overlap, significance
from ss_keras.tokens.corpus import Corpus, check_corpus
from ss_keras.tokens.scoring import MONITORS, mark_merged, repeated_words, score

FORMAT_VERSION = 2
RESULTS, PAGE = "comparison.json", "comparison.html"
# Apart from the run folders, which a fork copies whole.
CACHE = "translations"
_EXAMPLES = 10
_CURVE_POINTS = 100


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
    """Trains each recipe with each seed, and says which differences are more than noise.

    A recipe is a set of training options.

    Called again with the same `output`, it resumes, and trains only what is missing.

    >>> recipes = {"teacher forcing": {"schedule": "none"}, "linear": {"schedule": "linear"}}
    >>> compare(train, valid, "study", recipes, epochs=5)["recommendation"]["flags"]

    Args:
        train: The training pairs.
        valid: The pairs that the recipes are judged on.
        output: The folder for the runs, `comparison.json` and `comparison.html`.
        recipes: By name, each one's options of `ss-keras train`, such as `{"floor": 0.9}`. The
            first is the baseline. By default: teacher forcing, the default schedule, and
            sequence-level training (named "last phase") with its control, which takes the same
            steps on cross-entropy alone. If the defaults use both methods, so does a fifth.
        seeds: How many runs of each recipe. Their seeds count up from the `seed` setting.
        test: Pairs to score as well. They have no say in the recommendation.
        beam_size: The search that is scored besides greedy search. By default, the model's own.
        **settings: Options that all recipes share.

    Returns:
        The dict that is written to `comparison.json`. `recommendation` has the `recipe` to use
        and its `flags` for `ss-keras train`. `tables` has the scores and their differences for
        each split and search, `recipes` has each run's metrics, and `examples` has some sentences
        on which the recipes differ.
    """
    for name, corpus in (("train", train), ("valid", valid), ("test", test or valid)):
        check_corpus(corpus, name)
    seeds = check_number("seeds", seeds, 1, whole=True)
    beam_size = check_number("beam_size", beam_size, 1, MAX_BEAM_SIZE, whole=True, optional=True)
    if os.environ.get("TF_CONFIG"):
        raise InputError("A comparison runs on one machine. Unset TF_CONFIG.")
    recipe_settings(recipes, settings)  # Refuses a wrong one before anything is read.
    folder = local_path("output", output)
    if folder.is_file():
        raise InputError(f"{folder} is a file, not a folder.")
    if (path := folder / RESULTS).exists():
        check_version(str(path), _read(path, dict).get("format_version"), FORMAT_VERSION)
    runs = Runs(folder / "runs", (train, valid))
    asked = recipe_settings(
        recipes, settings, lambda own: settings_for(own, runs.defaults(settings_for(own)).preset)
    )
    chosen = {name: runs.filled(recipe) for name, recipe in asked.items()}
    plan = {
        name: [dataclasses.replace(recipe, seed=recipe.seed + i) for i in range(seeds)]
        for name, recipe in asked.items()
    }
    flags = {name: as_flags(x, Defaults.infer(x, train).preset) for name, x in asked.items()}
    runs.planned = list(itertools.chain(*plan.values()))
    entries: list[dict[str, Any]] = [
        {"name": name, "flags": flags[name], "schedule": repr(schedule(recipe)), "runs": []}
        for name, recipe in chosen.items()
    ]
    if test:
        overlap.report_overlap(train, test.references(), "test")
    splits = {"valid": valid} | ({"test": test} if test else {})
    searches = {"greedy": 1} | ({} if beam_size == 1 else {"beam": beam_size})
    outputs: dict[tuple[str, str], dict[str, list[list[str]]]] = {
        key: {name: [] for name in plan} for key in itertools.product(splits, searches)
    }
    with locking(folder / ".comparison.lock"):
        for index, entry in itertools.product(range(seeds), entries):
            name, run = entry["name"], plan[entry["name"]][index]
            log.info(f"\n{name}, seed {run.seed} ({index + 1} of {seeds}), in {runs.folder(run)}")
            for key, lines in _translations(runs, run, splits, searches, folder / CACHE).items():
                outputs[key][name].append(lines)
            entry["runs"].append(_describe_run(runs.filled(run), runs.folder(run), folder))
        monitor = str(next(iter(chosen.values())).monitor)
        tables = [
            {"split": split, "search": search}
            | _judge(outputs[split, search], list(splits[split].references().values()), monitor)
            for split, search in outputs
        ]
        deciding = tables[len(searches) - 1]
        best, search = _recommend(deciding, monitor), deciding["search"]
        results = {
            "format_version": FORMAT_VERSION,
            "monitor": monitor,
            "seeds": seeds,
            "data": {"train": len(train)} | {name: len(pairs) for name, pairs in splits.items()},
            "recipes": entries,
            "tables": tables,
            "recommendation": {"recipe": best, "search": search, "flags": flags[best]},
            "examples": _examples(valid, outputs["valid", search]),
        }
        text = json.dumps(results, indent=2, ensure_ascii=False) + "\n"
        run_folder.write_text(folder / RESULTS, text)
        run_folder.write_text(folder / PAGE, comparison_report.page(results))
    return results


def _read(path: Path, kind: type) -> Any:
    """A JSON file that a comparison can make again."""
    try:
        return kind(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, and start again.") from error


def _describe_run(settings: Settings, run: Path, output: Path) -> dict[str, Any]:
    rows = run_folder.read_metrics(run)
    scheduled = (row for row in rows if "teacher_forcing_probability" in row)
    last = max(scheduled, key=lambda row: row["step"])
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
        name = f"{runs.folder(settings).name}-{corpus.fingerprint[:10]}"
        path = cache / f"{name}-beam-{beam_size or 'default'}.json"
        if not path.exists():
            gc.collect()  # The models before this one.
            model = model or runs.train(settings)
            lines = model.translate(corpus.references(), beam_size=beam_size)
            run_folder.write_text(path, json.dumps(lines))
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
    first = mark_merged(next(iter(scores.values()))[0], sum(map(len, references)), len(references))
    return {
        "signatures": {"bleu": first.bleu_signature, "chrf": first.chrf_signature},
        "significance_level": level,
        "scores": {
            name: {
                metric: significance.summary([getattr(seed, metric) for seed in seeds])
                for metric in (*MONITORS, "length_ratio")
            }
            | {"repeated_words": significance.summary(list(map(repeated_words, outputs[name])))}
            for name, seeds in scores.items()
        },
        "differences": differences,
    }


def _recommend(table: dict[str, Any], monitor: str) -> str:
    """The best of the recipes that significantly beat the baseline, or else the baseline."""
    baseline = next(iter(table["scores"]))
    rivals = [d for d in table["differences"] if d["against"] == baseline]
    gains = {d["recipe"]: MONITORS[monitor] * d["mean"] for d in rivals if d["verdict"] == "better"}
    return max(gains, key=gains.__getitem__, default=baseline)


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
