"""Python values for NumPy's and TensorFlow's scalars. It imports no TensorFlow."""

from typing import Any

import numpy as np


def plain(*arguments: Any) -> list[Any]:
    """The arguments, with a Python value for each scalar of NumPy or TensorFlow.

    Such a scalar would bring its own dtype into a graph, and cannot be written as JSON.
    """
    return [np.asarray(x).item() if _is_scalar(x) else x for x in arguments]


def _is_scalar(x: Any) -> bool:
    is_eager_tensor = hasattr(x, "numpy") and not hasattr(x, "assign")
    return (isinstance(x, np.generic | np.ndarray) or is_eager_tensor) and x.shape == ()
