"""The error that stands for a user's mistake."""


class InputError(ValueError):
    """A file, a setting or a stored model cannot be used. The message says why, and what to do."""
