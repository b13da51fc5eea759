"""The settings of a `Forecaster`."""

import dataclasses
import math
from typing import Any, Literal

from ss_keras.errors import check_number
from ss_keras.options import Count, Rate, checked_options

# What format 1 had for the settings that `from_series` now chooses.
FORMAT_1: dict[str, Any] = {"values_per_step": 1, "season": 1, "calendar": [], "is_format_1": True}


@checked_options
class ForecastOptions:
    """`Forecaster.from_series` describes each field.

    Attributes:
        is_format_1: The network of that format has no linear path and no intervals, and its
            scaling takes no notice of outliers.
    """

    context: Count
    horizon: Count
    units: Count = 48
    cell_type: Literal["gru", "lstm"] = "gru"
    values_per_step: Count = 1
    mix_channels: bool = False
    window_scaling: Literal["standardize", "center", "none"] = "standardize"
    dropout: Rate = 0.0
    season: Count = 1
    calendar: list[Literal["day", "week", "year"]] = dataclasses.field(default_factory=list)
    is_format_1: bool = False

    def __post_init__(self) -> None:
        for name in ("values_per_step", "season"):
            check_number(name, getattr(self, name), high=self.context, whole=True)

    @property
    def context_steps(self) -> int:
        return math.ceil(self.context / self.values_per_step)

    @property
    def decoder_steps(self) -> int:
        return math.ceil(self.horizon / self.values_per_step)
