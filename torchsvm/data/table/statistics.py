"""Column statistics over a store's training rows, gathered in flat memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torchsvm.data.dataset import CACHED_VALUES
from torchsvm.data.spelling import Value
from torchsvm.data.store.files import Store
from torchsvm.data.table.extremes import WIDEST_GAP, Extremes, confirm, likely_gaps

_SIDE_BY_SIDE = 32  # rows that `_reduce` joins, so that even one column fills the CPU's vectors
# The sample that suggests extreme cells: enough rows to show a tail, and quick to sort.
_SAMPLE_ROWS, _SAMPLE_VALUES = 4096, 1 << 18


def row_blocks(store: Store, rows: np.ndarray | None) -> Iterator[Any]:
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
    for x in row_blocks(store, rows):
        is_used[x.indices] = True
    return np.flatnonzero(is_used)


def largest_magnitudes(
    store: Store, rows: np.ndarray | None, encode: Callable[[Any], Any], width: int
) -> np.ndarray:
    """Of each of the `width` features that `encode` makes of a sparse store."""
    peaks = np.zeros(width, np.float32)
    for x in map(encode, row_blocks(store, rows)):
        np.maximum.at(peaks, x.indices, np.abs(x.data))
    return peaks


def sparse_extremes(
    store: Store, rows: np.ndarray | None, encode: Callable[[Any], Any], peaks: np.ndarray
) -> dict[int, Extremes]:
    """Among the entries of each feature, whose largest magnitudes are `peaks`."""
    cells = ((x.indices, x.data) for x in map(encode, row_blocks(store, rows)))
    return confirm(cells, np.zeros(len(peaks)), peaks / WIDEST_GAP, WIDEST_GAP)


def sparse_variance(
    store: Store, rows: np.ndarray | None, encode: Callable[[Any], Any], limits: np.ndarray
) -> float:
    """Of all the features' entries, where those of a magnitude past `limits` count as zeros."""
    sums = np.zeros(3)
    for x in map(encode, row_blocks(store, rows)):
        usual = x.data[np.abs(x.data) <= limits[x.indices]].astype(np.float64)
        sums += x.shape[0] * len(limits), usual.sum(), np.square(usual).sum()
    return float(sums[2] / sums[0] - (sums[1] / sums[0]) ** 2)


class ColumnSummary(NamedTuple):
    rows: int
    missing: int
    mean: float
    words: list[Value]  # of a coded column, in the order of their codes
    word_counts: list[int]


class ColumnStatistics:
    """Of each column of a dense store. `words` has those of each coded column.

    `low`, `high` and `mean` are measured from `origin`, as the store's values are. `variance` is
    that of the column once its missing values are filled with the mean. All four leave out
    the cells that `extremes` has.
    """

    def __init__(
        self, store: Store, rows: np.ndarray | None, words: dict[int, list[Value]]
    ) -> None:
        self.origin = np.array(store.notes["origin"] or np.zeros(store.width))
        self._rows = len(store if rows is None else rows)
        self._words = words
        self.extremes: dict[int, Extremes] = {}
        self._gather(row_blocks(store, rows), store.width)
        self.extremes, centre, fence = self._find_extremes(store, rows)
        if self.extremes:
            usual = (np.where(abs(x - centre) > fence, np.nan, x) for x in row_blocks(store, rows))
            self._gather(usual, store.width)

    def _find_extremes(
        self, store: Store, rows: np.ndarray | None
    ) -> tuple[dict[int, Extremes], np.ndarray, np.ndarray]:
        """Also each column's centre, and the distance from it past which a cell is extreme."""
        size = min(self._rows, _SAMPLE_ROWS, max(_SAMPLE_VALUES // store.width, _SIDE_BY_SIDE))
        picked = np.sort(np.random.default_rng(0).choice(self._rows, size, replace=False))
        sample = np.sort(store.take(picked if rows is None else rows[picked]), axis=0)
        centre = sample[(~np.isnan(sample)).sum(axis=0) // 2, np.arange(store.width)].astype(float)
        farthest = np.fmax(self.high - centre, centre - self.low)
        reach, gap = likely_gaps(np.abs(sample - centre), farthest)
        reach[list(self._words)] = np.nan
        fence, found = reach * gap, {}
        if len(slots := np.flatnonzero(reach > 0)):
            cells = ((np.tile(slots, len(x)), x[:, slots].ravel()) for x in row_blocks(store, rows))
            found = confirm(cells, centre, fence, gap)
        return found, centre, np.where(np.isin(range(store.width), list(found)), fence, np.inf)

    def _gather(self, blocks: Iterator[np.ndarray], width: int) -> None:
        self.low, self.high = np.full((2, width), np.nan)
        self._missing, words = np.zeros(width, np.int64), self._words
        self._counts = {slot: np.zeros(len(words[slot]), np.int64) for slot in words}
        total, squares = np.zeros((2, width))
        for x in blocks:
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

    @property
    def is_flag(self) -> np.ndarray:
        """Which columns hold only 0 and 1. No other values in that range vary as much."""
        mean, present = self.mean + self.origin, 1 - self._missing / self._rows
        is_unit = (self.low + self.origin == 0) & (self.high + self.origin == 1)
        return is_unit & np.isclose(self.variance, present * mean * (1 - mean), 1e-6, 0)

    def summary(self, slot: int) -> ColumnSummary:
        mean = float(self.mean[slot] + self.origin[slot])
        counts = self._counts[slot].tolist() if slot in self._counts else []
        words = self._words.get(slot, [])
        extreme = self.extremes[slot].cells if slot in self.extremes else 0
        return ColumnSummary(self._rows, int(self._missing[slot]) - extreme, mean, words, counts)
