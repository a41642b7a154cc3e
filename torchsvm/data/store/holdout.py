"""A stratified split of a store's rows, kept on disk so that memory stays flat."""

import tempfile

import numpy as np

from torchsvm.data.store.cache import writing_to
from torchsvm.data.store.files import Store, map_file

_BLOCK = 1 << 18


def holdout_counts(class_counts: np.ndarray, fraction: float, fold: int = 0) -> np.ndarray:
    """How many rows of each class to hold out. Training keeps at least one."""
    start, stop = (np.round(edge * fraction * class_counts) for edge in (fold, fold + 1))
    return np.minimum((stop - start).astype(np.int64), class_counts - 1)


def split(
    store: Store,
    class_of_code: np.ndarray,
    counts: np.ndarray,
    held: np.ndarray,
    seed: int,
    skipped: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out rows, given how many each class has and gives.

    Earlier folds have taken the share `skipped` of each class.
    """
    rng = np.random.default_rng(seed)
    rows_left, held_left = counts.copy(), held.copy()
    root = store.folder.parent
    with (
        writing_to(root),
        tempfile.TemporaryFile(dir=root) as kept_file,
        tempfile.TemporaryFile(dir=root) as held_file,
    ):
        for start in range(0, len(store), _BLOCK):
            y = class_of_code.astype(np.uint16)[store.labels[start : start + _BLOCK]]
            here = np.bincount(y, minlength=len(counts))
            quota = np.round(held_left * here / np.maximum(rows_left, 1)).astype(np.int64)
            by_class, firsts = np.argsort(y, kind="stable"), here.cumsum() - here
            is_held = np.zeros(len(y), bool)
            for label in np.flatnonzero(quota):
                shuffled = rng.permutation(here[label])
                chosen = np.roll(shuffled, -round(skipped * here[label]))[: quota[label]]
                is_held[by_class[firsts[label] + chosen]] = True
            rows_left -= here
            held_left -= quota
            for file, mask in ((kept_file, ~is_held), (held_file, is_held)):
                file.write((start + np.flatnonzero(mask)).data)
                file.flush()
        return map_file(kept_file, np.intp), map_file(held_file, np.intp)
