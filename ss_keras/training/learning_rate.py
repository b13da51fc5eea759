"""Moves the default optimizer's rate along its curve, unless the user has a schedule for it."""

from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import log
from ss_keras.ops import private_api
from ss_keras.training.optimizer import DECAY_SHARE, RunAdam, updaters
from ss_keras.training.run_callbacks import RunCallback, Stage

# In a run of so many minutes, compiling can use up the warm-up, so that also counts steps.
_CLOCK_WARM_UP_STEPS = 50
_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


class RateCurve(RunCallback):
    """The curve of one `fit`. Each epoch logs the real `learning_rate` of its last step."""

    stage, state_key = Stage.LOGS, "RateCurve"

    def on_train_begin(self, logs: Any = None) -> None:
        self._optimizers = [x for x in updaters(self.model.optimizer) if isinstance(x, RunAdam)]
        # A user's callback or `LearningRateSchedule` sets the rate instead.
        self._is_custom = any(isinstance(x, _SCHEDULERS) for x in self.run.callbacks) or not all(
            isinstance(x.learning_rate, keras.Variable) for x in self._optimizers
        )
        self._peaks, self._was_set = self._rates(), False
        self._restore()
        for callback in self.run.callbacks if self._optimizers else ():
            if isinstance(callback, keras.callbacks.TensorBoard):
                private_api.keep_logged_rate(callback)
        if self.run.may_stop_early and self._follows_run():
            log.warning(
                f"The learning rate's schedule spans the whole run of {self.run.planned}, and "
                f"falls only in its last {DECAY_SHARE:.0%}."
            )

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        run = self.run
        if self._is_custom or not run.has_known_end or not self._optimizers:
            return
        # It stays a tensor, since reading it would wait for the device.
        for optimizer, peak in zip(self._optimizers, self._peaks, strict=True):
            self._was_set |= tf.not_equal(optimizer.learning_rate.value, peak)
        limit = min(1, (run.step + 1) / _CLOCK_WARM_UP_STEPS) if run.minutes else 1
        shares = run.share(), run.share(self.model.steps_per_execution)
        for optimizer in self._optimizers:
            optimizer.follow(*shares, limit, unless=self._was_set)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._optimizers and logs is not None:
            logs["learning_rate"] = self._rates()[0] * float(self._optimizers[0].factor.numpy())

    def on_train_end(self, logs: Any = None) -> None:
        run = self.run
        has_stopped = self.model.stop_training and not run.is_over and run.has_known_end
        if has_stopped and self._follows_run() and run.share() <= 1 - DECAY_SHARE:
            log.warning(
                f"The run stopped after {run.share():.0%} of its planned length, so the learning "
                "rate never began to fall. A run that is planned for this length usually scores "
                "better."
            )
        self._restore()

    def _rates(self) -> list[float]:
        return [float(optimizer.learning_rate.numpy()) for optimizer in self._optimizers]

    def _follows_run(self) -> bool:
        """Whether the curve applies. It ends for good once anything else has set the rate."""
        if not self._is_custom and (self._was_set or self._rates() != self._peaks):
            self._is_custom = True
            self._restore()
        return not self._is_custom and any(optimizer.follows_run for optimizer in self._optimizers)

    def _restore(self) -> None:
        """A run's rate ends near zero, where steps that follow no run would learn nothing."""
        for optimizer in self._optimizers:
            optimizer.factor.assign(1.0)

    def get_state(self) -> dict[str, Any]:
        return {"is_left": self._is_custom or bool(self._was_set) or self._rates() != self._peaks}

    def set_state(self, state: dict[str, Any]) -> None:
        self._is_custom |= state["is_left"]
        self._peaks = self._rates()
        if self._is_custom:
            self._restore()
