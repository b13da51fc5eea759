"""The manifest of a `Forecaster`'s export."""

import numpy as np

from ss_keras.serving.manifest import Arrays, Manifest, Part


class _Model(Part):
    context: int
    horizon: int


class _Columns(Part):
    names: list[str | int]
    targets: list[str | int]


class ForecastManifest(Manifest):
    kind = "forecast"
    gives_nan = True
    model: _Model
    columns: _Columns

    def check_replies(self, signature: str, alone: Arrays, together: Arrays) -> None:
        forecast, shape = together["forecast"], (self.model.horizon, len(self.columns.targets))
        if forecast.dtype != np.float64 or forecast.shape[1:] != shape:
            raise ValueError(f"its forecasts are not float64 {shape}, as its manifest says.")
        # A batch of another size may be rounded otherwise, in float32.
        if np.abs(forecast[:1] - alone["forecast"]).max() > 1e-3 * np.abs(forecast[0]).max():
            raise ValueError("a forecast depends on the other rows of its request.")
