"""`Forecaster`: the model from the past of a series to its future."""

import dataclasses
import json
import zipfile
from collections.abc import Callable
from typing import Any, Self

import h5py
import keras
import numpy as np
import tensorflow as tf

from ss_keras import schedules
from ss_keras.errors import InputError, check_number
from ss_keras.flags import SamplingFlags
from ss_keras.forecasting.diagnosis import diagnose_forecasts
from ss_keras.forecasting.histories import Histories
from ss_keras.forecasting.moments import statistics
from ss_keras.forecasting.network import ForecastNetwork, ForecastOptions
from ss_keras.forecasting.objective import ValueObjective, in_float64
from ss_keras.forecasting.series import Columns, chosen
from ss_keras.forecasting.signatures import ForecastSignatures
from ss_keras.forecasting.windows import Windows, long_enough
from ss_keras.ops import randomness
from ss_keras.serving.inference import in_batches
from ss_keras.training import metadata
from ss_keras.training.default_schedule import Default
from ss_keras.training.optimizer import RunAdam
from ss_keras.training.run import Run
from ss_keras.training.served_model import ServedModel, layer_arguments

# The sequences in a default batch. A window has one for each target, unless they are mixed.
_SHUFFLED_SEQUENCES, _ORDERED_SEQUENCES = 64, 512
_LEAST_WINDOWS = 4
_MOST_PANELS = 8
# Adam's rate for the default width. It falls in proportion for a wider cell.
_LEARNING_RATE = 0.02
# Errors have little time to add up, and on noisy series the schedule for real values loses.
_FEW_STEPS = 5
_SHORT_FORECAST = Default(
    f"a forecast in up to {_FEW_STEPS} steps", schedules.Constant(0.75), "is 0.75 throughout"
)


