"""A user's own batches as a dataset."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from torchsvm.data.dataset import ArrayDataset
from torchsvm.data.errors import DataError
from torchsvm.data.store.cache import writing_to

IN_MEMORY_BYTES = 1 << 28  # small beside the libraries; more is read back through a memory map


def collect(batches: Iterable[Any]) -> tuple[ArrayDataset, np.ndarray]:
    """Read ``(x, y)`` or ``(x, y, weight)`` batches, or single rows, once. Also gives the labels.

    Rows are flattened. Past `IN_MEMORY_BYTES` they go to a temporary file that has no name.
    """
    labels, weights, width = [], [], None
    with (
        writing_to(Path(tempfile.gettempdir())),
        tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file,
    ):
        for number, batch in enumerate(batches):
            x, y, *weight = split_batch(batch)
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
    y = np.concatenate(labels)
    classes = np.unique(y)
    joined = np.concatenate(weights) if weights else None
    dataset = ArrayDataset(values.reshape(-1, width), classes.searchsorted(y), len(classes), joined)
    dataset.on_disk = size > IN_MEMORY_BYTES
    return dataset, classes


def collect_encoded(batches: Iterable[Any], strata: int | None = None) -> ArrayDataset:
    """`collect`, for targets that already count from 0. The batches need not hold all of them."""
    data, found = collect(batches)
    if found.dtype.kind not in "iu" or (strata is None and found[0] < 0):
        raise DataError(f"Labels must be class indices from 0, got {found[:5].tolist()}.")
    data.y, data.num_strata = found[data.y].astype(np.int64), strata or int(found[-1]) + 1
    return data


def split_batch(batch: Any) -> list[np.ndarray]:
    """A batch's float32 rows, labels and any weights, as arrays."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise DataError(f"A batch must be (x, y) or (x, y, weight), not a {type(batch).__name__}.")
    x, *rest = (part.numpy(force=True) if hasattr(part, "numpy") else part for part in batch)
    rest = [np.asarray(part).reshape(-1) for part in rest]
    x = np.asarray(x, np.float32)
    if not len(rest[0]) or (len(rest[0]) > 1 and len(x) != len(rest[0])):
        raise DataError(f"A batch has {len(x)} rows and {len(rest[0])} labels.")
    return [x.reshape(len(rest[0]), -1), *rest]
