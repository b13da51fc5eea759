"""The objective of a user's whole model: the loss that Keras's own `fit` would compute for it."""

from collections.abc import Callable
from typing import Any, Protocol

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.ops import private_api
from ss_keras.training import id_checks
from ss_keras.training.step import Batch, Outputs, Totals, Trainable, traced

_ONE_HOT = ("categoricalcrossentropy", "categoricalfocal", "categoricalhinge", "kldivergence")


class Trainer(Trainable, Protocol):
    """What the objective asks of a `TwoPass`."""

    key: str
    with_flags: Callable[..., dict]
    mixed_inputs: Callable[..., dict]
    outputs_for: Callable[..., tf.Tensor]


class PlainObjective:
    """Keras masks, weights and reduces the loss of each batch, and the batches count by their rows.

    Args:
        trainer: A `TwoPass`.
        loss: What `compile` was given.
    """

    score_name: str | None = None

    def __init__(self, trainer: Trainer, loss: Any) -> None:
        first, *others = keras.tree.flatten(loss) or [None]
        if others or not (isinstance(first, str) or callable(first)):
            raise InputError(
                "`loss` must be one Keras loss or a function of the targets and the outputs, such "
                f"as SparseCategoricalCrossentropy(from_logits=True). Received: {loss!r}"
            )
        self._trainer, found = trainer, keras.losses.get(first)
        self._first_passes: dict[tuple[bool, bool], Callable] = {}
        self._loss = found if isinstance(found, keras.losses.Loss) else _FunctionLoss(found)
        function = getattr(self._loss, "fn", type(self._loss))
        name = getattr(function, "__name__", "").lower().replace("_", "")
        self._takes_one_hot = name.startswith(_ONE_HOT)
        is_sparse = isinstance(found, keras.losses.SparseCategoricalCrossentropy)
        self._ignored = found.get_config().get("ignore_class") if is_sparse else None
        self._check_targets = id_checks.TargetCheck(self._loss.call, self._ignored)

    def read(self, data: Any, training: bool) -> Batch:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if y is None or keras.tree.is_nested(y):
            raise InputError(
                "A batch is (a dict of inputs, one tensor of targets), with optional weights."
            )
        y = tf.convert_to_tensor(y)
        check_inputs(x, self._trainer.key)
        if tf.inside_function():  # An eager step is not compiled, so TensorFlow checks it.
            x = id_checks.after(self._id_checks(x, y), x)
        weights = None if weights is None else tf.cast(weights, tf.float32)
        key = self._trainer.sampling_flags.step_key()
        x = self._trainer.with_flags(x, training, self._is_trained(y, weights))
        if training:
            x = self._first_pass()(x, key)
        else:
            del x["flags"]
        inputs = {"inputs": x} if weights is None else {"inputs": x, "weights": weights}
        return Batch(inputs, y, tf.ones(tf.shape(y)[:1]))

    def _id_checks(self, x: Any, y: tf.Tensor) -> list[tf.Tensor]:
        inputs = {name: part for name, part in x.items() if name != "flags"}
        check, size = id_checks.lookups(lambda x: self._trainer.outputs_for(x, False), inputs)
        if y.shape[2:] not in ([], [1]) or y.shape.rank < 2:  # These are no ids.
            return [check]
        return [check, self._check_targets(tf.cast(y, self._loss.dtype), size)]

    def _first_pass(self) -> Callable:
        """It is compiled apart: on a CPU, its branch would slow all that XLA compiles with it."""
        trainer = self._trainer
        if (mode := (trainer.run_eagerly, trainer.jit_compile)) not in self._first_passes:
            self._first_passes[mode] = traced(trainer, trainer.mixed_inputs, trainer.jit_compile)
        return self._first_passes[mode]

    def _is_trained(self, y: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor | None:
        """The positions that the loss does not leave out, by their weights or their class."""
        if y.shape.rank < 2:
            raise InputError(f"Each position needs a target, [batch, time]. Received: {y.shape}")
        shape = tf.shape(y)[:2]
        is_trained = tf.ones(shape, tf.bool)
        if self._ignored is not None:
            is_trained &= tf.not_equal(tf.cast(tf.reshape(y, shape), tf.int64), self._ignored)
        return is_trained if weights is None else is_trained & (_by_position(weights, y) != 0)

    def totals(self, batch: Batch, key: tf.Tensor | None) -> tuple[Totals, Callable[[], Outputs]]:
        outputs = self._trainer.outputs_for(batch.x["inputs"], training=key is not None)
        mask, weights = private_api.mask_of(outputs), batch.x.get("weights")
        by_position = None if weights is None else _by_position(weights, batch.y)
        # Keras would spread one weight for each row along the time axis.
        if weights is not None and weights.shape.rank == 1 and self._rank(batch.y, outputs) == 2:
            weights = by_position
        loss = tf.reduce_sum(tf.cast(self._loss(batch.y, outputs, weights), tf.float32))
        # Keras's losses are each replica's share, and the step divides by the rows of them all.
        rows = tf.reduce_sum(batch.weights) * tf.distribute.get_strategy().num_replicas_in_sync
        total = tf.math.multiply_no_nan(loss, rows)
        return Totals(total), lambda: Outputs(outputs, mask, by_position)

    def _rank(self, y: tf.Tensor, outputs: tf.Tensor) -> int:
        return len(self._loss.call(*(tf.cast(x, self._loss.dtype) for x in (y, outputs))).shape)

    def example(self) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = tf.zeros([1, 2, 3])
        return outputs if self._takes_one_hot else tf.zeros([1, 2], tf.int32), outputs


def check_inputs(x: Any, key: str) -> None:
    if not isinstance(x, dict) or key not in x:
        raise InputError(
            f"The inputs must be a dict that has the decoder's ids under `key`, {key!r}. "
            f"Received: {list(x) if isinstance(x, dict) else type(x).__name__}"
        )
    if isinstance(x[key], tf.RaggedTensor) or len(x[key].shape) != 2:
        raise InputError(
            f"{key!r} must be padded token ids, [batch, time]. Received: {x[key].shape}"
        )


class _FunctionLoss(keras.losses.Loss):
    """A function, with the reduction that `compile` gives one."""

    def __init__(self, function: Callable) -> None:
        super().__init__(name="loss")
        self.fn = function

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self.fn(y_true, y_pred)


def _by_position(weights: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`[batch, time]`, from weights of the rows or of the positions."""
    rows = weights[:, None] if weights.shape.rank == 1 else weights
    return tf.broadcast_to(rows[:, :, 0] if rows.shape.rank == 3 else rows, tf.shape(y)[:2])
