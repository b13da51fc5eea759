"""Merges a preset, a settings file, a recipe and typed options into `Settings`, and back."""

import dataclasses
import itertools
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from ss_keras.errors import InputError, did_you_mean
from ss_keras.runs.settings import (
    ALTERNATIVES,
    DATA,
    NEEDS_A_SCHEDULE,
    SAMPLING,
    SEQUENCE_LEVEL,
    Settings,
    as_choice,
    flag,
)
from ss_keras.text.presets import LATE_SCHEDULE, PRESETS

_COMPARED_SENTENCE_STEPS = 300


def as_flags(settings: Settings, chosen: Mapping[str, Any] = {}) -> str:
    """The options that give these settings, apart from the data and the folder, for a shell.

    `chosen` has the options that the run would take from its corpus.
    """
    words, presets = [], {**chosen, **PRESETS[settings.preset or "default"].run}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name == "sentence_steps" and field.name in presets:
            value = value or 0
        is_implied = value is None or (value == field.default and field.name not in presets)
        if field.name in (*DATA, "output") or is_implied:
            continue
        if isinstance(value, bool):
            words.append(flag(field.name if value else f"no_{field.name}"))
            continue
        for item in value if isinstance(value, list) else [value]:
            text = str(item)
            words += [flag(field.name), text.removesuffix(".0") if type(item) is float else text]
    return shlex.join(words)


def overlay(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merges options. One `over` also replaces those that it rules out, as steps do epochs."""
    replaced = [key for group in ALTERNATIVES if over.keys() & group for key in group]
    for given, other in itertools.permutations((("floor", "decay_start"), ("decay_a", "decay_b"))):
        replaced += other if over.keys() & given else ()
    if _has_no_schedule(over) or (_has_no_schedule(under) and over.keys() & SAMPLING):
        replaced += SAMPLING
    return {**{key: value for key, value in under.items() if key not in replaced}, **over}


def _has_no_schedule(options: Mapping[str, Any]) -> bool:
    return as_choice(str(options.get("schedule") or "")) == "none"


def _chosen(options: Mapping[str, Any]) -> dict[str, Any]:
    """In Python, None stands for an option that is not given."""
    return {name: value for name, value in options.items() if value is not None}


def settings_for(options: Mapping[str, Any], preset: Mapping[str, Any] | None = None) -> Settings:
    """The run that `options` ask for, with their preset's choices where they make none.

    A stored run gives the choices that its `preset` had when it began.
    """
    return Settings(**_with_preset(_chosen(options), preset))


def _with_preset(options: dict[str, Any], preset: Mapping[str, Any] | None) -> dict[str, Any]:
    preset = _preset_of(options) if preset is None else preset
    if "schedule" in options and "sentence_steps" not in options:  # It is the whole recipe.
        preset = {name: value for name, value in preset.items() if name not in SEQUENCE_LEVEL}
    return overlay(preset, options)


def _preset_of(options: Mapping[str, Any]) -> Mapping[str, Any]:
    # `Settings` refuses an unknown name.
    return PRESETS.get(as_choice(str(options.get("preset"))), PRESETS["default"]).run


def _default_recipes(shared: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    preset = _preset_of(shared)
    steps = shared.get("sentence_steps") or preset.get("sentence_steps", _COMPARED_SENTENCE_STEPS)
    sequence_level = {"schedule": "none", "sentence_steps": steps}
    is_off = _has_no_schedule(overlay(preset, shared)) and not shared.keys() & NEEDS_A_SCHEDULE
    sampling = LATE_SCHEDULE if is_off else {}
    return {  # `comparison.json` has these names as keys.
        "teacher forcing": {"schedule": "none", "sentence_steps": 0},
        "scheduled sampling": {"sentence_steps": 0, **sampling},
        "control of the last phase": {**sequence_level, "sentence_weight": 0},
        "last phase": sequence_level,
    }


def recipe_settings(
    recipes: Mapping[str, Mapping[str, Any]] | None,
    shared: Mapping[str, Any],
    settle: Callable[[Mapping[str, Any]], Settings] = settings_for,
) -> dict[str, Settings]:
    """The settings of each recipe in a comparison. A recipe's own win over the `shared` ones."""
    shared = _chosen(shared)
    are_default = recipes is None
    recipes = _default_recipes(shared) if recipes is None else recipes
    if not isinstance(recipes, Mapping) or len(recipes) < 2:
        raise InputError("A comparison takes two recipes or more, each with a name of its own.")
    known = [f.name for f in dataclasses.fields(Settings) if f.name not in (*DATA, "output")]
    has_steps = any(isinstance(x, Mapping) and x.get("sentence_steps") for x in recipes.values())
    chosen = {}
    for name, own in recipes.items():
        try:
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise InputError("its name must be one line of text.")
            if not isinstance(own, Mapping):
                raise InputError("it must be a dict, such as {'schedule': 'none'}.")
            for key in {**shared, **own}.keys() - known:
                raise InputError(f"{key!r} is not a setting of a recipe.{did_you_mean(key, known)}")
            if "monitor" in own:
                raise InputError("all recipes are judged by one monitor, so set it for all.")
            options = overlay(shared, _chosen(own))
            is_idle = not _with_preset(options, None).get("sentence_steps")
            if has_steps and is_idle and options.keys() & SEQUENCE_LEVEL:
                options["sentence_steps"] = 0  # Those options are for the other recipes.
            chosen[name] = settle(options)
        except InputError as error:
            raise InputError(f"In the recipe {name!r}, {error}") from None
    is_left_open = are_default and not _with_preset(shared, None).keys() & SEQUENCE_LEVEL
    if is_left_open and (usual := settle(shared)).sentence_steps:
        chosen["default"] = usual  # On this corpus, it is none of the others.
    monitors = sorted({s.monitor or "the default" for s in chosen.values()})
    if len(monitors) > 1:
        raise InputError(
            f"The presets are judged by {' and '.join(monitors)}. Give one --monitor for all."
        )
    return chosen
