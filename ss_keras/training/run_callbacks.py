"""The bases of the callbacks that read a `Run`, and the order in which `fit` calls them."""

import enum
import math
import weakref
from typing import Any

import keras

from ss_keras.training.run import ENDLESS, Run

# The runs of custom models, by the `params` that Keras gives all callbacks of one `fit`.
_custom_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


class Stage(enum.IntEnum):
    """What others read comes first, and what saves a run for a resume comes last."""

    CLOCK, LOGS, USERS, AFTER_USERS, SAVING = range(5)


class RunCallback(keras.callbacks.Callback):
    """A callback with the `run` that it is part of."""

    stage = Stage.USERS
    run: Run

    def plan(self, run: Run) -> None:
        """Our `fit` calls this before Keras's begins, while the epochs can still be chosen."""

    def set_params(self, params: dict[str, Any]) -> None:
        run = getattr(self.model, "run", None)
        if not isinstance(run, Run):
            run = _custom_runs.setdefault(id(params), Run(params.get("epochs", 1)))
        super().set_params(params)
        self.run = run


class Clock(RunCallback):
    """Advances the run. Several callbacks do, since the `fit` of a custom model adds no clock."""

    stage = Stage.CLOCK
    _training: Run | None = None

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        run, steps = self.run, params.get("steps")
        if run.callbacks and params.get("epochs") == ENDLESS:  # All the callbacks share this dict.
            known = run.steps and steps and not run.minutes and math.ceil(run.steps / steps)
            params["epochs"] = known or math.inf

    def on_train_begin(self, logs: Any = None) -> None:
        self._training = self.run
        self.run.begin(self.params["steps"])

    def on_test_end(self, logs: Any = None) -> None:
        """An `evaluate` inside `fit` may have been given this callback, and so other `params`."""
        self.run = self._training or self.run

    on_predict_end = on_test_end

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.run.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.run.first_batch and self.run.batch == self.run.epoch_steps:
            raise StopIteration  # How `fit` learns that a resumed epoch is a shorter one.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.run.end_batch(batch, self.model.distribute_strategy)
        if self.run.is_over:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.run.end_epoch()


def stage_of(callback: keras.callbacks.Callback) -> Stage:
    if isinstance(callback, RunCallback):
        return callback.stage
    return Stage.SAVING if isinstance(callback, keras.callbacks.BackupAndRestore) else Stage.USERS
