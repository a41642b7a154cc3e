"""Numbers by which rows are known again, without keeping them."""

from typing import Any

import numpy as np

from torchsvm.data.dataset import Dataset

REMEMBERED_ROWS = 1 << 14  # a model of more rows hardly scores them better than new ones
HASHED_VALUES = 1 << 20  # a few milliseconds' work, which every fit pays


def row_hashes(x: Any) -> np.ndarray:
    """An int64 for each dense or sparse row. Sums of integers are exact in any order."""
    if isinstance(x, np.ndarray):
        return (_bits(x) * _factors(np.arange(x.shape[1]))).sum(1)
    is_narrow = x.shape[1] < x.nnz
    factors = _factors(np.arange(x.shape[1])).take(x.indices) if is_narrow else _factors(x.indices)
    sums = np.r_[0, np.multiply(factors, _bits(x.data), out=factors).cumsum(out=factors)]
    return np.diff(sums[x.indptr])


def last_row_hashes(data: Dataset) -> np.ndarray:
    count = min(len(data), REMEMBERED_ROWS, 4 * HASHED_VALUES * len(data) // max(data.nbytes, 1))
    return row_hashes(data.take(np.arange(len(data) - count, len(data))).x)


def _bits(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).view(np.int32).astype(np.int64)


def _factors(columns: np.ndarray) -> np.ndarray:
    """Odd, and far apart: each column's number is scrambled by Knuth's multiplier, and squared."""
    return np.square((columns.astype(np.int64) + 1) * 2654435761 + 12345) | 1
