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


def statistics(series: Sequence[np.ndarray], columns: Columns) -> np.ndarray:
    """The mean, deviation, least and greatest of each column's usual values, `[4, columns]`."""
    found = np.zeros((4, len(columns.names)))
    for place in columns.places(columns.targets + columns.past_inputs + columns.future_inputs):
        values = np.concatenate([_usual(part[:, place]) for part in series])
        if not len(values):
            raise InputError(f"The column {columns.names[place]!r} has no values. Leave it out.")
        found[:, place] = *moments([values])[:, 0], values.min(), values.max()
    return found


def _usual(column: np.ndarray) -> np.ndarray:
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
