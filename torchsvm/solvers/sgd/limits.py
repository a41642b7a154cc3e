"""Limits on the training values of a model whose features grow with them.

One row with a huge cell would otherwise set the whitening and the step size for all the others.
Cut to these limits, it still lies far on its side of the boundary.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.linalg import host_rows, tensor_like

ROWS = 512  # of the sample; every column of them is sorted
REACH = 100  # usual deviations; a row that far pulls on a batch about as hard as all the others
LEAST_VALUES = 16  # off its median, before a column's usual deviation is known
UNKNOWN_REACH = 1000  # times the widest known, where a column's own size is unknown


def value_limits(sample: Any, like: Tensor) -> Tensor:
    """The lowest and the highest value: for each column, or for all values of sparse rows."""
    if not isinstance(sample, np.ndarray):
        largest = np.quantile(np.abs(sample.data), 0.999) if sample.nnz else np.inf
        return like.new_tensor([-1, 1]) * float(REACH * largest)
    rows = sample[:ROWS]
    median = np.median(rows, 0)
    deviations = np.sort(np.abs(rows - median), 0)
    counts = np.count_nonzero(deviations, 0)
    usual = deviations[len(rows) - 1 - counts // 4, np.arange(rows.shape[1])]
    known = usual[counts >= LEAST_VALUES]
    other = UNKNOWN_REACH * known.max() if len(known) else np.inf
    reach = REACH * np.where(counts >= LEAST_VALUES, usual, other)
    return tensor_like(np.stack([median - reach, median + reach]), like)


def without_outliers(sample: Any, limits: Tensor) -> Any:
    """The rows that lie inside the limits; or, if that would leave few, all of them cut to size."""
    cut = within(sample, limits)
    is_inside = ~was_cut(sample, cut)
    cut = host_rows(cut)
    return cut[is_inside] if 0.5 < is_inside.mean() < 1 else cut


def was_cut(x: Any, cut: Any) -> np.ndarray:
    """For each row, whether `within` changed it."""
    if isinstance(cut, Tensor):
        return (cut != tensor_like(x, cut)).any(1).numpy(force=True)
    return np.diff((cut != x).indptr) > 0


def within(x: Any, limits: Tensor) -> Any:
    """The rows, cut to the limits."""
    if not hasattr(x, "indptr"):
        # Limits for all values were taken from sparse rows, and suit dense ones too.
        return torch.clamp(tensor_like(x, limits), *limits)
    low, high = float(limits.min()), float(limits.max())
    if x.nnz and not low <= x.data.min() <= x.data.max() <= high:
        x = x.copy()
        x.data.clip(low, high, out=x.data)
    return x
