"""What a run takes where no option says. It is recorded, so that a resume keeps it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ss_keras.runs.settings import LENGTHS, Settings
from ss_keras.text import corpus_defaults, presets, training_defaults
from ss_keras.text.architecture import DROPOUTS
from ss_keras.tokens import significance, text_kind
from ss_keras.tokens.corpus import Corpus
from ss_keras.tokens.optimizers import FINE_TUNING

_STEPS_BETWEEN_SCORES = 125
_ONE_IN, _MOST_HELD_OUT = 20, 1000  # of the sources are held out


@dataclasses.dataclass(frozen=True)
class Defaults:
    """Plain JSON, and part of `run.json`. A field that a stored run lacks has its default."""

    preset: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its options of `train`
    model: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of `from_corpus`
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=presets.LATE_SCHEDULE.copy)
    # Of a stored run: in place of `sampling`, unless an option changes that one's floor or start.
    whole_sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    feed: str = "argmax"
    epochs: int = training_defaults.EPOCHS
    validate_every: int | None = None
    monitor: str = "bleu"
    batch_size: int | None = None
    precision: str = "float32"
    optimizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # A run that was stored without this took the preset's optimizer if it was given a rate.
    optimizer_takes_rate: bool = False
    # A run that was stored without this has the model of `migrations.EARLIER_OPTIONS`.
    has_text_rules: bool = False
    scores_start: bool = False
    least_held_out: int = 0  # sources, if that is at most a quarter of them
    keeps_latest: bool = False  # unless an earlier model was significantly better

    @classmethod
    def infer(cls, settings: Settings, corpus: Corpus, holds_out: bool = False) -> "Defaults":
        """For a new run on `corpus`, from which it may have to hold its validation pairs out."""
        preset = presets.PRESETS[settings.preset or "default"]
        monitor = text_kind.infer_monitor([x for _, x in corpus.sample(text_kind.SAMPLE_PAIRS)])
        if settings.init_from:
            return cls(
                monitor=monitor,
                feed="guarded_argmax",
                optimizer=FINE_TUNING,
                optimizer_takes_rate=True,
                scores_start=True,
                least_held_out=significance.FEW_ROWS,
                **training_defaults.for_fine_tuning(corpus)._replace(preset=preset.run)._asdict(),
            )
        given = settings.source_vocabulary, settings.target_vocabulary
        _, vocabulary = corpus_defaults.vocabulary_kinds(
            corpus, preset, given, bool(settings.shared_vocabulary), settings.vocabulary_size
        )
        kind, length = training_defaults.kind_of(vocabulary), settings.given(*LENGTHS)
        held_out = len(corpus) // _ONE_IN if holds_out else 0
        chosen = training_defaults.for_new_model(
            corpus, preset, kind, held_out, length, settings.text_rules is not False
        )
        scores_less_often = chosen.is_small_corpus and not length
        return cls(
            monitor=monitor,
            feed="guarded_argmax",
            has_text_rules=True,
            sampling=training_defaults.sampling(len(corpus) - held_out),
            validate_every=_STEPS_BETWEEN_SCORES if scores_less_often else None,
            keeps_latest=holds_out and len(corpus) <= _ONE_IN * significance.FEW_ROWS,
            **chosen._replace(preset=preset.run or chosen.preset)._asdict(),
        )

    @property
    def dropouts(self) -> dict[str, float]:
        """The rates that were chosen for the run's length."""
        return {name: self.model[name] for name in DROPOUTS if name in self.model}

    def extended(self, settings: Settings, corpus: Corpus) -> "Defaults":
        """For a stored run that may have been made longer, and then needs more dropout."""
        wanted = self.infer(settings, corpus).dropouts if self.dropouts else {}
        rates = {name: max(rate, wanted.get(name, 0)) for name, rate in self.dropouts.items()}
        return dataclasses.replace(self, model={**self.model, **rates})

    def fill(self, settings: Settings) -> Settings:
        """The same run, with these values where its settings are silent."""
        changes: dict[str, Any] = {
            name: getattr(settings, name) or getattr(self, name)
            for name in ("monitor", "validate_every", "precision")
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
        count = max(1, len(sources) // _ONE_IN, min(len(sources) // 4, self.least_held_out))
        # Not by `seed`, so that runs with different seeds are scored on the same pairs.
        return corpus.hold_out(count)
