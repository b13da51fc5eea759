"""The error that stands for a user's mistake, the checks that raise it, and the package's log.

It imports neither NumPy nor TensorFlow, so that the command can refuse a mistake at once.
"""

import difflib
import logging
import math
import os
import re
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from operator import ge, gt, le, lt
from pathlib import Path
from typing import Any

MAX_BEAM_SIZE = MAX_SAMPLES = 64
MAX_LENGTH = 1024
MAX_SEED = 2**31 - 1
MAX_WAIT = 5.0  # the seconds that a request to an export may queue, by default
log = logging.getLogger("ss_keras")
_BOUNDS = {"at least": ge, "above": gt, "at most": le, "below": lt}


class InputError(ValueError):
    """A file, a setting or a stored model cannot be used. It is a `ValueError`.

    The `ss-keras` command prints it as one line, and exits with 2.

    Args:
        message: What is wrong, and what to do about it.
    """


def did_you_mean(name: str, known: list[str]) -> str:
    return "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(str(name), known, 1))


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in tuple(choices):
        raise InputError(f"`{name}` must be one of {', '.join(choices)}. Received: {value!r}")


def check_list(name: str, values: Any, wanted: str = "a list") -> list[Any]:
    """Returns `values` as a list. It refuses what would not iterate over its rows, in order."""
    has_no_rows = isinstance(values, str | bytes | set | frozenset | Mapping)
    is_iterable = hasattr(values, "__iter__") or hasattr(values, "__getitem__")
    is_scalar = not is_iterable or getattr(values, "shape", None) == ()
    if has_no_rows or is_scalar or hasattr(type(values), "columns"):  # A data frame has those.
        raise InputError(f"`{name}` must be {wanted}. Received: {type(values).__name__}")
    return list(values)


def plain(x: Any) -> Any:
    """The Python value of a scalar of NumPy or TensorFlow, and anything else as it is.

    Such a scalar would bring its own dtype into a graph, and cannot be written as JSON.
    """
    if hasattr(x, "numpy") and not hasattr(x, "assign") and x.shape == ():  # An eager tensor.
        x = x.numpy()
    return x.item() if hasattr(x, "item") and getattr(x, "shape", None) == () else x


def check_number(
    name: str,
    value: Any,
    low: float | None = None,
    high: float | None = None,
    *,
    above: float | None = None,
    below: float | None = None,
    whole: bool = False,
    optional: bool = False,
) -> Any:
    """Returns a finite number as a `plain` one. `low` and `high` are inclusive bounds."""
    if (value := plain(value)) is None and optional:
        return None
    bounds = zip(_BOUNDS.items(), (low, above, high, below), strict=True)
    checks = {f"{words} {n}": (holds, n) for (words, holds), n in bounds if n is not None}
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and all(f(value, n) for f, n in checks.values())):
        noun = "a whole number" if whole else "a number"
        raise InputError(f"`{name}` must be {noun}, {' and '.join(checks)}. Received: {value!r}")
    return value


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
