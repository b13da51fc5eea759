"""The network of a `Forecaster`: one cell that reads the context, and goes on as the decoder."""

import math
from typing import Any, Literal

import keras
import tensorflow as tf

from ss_keras.errors import InputError, check_number
from ss_keras.flags import SamplingFlags
from ss_keras.forecasting.scaling import Scaling, WindowScale
from ss_keras.forecasting.series import Columns
from ss_keras.layers.rnn_cells import GRUCell, LSTMCell
from ss_keras.ops import randomness
from ss_keras.ops.scan import scan
from ss_keras.ops.tensors import swap_time_and_batch
from ss_keras.ops.weights import read, recomputed_products
from ss_keras.options import Count, Rate, checked_options
from ss_keras.value_cell import ScheduledSamplingValueCell

_CELLS = {"gru": GRUCell, "lstm": LSTMCell}
_CHANNEL_DIM = 4


@checked_options
class ForecastOptions:
    """The shape of a `Forecaster`, whose `from_series` describes each field."""

    context: Count
    horizon: Count
    units: Count = 48
    cell_type: Literal["gru", "lstm"] = "gru"
    values_per_step: Count = 1
    mix_channels: bool = False
    window_scaling: Literal["standardize", "center", "none"] = "standardize"
    dropout: Rate = 0.0

    def __post_init__(self) -> None:
        check_number("values_per_step", self.values_per_step, high=self.context, whole=True)

    @property
    def context_steps(self) -> int:
        return math.ceil(self.context / self.values_per_step)

    @property
    def decoder_steps(self) -> int:
        return math.ceil(self.horizon / self.values_per_step)


