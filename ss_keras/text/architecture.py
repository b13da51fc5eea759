"""The options that define a `Seq2Seq`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ss_keras.errors import MAX_BEAM_SIZE, MAX_LENGTH, InputError, check_choice, check_number, plain
from ss_keras.text.presets import Preset, preset_named
from ss_keras.tokens.optimizers import OPTIMIZERS, SENTENCE_RATE_FACTOR, recipe


@dataclasses.dataclass(frozen=True)
class Architecture:
    """docs/seq2seq.md describes each option."""

    embedding_dim: int = 128
    units: int = 256
    cell_type: str = "gru"
    num_encoder_layers: int = 1
    num_decoder_layers: int = 1
    attention: str = "additive"
    source_dropout: float = 0.25
    encoder_dropout: float = 0.3
    target_dropout: float = 0.2
    output_dropout: float = 0.15
    label_smoothing: float = 0.1
    beam_size: int = 5
    max_length: int = 250
    max_length_ratio: float | None = None
    rare_spaces: str = ""
    # Not options: the preset's wiring and its recipe, as they were when the model was made.
    preset: str = "default"
    residual: bool = True
    normalize: bool = True
    bridge: str = "mean"
    reset_after: bool = True
    attend: str = "after"
    narrow_attention: bool = True  # keys of half the units, and values projected to the units
    tie_embeddings: bool = True
    usual_optimizer: str = "annealed"
    usual_learning_rate: float = Preset().learning_rate
    usual_batch_tokens: int = Preset().batch_tokens
    usual_batch_size: int | None = None

    def __post_init__(self) -> None:
        preset_named(self.preset)
        check_choice("cell_type", self.cell_type, ("gru", "lstm"))
        check_choice("attention", self.attention, ("additive", "dot"))
        check_choice("bridge", self.bridge, ("mean", "backward"))
        check_choice("usual_optimizer", self.usual_optimizer, OPTIMIZERS)
        for name in ("embedding_dim", "units", "num_encoder_layers", "num_decoder_layers"):
            check_number(name, getattr(self, name), 1, whole=True)
        for name in (*DROPOUTS, "label_smoothing"):
            check_number(name, getattr(self, name), 0, below=1)
        check_number("beam_size", self.beam_size, 1, MAX_BEAM_SIZE, whole=True)
        check_number("max_length", self.max_length, 2, MAX_LENGTH, whole=True)
        if not isinstance(self.rare_spaces, str) or self.rare_spaces.strip():
            raise InputError(f"`rare_spaces` must be white space. Received: {self.rare_spaces!r}")
        check_number("max_length_ratio", self.max_length_ratio, above=0, optional=True)

    @classmethod
    def create(cls, preset: str = "default", **options: Any) -> "Architecture":
        """A preset with some options changed. `dropout` sets all four rates."""
        chosen = preset_named(preset)
        usual = {f"usual_{name}": getattr(chosen, name) for name in _USUAL}
        options = usual | _each_dropout(chosen.network) | _each_dropout(options)
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            names = ", ".join(known[: known.index("preset") + 1])
            raise InputError(f"Unknown option {unknown[0]!r}. The options are: {names}.")
        return cls(preset=preset, **{name: plain(value) for name, value in options.items()})

    @property
    def is_narrow(self) -> bool:
        """Whether one step is too little work for two cores."""
        return self.units < 512

    def optimizer_arguments(self, is_sentence_level: bool, **changes: Any) -> dict[str, Any]:
        """The preset's recipe for `RunAdam`, with `changes`. A `SentenceLoss` gets a lower rate."""
        found = recipe(self.usual_optimizer, self.usual_learning_rate) | changes
        found["learning_rate"] *= SENTENCE_RATE_FACTOR if is_sentence_level else 1
        return found


DROPOUTS = ("source_dropout", "encoder_dropout", "target_dropout", "output_dropout")
_USUAL = ("learning_rate", "batch_tokens", "batch_size")


def _each_dropout(options: Mapping[str, Any]) -> dict[str, Any]:
    """Spells `dropout` out as the four rates. One that is named wins."""
    options = dict(options)
    if (rate := options.pop("dropout", None)) is None:
        return options
    check_number("dropout", rate, 0, below=1)
    return dict.fromkeys(DROPOUTS, rate) | options
