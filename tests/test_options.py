"""Records of options refuse a mistake in plain words."""

import numpy as np
import pytest

from ss_keras import InputError
from ss_keras.options import Count, checked_options


def test_options_are_checked_alike_every_time():
    @checked_options
    class Options:
        units: Count = 1

    for _ in range(2):
        assert type(Options(units=np.int64(3)).units) is int
        with pytest.raises(InputError, match="Did you mean 'units'"):
            Options(unit=3)
        with pytest.raises(InputError, match="`units` must be greater than or equal to 1"):
            Options(units=0)
