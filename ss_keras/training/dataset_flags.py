"""Flags that a dataset draws, in place of a layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ss_keras import schedules
from ss_keras.errors import MAX_SEED, InputError, check_choice, check_number
from ss_keras.flags import eligible_positions, toss
from ss_keras.ops import randomness
from ss_keras.training import metadata
from ss_keras.training.run import Run
from ss_keras.training.run_callbacks import RunCallback


class FlagCount(RunCallback):
    """How far a dataset's schedule has come. Our `fit` takes it along, for a resume."""

    state_key = "FlagCount"

    def __init__(self) -> None:
        super().__init__()
        self.seen = {"batches": 0, "tokens": 0}
        self._is_new = True

    def plan(self, run: Run) -> None:
        # It lives as long as its dataset, and must not keep a model and its callbacks alive.
        run.cleanup.callback(self.set_model, None)
        run.cleanup.callback(setattr, self, "run", None)

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch_start: dict[str, int] | None = None
        self._has_begun = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._has_begun:
            self.seen = self._epoch_start or self._first_count(epoch)
        self._has_begun, self._is_new, self._epoch_start = True, False, dict(self.seen)

    def _first_count(self, epoch: int) -> dict[str, int]:
        counts, skipped = self.model.sampling_flags.counts, self.run.first_batch
        if not self._is_new and counts.batches:
            return self.seen
        # A model that has only been teacher-forced, in a run of its own, starts the schedule anew.
        if epoch or skipped or counts.sampled_tokens:
            # The skipped batches of a resumed epoch are read again, and so counted again.
            return {"batches": max(0, counts.batches - skipped), "tokens": counts.tokens}
        return {"batches": 0, "tokens": 0}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.run.batch == self.run.epoch_steps:
            self._epoch_start = dict(self.seen)

    def get_state(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start}

    def set_state(self, state: dict[str, Any]) -> None:
        self._epoch_start = state["epoch_start"]


def append_flags(
    dataset: tf.data.Dataset,
    schedule: Callable[[float], float],
    *,
    key: str = "decoder_input",
    seed: int = 0,
    padding_id: int | None = 0,
) -> tf.data.Dataset:
    """Adds flags to each batch of a dataset, as PaddlePaddle's reader does.

    The schedule's count goes on from one pass over the dataset to the next. In a `Seq2Seq`, it
    also goes on after a resume.

    Args:
        dataset: Batches `x`, `(x, y)` or `(x, y, weights)`. A dict `x` gains `"flags"`. A tuple
            `x` ends with the decoder's tokens, and gains the flags after them. A lone tensor
            of tokens becomes `(tokens, flags)`.
        schedule: A schedule over batches or tokens. A plain function is given tokens.
        key: Where a dict holds the decoder's tokens, `[batch, time]`.
        seed: Fixes the draws.
        padding_id: The id that pads the tokens, or None.

    Returns:
        A dataset of the same batches, each with int32 flags `[batch, time]`.
    """
    seed = check_number("seed", seed, 0, MAX_SEED, whole=True)
    unit = schedules.unit_of(schedule, "tokens")
    if unit == "run":
        raise InputError(
            "A dataset does not know how long the run is. Give the schedule a `length`, or use "
            "the ScheduledSampling callback in place of `append_flags`."
        )
    count = FlagCount()

    def advance(num_tokens: np.ndarray) -> tuple[np.float32, np.int64]:
        seen = count.seen
        now = np.float32(schedules.probability_at(schedule, seen[unit])), np.int64(seen["batches"])
        seen["batches"] += 1
        seen["tokens"] += int(num_tokens)
        return now

    def draw(tokens: tf.Tensor) -> tf.Tensor:
        if tokens.shape.rank != 2:
            raise InputError(
                f"`append_flags` takes batches of tokens, [batch, time]. Received: {tokens.shape}"
            )
        eligible = eligible_positions(tokens, padding_id)
        now = tf.numpy_function(advance, [tf.math.count_nonzero(eligible)], (tf.float32, tf.int64))
        probability, batch = (tf.reshape(x, []) for x in now)
        flags = toss(eligible, probability, randomness.fold(seed, batch))
        return tf.ensure_shape(flags, tokens.shape)

    def extend(x: Any, *rest: Any) -> Any:
        if isinstance(x, dict):
            check_choice("key", key, x)
            x = {**x, "flags": draw(x[key])}
        else:
            x = x if isinstance(x, tuple) else (x,)
            x = (*x, draw(x[-1]))
        return (x, *rest) if rest else x

    flagged = dataset.map(tf.autograph.experimental.do_not_convert(extend))
    return metadata.attach(flagged, count, metadata.metadata_of(dataset))