class ForecastNetwork(keras.layers.Layer):
    """From a history to its forecast, both in the data's units.

    Unless the channels are mixed, each target of each window is a sequence of its own, and all
    share the weights. The cell is then told which target it has by a learned vector.
    """

    def __init__(
        self, columns: Columns, options: ForecastOptions, seed: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.columns, self.options, num_targets = columns, options, len(columns.targets)
        self.sequences_per_window = 1 if options.mix_channels else num_targets
        self._channels = num_targets // self.sequences_per_window
        self.scaling = Scaling(len(columns.names), name="scaling")
        inner = _CELLS[options.cell_type](options.units, dtype=self.dtype_policy, name="recurrent")
        value_dim = self._channels * options.values_per_step
        self.cell = ScheduledSamplingValueCell(
            inner, value_dim, dtype=self.dtype_policy, name="cell"
        )
        num_inputs = len(columns.past_inputs) + len(columns.future_inputs)
        known_dim = 2 * self._channels + 2 * num_inputs * options.values_per_step
        if self.sequences_per_window > 1:
            self.channel_vectors = self.add_weight((num_targets, _CHANNEL_DIM), name="channels")
            known_dim += _CHANNEL_DIM
        self.cell.build((None, value_dim + known_dim + 1))
        for index, weight in enumerate(w for w in self.weights if len(w.shape) == 2):
            draw = keras.initializers.GlorotUniform(seed=(seed * 1000 + index) % 2**31)
            weight.assign(draw(weight.shape))
        self.built = True

    @property
    def input_shapes(self) -> dict[str, tuple[int, int]]:
        """The steps and the columns of each input."""
        shapes = {"history": (self.options.context, len(self.columns.names))}
        if self.columns.future_inputs:
            shapes["future_inputs"] = (self.options.horizon, len(self.columns.future_inputs))
        return shapes

    def read_inputs(
        self, inputs: Any, sampling_flags: SamplingFlags | None = None
    ) -> dict[str, tf.Tensor]:
        """What `unroll` takes. The truth is dropped, unless training brings its flags layer."""
        inputs = inputs if isinstance(inputs, dict) else {"history": inputs}
        x = {k: _shaped(k, inputs.get(k), shape) for k, shape in self.input_shapes.items()}
        if sampling_flags is not None:
            unknown = self._unknown(tf.gather(x["history"], self._targets, axis=2))
            x["truth"] = self.read_targets(inputs.get("truth", unknown))
            steps = tf.zeros([tf.shape(x["truth"])[0], self.options.decoder_steps, 1])
            x["flags"] = sampling_flags(steps, inputs.get("flags"), training=True)
        return x

    def read_targets(self, y: Any) -> tf.Tensor:
        return _shaped("y", y, (self.options.horizon, len(self.columns.targets)))

    def standardize(self, targets: Any) -> tf.Tensor:
        """`[batch, time, targets]` in the units of `val_loss`."""
        return self.scaling.standardize(targets, self._targets)

    def for_training(
        self, x: dict[str, tf.Tensor], truth: tf.Tensor, forecast: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The truth and the forecast for `x`, as a training loss compares them."""
        frame = self._frame(x)
        return self.scaling.for_training(truth, forecast, self._targets, frame, x.get("moments"))

    def _frame(self, x: dict[str, tf.Tensor]) -> WindowScale:
        context = tf.gather(x["history"], self._targets, axis=2)
        return self.scaling.frame(context, self._targets, self.options.window_scaling)

    @property
    def _targets(self) -> list[int]:
        return self.columns.places(self.columns.targets)

    def unroll(self, x: dict[str, tf.Tensor], key: tf.Tensor | None = None) -> tf.Tensor:
        """The forecast, float64 `[batch, horizon, targets]`.

        Args:
            x: Float64 `"history"`, `[batch, context, columns]`, and `"future_inputs"` if there
                are any. With `"truth"`, `[batch, horizon, targets]`, come its `"flags"`,
                `[batch, decoder_steps]`. Without it, the decoder runs free.
            key: Fixes the dropout of a training step. With None there is none.
        """
        options, frame = self.options, self._frame(x)
        truth = self._unknown(frame.context)
        if "truth" in x:
            truth = self.scaling.fed(frame.scale(x["truth"]), self._targets)
        # Each step is fed the values before those that it predicts, so the last are never fed.
        values = self._by_step(tf.concat([frame.scale(frame.context), truth], 1), float("nan"))[:-1]
        values = self._to_sequences(values)
        flags = tf.zeros_like(values[:, :, :1])
        if "truth" in x:
            drawn = tf.pad(tf.transpose(x["flags"]), [[options.context_steps - 1, 0], [0, 0]])
            flags = tf.cast(self._for_each_sequence(drawn[:, :, None]), values.dtype)
        rows, mask = tf.shape(values)[1], None
        if key is not None and options.dropout:
            mask = randomness.dropout_mask(
                [rows, options.units], options.dropout, key, values.dtype
            )

        def step(inputs: tuple[tf.Tensor, tf.Tensor, tf.Tensor], states: list) -> tuple:
            with recomputed_products():
                return self.cell.step(*inputs, states, dropout_mask=mask)

        inputs, first = (values, self._known(x, frame), flags), self.cell.get_initial_state(rows)
        predictions = scan(step, first, inputs, fast_gradient=key is not None)
        return frame.unscale(self._from_sequences(predictions[options.context_steps - 1 :]))

    def forecast(self, x: dict[str, tf.Tensor]) -> tf.Tensor:
        """`unroll` for a caller. A target that has no value to be forecast from gets NaN."""
        is_known = tf.math.is_finite(tf.gather(x["history"], self._targets, axis=2))
        has_any = tf.reduce_any(is_known, [1, 2] if self.options.mix_channels else 1, keepdims=True)
        return tf.where(has_any, self.unroll(x), tf.constant(float("nan"), tf.float64))

    def _known(self, x: dict[str, tf.Tensor], frame: WindowScale) -> tf.Tensor:
        """What each step is given beside the previous value: `[steps, sequences, known_dim]`."""
        fixed = self._to_sequences(tf.concat([frame.level, frame.spread], 1)[None])
        if self.sequences_per_window > 1:
            vectors = read(self.channel_vectors, fixed.dtype)[None]
            fixed = tf.concat([fixed, tf.tile(vectors, [1, tf.shape(frame.level)[0], 1])], -1)
        parts = [
            tf.tile(fixed, [self.options.context_steps + self.options.decoder_steps - 1, 1, 1])
        ]
        # A past input comes with the value that is fed, and a future one with that to be predicted.
        for names, later, steps in (
            (self.columns.past_inputs, None, slice(None, -1)),
            (self.columns.future_inputs, x.get("future_inputs"), slice(1, None)),
        ):
            if places := self.columns.places(names):
                earlier = tf.gather(x["history"], places, axis=2)
                whole = tf.concat([earlier, self._unknown(earlier) if later is None else later], 1)
                features = self._by_step(self.scaling.features(whole, places), 0.0)[steps]
                features = _reshaped(features, 2, [features.shape[2] * features.shape[3]])
                parts.append(self._for_each_sequence(tf.cast(features, fixed.dtype)))
        return tf.concat(parts, -1)

    def _unknown(self, like: tf.Tensor) -> tf.Tensor:
        """A horizon of NaN for the columns of `like`."""
        shape = [tf.shape(like)[0], self.options.horizon, like.shape[2]]
        return tf.fill(shape, tf.constant(float("nan"), tf.float64))

    def _by_step(self, x: tf.Tensor, padding: float) -> tf.Tensor:
        """`[batch, context + horizon, n]` as `[steps, batch, values_per_step, n]`."""
        options, size = self.options, self.options.values_per_step
        ends = [-options.context % size, -options.horizon % size]
        x = tf.pad(x, [[0, 0], ends, [0, 0]], constant_values=tf.constant(padding, x.dtype))
        steps = options.context_steps + options.decoder_steps
        return swap_time_and_batch(_reshaped(x, 1, [steps, size, x.shape[2]]))

    def _to_sequences(self, x: tf.Tensor) -> tf.Tensor:
        """`[steps, batch, n, targets]` as the cell takes it: `[steps, sequences, n * channels]`."""
        x = tf.transpose(tf.cast(x, self.compute_dtype), [0, 1, 3, 2])
        rows = tf.shape(x)[1] * self.sequences_per_window
        return tf.reshape(x, [x.shape[0], rows, x.shape[3] * self._channels])

    def _from_sequences(self, x: tf.Tensor) -> tf.Tensor:
        """The decoder's `[steps, sequences, value_dim]` as `[batch, horizon, targets]`."""
        steps, size = self.options.decoder_steps, self.options.values_per_step
        batch, num_targets = tf.shape(x)[1] // self.sequences_per_window, len(self.columns.targets)
        x = tf.transpose(tf.reshape(x, [steps, batch, num_targets, size]), [1, 0, 3, 2])
        return _reshaped(x, 1, [steps * size, num_targets])[:, : self.options.horizon]

    def _for_each_sequence(self, x: tf.Tensor) -> tf.Tensor:
        """`[steps, batch, n]`, with each window's row repeated for its sequences."""
        copies = tf.tile(x, [1, 1, self.sequences_per_window])
        return tf.reshape(
            copies, [x.shape[0], tf.shape(x)[1] * self.sequences_per_window, x.shape[2]]
        )


def _reshaped(x: tf.Tensor, kept_axes: int, rest: list[int]) -> tf.Tensor:
    return tf.reshape(x, [*(x.shape[i] or tf.shape(x)[i] for i in range(kept_axes)), *rest])


def _shaped(name: str, x: Any, shape: tuple[int, int]) -> tf.Tensor:
    x = None if x is None else keras.ops.convert_to_tensor(x, "float64")
    if x is None or not x.shape.is_compatible_with([None, *shape]):
        raise InputError(
            f"Wrong shape: `{name}` must be [batch, {shape[0]}, {shape[1]}]. "
            f"Received: {None if x is None else x.shape}"
        )
    return tf.ensure_shape(x, [None, *shape])
