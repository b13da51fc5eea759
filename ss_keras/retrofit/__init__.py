"""Scheduled sampling for a model that the user already has: `TwoPass`."""
