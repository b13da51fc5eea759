"""Takes series from their own units to the network's, and forecasts back.

All of it is in float64, in which 1,000,000,000.1 and 1,000,000,000.2 still differ.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ss_keras.ops.weights import read

# Limits that keep every sum and product finite, whatever a request holds.
_LARGEST_VALUE, _LARGEST_TO_SQUARE, _LARGEST_INPUT = 1e300, 1e100, 1e4
# A context's bulk is all but this share at each end. An outlier lies `_FENCE` widths beyond it,
# or more in a context under `_SHORT` steps, whose bulk is narrow by chance.
_TAIL, _FENCE, _SHORT = 0.05, 3.0, 24
_NEW_LEVEL = 3  # A context that ends in so many outliers has changed its level.
_JUMP = 20  # Spreads from its context, beyond which a horizon needs a unit of another size.
_LOSS_UNIT_RATIO = 3  # The unit of a window's loss is within this factor of the window's.
_LARGEST_ERROR = 10  # In units of the loss. A larger error counts for less, the larger it is.
_LARGEST_FED = 30  # In a window's units. A true value beyond it is not fed.


class WindowScale(NamedTuple):
    """How each window's targets are scaled. All are float64, and most `[batch, 1, targets]`."""

    context: tf.Tensor  # `[batch, context, targets]`, with gaps in place of its outliers
    center: tf.Tensor  # in the data's units
    unit: tf.Tensor  # likewise
    level: tf.Tensor  # the context's mean and its spread, which the scaled values no longer show
    spread: tf.Tensor
    anchor: tf.Tensor  # the training mean, scaled; NaN where the window is far from all of training
    floor: tf.Tensor  # 0 for a target that has never been negative, and otherwise minus infinity

    def scale(self, values: tf.Tensor) -> tf.Tensor:
        """NaN stays NaN, and marks a gap."""
        scaled = _bounded(tf.math.divide_no_nan(values - self.center, self.unit), _LARGEST_INPUT)
        return _gap_unless(tf.math.is_finite(values), scaled)

    def unscale(self, scaled: tf.Tensor) -> tf.Tensor:
        return self.center + self.unit * tf.cast(scaled, tf.float64)


class _Seen(NamedTuple):
    """What the training windows showed of each column. Each field is `[columns]`."""

    is_nonnegative: Any
    lowest: Any  # of an input's values or a target's levels, standardised
    highest: Any
    least_spread: Any  # of a context, in deviations
    most_spread: Any
    fence: Any  # how far from its bulk a typical context reaches, where it has spikes as a rule
    calm_level: Any  # the median mean of the calm contexts that a jump often follows
    calm_range: Any  # how far from it their means lie
    calm_spread: Any  # the most that they have
    calm_unit: Any  # their unit, since their spread could not express the jump


