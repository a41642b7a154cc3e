"""The error that reports a mistake in the user's data."""

from collections.abc import Sequence


class DataError(ValueError):
    """The input cannot be read as given. The message names the place and the cause."""


def listing(values: Sequence[object], most: int = 30) -> str:
    """The values for a message, cut short if they are many."""
    shown = ", ".join(map(repr, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
