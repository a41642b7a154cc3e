"""Samples, folds and hold-outs in which every stratum of the targets is represented."""

from collections.abc import Iterable, Iterator

import numpy as np

from torchsvm.data.dataset import ArrayDataset, Batch, Dataset
from torchsvm.strata import strata_of

_BLOCK_ROWS = 1 << 18  # looked at together, so that memory stays flat


def spans(rows: int) -> Iterator[slice]:
    """Consecutive blocks of this many rows."""
    return (slice(start, min(start + _BLOCK_ROWS, rows)) for start in range(0, rows, _BLOCK_ROWS))


def stratified_sample(data: Dataset, size: int, rng: np.random.Generator) -> np.ndarray:
    """About `size` row numbers, in order. Only the largest strata lose rows."""
    counts = np.sort(data.stratum_sizes)
    quotas = (size - (counts.cumsum() - counts)) / np.arange(len(counts), 0, -1)
    quota = np.append(quotas[quotas < counts], np.inf)[0]
    chance = np.append(quota / np.maximum(data.stratum_sizes, 1), 0)  # an unknown label is -1
    blocks = (np.arange(span.start, span.stop) for span in spans(len(data)))
    return np.concatenate(
        [rows[rng.random(len(rows)) < chance[data.strata_of(rows)]] for rows in blocks]
    )


def standing_for(data: Dataset, some: Batch) -> ArrayDataset:
    """Some of its rows, weighted so that each stratum keeps its total and the problem its scale."""
    x, y, weight = some
    weight = np.ones(len(y)) if weight is None else weight
    present = np.bincount(strata := strata_of(y), weight, data.num_strata).clip(1e-30)
    return ArrayDataset(x, y, data.num_strata, weight * (data.total_weights / present)[strata])


class Without(Dataset):
    """A dataset less a few rows, whose numbers are given in order."""

    def __init__(self, data: Dataset, rows: np.ndarray) -> None:
        self._data, self._gaps = data, rows - np.arange(len(rows))
        self.num_features, self.num_strata = data.num_features, data.num_strata
        self.is_sparse, self.on_disk, self.scratch = data.is_sparse, data.on_disk, data.scratch
        self.nbytes = data.nbytes * len(self) // len(data)
        self.weight = None if data.weight is None else np.delete(data.weight, rows)
        left_out = np.bincount(data.strata_of(rows), minlength=data.num_strata)
        self.stratum_sizes = data.stratum_sizes - left_out

    def __len__(self) -> int:
        return len(self._data) - len(self._gaps)

    def take(self, indices: np.ndarray) -> Batch:
        return self._data.take(indices + self._gaps.searchsorted(indices, "right"))

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        return self._data.targets_of(indices + self._gaps.searchsorted(indices, "right"))


def fold_numbers(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The fold that holds out each row, or -1 for a stratum's only row, which always trains."""
    order = rng.permutation(len(labels))
    fold_of = np.empty(len(labels), int)
    fold_of[order[np.concatenate(_rows_by_stratum(labels[order]))]] = np.arange(len(labels)) % count
    return np.where(np.bincount(labels)[labels] < 2, -1, fold_of)


def group_places(groups: np.ndarray, seed: int) -> np.ndarray:
    """For each row, where its group lies from 0 to 1 when the groups are lined up at random."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order, places = np.random.default_rng(seed).permutation(len(sizes)), np.empty(len(sizes))
    places[order] = (sizes[order].cumsum() - sizes[order] / 2) / len(groups)
    return places[group_of]


def group_folds(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """As `fold_numbers`, but a group's rows share their fold."""
    folds = (group_places(groups, seed) * count).astype(int)
    return folds if np.ptp(folds) else np.full(len(folds), -1)


def holdout_sizes(sizes: np.ndarray, share: float, fold: int) -> np.ndarray:
    """How many rows of each stratum to hold out. Training keeps at least one."""
    start, stop = (np.round(edge * share * sizes) for edge in (fold, fold + 1))
    return np.minimum((stop - start).astype(np.int64), sizes - 1)


def holdout_masks(
    blocks: Iterable[np.ndarray], sizes: np.ndarray, held: np.ndarray, seed: int, skipped: float
) -> Iterator[np.ndarray]:
    """Which rows to hold out of each block of strata, so that `held` go out of `sizes` in all.

    Earlier folds have taken the share `skipped` of each stratum.
    """
    rng = np.random.default_rng(seed)
    for strata in blocks:
        here = np.bincount(strata, minlength=len(sizes))
        quota = np.round(held * here / np.maximum(sizes, 1)).astype(np.int64)
        rows, is_held = _rows_by_stratum(strata), np.zeros(len(strata), bool)
        for stratum in np.flatnonzero(quota):
            shuffled = np.roll(rng.permutation(rows[stratum]), -round(skipped * here[stratum]))
            is_held[shuffled[: quota[stratum]]] = True
        sizes, held = sizes - here, held - quota
        yield is_held


def _rows_by_stratum(strata: np.ndarray) -> list[np.ndarray]:
    sizes = np.bincount(strata)
    narrow = strata.astype(np.min_scalar_type(len(sizes)))  # NumPy sorts these in linear time
    return np.split(narrow.argsort(kind="stable"), sizes.cumsum()[:-1])
