"""The options that define a `Seq2Seq`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ss_keras.errors import InputError, check_choice, check_number
from ss_keras.presets import Preset, preset_named
from ss_keras.scalars import plain


@dataclasses.dataclass(frozen=True)
class Architecture:
    """docs/python.md describes each option."""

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
    # Not options. The preset decides the wiring, and the rest is what it held at the time.
    preset: str = "default"
    usual_learning_rate: float = Preset().learning_rate
    usual_batch_tokens: int = Preset().batch_tokens
    usual_batch_size: int | None = None

    def __post_init__(self) -> None:
        preset_named(self.preset)
        check_choice("cell_type", self.cell_type, ("gru", "lstm"))
        check_choice("attention", self.attention, ("additive", "dot"))
        for name in ("embedding_dim", "units", "num_encoder_layers", "num_decoder_layers"):
            check_number(name, getattr(self, name), 1, whole=True)
        for name in (*DROPOUTS, "label_smoothing"):
            check_number(name, getattr(self, name), 0, below=1)
        check_number("beam_size", self.beam_size, 1, MAX_BEAM_SIZE, whole=True)
        check_number("max_length", self.max_length, 2, MAX_LENGTH, whole=True)
        if not isinstance(self.rare_spaces, str) or self.rare_spaces.strip():
            raise InputError(f"`rare_spaces` must be white space. Received: {self.rare_spaces!r}")
        if self.max_length_ratio is not None:
            check_number("max_length_ratio", self.max_length_ratio, above=0)

    @classmethod
    def create(cls, preset: str = "default", **options: Any) -> "Architecture":
        """A preset with some options changed. `dropout` sets all four rates."""
        chosen = preset_named(preset)
        usual = {f"usual_{name}": getattr(chosen, name) for name in _USUAL}
        options = usual | _each_dropout(chosen.network) | _each_dropout(options)
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(set(options) - set(known)):
            names = ", ".join(name for name in known if name not in usual)
            raise InputError(f"Unknown option {unknown[0]!r}. The options are: {names}.")
        return cls(preset=preset, **dict(zip(options, plain(*options.values()), strict=True)))

    @property
    def paddle(self) -> bool:
        return self.preset == "paddle"


MAX_BEAM_SIZE = 64
MAX_LENGTH = 1024
MAX_SAMPLES = 64
DROPOUTS = ("source_dropout", "encoder_dropout", "target_dropout", "output_dropout")
_USUAL = ("learning_rate", "batch_tokens", "batch_size")


def _each_dropout(options: Mapping[str, Any]) -> dict[str, Any]:
    """Spells `dropout` out as the four rates. One that is named wins."""
    options = dict(options)
    if (rate := options.pop("dropout", None)) is None:
        return options
    check_number("dropout", rate, 0, below=1)
    return dict.fromkeys(DROPOUTS, rate) | options