@keras.saving.register_keras_serializable("ss_keras")
class Forecaster(ServedModel):
    """A recurrent forecaster, trained through `ScheduledSamplingValueCell`.

    Make one with `from_series`. A series is an array `[time]` or `[time, channels]`, or a pandas
    Series or DataFrame, with NaN in its gaps. Several series go in a list. Everything that goes in
    or comes out is in the data's own units, but for the loss: that is the mean squared error of
    values standardised by the training series. Only a training step is ever fed the true future.

    >>> model = Forecaster.from_series(series, context=96, horizon=24)
    >>> model.compile()
    >>> callbacks = [ScheduledSampling(), RunLength(steps=1000)]
    >>> model.fit(model.make_dataset(series), callbacks=callbacks)
    >>> model.forecast(series)  # the 24 steps after it

    Args:
        columns: What it reads of a series, as `from_series` works out.
        seed: Fixes the first weights, the order of the windows, dropout and the flags.
        **options: `context`, `horizon` and the other options of `from_series`.

    Attributes:
        columns: Its `names` are the columns of a history, and its `targets` those of a forecast.
        options: `context`, `horizon`, `units` and the rest.
    """

    format_version = (
        2  # It added a weight to `Scaling`, and names an interval's unit as pandas does.
    )

    def __init__(self, columns: Columns, *, seed: int = 0, **options: Any) -> None:
        if not isinstance(columns, Columns):
            raise InputError("Make the model with `Forecaster.from_series(series, ...)`.")
        # Keras would cast a history to float32 before it is scaled.
        layer = layer_arguments(options, name="forecaster", autocast=False)
        checked = ForecastOptions(**options)
        super().__init__(SamplingFlags(seed=seed, padding_id=None, name="flags"), **layer)
        self.columns, self.options = columns, checked
        self.network = ForecastNetwork(
            columns, checked, self.seed, dtype=self.dtype_policy, name="network"
        )
        self.built = True
        self.trainable = layer.get("trainable", True)  # Now that there are layers to hand it on to.

    @classmethod
    def from_series(
        cls,
        series: Any,
        context: int,
        horizon: int,
        *,
        targets: Any = None,
        past_inputs: Any = None,
        future_inputs: Any = None,
        time_column: str | None = None,
        **options: Any,
    ) -> Self:
        """A new model, which scales each column as `series` suggests.

        A column is given by its name in a data frame, and by its number from 0 in an array.

        Args:
            series: The training part alone: one series, or a list of them of any lengths.
            context: How many steps a forecast starts from.
            horizon: How many steps it predicts.
            targets: The columns to forecast. By default, all that have no other role.
            past_inputs: Columns that are known only up to now, such as the weather.
            future_inputs: Columns that are known ahead, such as the hour or a planned price.
            time_column: A data frame's column of times. By default its index or its one column of
                dates. Any other column that may hold times is refused until it has a role. A time
                that has no row is a gap.
            **options: `units` (48) and `cell_type` (`"gru"` or `"lstm"`).
                `values_per_step` (1): how many steps of the series the cell takes at once.
                `mix_channels` (False): lets each target's forecast depend on the other targets.
                `window_scaling`: `"standardize"` each window by its own context, only `"center"`
                it, or `"none"`. `dropout` (0), on the cell's output. `seed` (0).
                Keras's `dtype` and `name`.

        Returns:
            An untrained model. Call `compile` next.
        """
        columns = Columns.choose(series, targets, past_inputs, future_inputs, time_column)
        model = cls(columns, context=context, horizon=horizon, **options)
        windows = Windows(series, columns, model.options.context, model.options.horizon)
        model.network.scaling.adapt(
            statistics(windows.series(), columns),
            *windows.sample(),
            targets=columns.places(columns.targets),
            size=len(windows),
        )
        return model

    def make_dataset(
        self, series: Any, *, batch_size: int | None = None, shuffle: bool = True, stride: int = 1
    ) -> tf.data.Dataset:
        """Batches of windows for `fit`, `evaluate` and `predict`, which are cut as they are read.

        No window spans two series. One with no known target in its context, or none in its
        horizon, is left out.

        Args:
            series: One series or a list, with the columns that the model was made from.
            batch_size: Windows a batch, over all replicas. By default 64, or 512 without `shuffle`,
                divided by the number of targets unless they are mixed.
            shuffle: Shuffles all the windows, in an order that follows from the model's seed and
                from how many batches it has been trained on. Some rows are then padding, all NaN.
            stride: The steps from one window's start to the next.

        Returns:
            A `tf.data.Dataset` of `(x, y)` in float64. `x["history"]` is `[batch, context,
            columns]`, any `x["future_inputs"]` is `[batch, horizon, future_inputs]`, and `y` is
            `[batch, horizon, targets]`. With several series, `x["moments"]` is `[batch, 2,
            targets]`: the mean and the deviation of each window's series, for the training loss.
        """
        batch_size = self._default_batch_size(shuffle) if batch_size is None else batch_size
        batch_size = check_number("batch_size", batch_size, 1, whole=True)
        stride, shuffle = check_number("stride", stride, 1, whole=True), bool(shuffle)
        windows = Windows(series, self.columns, self.options.context, self.options.horizon, stride)
        source = windows.source(batch_size, self.distribute_strategy.num_replicas_in_sync)
        return self.as_dataset(
            source, windows, batch_size=batch_size, shuffle=shuffle, stride=stride
        )

    def _default_batch_size(self, shuffle: bool) -> int:
        sequences = _SHUFFLED_SEQUENCES if shuffle else _ORDERED_SEQUENCES
        return max(_LEAST_WINDOWS, sequences // self.network.sequences_per_window)

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`, with defaults that train well.

        Args:
            optimizer: By default Adam, with a rate that warms up and then falls over the run.
            loss: By default the squared error. Your own, such as `"mae"`, gets standardised
                float64 values `[batch, horizon * targets, 1]`, and gives a loss for each.
            **kwargs: `metrics`, which get the data's units in that shape, in float64;
                `jit_compile`, which is on unless it is False; `micro_batches`; and the rest of
                Keras's.
        """
        for name in kwargs.keys() & {"metrics", "weighted_metrics"}:
            kwargs[name] = keras.tree.map_structure(in_float64, kwargs[name])
        super().compile(optimizer, loss, **kwargs)

    def make_objective(self, loss: Any) -> ValueObjective:
        return ValueObjective(self.network, self.sampling_flags, loss)

    def make_optimizer(self, loss: Any) -> RunAdam:
        rate = _LEARNING_RATE * min(1, ForecastOptions.units / self.options.units)
        return RunAdam(learning_rate=rate, beta_2=0.98, global_clipnorm=1, matrix_decay=0.05)

    def check_batches(self, data: Any) -> None:
        # Keras would round arrays `(x, y)` to float32, which a large offset does not survive.
        if isinstance(data, dict | list | tuple) or hasattr(data, "__array__"):
            raise InputError(
                "`fit` and `evaluate` take batches: pass `model.make_dataset(series)`, or a "
                "tf.data.Dataset of your own."
            )

    def default_schedule(self, run: Run) -> Default | None:
        return _SHORT_FORECAST if self.options.decoder_steps <= _FEW_STEPS else None

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        """The forecast for a batch's `x`, or for a history alone.

        It runs free, but for a training call whose `inputs` hold the true future as `"truth"`.
        """
        if not training:
            return self.network.forecast(self.network.read_inputs(inputs))
        key = randomness.fold(self.sampling_flags.step_key(), 1) if self.options.dropout else None
        return self.network.unroll(self.network.read_inputs(inputs, self.sampling_flags), key)

    def forecast(self, history: Any, future_inputs: Any = None) -> Any:
        """The `horizon` steps after each history, running free.

        Args:
            history: A batch `[batch, time, columns]`, one series, or a list of series. The last
                `context` steps are read. NaN may stand for any of them, but not for all.
            future_inputs: If the model has any, their next `horizon` steps, in the same form:
                `[batch, horizon, future_inputs]` for a batch. Of a data frame with times, the
                rows that follow the history are picked.

        Returns:
            Float64 in the data's units: `[batch, horizon, targets]` for a batch or a list of
            arrays, and `[horizon, targets]` or `[horizon]` for one array. A data frame gives a
            data frame that is indexed by the coming times, and a list of them gives a list.
        """
        sizes = (self.options.context, self.options.horizon)
        asked = Histories(self.columns, *sizes, history, future_inputs)
        return asked.answer(self._run(len(asked.inputs["history"]), asked.rows))

    def _run(self, count: int, inputs_of: Callable[[np.ndarray], dict]) -> np.ndarray:
        """The forecasts for `count` rows, from the graph that an export has. It is traced once."""
        self.check_weights()
        shapes = self.network.input_shapes.items()
        specs = {name: tf.TensorSpec([None, *shape], tf.float64) for name, shape in shapes}
        function = self.inference.traced(
            "forecast", lambda x: tf.function(x.network.forecast, [specs], autograph=False)
        )
        size = self._default_batch_size(shuffle=False)
        forecasts = in_batches(
            lambda rows: function(self.network.read_inputs(inputs_of(np.array(rows)))).numpy(),
            [self.options.context] * count,
            lambda _: size,
        )
        return np.reshape(forecasts, (count, self.options.horizon, len(self.columns.targets)))

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Free-running forecasts, in the data's units.

        Args:
            x: A history as for `forecast`, a batch's `x`, or a dataset. That of `make_dataset`
                gives a row for each window, in the order of time even if it is shuffled.
            *args: Keras's, for a dataset of your own.
            **kwargs: Likewise, or `future_inputs` beside a history.

        Returns:
            `[windows, horizon, targets]` for a dataset, and otherwise what `forecast` does.
        """
        if isinstance(x, dict):
            return self.forecast(x.get("history"), x.get("future_inputs"))
        if not isinstance(x, tf.data.Dataset):
            return self.forecast(x, kwargs.get("future_inputs"))
        made = metadata.metadata_of(x)
        if not (made and made.is_whole):
            return super().predict(x, *args, **kwargs)
        return self._run(made.size, lambda rows: made.data.cut(rows)[0])

    def diagnosis(self, data: Any, max_count: int) -> dict[str, Any]:
        return diagnose_forecasts(self.inference.model().network, data, max_count)

    def against_truth(self, series: Any, start: int | None, targets: Any) -> dict[Any, tuple]:
        """For `plots.forecast`: each target's true context and future, and its forecast."""
        columns, context, horizon = self.columns, self.options.context, self.options.horizon
        found, *others = long_enough(series, columns, context, horizon)
        if others:
            raise InputError("`series` must be one series. Pick one from the list.")
        last = len(found.values) - horizon
        start = check_number("start", last if start is None else start, context, last, whole=True)
        window = found.values[start - context : start + horizon]
        known = window[context:, columns.places(columns.future_inputs)]
        predicted = self.forecast(window[:context], known if columns.future_inputs else None)
        return {
            name: (window[:, columns.names.index(name)], predicted[:, columns.targets.index(name)])
            for name in chosen("targets", targets, list(columns.targets))
            or columns.targets[:_MOST_PANELS]
        }

    def make_signatures(self) -> ForecastSignatures:
        """What the model exports. Nothing is traced yet."""
        return ForecastSignatures(self.inference.model().network)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if stored := self.run and self.run.stored_identity.get("columns"):
            # Format 1 wrote the interval otherwise, and the data's checksum covers what it does.
            identity["columns"]["interval"] = stored["interval"]
        return identity

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Keras's `load_weights`. It refuses those of a model whose columns are in other places."""
        stored = None
        if zipfile.is_zipfile(filepath):
            with zipfile.ZipFile(filepath) as archive:
                stored = json.loads(archive.read("config.json"))["config"].get("columns")
        elif h5py.is_hdf5(filepath):
            with h5py.File(filepath) as file:
                if "vars/columns" in file:
                    stored = json.loads(file["vars/columns"][()].tobytes())
        if stored:
            self.columns.check_same_places(Columns.from_config(stored), str(filepath))
        super().load_weights(filepath, *args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        roles = dataclasses.replace(self.columns, interval=None).get_config()
        store["columns"] = np.frombuffer(json.dumps(roles).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in store.keys() - {"columns"}})

    def set_weights(self, weights: Any) -> None:
        """Keras's `set_weights`. Those of format 1, which a checkpoint may hold, lack one."""
        weights = list(weights)
        if len(weights) == len(self.weights) - 1:
            added = self.network.scaling.weights[-1]
            weights.insert([x is added for x in self.weights].index(True), np.zeros(added.shape))
        super().set_weights(weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "columns": self.columns.get_config()}

    @classmethod
    def from_parts(cls, config: dict[str, Any], version: int) -> Self:
        return cls(Columns.from_config(config.pop("columns")), **config)
