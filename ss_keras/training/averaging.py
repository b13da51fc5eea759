"""Swaps an optimizer's moving averages in for the weights while a model is scored or saved."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from ss_keras.training.optimizer import updaters
from ss_keras.training.run_callbacks import RunCallback, Stage


def _is_averaged(model: keras.Model) -> bool:
    return any(optimizer.use_ema for optimizer in updaters(model.optimizer))


@contextlib.contextmanager
def averaged_weights(model: keras.Model) -> Iterator[None]:
    """Puts the averages in place of the weights, if there are any yet."""
    if not _is_averaged(model) or not model.optimizer.iterations.numpy():
        yield
        return
    weights = [weight.numpy() for weight in model.trainable_weights]
    model.optimizer.finalize_variable_values(model.trainable_weights)
    try:
        yield
    finally:
        for weight, value in zip(model.trainable_weights, weights, strict=True):
            weight.assign(value)


def showing_averages(model: keras.Model, callbacks: list, cleanup: contextlib.ExitStack) -> list:
    """`callbacks`, with two more that swap the averages in for validation and an epoch's end.

    So what `EarlyStopping` and `ModelCheckpoint` keep is what was scored. What saves a run for
    a resume comes after the second, and sees the weights themselves.
    """
    if not _is_averaged(model):
        return callbacks
    shown = cleanup.enter_context(contextlib.ExitStack())
    # It does the same job, and the two together would exchange the weights and the averages.
    others = [x for x in callbacks if not isinstance(x, keras.callbacks.SwapEMAWeights)]
    return [_ShowAverages(shown), _HideAverages(shown), *others]


class _ShowAverages(RunCallback):
    stage = Stage.LOGS

    def __init__(self, shown: contextlib.ExitStack) -> None:
        super().__init__()
        self._shown = shown

    def on_test_begin(self, logs: Any = None) -> None:
        self._shown.enter_context(averaged_weights(self.model))

    def on_test_end(self, logs: Any = None) -> None:
        self._shown.close()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._shown.enter_context(averaged_weights(self.model))


class _HideAverages(RunCallback):
    stage = Stage.AFTER_USERS

    def __init__(self, shown: contextlib.ExitStack) -> None:
        super().__init__()
        self._shown = shown

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._shown.close()
