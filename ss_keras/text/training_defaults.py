"""The model, the run and the schedule that suit a corpus, in Python and the command.

docs/study.md has the evidence.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ss_keras.ops import cpu_tuning, distribute
from ss_keras.text.architecture import DROPOUTS, Architecture, each_dropout
from ss_keras.text.made_up_stems import have_stems
from ss_keras.text.presets import LITTLE_TEXT_PAIRS, Preset
from ss_keras.tokens import scoring, text_kind
from ss_keras.tokens.corpus import Corpus

EPOCHS, _MOST_EPOCHS = 12, 60
# For so few words that a model learns them by heart. Heavy sampling and dropout slow the learning.
_LITTLE_TEXT_EPOCHS, _LITTLE_TEXT_BATCHES, _LITTLE_TEXT_DROPOUT = 200, 10, 0.45
# Spelling takes some 1,500 batches to learn, which is this many target tokens.
_SPELLING_TOKENS = 1_650_000
# Sentences of this many target tokens get `EPOCHS` and the narrowest model. Multi30k has as many.
_USUAL_TOKENS = 480_000
_FEWEST_EPOCHS = 4
_MOST_DROPOUT = 1.2  # times the rates of `Architecture`
_TOKENS_A_MINUTE, _GPU_FACTOR = 1_000_000, 20  # on two cores, and about how much more on a GPU
# Sequence-level steps end a run on this many pairs, if their targets average this many tokens.
# They did not pay on fewer or shorter ones, and a larger corpus has a use for more epochs.
_SENTENCE_STEPS, _SENTENCE_PAIRS, _SENTENCE_TOKENS = 400, range(2000, 10_001), 12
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
    precision: str = "float32"
    preset: Mapping[str, Any] = {}  # options of `ss-keras train`, which yield as a preset's do

    @property
    def is_small_corpus(self) -> bool:
        return self.epochs >= _MOST_EPOCHS


def merge_options(
    defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """A model's options, of which the `given` ones win, and the names for its `inferred`."""
    given = each_dropout(given)
    inferred = tuple(x for x in (*DROPOUTS, "dtype") if x in defaults and x not in given)
    return each_dropout(defaults) | given, inferred


def sampling(num_pairs: int) -> dict[str, Any]:
    """A new model's schedule, as options of `ss-keras train`.

    The fewer the pairs, the sooner a model knows them by heart, and the more it is fed its own.
    """
    floor = max(0.0, 1 - (100 / num_pairs) ** (1 / 3))
    return {"schedule": "linear", "floor": round(floor, 2), "decay_start": round(0.7 * floor, 2)}


def kind_of(vocabulary: Any) -> str:
    """The kind of a vocabulary. A SentencePiece file counts as subwords."""
    return vocabulary if vocabulary in _COUNT_TOKENS else "subwords"


def for_new_model(
    corpus: Corpus,
    preset: Preset,
    kind: str,
    held_out: int = 0,
    length: Mapping[str, float] = {},
    text_rules: bool = True,
) -> TrainingDefaults:
    """The defaults for training from scratch.

    Args:
        corpus: The pairs.
        preset: The model's preset. Only one that follows the data gets another model.
        kind: The kind of the target's vocabulary.
        held_out: How many of the pairs will be taken for validation.
        length: The `epochs`, `steps` or `minutes` of the run, if one is given.
        text_rules: The model may be taught with made-up stems.
    """
    lengths = (_COUNT_TOKENS[kind](target) for _, target in corpus.sample(text_kind.SAMPLE_PAIRS))
    num_pairs = len(corpus) - held_out
    num_tokens = len(corpus) * (statistics.fmean(lengths) + 1)
    if kind == "subwords":
        defaults = _for_sentences(num_tokens, preset, length)
        suits = len(corpus) in _SENTENCE_PAIRS and num_tokens >= _SENTENCE_TOKENS * len(corpus)
        if suits and preset.follows_data and not length:
            return defaults._replace(preset={"sentence_steps": _SENTENCE_STEPS})
        return defaults
    defaults = TrainingDefaults(_bounded(_SPELLING_TOKENS / num_tokens))
    if not (defaults.is_small_corpus and preset.follows_data):
        return defaults
    if length or num_pairs > LITTLE_TEXT_PAIRS:
        return defaults._replace(model=_NARROW)
    batch_size = math.ceil(num_pairs / _LITTLE_TEXT_BATCHES)
    model = {**_NARROW, "dropout": _LITTLE_TEXT_DROPOUT}
    if text_rules and kind == "characters" and have_stems(list(corpus)):
        model = _FOR_STEMS
    return TrainingDefaults(_LITTLE_TEXT_EPOCHS, batch_size, model)


def _for_sentences(
    num_tokens: float, preset: Preset, length: Mapping[str, float]
) -> TrainingDefaults:
    scale = num_tokens / _USUAL_TOKENS
    epochs = _bounded(EPOCHS / scale**0.5, _FEWEST_EPOCHS)
    if not preset.follows_data:
        return TrainingDefaults(epochs)
    units = min(max(128, 64 * round(2 * scale ** (1 / 3))), Architecture.units)
    minute = _TOKENS_A_MINUTE * (_GPU_FACTOR if distribute.has_gpu() else 1)
    seen = {"epochs": num_tokens, "steps": preset.batch_tokens, "minutes": minute}
    passes = sum(seen[unit] * count for unit, count in length.items()) / num_tokens or epochs
    # A model cannot learn by heart what it sees twice, so dropout grows with the passes.
    factor = min(max(0.0, 0.28 * math.log(passes / 1.4)), _MOST_DROPOUT)
    model = {name: round(factor * getattr(Architecture, name), 2) for name in DROPOUTS}
    model |= {"units": units, "embedding_dim": units // 2, "usual_optimizer": "muon"}
    return TrainingDefaults(
        epochs,
        model=model,
        precision="bfloat16" if cpu_tuning.prefers_bfloat16() else "float32",
    )


def for_fine_tuning(corpus: Corpus) -> TrainingDefaults:
    """The defaults for training a trained model on other pairs."""
    # A small corpus is otherwise cut into 25 batches, which would be smaller than these.
    is_small = len(corpus) < 25 * _FINE_TUNING_BATCH_SIZE
    batch_size = _FINE_TUNING_BATCH_SIZE if is_small else None
    return TrainingDefaults(_bounded(_FINE_TUNING_PAIRS / len(corpus)), batch_size)


def _bounded(epochs: float, fewest: int = EPOCHS) -> int:
    return min(_MOST_EPOCHS, max(fewest, round(epochs)))
