"""Samples and folds in which every class is represented."""

import numpy as np

from torchsvm.data.dataset import Dataset

LABEL_BLOCK = 1 << 18  # labels read at once, so that memory stays flat


def stratified_sample(data: Dataset, size: int, rng: np.random.Generator) -> np.ndarray:
    """About `size` row numbers, in order. Only the largest classes lose rows."""
    counts = np.sort(data.class_counts)
    quotas = (size - (counts.cumsum() - counts)) / np.arange(len(counts), 0, -1)
    quota = np.append(quotas[quotas < counts], np.inf)[0]
    chance = np.append(quota / np.maximum(data.class_counts, 1), 0)  # an unknown label is -1
    starts = range(0, len(data), LABEL_BLOCK)
    blocks = (np.arange(start, min(start + LABEL_BLOCK, len(data))) for start in starts)
    return np.concatenate(
        [rows[rng.random(len(rows)) < chance[data.labels(rows)]] for rows in blocks]
    )


def fold_numbers(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The fold that holds out each row, or -1 for a class's only row, which always trains."""
    order = rng.permutation(len(labels))
    fold_of = np.empty(len(labels), int)
    fold_of[order[labels[order].argsort(kind="stable")]] = np.arange(len(labels)) % count
    return np.where(np.bincount(labels)[labels] < 2, -1, fold_of)
