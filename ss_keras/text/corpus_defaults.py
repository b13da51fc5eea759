"""What a new `Seq2Seq` takes from its corpus: the vocabularies, and a limit on output length."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ss_keras.errors import InputError, log
from ss_keras.text.presets import Preset
from ss_keras.text.signatures import LENGTH_MARGIN
from ss_keras.tokens import text_kind
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.learn_vocabulary import make_vocabulary
from ss_keras.tokens.tokenizer import Tokenizer

# Of two kinds of vocabulary, the later one serves both sides.
_SHARED_KINDS = ("symbols", "characters", "subwords")


def tokenizers(
    corpus: Corpus,
    sample: list[tuple[str, str]],
    kinds: tuple[Any, Any],
    is_shared: bool,
    size: int | None,
    placeholders: Sequence[str],
) -> tuple[Tokenizer, Tokenizer]:
    """The source's and the target's, from a `sample`."""
    sources, targets = map(list, zip(*sample, strict=True))
    (source, target), rest = kinds, (len(corpus), size, placeholders)
    if not is_shared:
        models = make_vocabulary(source, sources, *rest), make_vocabulary(target, targets, *rest)
        return Tokenizer(models[0]), Tokenizer(models[1])
    if source != target:
        raise InputError(
            "A shared vocabulary needs the same `source_vocabulary` and `target_vocabulary`. "
            f"Received: {source!r} and {target!r}"
        )
    shared = Tokenizer(make_vocabulary(source, sources + targets, *rest))
    return shared, shared


def log_kinds(source: Any, target: Any) -> None:
    log.log(
        logging.INFO if source == target == "subwords" else logging.WARNING,
        f"The vocabularies follow the text: {source} for the source, and {target} for the target.",
    )


def vocabulary_kinds(
    corpus: Corpus, preset: Preset, given: tuple[Any, Any], is_shared: bool, size: int | None
) -> tuple[Any, Any]:
    """The source's and the target's: as `given`, or else as the preset or the text asks."""
    source, target = preset.source_vocabulary, preset.target_vocabulary
    if None in given and preset.follows_data and not size:
        sample = corpus.sample(text_kind.SAMPLE_PAIRS)
        source, target = text_kind.infer_vocabularies(sample, len(corpus))
        if is_shared:
            source = target = given[0] or given[1] or max(source, target, key=_SHARED_KINDS.index)
    return source if given[0] is None else given[0], target if given[1] is None else given[1]


def length_ratio(sample: list[tuple[str, str]], tokenizers: Sequence[Tokenizer]) -> float:
    """A limit on output length that nearly every pair meets with room to spare."""
    sides = zip(*sample[:: 1 + len(sample) // 10_000], strict=True)
    source, target = (
        tokenizer.tokenize(list(side)).row_lengths().numpy() + 1
        for tokenizer, side in zip(tokenizers, sides, strict=True)
    )
    needed = np.quantile((target - LENGTH_MARGIN) / source, 0.999)
    return math.ceil(10 * max(1.25 * needed, 2 * target.sum() / source.sum(), 1)) / 10
