"""The error that reports a mistake in the user's data."""


class DataError(ValueError):
    """The input cannot be read as given. The message names the place and the cause."""
