"""Rows that recur with the same target are solved as one row of their summed weight.

The problem stays the same. Left apart, copies make it so degenerate that steps may never settle it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.data.hashing import row_hashes

LEAST_ROWS = 256  # fewer share a batch, which settles copies too
SAMPLE_ROWS, SAMPLE_BYTES = 2048, 1 << 19  # they show rows that recur often, in a millisecond
LEAST_SHARE = 0.05  # of that sample


def most_copies(data: Dataset) -> int:
    """About how often the commonest row occurs; or 0, if copies are too few to matter."""
    if len(data) < LEAST_ROWS:
        return 0
    count = np.clip(SAMPLE_BYTES * len(data) // (data.nbytes + 1), LEAST_ROWS, SAMPLE_ROWS)
    rows = np.random.default_rng(0).choice(len(data), min(count, len(data)), replace=False)
    x, y, _ = data.take(np.sort(rows))
    counts = np.bincount(_first_copies(x, y))
    are_many = np.count_nonzero(counts) <= (1 - LEAST_SHARE) * len(y)
    return int(counts.max()) * len(data) // len(y) if are_many else 0


class Copies:
    """Each row's `first` copy stands for it.

    Attributes:
        weight: The summed weight for a first copy, and 0 for the others.
        share: Each row's part of its first copy's.
    """

    def __init__(self, x: Any, y: np.ndarray, weight: Tensor) -> None:
        first = _first_copies(x, y)
        self.first = torch.from_numpy(first).to(weight.device)
        sums = np.bincount(first, weight.numpy(force=True), len(first))
        self.weight = torch.from_numpy(sums).to(weight)
        self.share = (weight / self.weight[self.first]).nan_to_num_(0)[:, None]

    def spread(self, coef: Tensor) -> Tensor:
        return coef[self.first] * self.share

    def unseen(self, unseen: Tensor, seen: Tensor) -> Tensor:
        """Leaving one row out leaves its copies in."""
        unseen, seen = unseen[self.first], seen[self.first]
        unseen = unseen.where(~unseen.isnan() | (self.share > 1 / 2), seen)
        return seen.lerp(unseen, self.share)


def _first_copies(x: Any, y: np.ndarray) -> np.ndarray:
    y = y.reshape(len(y), -1)
    keys = row_hashes(x) * 1_000_003 + row_hashes(y)
    _, firsts, key_of = np.unique(keys, return_index=True, return_inverse=True)
    first = firsts[key_of]
    is_same = ((x != x[first]).sum(1) == 0) & (y == y[first]).all(1)  # hashes may collide
    return np.where(is_same, first, np.arange(len(y)))
