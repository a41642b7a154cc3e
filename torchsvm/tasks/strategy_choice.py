"""Which multiclass strategy the default takes: pairs, unless they cost too much."""

import math

from torchsvm.functional.strategies import Strategy
from torchsvm.settings import Settings

PAIR_BYTES = 192  # a pair's bias, calibration and entries in the tables that voting reads
# With this many weights, as on text, a class can be cut off from all the others about as well as
# from each. So it can with any number of a kernel's features. A network's features are fewer.
WIDE = 4096
MAX_PAIRED_WEIGHTS = 1 << 20  # of a wide model; every step touches them all
MAX_SUMMED_WEIGHTS = 1 << 24  # the same, if only predicting touches them


def stepping_values(weights: int) -> int:
    """What a fixed-size solver holds for an output: copies of its weights, and a batch's scores."""
    return 6 * weights + 1024


def choose_strategy(
    settings: Settings, classes: int, weights: int | None, shares_rows: bool
) -> Strategy:
    """See `Task.planned`."""
    if settings.nu is not None and settings.strategy not in ("auto", "ovo"):
        raise ValueError(f"nu needs the strategy ovo, not {settings.strategy}")
    if classes == 2 or settings.nu is not None:
        return "ovo"
    if settings.strategy != "auto":
        return settings.strategy
    if settings.penalty == "l1":
        return "ova"
    pairs, weights = math.comb(classes, 2), weights or 0
    most_weights = MAX_SUMMED_WEIGHTS if shares_rows else MAX_PAIRED_WEIGHTS
    is_wide = weights > WIDE or not (shares_rows or settings.kernel == "linear")
    if is_wide and pairs * weights > most_weights:
        return "ova"
    values = 2 * weights if shares_rows else stepping_values(weights)  # summing takes two copies
    is_held = pairs * (PAIR_BYTES + 4 * values) <= settings.memory_mb * 2**20 / 2  # rows need room
    return "ovo" if is_held or pairs <= classes else "ova"
