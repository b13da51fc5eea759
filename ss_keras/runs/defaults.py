"""What a run takes where no option says. It is recorded, so that a resume keeps it."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from ss_keras.runs.settings import LENGTHS, Settings
from ss_keras.text import corpus_defaults, presets
from ss_keras.tokens import scoring, significance, text_kind
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.optimizers import FINE_TUNING

_EPOCHS, _MOST_EPOCHS = 12, 60
# For so few words that a model learns them by heart. Heavy sampling and dropout slow the learning.
_LITTLE_TEXT_EPOCHS, _LITTLE_TEXT_BATCHES, _LITTLE_TEXT_DROPOUT = 200, 10, 0.45
# The target tokens that a run on little text needs. Spelling takes some 1,500 batches to learn,
# but on 2,000 sentences, four times this many gained nothing.
_LEAST_TOKENS = {"characters": 1_650_000, "symbols": 1_650_000, "subwords": 400_000}
_COUNT_TOKENS: dict[str, Callable[[str], float]] = {
    "characters": len,
    "symbols": scoring.count_words,
    "subwords": lambda text: max(1.3 * scoring.count_words(text), len(text) / 5),
}
_STEPS_BETWEEN_SCORES = 125
# On a thousand words it scores about as well as the usual width, in under half the time.
_NARROW = {"embedding_dim": 64, "units": 128}
_ONE_IN, _MOST_HELD_OUT = 20, 1000  # of the sources are held out
_FINE_TUNING_ROWS = 32
# Fine-tuning needs some 120 batches, which is this many pairs with those that are held out.
_FINE_TUNING_PAIRS = 4800


def _epochs_for(wanted: float) -> int:
    return min(_MOST_EPOCHS, max(_EPOCHS, round(wanted)))


@dataclasses.dataclass(frozen=True)
class Defaults:
    """Each field is plain JSON, and is part of `run.json`."""

    preset: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its options of `train`
    model: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `from_corpus`
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=presets.LATE_SCHEDULE.copy)
    # In place of `sampling`, unless an option changes that one's floor or start.
    whole_sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int = _EPOCHS
    validate_every: int | None = None
    monitor: str = "bleu"
    batch_size: int | None = None
    optimizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # A run that was stored without this took the preset's optimizer if it was given a rate.
    optimizer_takes_rate: bool = False
    scores_start: bool = False
    least_held_out: int = 0  # sources, if that is at most a quarter of them
    keeps_latest: bool = False  # unless an earlier model was better beyond noise

    @classmethod
    def infer(cls, settings: Settings, corpus: Corpus, holds_out: bool = False) -> "Defaults":
        """For a new run on `corpus`, from which it may have to hold its validation pairs out."""
        sample = corpus.sample(text_kind.SAMPLE_PAIRS)
        targets = [target for _, target in sample]
        preset = presets.PRESETS[settings.preset or "default"]
        defaults = cls(preset.run, monitor=text_kind.infer_monitor(targets))
        if settings.init_from:
            return dataclasses.replace(
                defaults,
                epochs=_epochs_for(_FINE_TUNING_PAIRS / len(corpus)),
                # The usual 25 batches an epoch would have fewer.
                batch_size=_FINE_TUNING_ROWS if len(corpus) < 25 * _FINE_TUNING_ROWS else None,
                optimizer=FINE_TUNING,
                optimizer_takes_rate=True,
                scores_start=True,
                least_held_out=significance.FEW_ROWS,
            )
        given = settings.source_vocabulary, settings.target_vocabulary
        _, kind = corpus_defaults.vocabulary_kinds(
            corpus, preset, given, bool(settings.shared_vocabulary), settings.vocabulary_size
        )
        kind = kind if kind in _COUNT_TOKENS else "subwords"  # It is a SentencePiece file.
        tokens = len(corpus) * (statistics.fmean(map(_COUNT_TOKENS[kind], targets)) + 1)
        epochs = _epochs_for(_LEAST_TOKENS[kind] / tokens)
        is_small = epochs == _MOST_EPOCHS
        scores_less_often = is_small and not settings.given(*LENGTHS)
        has_few_words = is_small and kind != "subwords" and preset.follows_data
        trained_on = len(corpus) - holds_out * (len(corpus) // _ONE_IN)
        is_little = trained_on <= presets.LITTLE_TEXT_PAIRS
        defaults = dataclasses.replace(
            defaults,
            whole_sampling=presets.LITTLE_TEXT_SCHEDULE if is_little else {},
            model=_NARROW if has_few_words else {},
            epochs=epochs,
            validate_every=_STEPS_BETWEEN_SCORES if scores_less_often else None,
            keeps_latest=holds_out and len(corpus) <= _ONE_IN * significance.FEW_ROWS,
        )
        if not (is_little and has_few_words) or settings.given(*LENGTHS):
            return defaults
        return dataclasses.replace(
            defaults,
            model={**_NARROW, "dropout": _LITTLE_TEXT_DROPOUT},
            epochs=_LITTLE_TEXT_EPOCHS,
            batch_size=math.ceil(trained_on / _LITTLE_TEXT_BATCHES),
        )

    def fill(self, settings: Settings) -> Settings:
        """The same run, with these values where its settings are silent."""
        changes: dict[str, Any] = {
            name: getattr(settings, name) or getattr(self, name)
            for name in ("monitor", "validate_every")
        }
        if settings.preset == "default":
            changes["preset"] = None
        if not settings.given(*LENGTHS):
            changes["epochs"] = self.epochs
        if not settings.given("batch_tokens", "batch_size"):
            changes["batch_size"] = self.batch_size
        if settings.schedule is None and settings.decay_a is None:
            given = settings.given("floor", "decay_start")
            changes |= {**self.sampling, **given} if given else self.whole_sampling or self.sampling
        return dataclasses.replace(settings, **changes)

    def optimizer_changes(self, settings: Settings) -> dict[str, Any]:
        """How the optimizer of the run's epochs differs from the preset's."""
        rate = settings.given("learning_rate")
        return rate if rate and not self.optimizer_takes_rate else {**self.optimizer, **rate}

    def hold_out(self, corpus: Corpus) -> tuple[Corpus, Corpus]:
        """The training and the validation pairs, for a run that was given only the first."""
        sources: set[str] = set()
        for source, _ in corpus:
            sources.add(source)
            if len(sources) == _ONE_IN * _MOST_HELD_OUT:
                break
        usual = len(sources) // _ONE_IN
        count = max(1, usual, min(len(sources) // 4, self.least_held_out))
        # Not by `seed`, so that runs with different seeds are scored on the same pairs.
        return corpus.hold_out(count)
