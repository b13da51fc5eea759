"""The width, dropout, batch size and run length that suit a corpus, in Python and the command."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ss_keras.text.made_up_stems import have_stems
from ss_keras.text.presets import LITTLE_TEXT_PAIRS, Preset
from ss_keras.tokens import scoring, text_kind
from ss_keras.tokens.corpus import Corpus

EPOCHS, _MOST_EPOCHS = 12, 60
# For so few words that a model learns them by heart. Heavy sampling and dropout slow the learning.
_LITTLE_TEXT_EPOCHS, _LITTLE_TEXT_BATCHES, _LITTLE_TEXT_DROPOUT = 200, 10, 0.45
# The target tokens that a run on a small corpus needs. Spelling takes some 1,500 batches to learn,
# but on 2,000 sentences, four times this many gained nothing.
_LEAST_TOKENS = {"characters": 1_650_000, "symbols": 1_650_000, "subwords": 400_000}
_COUNT_TOKENS: dict[str, Callable[[str], float]] = {
    "characters": len,
    "symbols": scoring.count_words,
    "subwords": lambda text: max(1.3 * scoring.count_words(text), len(text) / 5),
}
# On a thousand words it scores about as well as the default width, in under half the time.
_NARROW = {"embedding_dim": 64, "units": 128}
# Made-up stems cannot be learned by heart, so little text that has them needs little dropout.
_FOR_STEMS = {"embedding_dim": 64, "units": 64, "dropout": 0.15}
_FINE_TUNING_BATCH_SIZE = 32
# Fine-tuning needs some 120 batches, which is this many pairs with those that are held out.
_FINE_TUNING_PAIRS = 4800


class TrainingDefaults(NamedTuple):
    epochs: int
    batch_size: int | None = None  # None leaves the batches to the preset.
    model: Mapping[str, Any] = {}  # options of `Seq2Seq`

    @property
    def is_small_corpus(self) -> bool:
        return self.epochs >= _MOST_EPOCHS


def is_little_text(num_pairs: int) -> bool:
    """Whether a new model learns its training pairs by heart."""
    return num_pairs <= LITTLE_TEXT_PAIRS


def kind_of(vocabulary: Any) -> str:
    """The kind of a vocabulary. A SentencePiece file counts as subwords."""
    return vocabulary if vocabulary in _COUNT_TOKENS else "subwords"


def for_new_model(
    corpus: Corpus,
    preset: Preset,
    kind: str,
    held_out: int = 0,
    has_length: bool = False,
    text_rules: bool = True,
) -> TrainingDefaults:
    """The defaults for training from scratch.

    Args:
        corpus: The pairs.
        preset: The model's preset. Only one that follows the data gets another model.
        kind: The kind of the target's vocabulary.
        held_out: How many of the pairs will be taken for validation.
        has_length: The run's length is given, and may be too short for heavy dropout.
        text_rules: The model may be taught with made-up stems.
    """
    lengths = (_COUNT_TOKENS[kind](target) for _, target in corpus.sample(text_kind.SAMPLE_PAIRS))
    num_tokens = len(corpus) * (statistics.fmean(lengths) + 1)
    defaults = TrainingDefaults(_bounded(_LEAST_TOKENS[kind] / num_tokens))
    if not (defaults.is_small_corpus and kind != "subwords" and preset.follows_data):
        return defaults
    num_pairs = len(corpus) - held_out
    if has_length or not is_little_text(num_pairs):
        return defaults._replace(model=_NARROW)
    batch_size = math.ceil(num_pairs / _LITTLE_TEXT_BATCHES)
    model = {**_NARROW, "dropout": _LITTLE_TEXT_DROPOUT}
    if text_rules and kind == "characters" and have_stems(list(corpus)):
        model = _FOR_STEMS
    return TrainingDefaults(_LITTLE_TEXT_EPOCHS, batch_size, model)


def for_fine_tuning(corpus: Corpus) -> TrainingDefaults:
    """The defaults for training a trained model on other pairs."""
    # A small corpus is otherwise cut into 25 batches, which would be smaller than these.
    is_small = len(corpus) < 25 * _FINE_TUNING_BATCH_SIZE
    batch_size = _FINE_TUNING_BATCH_SIZE if is_small else None
    return TrainingDefaults(_bounded(_FINE_TUNING_PAIRS / len(corpus)), batch_size)


def _bounded(epochs: float) -> int:
    return min(_MOST_EPOCHS, max(EPOCHS, round(epochs)))
