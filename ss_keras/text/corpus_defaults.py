"""`Seq2Seq.from_corpus`: what a new model takes from its corpus."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any, Self, cast

import keras
import numpy as np

from ss_keras.errors import InputError, check_number, log
from ss_keras.options import PRECISIONS
from ss_keras.text import training_defaults
from ss_keras.text.architecture import Architecture
from ss_keras.text.presets import Preset, preset_named
from ss_keras.text.sentences import Splitter
from ss_keras.text.signatures import LENGTH_MARGIN
from ss_keras.text.spaces import rare_spaces
from ss_keras.text.text_rules import TextRules
from ss_keras.tokens import text_kind
from ss_keras.tokens.corpus import Corpus, check_corpus
from ss_keras.tokens.learn_vocabulary import SAMPLE_SIZE, make_vocabulary
from ss_keras.tokens.tokenizer import Tokenizer
from ss_keras.training.served_model import layer_arguments

# Of two kinds of vocabulary, the later one serves both sides.
_SHARED_KINDS = ("symbols", "characters", "subwords")


class FromCorpus:
    @classmethod
    def from_corpus(
        cls,
        corpus: Corpus,
        *,
        source_vocabulary: str | os.PathLike[str] | None = None,
        target_vocabulary: str | os.PathLike[str] | None = None,
        shared_vocabulary: bool = False,
        vocabulary_size: int | None = None,
        placeholders: Sequence[str] = (),
        text_rules: bool = True,
        epochs: int | None = None,
        **options: Any,
    ) -> Self:
        """A new model, with vocabularies learned from `corpus`.

        Args:
            corpus: The training pairs.
            source_vocabulary: `"subwords"`, `"characters"`, `"symbols"` (separated by spaces),
                or the path of your own SentencePiece model. By default the preset's. That is
                subwords, or else letters or symbols for a corpus of words or short phrases.
            target_vocabulary: The same choices, for the targets.
            shared_vocabulary: Learns one vocabulary from both sides.
            vocabulary_size: The most ids a side. By default it follows the size of the corpus.
            placeholders: Strings such as `"{name}"` that stay one token.
            text_rules: Learns to copy numbers, names and stems, to read any letter case, and to
                flag a translation that lacks a part. With False, text is read as it stands.
            epochs: How long you will train it, if not for the default length. A short run gets
                less dropout.
            **options: The arguments of `Seq2Seq`. By default the width, the dropout and the
                optimizer follow the corpus, and a model of sentences has the `dtype`
                `"mixed_bfloat16"` on a processor with instructions for it.

        Returns:
            An untrained model. Call `compile` next.
        """
        check_corpus(corpus)
        # Refuses a wrong option before the slow part.
        epochs = check_number("epochs", epochs, 1, whole=True, optional=True)
        layer = layer_arguments(options)
        network = {name: value for name, value in options.items() if name != "seed"}
        preset = preset_named(Architecture.create(**network).preset)
        sample = corpus.sample(SAMPLE_SIZE)
        given = source_vocabulary, target_vocabulary
        kinds = vocabulary_kinds(corpus, preset, given, shared_vocabulary, vocabulary_size)
        if None in given and preset.follows_data and not vocabulary_size:
            _log_kinds(*kinds)
        tokenizers = _tokenizers(
            corpus, sample, kinds, shared_vocabulary, vocabulary_size, placeholders
        )
        target_kind = training_defaults.kind_of(kinds[1])
        length = {"epochs": epochs} if epochs else {}
        chosen = training_defaults.for_new_model(corpus, preset, target_kind, 0, length, text_rules)
        defaults = {**chosen.model, "rare_spaces": rare_spaces([source for source, _ in sample])}
        if keras.config.dtype_policy().name == "float32":
            defaults["dtype"] = PRECISIONS[chosen.precision]
        if target_kind == "symbols":  # Phonemes gain nothing from these.
            defaults |= {"coverage": False, "attends_to_words": False}
        if "max_length_ratio" not in {**preset.network, **options}:
            defaults["max_length_ratio"] = _length_ratio(sample, tokenizers)
        options, inferred = training_defaults.merge_options(defaults, options | layer)
        model = cast(Any, cls)(*tokenizers, **options)
        model.splitter, model.target_kind = Splitter.infer(sample), target_kind
        model.inferred = inferred
        if text_rules:
            model.text_rules = TextRules.learn(corpus, tokenizers)
        return model


def _tokenizers(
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


def _log_kinds(source: Any, target: Any) -> None:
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


def _length_ratio(sample: list[tuple[str, str]], tokenizers: Sequence[Tokenizer]) -> float:
    """A limit on output length that nearly every pair meets with room to spare."""
    sides = zip(*sample[:: 1 + len(sample) // 10_000], strict=True)
    source, target = (
        tokenizer.tokenize(list(side)).row_lengths().numpy() + 1
        for tokenizer, side in zip(tokenizers, sides, strict=True)
    )
    needed = np.quantile((target - LENGTH_MARGIN) / source, 0.999)
    return math.ceil(10 * max(1.25 * needed, 2 * target.sum() / source.sum(), 1)) / 10
