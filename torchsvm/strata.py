"""Strata are the sets of rows that samples and folds keep in proportion, and may be weighted.

Encoded targets are either a vector of class indices, which are their own strata, or a matrix, whose
rows all fall into one.
"""

from typing import Any

import numpy as np


def strata_of(y: Any) -> Any:
    """For an array or a tensor of encoded targets."""
    if y.ndim == 1:
        return y
    return np.zeros(len(y), np.int64) if isinstance(y, np.ndarray) else y.new_zeros(len(y)).long()
