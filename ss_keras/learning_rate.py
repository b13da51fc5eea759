"""Moves the default optimizer's rate along its curve, unless the user has a schedule for it."""

import logging
from collections.abc import Sequence

import keras

from ss_keras.optimizer import DECAY_SHARE, RunAdam, updaters

# On the clock, compiling can use up the warm-up's share of the run, so it also counts steps.
_CLOCK_WARM_UP_STEPS = 50
_SCHEDULERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)

_log = logging.getLogger("ss_keras")


class RateCurve:
    """The curve of one `fit`.

    Attributes:
        is_left: The rate is left to the user's own callback or `LearningRateSchedule`.
    """

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, callbacks: Sequence[keras.callbacks.Callback]
    ) -> None:
        self._optimizers = [x for x in updaters(optimizer) if isinstance(x, RunAdam)]
        self.is_left = any(isinstance(x, _SCHEDULERS) for x in callbacks) or not all(
            isinstance(x.learning_rate, keras.Variable) for x in self._optimizers
        )
        self._peaks = self._rates()
        self.restore()
        for callback in callbacks if self._optimizers else ():
            if isinstance(callback, keras.callbacks.TensorBoard):
                # It would write the peak over the real rate in the logs.
                callback._collect_learning_rate = lambda logs: logs

    def _rates(self) -> list[float]:
        return [float(optimizer.learning_rate.numpy()) for optimizer in self._optimizers]

    def follows_run(self) -> bool:
        """Whether the curve applies. It ends for good once anything else has set the rate."""
        if not self.is_left and self._rates() != self._peaks:
            self.is_left = True
            self.restore()
        return not self.is_left and any(optimizer.follows_run for optimizer in self._optimizers)

    def follow(self, before: float, after: float, step_on_clock: int | None) -> None:
        """Sets the rate for a step that takes the run's share from `before` to `after`."""
        limit = 1 if step_on_clock is None else min(1, (step_on_clock + 1) / _CLOCK_WARM_UP_STEPS)
        for optimizer in self._optimizers:
            optimizer.follow(before, after, limit)

    def restore(self) -> None:
        """A run's rate ends near zero, where steps that follow no run would learn nothing."""
        for optimizer in self._optimizers:
            optimizer.factor.assign(1.0)

    def resume(self, was_left: bool) -> None:
        self.is_left |= was_left
        self._peaks = self._rates()
        if self.is_left:
            self.restore()

    def report_span(self, planned: str) -> None:
        _log.warning(
            f"The learning rate's schedule spans the whole run of {planned}, and falls only in "
            f"its last {DECAY_SHARE:.0%}."
        )

    def report_stop(self, share: float) -> None:
        if share <= 1 - DECAY_SHARE:
            _log.warning(
                f"The run stopped after {share:.0%} of its planned length, so the learning rate "
                "never began to fall. A run that is planned for this length usually scores better."
            )

    def logs(self) -> dict[str, float]:
        """The rate of the latest step."""
        if not self._optimizers:
            return {}
        return {"learning_rate": self._rates()[0] * float(self._optimizers[0].factor.numpy())}
