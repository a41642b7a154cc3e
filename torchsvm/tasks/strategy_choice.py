"""Which multiclass strategy the default takes."""

import math

from torchsvm.functional.strategies import Strategy
from torchsvm.settings import Settings

# Pairs grow with the square of the classes, but cost less where they share support vectors.
MAX_PAIRED_CLASSES, MAX_PAIRED_KERNEL_CLASSES = 32, 128
MAX_PAIRED_WEIGHTS = 1 << 20  # every step touches them all


def choose_strategy(
    settings: Settings, classes: int, weights: int | None, shares_rows: bool
) -> Strategy:
    """See `Task.planned`."""
    if classes == 2:
        return "ovo"
    if settings.strategy != "auto":
        return settings.strategy
    limit = MAX_PAIRED_KERNEL_CLASSES if shares_rows else MAX_PAIRED_CLASSES
    pairs_fit = (weights or 0) * math.comb(classes, 2) <= MAX_PAIRED_WEIGHTS
    return "ovo" if classes <= limit and pairs_fit else "ova"
