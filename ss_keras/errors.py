"""The error that stands for a user's mistake, and the argument checks that raise it."""

import difflib
import math
import os
import re
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """A file, a setting or a stored model cannot be used. The message says why, and what to do."""


def did_you_mean(name: str, known: list[str]) -> str:
    return "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(str(name), known, 1))


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise InputError(f"`{name}` must be one of {', '.join(choices)}. Received: {value!r}")


def check_number(
    name: str,
    value: Any,
    low: float | None = None,
    high: float | None = None,
    *,
    above: float | None = None,
    below: float | None = None,
    whole: bool = False,
) -> None:
    """Requires a finite number. `low` and `high` are inclusive; `above` and `below` are not."""
    kind: type = Integral if whole else Real
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (
        is_number
        and math.isfinite(value)
        and (low is None or value >= low)
        and (high is None or value <= high)
        and (above is None or value > above)
        and (below is None or value < below)
    ):
        bounds = {"at least": low, "above": above, "at most": high, "below": below}
        wanted = " and ".join(f"{words} {n}" for words, n in bounds.items() if n is not None)
        noun = "a whole number" if whole else "a number"
        raise InputError(f"`{name}` must be {noun}, {wanted}. Received: {value!r}")


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Refuses an address such as gs://bucket/run, of which `Path` would make a folder `gs:`."""
    if scheme := re.match(r"([a-z][a-z0-9+.-]+):/", os.fspath(path), re.IGNORECASE):
        raise InputError(
            f"`{name}` must be a local path, not a {scheme[1]}:// address. Write to a disk or a "
            "mounted bucket, and copy the result afterwards."
        )
    return Path(path)


def check_version(what: str, found: Any, newest: int) -> None:
    """Requires a stored format's version to be one that this release reads."""
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{what} is damaged: it has no format version.")
    if found > newest:
        raise InputError(
            f"{what} has format version {found}, and this ss_keras reads up to {newest}. "
            "Upgrade ss_keras to open it."
        )


def check_unchanged(folder: object, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Requires a resumed run to have the settings that it was started with."""

    def show(value: Any) -> str:
        return "not given" if value is None else str(value)

    changes = [
        f"{name} was {show(value)} and is now {show(now.get(name))}"
        for name, value in before.items()
        if now.get(name) != value
    ]
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Resume it as it was "
            "started, or choose another folder."
        )
