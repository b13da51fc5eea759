"""Seasons: finding one, repeating one, and the cycles of the calendar."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

CYCLE_SECONDS = {"day": 86_400, "week": 7 * 86_400, "year": 365.2425 * 86_400}
_HARMONICS = np.arange(1, 7)
_LEAST_DIP, _NEARLY = 0.04, 0.9


def find_season(windows: np.ndarray, longest: int, num_values: int) -> int:
    """The lag at which `[rows, time]` most resemble themselves again, or 1 if there is none."""
    lags = np.arange(1, min(longest + 2, windows.shape[1]))
    rows = np.ma.masked_invalid(windows)
    change = np.ma.stack([abs(rows[:, n:] - rows[:, :-n]).mean(1) for n in lags])
    change = (change / change.mean(0)).mean(1).filled(1)  # Each row counts alike.
    dip = 1 - change / np.maximum.accumulate(change).clip(1e-9)
    dip -= np.sqrt(lags.clip(12) / num_values)  # What chance may give.
    dip = np.where(change <= np.append(change[1:], np.inf), dip, 0)[:longest]
    return int(np.argmax(dip >= _NEARLY * dip.max())) + 1 if dip.max() > _LEAST_DIP else 1


def last_season(context: int, season: int, length: int) -> np.ndarray:
    """For each of the next `length` steps, the last step of a context at the same phase."""
    return context - season + np.arange(length) % season


def without_gaps(context: tf.Tensor, season: int) -> tf.Tensor:
    """Scaled `[batch, time, targets]`, with the mean of its phase in each gap, or else 0."""
    phases = np.arange(context.shape[1]) % season
    is_known, of_phase = tf.math.is_finite(context), np.eye(season)[phases]
    known = tf.where(is_known, context, tf.zeros_like(context))
    sums, counts = (
        tf.einsum("btc,tp->bpc", x, of_phase) for x in (known, tf.cast(is_known, tf.float64))
    )
    return tf.where(
        is_known, context, tf.gather(tf.math.divide_no_nan(sums, counts), phases, axis=1)
    )


def calendar_features(seconds: tf.Tensor, cycles: Sequence[str]) -> tf.Tensor:
    """Sines and cosines of each cycle, on a new last axis. A time that is NaN gets zeros."""
    rates = np.outer([2 * np.pi / CYCLE_SECONDS[name] for name in cycles], _HARMONICS).ravel()
    angles = seconds[..., None] * rates
    features = tf.concat([tf.sin(angles), tf.cos(angles)], -1)
    return tf.where(tf.math.is_finite(features), features, tf.zeros_like(features))


def num_calendar_features(cycles: Sequence[str]) -> int:
    return 2 * len(_HARMONICS) * len(cycles)
