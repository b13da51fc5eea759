"""The scheduled-sampling step for real values."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError, check_number
from ss_keras.layers import wrapped_cell
from ss_keras.ops.weights import loop_invariant, project


def choose_value(flag: tf.Tensor, previous_prediction: tf.Tensor, truth: tf.Tensor) -> tf.Tensor:
    """What a step is fed: the previous prediction where the flag is set or the truth is missing.

    Nothing stops the gradient, so a prediction is also trained on what it does to later steps.
    """
    return tf.where(tf.not_equal(flag, 0) | tf.math.is_nan(truth), previous_prediction, truth)


@keras.saving.register_keras_serializable("ss_keras")
class ScheduledSamplingValueCell(keras.layers.Layer):
    """A decoder cell that is fed either the true previous value or its own previous prediction.

    Its input at each step is `[batch, value_dim + known_dim + 1]`: the true previous value, any
    inputs that are known ahead, and a flag that is 0 to feed that value and 1 to feed the
    prediction. A true value that is NaN is missing, and the prediction stands in for it.
    Its output is the next prediction, `[batch, value_dim]`.
    Its states are the previous prediction and the wrapped cell's states.

    >>> cell = ScheduledSamplingValueCell(keras.layers.GRUCell(64), value_dim=7)
    >>> inputs = cell.join(previous_values, SamplingFlags()(previous_values), known=hours)
    >>> predictions = keras.layers.RNN(cell, return_sequences=True)(inputs)

    Args:
        cell: Any Keras RNN cell. If it has dropout, the masks are drawn anew at each step.
        value_dim: How many values are predicted at each step.
        **kwargs: Those of any Keras layer, such as `name` and `dtype`.
    """

    def __init__(self, cell: keras.layers.Layer, value_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        wrapped_cell.check(cell)
        self.cell = cell
        self.value_dim = self.output_size = check_number("value_dim", value_dim, 1, whole=True)
        self.state_size = [self.value_dim, *wrapped_cell.state_sizes(cell)]

    def call(
        self, inputs: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        inputs = tf.cast(inputs, self.compute_dtype)
        truth, known, flag = tf.split(inputs, [self.value_dim, -1, 1], axis=-1)
        return self.step(truth, known, flag, states, training)

    def step(
        self,
        truth: tf.Tensor,
        known: tf.Tensor,
        flag: tf.Tensor,
        states: Sequence[tf.Tensor],
        training: bool = False,
        dropout_mask: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """One step, for a loop of your own over a built cell.

        Args:
            truth: The true previous value, `[batch, value_dim]`.
            known: The inputs that are known ahead, `[batch, known_dim]`.
            flag: `[batch, 1]`.
            states: The previous prediction, and then the wrapped cell's states.
            training: Handed to the wrapped cell.
            dropout_mask: Multiplies the wrapped cell's output, `[batch, units]`.

        Returns:
            The prediction, `[batch, value_dim]`, and the next states.
        """
        previous_prediction, *states = states
        value = choose_value(flag, previous_prediction, truth)
        output, states = wrapped_cell.call(
            self.cell, tf.concat([value, known], -1), states, training
        )
        if dropout_mask is not None:
            output *= loop_invariant(dropout_mask)
        bias = loop_invariant(self.output_bias, output.dtype)
        prediction = project(output, self.output_kernel) + bias
        return prediction, [prediction, *states]

    def build(self, input_shape: tuple) -> None:
        if input_shape[-1] is None or input_shape[-1] <= self.value_dim:
            raise InputError(
                f"The cell takes [batch, time, {self.value_dim} values + known inputs + 1 flag], "
                f"as `cell.join` makes it. Received a last axis of {input_shape[-1]}."
            )
        if not self.cell.built:
            self.cell.build((None, input_shape[-1] - 1))
            self.cell.built = True
        width = wrapped_cell.output_size(self.cell)
        self.output_kernel = self.add_weight((width, self.value_dim), name="output_kernel")
        self.output_bias = self.add_weight((self.value_dim,), "zeros", name="output_bias")

    def join(self, values: Any, flags: Any, known: Any = None) -> Any:
        """The input of an RNN layer that holds this cell.

        Args:
            values: The true previous value of each step, `[batch, time, value_dim]`.
            flags: `[batch, time]`: those that `SamplingFlags` draws for `values`, or your own,
                with 1 at every step that is to be fed the prediction.
            known: Inputs that are known ahead, such as the hour: `[batch, time, known_dim]`.

        Returns:
            `[batch, time, value_dim + known_dim + 1]`.
        """
        if layer := getattr(flags, "drawn_by", None):
            layer.expect_values()
        parts = [values, *([] if known is None else [known]), keras.ops.expand_dims(flags, -1)]
        parts = [keras.ops.cast(part, self.compute_dtype) for part in parts]
        if any(len(x.shape) != 3 for x in parts) or parts[0].shape[-1] != self.value_dim:
            *shapes, of_flags = (tuple(x.shape) for x in parts)
            shapes.insert(1, of_flags[:-1])
            raise InputError(
                f"`join` takes values [batch, time, {self.value_dim}], flags [batch, time] and "
                f"known [batch, time, known_dim]. Received: {shapes}"
            )
        return keras.ops.concatenate(parts, axis=-1)

    def get_initial_state(self, batch_size: Any = None) -> list[tf.Tensor]:
        prediction = tf.zeros([batch_size, self.value_dim], self.compute_dtype)
        return [prediction, *wrapped_cell.initial_states(self.cell, batch_size, self.compute_dtype)]

    def start_state(self, cell_states: Any) -> list[Any]:
        """The `initial_state` for an RNN layer, as when an encoder has read the context.

        Args:
            cell_states: The wrapped cell's first state or states, each `[batch, units]`.

        Returns:
            A previous prediction of zeros, `[batch, value_dim]`, and then those states.
        """
        states = wrapped_cell.first_states(self.cell, cell_states, self.compute_dtype)
        column = keras.ops.zeros_like(states[0][:, :1])
        return [keras.ops.repeat(column, self.value_dim, axis=1), *states]

    def get_config(self) -> dict[str, Any]:
        cell = keras.saving.serialize_keras_object(self.cell)
        return {**super().get_config(), "cell": cell, "value_dim": self.value_dim}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScheduledSamplingValueCell":
        return cls(**{**config, "cell": keras.saving.deserialize_keras_object(config["cell"])})
