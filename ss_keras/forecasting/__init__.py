"""Forecasts of real values: `Forecaster`, its series and its signatures."""
