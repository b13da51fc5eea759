"""The study's tasks on text, each trained and scored through `compare`. See study.py."""

import itertools
import platform
import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import records

import ss_keras
from ss_keras import Corpus
from ss_keras.text.training_defaults import sampling

FILE_NAME = "text.jsonl"
BASELINE = "teacher forcing"
LANGUAGES = ("arabic", "finnish", "italian", "latin", "spanish", "swedish")

SAMPLING, SEQUENCE_LEVEL = "sampling", "sampling, then sequence-level"
_ALONE, _THEN = {"sentence_steps": 0}, {"sentence_steps": 400}
RECIPES: dict[str, dict[str, Any]] = {
    BASELINE: {"schedule": "none"},
    "teacher forcing, 70 epochs": {"schedule": "none", "epochs": 70},
    "teacher forcing, then sequence-level": {"schedule": "none", **_THEN},
    SAMPLING: _ALONE,
    SEQUENCE_LEVEL: _THEN,
    "plain argmax": {"feed": "argmax", **_ALONE},
    "word dropout": {"feed": "word_dropout", **_ALONE},
    "random token": {"feed": "random", "floor": 0.9, **_ALONE},
}
CONTROLS = ("random token", "word dropout")
# Seed 0 is kept for choosing recipes, so that its luck does not count twice.
SEEDS = (1, 2, 3)


class Task(NamedTuple):
    title: str
    corpus: str
    metric: str
    rows: int | None  # of the training pairs, where they are not all used
    others: tuple[str, ...] = ()  # the recipes beside the baseline and `SAMPLING`
    default: str = SAMPLING  # the recipe that the command takes with no options
    settings: Mapping[str, Any] = {}
    repeats: tuple[int | str, ...] = SEEDS  # or a language and a seed, as in "latin-1"


def _translation(corpus: str, rows: int | None, *others: str) -> Task:
    languages = {"multi30k": "German to English", "tatoeba": "English to Chinese"}[corpus]
    title = f"{languages}, {rows:,} pairs" if rows else f"{languages}, all pairs"
    return Task(title, corpus, "bleu", rows, others)


_WORD_FORMS = tuple(f"{language}-{seed}" for seed in range(2) for language in LANGUAGES)
# At the preset's own width and rate, a run takes hours to begin to translate.
_PADDLE = {"preset": "paddle", "units": 256, "embedding_dim": 256, "learning_rate": 1e-3}
TASKS = {
    "inflection-100": Task(
        "Word forms, 100 rows", "inflection", "accuracy", 100, repeats=_WORD_FORMS
    ),
    "multi30k-150": _translation("multi30k", 150, "plain argmax", "word dropout"),
    "multi30k-3000": _translation("multi30k", 3000, *RECIPES)._replace(default=SEQUENCE_LEVEL),
    "multi30k": _translation("multi30k", None, SEQUENCE_LEVEL),
    "tatoeba-3000": _translation("tatoeba", 3000, SEQUENCE_LEVEL, "word dropout"),
    "paddle": _translation("multi30k", None)._replace(
        title="German to English, the `paddle` preset",
        default=BASELINE,
        settings={**_PADDLE, "epochs": 3, "precision": "bfloat16", **sampling(29_000)},
    ),
}


def read(data: Path, task: Task, language: str, split: str) -> Corpus:
    folder = data / task.corpus
    if task.corpus == "inflection":
        name = {"train": "train-low", "valid": "dev", "test": "test"}[split]
        path = folder / f"{language}-{name}.tsv"
        return Corpus.from_table(path, source_column=[1, 3], target_column=2)
    if task.corpus == "multi30k":
        pairs = Corpus.from_files(folder / f"{split}.de", folder / f"{split}.en")
    else:
        pairs = Corpus.from_table(folder / f"{split}.tsv", source_column=1, target_column=2)
    if task.rows and split == "train":
        return Corpus.from_lists(
            *zip(*random.Random(0).sample(list(pairs), task.rows), strict=True)
        )
    return pairs


def line_for(name: str, results: dict[str, Any]) -> dict[str, Any]:
    """What is kept of one recipe's single run in a comparison."""
    (entry,) = (entry for entry in results["recipes"] if entry["name"] == name)
    (run,) = entry["runs"]
    # A virtual machine may give every generation of a processor the same name.
    pattern = r"cpu family\s*: (\d+)[\s\S]*?model name\s*: (.*)"
    found = re.search(pattern, Path("/proc/cpuinfo").read_text())
    return {
        "recipe": name,
        "flags": entry["flags"],
        "processor": f"{found[2]}, family {found[1]}" if found else platform.machine(),
        "seconds": run["metrics"][-1]["seconds"],
        "steps": run["metrics"][-1]["step"],
        "sampled_share": round(run["metrics"][-1].get("sampled_share", 0), 3),
        "curve": [round(row[f"val_{results['monitor']}"], 2) for row in run["metrics"]],
        "scores": {
            f"{table['split']} {table['search']}": {
                metric: round(summary["mean"], 3)
                for metric, summary in table["scores"][name].items()
            }
            for table in results["tables"]
        },
    }


def run(name: str, data: Path, work: Path, results: Path, only: Sequence[str] = ()) -> None:
    """Trains the runs of one task that `results` lacks, and adds them."""
    task = TASKS[name]
    for recipe, repeat in itertools.product(only or (SAMPLING, *task.others), task.repeats):
        done = {(x["task"], x["repeat"], x["recipe"]) for x in records.read(results)}
        pair = (BASELINE, recipe)
        if not (missing := [x for x in pair if (name, repeat, x) not in done]):
            continue
        language, _, seed = str(repeat).rpartition("-")
        train, valid, test = (read(data, task, language, x) for x in ("train", "valid", "test"))
        # Two at a time, so that an interruption loses one run. `work` keeps the baseline.
        found = ss_keras.compare(
            train,
            valid,
            work / f"{name}-{repeat}",
            {x: RECIPES[x] for x in pair},
            seeds=1,
            seed=int(seed),
            test=test,
            validate_every=10_000,  # Only the last model is scored.
            **task.settings,
        )
        for x in missing:
            records.add(results, {"task": name, "repeat": repeat, **line_for(x, found)})
