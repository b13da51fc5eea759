"""Reads the TOML file of `--config`."""

import os
import tomllib
from pathlib import Path
from typing import Any

from ss_keras.errors import InputError, did_you_mean


def read_toml(path: Path, known: list[str]) -> dict[str, Any]:
    """A settings file's values, as they would be typed on the command line."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_").lstrip("_")
        if isinstance(value, dict):
            raise InputError(f"{path} has a section [{key}]. Put each setting at the top level.")
        if name not in known:
            raise InputError(f"{path} has an unknown setting {key!r}.{did_you_mean(name, known)}")
        if name in values:
            raise InputError(f"{path} sets {name!r} twice.")
        if name in ("placeholder", "recipe", "source_column"):
            values[name] = [str(x) for x in (value if isinstance(value, list) else [value])]
        elif isinstance(value, list):
            raise InputError(f"{path}: {key!r} takes one value, not a list.")
        else:
            values[name] = os.path.expanduser(str(value))
    return values
