"""Warns of held-out rows that a model is also trained on."""

from collections.abc import Iterable, Mapping
from typing import Any

from ss_keras.errors import log


def report_overlap(
    train: Iterable[tuple[Any, str]], references: Mapping[Any, list[str]], name: str
) -> None:
    """`references` are those of the split that is called `name`."""
    shared: dict[Any, set[str]] = {}
    for source, target in train:
        if source in references:
            shared.setdefault(source, set()).update({target}.intersection(references[source]))
    if not shared:
        return
    same_pair = sum(x in shared[source] for source in shared for x in references[source])
    same_source = sum(len(references[source]) for source in shared) - same_pair
    others = f", and {same_source:,} others have a training row's source" if same_source else ""
    log.warning(
        f"{same_pair:,} of the {sum(map(len, references.values())):,} {name} rows are also "
        f"training rows{others}. Scores on them flatter the model."
    )
