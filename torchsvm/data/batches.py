"""Shuffled minibatches in constant memory, resumable at any step.

An epoch is cut into windows. The input is cut into `STRETCHES` equal stretches, and each window
takes one short run of rows from every stretch, then shuffles them. So every window is a fair
sample of the whole input, however that is sorted, while the disk is read in runs.
"""

from collections.abc import Generator, Iterator
from itertools import count

import numpy as np

from torchsvm.data.dataset import Batch, Dataset
from torchsvm.data.errors import DataError
from torchsvm.data.prefetch import map_ahead

RUN = 128  # rows read in one go, so that a disk is not asked for single ones
STRETCHES = 4096  # a window then holds half a million row numbers, or 4 MB


def shuffled_batches(
    dataset: Dataset,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    rank: int = 0,
    world_size: int = 1,
) -> Generator[Batch]:
    """This rank's share of each global batch from `start_step` on, without end.

    Batch `t` depends only on `seed` and `t`. An epoch is `ceil(len(dataset) / batch_size)` steps
    and visits each row once. Rows on disk are loaded one step ahead, in a thread.
    """
    if not len(dataset):
        raise DataError("The input is empty: there are no rows to draw batches from.")
    batches = _batch_indices(len(dataset), batch_size, seed, start_step)
    shares = (indices[rank::world_size] for indices in batches)
    if dataset.on_disk:
        return map_ahead(dataset.take, shares)
    return (dataset.take(share) for share in shares)


def _batch_indices(rows: int, batch_size: int, seed: int, start_step: int) -> Iterator[np.ndarray]:
    first_epoch, step = divmod(start_step, -(-rows // batch_size))
    for epoch in count(first_epoch):
        waiting = np.empty(0, np.int64)
        for window in _windows(rows, seed, epoch, skip=step * batch_size):
            waiting = np.concatenate([waiting, window])
            while len(waiting) >= batch_size:
                yield waiting[:batch_size]
                waiting = waiting[batch_size:]
        if len(waiting):
            yield waiting
        step = 0


def _windows(rows: int, seed: int, epoch: int, skip: int) -> Iterator[np.ndarray]:
    """The epoch's order of rows, a window at a time, less its first `skip` rows."""
    runs = -(-rows // RUN)
    windows = -(-runs // STRETCHES)
    stretches = -(-runs // windows)
    rotation = np.random.default_rng([seed, epoch]).integers(windows, size=stretches)
    for window in range(windows):
        starts = (np.arange(stretches) * windows + (rotation + window) % windows) * RUN
        size = int(np.clip(rows - starts, 0, RUN).sum())
        if skip < size:
            indices = (starts[:, None] + np.arange(RUN)).ravel()[:size]
            np.random.default_rng([seed, epoch, window + 1]).shuffle(indices)
            yield indices[skip:]
        skip = max(skip - size, 0)
