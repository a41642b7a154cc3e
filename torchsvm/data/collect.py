"""A user's own batches as a dataset."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from torchsvm.data.dataset import ArrayDataset
from torchsvm.data.errors import DataError
from torchsvm.data.store.cache import writing_to
from torchsvm.tasks import Classification, Task, task_of

IN_MEMORY_BYTES = 1 << 28  # small beside the libraries; more is read back through a memory map
TaskOf = Callable[[np.ndarray], Task]


def collect(
    batches: Iterable[Any], find_task: TaskOf = task_of, has_targets: bool = True
) -> tuple[ArrayDataset, Task]:
    """Read ``(x, y)`` or ``(x, y, weight)`` batches, or single rows, once. Also gives their task.

    Rows are flattened. Past `IN_MEMORY_BYTES` they go to a temporary file that has no name.
    """
    x, targets, weight = _gathered(batches, has_targets)
    task = find_task(targets)
    return _dataset(x, task.encode(targets), task.strata, weight), task


def collect_encoded(batches: Iterable[Any], strata: int) -> ArrayDataset:
    """`collect`, for targets that are encoded already."""
    x, y, weight = _gathered(batches, has_targets=True, keeps_columns=True)
    return _dataset(x, y, strata, weight)


def indexed_task(targets: np.ndarray, name: str = "auto") -> Task:
    """`task_of`, where classes are indices from 0. The rows need not have all of them."""
    if not isinstance(task := task_of(targets, name), Classification):
        return task
    if targets.dtype.kind not in "iu" or task.labels[0] < 0:
        advice = " For numbers to predict, set task='regression'." * (targets.dtype.kind in "if")
        raise DataError(f"Labels must be class indices from 0, got {task.labels[:5]}.{advice}")
    return Classification(list(range(task.labels[-1] + 1)))


def split_batch(
    batch: Any, has_targets: bool = True, keeps_columns: bool = False
) -> list[np.ndarray]:
    """A batch's float32 rows, targets and any weights, as arrays."""
    if not has_targets and len(parts := batch if isinstance(batch, tuple | list) else [batch]) == 1:
        batch = parts[0], np.zeros(len(parts[0]) if np.ndim(parts[0]) > 1 else 1)
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise DataError(f"A batch must be (x, y) or (x, y, weight), not a {type(batch).__name__}.")
    x, y, *weight = (
        np.asarray(part.numpy(force=True) if hasattr(part, "numpy") else part) for part in batch
    )
    y = y if y.ndim == 2 and (keeps_columns or y.shape[1] > 1) else y.reshape(-1)
    if not len(y) or (len(y) > 1 and len(x) != len(y)):
        raise DataError(f"A batch has {len(x)} rows and {len(y)} labels.")
    return [np.asarray(x, np.float32).reshape(len(y), -1), y, *(w.reshape(-1) for w in weight)]


def _dataset(x: np.ndarray, y: np.ndarray, strata: int, weight: Any) -> ArrayDataset:
    dataset = ArrayDataset(x, y, strata, weight)
    dataset.on_disk = isinstance(x, np.memmap)
    return dataset


def _gathered(
    batches: Iterable[Any], has_targets: bool, keeps_columns: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    labels, weights, width = [], [], None
    with (
        writing_to(Path(tempfile.gettempdir())),
        tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file,
    ):
        for number, batch in enumerate(batches):
            x, y, *weight = split_batch(batch, has_targets, keeps_columns)
            width = x.shape[1] if width is None else width
            if x.shape[1] != width:
                raise DataError(f"Batch {number} has {x.shape[1]} features, the first {width}.")
            if not np.isfinite(x).all():
                raise DataError(f"Batch {number} contains NaN or infinite features.")
            file.write(x.tobytes())
            labels.append(y)
            weights += weight
        if not width:
            raise DataError("The input is empty: it gave no batches.")
        if weights and len(weights) != len(labels):
            raise DataError("Some batches have weights and some have none.")
        size = file.tell()
        file.seek(0)
        if size > IN_MEMORY_BYTES:
            values: np.ndarray = np.memmap(file, np.float32, "r+")
        else:
            values = np.frombuffer(bytearray(file.read()), np.float32)
    joined = np.concatenate(weights) if weights else None
    return values.reshape(-1, width), np.concatenate(labels), joined
