"""The names that the package takes from this folder.

They are not in `__init__.py`, since verifying an export imports `manifest.py` without the model.
"""

from ss_keras.forecasting.evaluation import backtest
from ss_keras.forecasting.forecaster import Forecaster

__all__ = ["Forecaster", "backtest"]
