"""The network of a `Forecaster`: one cell that reads the context, and goes on as the decoder."""

from typing import Any

import keras
import tensorflow as tf

from ss_keras.errors import InputError
from ss_keras.flags import SamplingFlags
from ss_keras.forecasting import seasons
from ss_keras.forecasting.intervals import Intervals
from ss_keras.forecasting.linear_path import LinearPath, input_changes
from ss_keras.forecasting.options import ForecastOptions
from ss_keras.forecasting.scaling import Scaling, WindowScale
from ss_keras.forecasting.series import Columns
from ss_keras.layers.rnn_cells import GRUCell, LSTMCell
from ss_keras.ops import randomness
from ss_keras.ops.scan import scan
from ss_keras.ops.tensors import swap_time_and_batch
from ss_keras.ops.weights import loop_invariant, read, recomputed_products
from ss_keras.value_cell import ScheduledSamplingValueCell, choose_value

_CELLS = {"gru": GRUCell, "lstm": LSTMCell}
_CHANNEL_DIM = 4
_UNDATED_SHARE = 0.1  # of the training windows, so that a history without times is forecast too


class ForecastNetwork(keras.layers.Layer):
    """From a history to its forecast, both in the data's units.

    Unless the channels are mixed, each target of each window is a sequence of its own, and all
    share the weights. The cell is then told which target it has by a learned vector.

    The state keeps the last `context` values that were fed, true or predicted. The linear path
    predicts from them, and the cell corrects it, knowing that prediction and the last season.
    """

    def __init__(
        self, columns: Columns, options: ForecastOptions, seed: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.columns, self.options, num_targets = columns, options, len(columns.targets)
        self.sequences_per_window = 1 if options.mix_channels else num_targets
        self._channels = num_targets // self.sequences_per_window
        self.scaling = Scaling(len(columns.names), options.is_format_1, name="scaling")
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
        if not options.is_format_1:
            known_dim += (
                2 * value_dim + self._channels + seasons.num_calendar_features(options.calendar)
            )
        self.cell.build((None, value_dim + known_dim + 1))
        for index, weight in enumerate(w for w in self.trainable_weights if len(w.shape) == 2):
            draw = keras.initializers.GlorotUniform(seed=(seed * 1000 + index) % 2**31)
            weight.assign(draw(weight.shape))
        if not options.is_format_1:
            self.cell.output_kernel.assign(self.cell.output_kernel * 0.01)
            self.linear = LinearPath(columns, options, dtype=self.dtype_policy, name="linear")
            self.intervals = Intervals(name="intervals")
        self.built = True

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """That of each input, after its rows."""
        shapes: dict[str, tuple[int, ...]] = {
            "history": (self.options.context, len(self.columns.names))
        }
        if self.columns.future_inputs:
            shapes["future_inputs"] = (self.options.horizon, len(self.columns.future_inputs))
        if self.options.calendar:
            shapes["times"] = (self.options.horizon,)
        return shapes

    def read_inputs(
        self, inputs: Any, sampling_flags: SamplingFlags | None = None
    ) -> dict[str, tf.Tensor]:
        """What `unroll` takes. The truth is dropped, unless training brings its flags layer."""
        inputs = inputs if isinstance(inputs, dict) else {"history": inputs}
        if "times" not in inputs and self.options.calendar:
            history = _shaped("history", inputs.get("history"), self.input_shapes["history"])
            inputs = {**inputs, "times": self._unknown(history)[:, :, 0]}
        x = {k: _shaped(k, inputs.get(k), shape) for k, shape in self.input_shapes.items()}
        if sampling_flags is not None:
            unknown = self._unknown(tf.gather(x["history"], self._targets, axis=2))
            x["truth"] = self.read_targets(inputs.get("truth", unknown))
            steps = tf.zeros([tf.shape(x["truth"])[0], self.options.decoder_steps, 1])
            x["flags"] = sampling_flags(steps, inputs.get("flags"), training=True)
            if "times" in x:
                is_undated = x["times"][:, :1] * 2**0.5 % 1 < _UNDATED_SHARE
                x["times"] = tf.where(is_undated, unknown[:, :, 0], x["times"])
        return x

    def read_targets(self, y: Any) -> tf.Tensor:
        return _shaped("y", y, (self.options.horizon, len(self.columns.targets)))

    def standardize(self, targets: Any) -> tf.Tensor:
        """`[batch, time, targets]` in the units of `val_loss`."""
        return self.scaling.standardize(targets, self._targets)

    def for_training(
        self, x: dict[str, tf.Tensor], *pair: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The truth and the forecast for `x`, as a training loss compares them."""
        mean = tf.gather(read(self.scaling.mean.value), self._targets)
        if (moments := self._moments(x)) is not None:
            mean = tf.where(moments[:, 1:2] > 0, moments[:, :1], mean)
        unit = self.loss_unit(x, self.scale_of(x))
        return self.scaling.for_training(*((values - mean) / unit for values in pair))

    def loss_unit(self, x: dict[str, Any], scale: WindowScale) -> tf.Tensor:
        return self.scaling.loss_unit(self._targets, scale, self._moments(x))

    def _moments(self, x: dict[str, Any]) -> Any:
        # Unless each window is scaled, the network could not tell a small series from a large one.
        return x.get("moments") if self.options.window_scaling == "standardize" else None

    def scale_of(self, x: dict[str, Any]) -> WindowScale:
        context = tf.gather(x["history"], self._targets, axis=2)
        return self.scaling.of_windows(context, self._targets, self.options.window_scaling)

    @property
    def _targets(self) -> list[int]:
        return self.columns.places(self.columns.targets)

    def unroll(
        self, x: dict[str, tf.Tensor], training: bool = False, key: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The forecast, float64 `[batch, horizon, targets]`.

        Args:
            x: The float64 inputs of `input_shapes`. With `"truth"`, `[batch, horizon, targets]`,
                come its `"flags"`, `[batch, decoder_steps]`. Without it, the decoder runs free.
            training: Adds the cell's whole correction, and lets any forecast be negative.
            key: Fixes the dropout of a training step. With None there is none.
        """
        options, scale = self.options, self.scale_of(x)
        context = scale.scale(scale.context)
        truth = (
            self.scaling.fed(scale.scale(x["truth"])) if "truth" in x else self._unknown(context)
        )
        # Before the first value there is nothing to predict a gap from.
        is_early = tf.cumsum(tf.cast(tf.math.is_finite(context), tf.float64), 1) == 0
        if not options.is_format_1:
            context = tf.where(is_early, seasons.without_gaps(context, options.season), context)
        # Each step is fed the values before those that it predicts, so the last are never fed.
        values = self._to_sequences(
            self._by_step(tf.concat([context, truth], 1), float("nan"))[:-1]
        )
        flags = tf.zeros_like(values[:, :, :1])
        if "truth" in x:
            drawn = tf.pad(tf.transpose(x["flags"]), [[options.context_steps - 1, 0], [0, 0]])
            flags = tf.cast(self._for_each_sequence(drawn[:, :, None]), values.dtype)
        rows, mask = tf.shape(values)[1], None
        if key is not None and options.dropout:
            mask = randomness.dropout_mask(
                [rows, options.units], options.dropout, key, values.dtype
            )
        inputs = [values, self._known(x, scale, is_early), flags]
        first = self.cell.get_initial_state(rows)
        if not options.is_format_1:
            inputs += self._for_linear_path(x, scale)
            first.append(tf.zeros([rows * self._channels, options.context], values.dtype))

        def step(inputs: Any, states: list) -> tuple:
            with recomputed_products():
                if options.is_format_1:
                    return self.cell.step(inputs[0], inputs[1], inputs[2], states, False, mask)
                return self._step(inputs, states, training, mask)

        predictions = scan(step, first, inputs, fast_gradient=key is not None)
        forecast = scale.unscale(self._from_sequences(predictions[options.context_steps - 1 :]))
        return forecast if training else tf.where(forecast < scale.floor, scale.floor, forecast)

    def _step(self, inputs: list[tf.Tensor], states: list, training: bool, mask: Any) -> tuple:
        """The states are those of the cell, and then the recent values, a row for each channel."""
        (truth, known, flag, anchor, calendar, changes), options = inputs, self.options
        size, value = options.values_per_step, choose_value(flag, states[0], truth)
        recent = tf.concat([states[-1][:, size:], tf.reshape(value, [-1, size])], 1)
        linear = self.linear.predict(
            recent,
            tf.reshape(anchor, [-1, 1]),
            tf.repeat(tf.concat([calendar, changes], 1), self._channels, 0),
        )
        season = tf.tile(recent[:, -options.season :][:, :size], [1, -(-size // options.season)])
        linear, season = (
            tf.reshape(x, [-1, self.cell.value_dim]) for x in (linear, season[:, :size])
        )
        known = tf.concat([known, linear, season, calendar], 1)
        correction, (_, *inner) = self.cell.step(truth, known, flag, states[:-1], dropout_mask=mask)
        if not training:
            correction *= loop_invariant(self.linear.correction, correction.dtype)
        return linear + correction, [linear + correction, *inner, recent]

    def _for_linear_path(self, x: dict[str, tf.Tensor], scale: WindowScale) -> list[tf.Tensor]:
        """Each step's anchor and, in the horizon, its first time's calendar and its inputs."""
        options = self.options
        times = x["times"] if options.calendar else self._unknown(scale.level)[:, :, 0]
        calendar = seasons.calendar_features(
            tf.transpose(times[:, :: options.values_per_step]), options.calendar
        )
        changes = input_changes(x, self.scaling, self.columns, options)
        ahead = [
            tf.pad(z, [[options.context_steps - 1, 0], [0, 0], [0, 0]]) for z in (calendar, changes)
        ]
        anchor = tf.tile(self._to_sequences(scale.anchor[None]), [ahead[0].shape[0], 1, 1])
        return [anchor, *(self._for_each_sequence(tf.cast(z, anchor.dtype)) for z in ahead)]

    def forecast(self, x: dict[str, tf.Tensor], levels: tuple[float, ...] = ()) -> tf.Tensor:
        """`[batch, horizon, targets, 1 + levels]`: the forecast, and then its quantiles.

        A target that has no value to be forecast from gets NaN.
        """
        is_known = tf.math.is_finite(tf.gather(x["history"], self._targets, axis=2))
        has_any = tf.reduce_any(is_known, [1, 2] if self.options.mix_channels else 1, keepdims=True)
        found = self.unroll(x)[..., None]
        if levels:
            deviation = tf.gather(read(self.scaling.deviation.value), self._targets)
            quantiles = self.intervals.quantiles(
                found, self.scale_of(x), self.options.season, levels, deviation
            )
            found = tf.concat([found, quantiles], -1)
        return tf.where(has_any[..., None], found, tf.constant(float("nan"), tf.float64))

    def _known(self, x: dict[str, tf.Tensor], scale: WindowScale, is_early: tf.Tensor) -> tf.Tensor:
        """What each step is given beside the previous value: `[steps, sequences, known_dim]`."""
        hints = [scale.level, scale.spread]
        if not self.options.is_format_1:
            hints.append(tf.reduce_mean(tf.cast(is_early, tf.float64), 1, keepdims=True))
        fixed = self._to_sequences(tf.concat(hints, 1)[None])
        if self.sequences_per_window > 1:
            vectors = read(self.channel_vectors, fixed.dtype)[None]
            fixed = tf.concat([fixed, tf.tile(vectors, [1, tf.shape(scale.level)[0], 1])], -1)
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


def _shaped(name: str, x: Any, shape: tuple[int, ...]) -> tf.Tensor:
    x = None if x is None else keras.ops.convert_to_tensor(x, "float64")
    if x is None or not x.shape.is_compatible_with([None, *shape]):
        raise InputError(
            f"Wrong shape: `{name}` must be [batch, {str(list(shape))[1:]}. "
            f"Received: {None if x is None else x.shape}"
        )
    return tf.ensure_shape(x, [None, *shape])
