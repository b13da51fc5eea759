"""Sets a forecaster's correction and its intervals, on windows that it did not train on."""

import contextlib
from typing import Any

import keras
import numpy as np

from ss_keras.callbacks.checkpoint import Checkpoint
from ss_keras.errors import InputError
from ss_keras.forecasting.intervals import features
from ss_keras.forecasting.windows import Windows, evenly
from ss_keras.ops import distribute, tensors
from ss_keras.training.run_callbacks import RunCallback, Stage

_CORRECTIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
_SEQUENCES = 2048
_TIE = 1.005  # Of the corrections with an error this near the least, the smallest is taken.


def calibrate(model: Any, windows: Windows, only_held_back: bool) -> bool:
    """Returns whether the windows had any error to measure."""
    numbers = windows.held_back() if only_held_back else np.arange(len(windows))
    if not len(numbers):
        return False
    options, network = model.options, model.network
    x, y = windows.cut(evenly(numbers, max(64, _SEQUENCES // len(model.columns.targets))))
    plain = model.inference.model().network
    scale = distribute.outside_strategy(lambda: plain.scale_of(x))
    unit = distribute.outside_strategy(lambda: plain.loss_unit(x, scale)).numpy()
    is_counted = ~np.isnan(y) & (scale.unit.numpy() > 0) & ~np.isnan(scale.context).all(1)[:, None]
    is_counted &= x["held_back"][:, :, None] >= only_held_back
    if not is_counted.any():
        return False
    errors = []
    for correction in _CORRECTIONS:
        network.linear.correction.assign(correction)
        errors.append(np.ma.masked_array(y - model.forecast_windows(x)[..., 0], ~is_counted))
    losses = np.array([np.sqrt(((e / unit).clip(-10, 10) ** 2).mean(1)).mean() for e in errors])
    best = int(np.argmax(losses <= _TIE * losses.min()))
    network.linear.correction.assign(_CORRECTIONS[best])
    network.intervals.adapt(
        features(scale, options.season, options.horizon).numpy()[is_counted],
        (errors[best] / scale.unit.numpy()).data[is_counted],
        num_horizons=max(1, len(numbers) * y.shape[2] / options.horizon),
    )
    return True


class Calibration(RunCallback):
    """Calibrates on the held-back steps when a run ends, and before it is validated or saved."""

    stage = Stage.LOGS

    def __init__(self, windows: Windows) -> None:
        super().__init__()
        self._windows, self._done_at = windows, -1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        savers = (Checkpoint, keras.callbacks.ModelCheckpoint, keras.callbacks.EarlyStopping)
        if any(isinstance(x, savers) for x in self.run.callbacks):
            self.on_train_end()

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_train_end()

    def on_train_end(self, logs: Any = None) -> None:
        if self._done_at != self.run.step and tensors.all_finite(self.model.weights):
            self._done_at = self.run.step
            if not calibrate(self.model, self._windows, only_held_back=True):
                # Too few windows to hold any back. The first context may be too short as well.
                with contextlib.suppress(InputError):
                    self.model.calibrate(self._windows.first_steps())
