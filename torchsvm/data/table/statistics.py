"""Column statistics over a store's training rows, gathered in flat memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torchsvm.data.dataset import CACHED_VALUES
from torchsvm.data.spelling import Value
from torchsvm.data.store.files import Store

_SIDE_BY_SIDE = 32  # rows that `_reduce` joins, so that even one column fills the CPU's vectors


def _blocks(store: Store, rows: np.ndarray | None) -> Iterator[Any]:
    total = len(store if rows is None else rows)
    cached_rows = CACHED_VALUES * len(store) // max(store.entries, 1)
    step = _SIDE_BY_SIDE * max(cached_rows // _SIDE_BY_SIDE, 1)
    for start in range(0, total, step):
        stop = min(start + step, total)
        yield store.take(np.arange(start, stop) if rows is None else rows[start:stop])


def _reduce(function: np.ufunc, x: np.ndarray) -> np.ndarray:
    """Down each column. Narrow rows are first laid side by side, which NumPy does far faster."""
    if len(x) % _SIDE_BY_SIDE == 0:
        x = function.reduce(x.reshape(-1, _SIDE_BY_SIDE * x.shape[1])).reshape(_SIDE_BY_SIDE, -1)
    return function.reduce(x)


def used_columns(store: Store, rows: np.ndarray | None) -> np.ndarray:
    """Those of a sparse store in which these rows have entries."""
    is_used = np.zeros(store.width, bool)
    for x in _blocks(store, rows):
        is_used[x.indices] = True
    return np.flatnonzero(is_used)


def largest_magnitudes(
    store: Store, rows: np.ndarray | None, encode: Callable[[Any], Any], width: int
) -> np.ndarray:
    """Of each of the `width` features that `encode` makes of a sparse store."""
    peaks = np.zeros(width, np.float32)
    for x in map(encode, _blocks(store, rows)):
        np.maximum.at(peaks, x.indices, np.abs(x.data))
    return peaks


class ColumnSummary(NamedTuple):
    rows: int
    missing: int
    mean: float
    words: list[Value]  # of a coded column, in the order of their codes
    word_counts: list[int]


class ColumnStatistics:
    """Of each column of a dense store. `words` has those of each coded column.

    `low`, `high` and `mean` are measured from `origin`, as the store's values are. `variance` is
    that of the column once its missing values are filled with the mean.
    """

    def __init__(
        self, store: Store, rows: np.ndarray | None, words: dict[int, list[Value]]
    ) -> None:
        self.origin = np.array(store.notes["origin"] or np.zeros(store.width))
        self.low, self.high = np.full((2, store.width), np.nan)
        self._rows = len(store if rows is None else rows)
        self._missing = np.zeros(store.width, np.int64)
        self._words = words
        self._counts = {slot: np.zeros(len(words[slot]), np.int64) for slot in words}
        total, squares = np.zeros((2, store.width))
        for x in _blocks(store, rows):
            self.low = np.fmin(self.low, _reduce(np.fmin, x))
            self.high = np.fmax(self.high, _reduce(np.fmax, x))
            for slot, counts in self._counts.items():
                counts += np.bincount(x[x[:, slot] >= 0, slot].astype(int), minlength=len(counts))
            if (is_missing := np.isnan(x)).any():
                self._missing += is_missing.sum(axis=0)
                x[is_missing] = 0
            x = x.astype(np.float64)
            total += _reduce(np.add, x)
            squares += _reduce(np.add, np.square(x, out=x))
        self.mean = total / np.maximum(self._rows - self._missing, 1)
        spread = np.maximum(squares - total * self.mean, 0) / self._rows
        self.variance = np.where(self.low < self.high, spread, 0.0)

    def summary(self, slot: int) -> ColumnSummary:
        mean = float(self.mean[slot] + self.origin[slot])
        counts = self._counts[slot].tolist() if slot in self._counts else []
        words = self._words.get(slot, [])
        return ColumnSummary(self._rows, int(self._missing[slot]), mean, words, counts)
