"""The mean, the deviation and the range of the columns of training series."""

from collections.abc import Iterable, Sequence

import numpy as np

from ss_keras.errors import InputError
from ss_keras.forecasting.series import Columns

# A smaller spread, as a share of a column's size, is only the rounding of a constant.
_ROUNDING = 1e-15
_BLOCK = 16  # steps
_FAR = 20  # from a series' median, in its usual movements


def moments(columns: Iterable[np.ndarray]) -> np.ndarray:
    """The mean and the standard deviation of each column, `[2, columns]`; NaN if one is empty."""
    found = []
    for column in columns:
        if not len(values := column[~np.isnan(column)]):
            found.append((np.nan, np.nan))
            continue
        # Brought near 1 first: the square of a very large or small number is out of range.
        size = max(values.max(), -values.min()) or 1.0
        values /= size
        deviation = values.std()
        found.append((values.mean() * size, deviation * size * (deviation > _ROUNDING)))
    return np.transpose(found)


def mean_change(column: np.ndarray, lag: int) -> float:
    """The mean absolute change over `lag` steps, which is the unit of MASE. 0 if none is known."""
    changes = column[lag:] - column[:-lag]
    np.abs(changes, out=changes)
    return changes.mean(where=is_known) if (is_known := ~np.isnan(changes)).any() else 0.0


def statistics(series: Sequence[np.ndarray], columns: Columns) -> np.ndarray:
    """The mean, deviation, least and greatest of each column without its outliers: `[5, columns]`.

    The last row is 1 for a column that has no negative value.
    """
    found = np.zeros((5, len(columns.names)))
    for place in columns.places(columns.targets + columns.past_inputs + columns.future_inputs):
        values = np.concatenate([_typical(part[:, place]) for part in series])
        if not len(values):
            raise InputError(f"The column {columns.names[place]!r} has no values. Leave it out.")
        is_nonnegative = not any((part[:, place] < 0).any() for part in series)
        found[:, place] = *moments([values])[:, 0], values.min(), values.max(), is_nonnegative
    return found


def _typical(column: np.ndarray) -> np.ndarray:
    """Without gaps, outliers, or a stretch at a level that the series has left far behind.

    Spikes that come in over 5% of the blocks are the series' nature, and stay.
    """
    values = column[~np.isnan(column)]
    ranges = np.ptp(values[: len(values) // _BLOCK * _BLOCK].reshape(-1, _BLOCK), axis=1)
    if not ranges.any():
        return values
    distance = values - np.median(values)
    np.abs(distance, out=distance)
    movement = max(np.median(distance), np.quantile(ranges[ranges > 0], 0.95, method="lower") / 3)
    return values[distance <= _FAR * movement]