class Scaling(keras.layers.Layer):
    """Scales a window's targets by its own context, and its inputs by the training series."""

    def __init__(self, num_columns: int, is_format_1: bool, **kwargs: Any) -> None:
        super().__init__(dtype="float64", **kwargs)
        self.mean = self.add_weight((num_columns,), "zeros", trainable=False, name="mean")
        self.deviation = self.add_weight((num_columns,), "ones", trainable=False, name="deviation")
        if is_format_1:
            self.least_deviation = self.add_weight(
                (num_columns,), "ones", trainable=False, name="least_deviation"
            )
        else:
            shape = (len(_Seen._fields), num_columns)
            self._seen = self.add_weight(shape, "zeros", trainable=False, name="seen")
        self._is_format_1, self.built = is_format_1, True

    def adapt(
        self, statistics: np.ndarray, x: np.ndarray, y: np.ndarray, targets: list[int], size: int
    ) -> None:
        """Takes its weights from the training series.

        Args:
            statistics: What `moments.statistics` gives.
            x: The targets' contexts in a sample of the windows.
            y: Their horizons.
            targets: Where the targets stand among the columns.
            size: How many windows there are in all.
        """
        mean, deviation, *extremes, is_nonnegative = statistics
        seen = _Seen(*np.zeros(self._seen.shape))
        seen.is_nonnegative[:] = is_nonnegative
        seen.lowest[:], seen.highest[:] = _ratio(extremes - mean, deviation)
        seen.fence[targets] = 2 * _quantile(np.max(_reach(tf.constant(x)), 1), 0.5)
        level, spread = map(np.array, mean_and_spread(_without_outliers(x, seen.fence[targets])))
        distance = abs(y - level)
        moved = np.where(spread > 0, _quantile(distance, 0.5, 1)[:, None], 0)
        moved = np.where(spread == 0, _quantile(distance, 1, 1)[:, None], moved)
        is_jump = moved > _JUMP * spread
        # One change of level is in the horizon of `horizon` windows, and sets no rule.
        is_jump &= is_jump.mean(0) > max(0.01, (2 * y.shape[1] + _NEW_LEVEL) / size)
        calm = np.where(is_jump, level, np.nan)
        for field, values, share in (
            (seen.lowest, _ratio(level - mean[targets], deviation[targets]), 0),
            (seen.highest, _ratio(level - mean[targets], deviation[targets]), 1),
            (seen.least_spread, _ratio(spread, deviation[targets]), 0),
            (seen.most_spread, _ratio(spread, deviation[targets]), 1),
            (seen.calm_level, calm, 0.5),
            (seen.calm_range, 4 * abs(calm - _quantile(calm, 0.5)), 0.6),
            (seen.calm_spread, np.where(is_jump, 2 * spread, np.nan), 0.9),
            (seen.calm_unit, np.where(is_jump, moved / 4, np.nan), 0.5),
        ):
            field[targets] = _quantile(values[:, 0], share)
        self.set_weights([mean, deviation, np.stack(seen)])

    def _read(self, places: list[int]) -> tuple[tf.Tensor, tf.Tensor, Any]:
        """The last is what training has seen, which for format 1 is only the least deviation."""
        mean, deviation, seen = (tf.gather(read(x.value), places, axis=-1) for x in self.weights)
        return mean, deviation, seen if self._is_format_1 else _Seen(*tf.unstack(seen))

    def standardize(self, values: tf.Tensor, places: list[int]) -> tf.Tensor:
        """`[batch, time, columns]` at these places. A constant column keeps its units."""
        mean, deviation, _ = self._read(places)
        return (values - mean) / _positive(deviation)

    def loss_unit(self, places: list[int], scale: WindowScale, moments: Any) -> tf.Tensor:
        """The unit of each window's training loss, in which no window drowns the others.

        `moments` is None, or those of each row's series as a batch has them, `[batch, 3, columns]`.
        """
        unit = self._read(places)[1]
        if moments is not None:
            size = moments[:, 1:2] if self._is_format_1 else moments[:, -1:]
            unit = tf.where(size > 0, size, unit)
        near = tf.maximum(
            tf.minimum(unit, scale.unit * _LOSS_UNIT_RATIO), scale.unit / _LOSS_UNIT_RATIO
        )
        return _positive(unit if self._is_format_1 else tf.where(near > 0, near, unit))

    def for_training(self, truth: tf.Tensor, forecast: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Both in units of the loss, with a truth that is far off brought near."""
        if self._is_format_1:
            return truth, forecast
        error = truth - forecast
        nearer = tf.stop_gradient(forecast + _LARGEST_ERROR**2 / error)
        return tf.where(abs(error) > _LARGEST_ERROR, nearer, truth), forecast

    def features(self, values: tf.Tensor, places: list[int]) -> tf.Tensor:
        """Inputs `[batch, time, columns]` as twice the columns: each value, and if it is missing.

        They are kept near the range that training has seen. A spike far beyond that range is read
        as the mean of its window.
        """
        mean, deviation, seen = self._read(places)
        is_known = tf.math.is_finite(values)
        scaled = tf.math.divide_no_nan(tf.where(is_known, values, mean) - mean, deviation)
        scaled = _bounded(scaled, _LARGEST_INPUT)
        if not self._is_format_1:
            width = seen.highest - seen.lowest
            is_far = tf.maximum(scaled - seen.highest, seen.lowest - scaled) > _FENCE * width
            most = tf.minimum(count_of(is_known) / 2, max(_NEW_LEVEL, _TAIL * values.shape[1]))
            is_spike = is_far & (count_of(is_far) < most)
            scaled = tf.where(is_spike, average(scaled, is_known & ~is_far), scaled)
            scaled = tf.clip_by_value(scaled, seen.lowest - width / 2, seen.highest + width / 2)
        return tf.concat([scaled, tf.cast(~is_known, tf.float64)], -1)

    def of_windows(self, context: tf.Tensor, places: list[int], window_scaling: str) -> WindowScale:
        """From the targets' context alone, `[batch, context, targets]`."""
        mean, deviation, seen = self._read(places)
        context = _gap_unless(tf.math.is_finite(context), _bounded(context, _LARGEST_VALUE))
        context = context if self._is_format_1 else _without_outliers(context, seen.fence)
        center, unit = mean_and_spread(context)
        is_empty, ones = tf.math.is_nan(center), tf.ones_like(center)
        center, unit = tf.where(is_empty, mean, center), tf.where(is_empty, 0 * ones, unit)

        def in_deviations(x: tf.Tensor) -> tf.Tensor:
            return _bounded(tf.math.divide_no_nan(x, deviation), _LARGEST_TO_SQUARE)

        level, spread = in_deviations(center - mean), in_deviations(unit)
        if self._is_format_1:
            spread = tf.sqrt(spread**2 + (0.1 * in_deviations(seen)) ** 2)
            unit, is_near, has_floor = deviation * spread, False, False
        else:
            is_calm = abs(center - seen.calm_level) <= seen.calm_range + unit
            unit = tf.where(
                is_calm & (unit <= seen.calm_spread), tf.maximum(unit, seen.calm_unit), unit
            )
            unit = tf.where(is_empty, deviation, unit)
            # The network has learned nothing of a level or a spread that training did not have.
            known_level = tf.clip_by_value(level, seen.lowest, seen.highest)
            level, is_near = (
                known_level,
                abs(level - known_level) <= (seen.highest - seen.lowest) / 2,
            )
            spread = tf.clip_by_value(spread, seen.least_spread, seen.most_spread)
            has_floor = (seen.is_nonnegative > 0) & (count_of(context < 0) == 0)
        center = mean * ones if window_scaling == "none" else center
        unit = unit if window_scaling == "standardize" else deviation * ones
        return WindowScale(
            context,
            center,
            unit,
            level=2 * tf.tanh(level / 2),
            spread=2 * tf.tanh(tf.math.log(spread) / 2),
            anchor=_gap_unless(
                is_near, _bounded(tf.math.divide_no_nan(mean - center, unit), _LARGEST_INPUT)
            ),
            floor=tf.where(has_floor, 0 * ones, -np.inf * ones),
        )

    def fed(self, truth: tf.Tensor) -> tf.Tensor:
        """The scaled true future, with gaps in place of its outliers."""
        return truth if self._is_format_1 else _gap_unless(abs(truth) < _LARGEST_FED, truth)


def _reach(context: tf.Tensor) -> tf.Tensor:
    """How far each value is from its context's bulk, in widths of the bulk. 0 if it has none."""
    is_known = tf.math.is_finite(context)
    count, depth = count_of(is_known), math.ceil(_TAIL * context.shape[1])
    depth = min(depth, context.shape[1] - 1)
    rank = tf.minimum(tf.math.ceil(_TAIL * count), tf.math.floor((count - 1) / 4))
    is_inner = tf.range(depth + 1, dtype=tf.float64)[:, None] <= rank

    def edge(x: tf.Tensor) -> tf.Tensor:
        x = tf.where(is_known, x, tf.constant(-_LARGEST_VALUE, tf.float64))
        top = tf.transpose(tf.math.top_k(tf.transpose(x, [0, 2, 1]), depth + 1).values, [0, 2, 1])
        return tf.reduce_min(tf.where(is_inner, top, top[:, :1]), 1, keepdims=True)

    low, high = -edge(-context), edge(context)
    beyond = tf.math.divide_no_nan(tf.maximum(context - high, low - context), high - low)
    return tf.where(is_known, beyond * tf.minimum(count / _SHORT, 1), tf.zeros_like(beyond))


def _without_outliers(context: Any, fence: Any) -> tf.Tensor:
    is_outlier = _reach(context) > tf.maximum(fence, _FENCE)
    has_moved = tf.reduce_all(is_outlier[:, -_NEW_LEVEL:], 1, keepdims=True)
    return _gap_unless(has_moved | ~is_outlier, context)


def mean_and_spread(context: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The mean and the deviation over time, or NaN. A constant has exactly itself and 0."""
    is_known = tf.math.is_finite(context)
    known = tf.where(is_known, context, tf.constant(-_LARGEST_VALUE, tf.float64))
    greatest = tf.reduce_max(known, 1, keepdims=True)
    mean = greatest + average(context - greatest, is_known)
    # Brought near 1 first: the square of a very large or small number is out of range.
    size = average(abs(context - mean), is_known)
    spread = size * tf.sqrt(average(tf.math.divide_no_nan(context - mean, size) ** 2, is_known))
    return _gap_unless(count_of(is_known) > 0, mean), _gap_unless(count_of(is_known) > 0, spread)


def count_of(is_counted: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(is_counted, tf.float64), 1, keepdims=True)


def average(x: tf.Tensor, is_counted: tf.Tensor) -> tf.Tensor:
    shares = tf.math.divide_no_nan(tf.where(is_counted, x, tf.zeros_like(x)), count_of(is_counted))
    return tf.reduce_sum(shares, 1, keepdims=True)


def _quantile(x: np.ndarray, share: float, axis: int = 0) -> np.ndarray:
    """Of the values that are not NaN, or 0 if there are none."""
    last = np.maximum(np.sum(~np.isnan(x), axis, keepdims=True) - 1, 0)
    found = np.take_along_axis(np.sort(x, axis), np.rint(share * last).astype(int), axis)
    return np.nan_to_num(found.squeeze(axis))


def _ratio(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / np.where(y > 0, y, np.inf)


def _positive(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 0, x, tf.ones_like(x))


def _gap_unless(is_kept: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(is_kept, x, tf.constant(float("nan"), tf.float64))


def _bounded(x: tf.Tensor, limit: float) -> tf.Tensor:
    largest = tf.constant(limit, tf.float64)
    return tf.clip_by_value(x, -largest, largest)
