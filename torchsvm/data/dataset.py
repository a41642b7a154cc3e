"""Labelled rows with random access, wherever they are kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from torchsvm.data.errors import DataError
from torchsvm.strata import strata_of

type Matrix = np.ndarray | sparse.csr_array
CACHED_VALUES = 1 << 17  # a block of this many float64 values stays in the CPU's cache
OVERFLOW = "The features are so large that their squares overflow. Scale them."


class Batch(NamedTuple):
    """Encoded rows `x`, their encoded targets `y`, and their weights if they have any."""

    x: Matrix
    y: Any  # an array, or None in a stream without labels
    weight: np.ndarray | None = None


class Memo:
    """What the fits of a search hand on: a Gram matrix while it holds, and the memory for it."""

    gram: Any = None
    room: Any = None


class Dataset(ABC):
    """Encoded rows. Every batch is a writable, C-contiguous copy unless stated otherwise."""

    num_features: int
    num_strata: int
    is_sparse: bool
    nbytes: int  # of all encoded rows, were they in memory
    on_disk = False
    scratch: Path | None = None  # a folder with room for a copy of the rows
    weight: np.ndarray | None = None  # of each row
    groups: np.ndarray | None = None  # a number for each row; no hold-out may part equal ones
    memo: Callable[[], Memo | None] | None = None  # a weak reference; finished fits linger

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: np.ndarray) -> Batch:
        """The rows at `indices`, in that order."""

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        return self.take(indices).y

    def strata_of(self, indices: np.ndarray) -> np.ndarray:
        """The stratum of each of these rows. For classes, that is the target itself."""
        if self.num_strata == 1:
            return np.zeros(len(indices), np.int64)
        return strata_of(self.targets_of(indices))

    def portable(self) -> Dataset:
        """Rows to take a checksum of. A network's features would differ from machine to machine."""
        return self

    def load(self) -> Batch:
        """All rows at once."""
        return self.take(np.arange(len(self)))

    def blocks(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        """This rank's consecutive share of the rows, in order, `size` at a time."""
        first, stop = (len(self) * edge // world_size for edge in (rank, rank + 1))
        for start in range(first, stop, size):
            yield self.take(np.arange(start, min(start + size, stop)))

    @cached_property
    def stratum_sizes(self) -> np.ndarray:
        """Rows in each stratum. Those with an unknown target (-1) count nowhere."""
        counts = np.zeros(self.num_strata, np.int64)
        for start in range(0, len(self), CACHED_VALUES):
            strata = self.strata_of(np.arange(start, min(start + CACHED_VALUES, len(self))))
            counts += np.bincount(strata[strata >= 0], minlength=self.num_strata)
        return counts

    @cached_property
    def total_weights(self) -> np.ndarray:
        """The summed weight of each stratum's rows."""
        if self.weight is None:
            return self.stratum_sizes.astype(float)
        if not (np.isfinite(self.weight) & (self.weight >= 0)).all():
            raise DataError("Sample weights must be finite and not negative.")
        return np.bincount(self.strata_of(np.arange(len(self))), self.weight, self.num_strata)

    @cached_property
    def variance(self) -> float:
        """The variance of all entries of `x`, each weighted like its row."""
        # Measuring from a typical value avoids cancellation; sparse data sits at zero already.
        centre = 0.0 if self.is_sparse else float(self.take(np.arange(1)).x.mean())
        count = total = squares = 0.0
        for x, y, weight in self.small_blocks():
            values = np.subtract(x.data if sparse.issparse(x) else x, centre, dtype=np.float64)
            weighted = values
            if weight is not None:
                lengths = np.diff(x.indptr) if isinstance(x, sparse.csr_array) else None
                weighted = values * (weight[:, None] if lengths is None else weight.repeat(lengths))
            count += self.num_features * (len(y) if weight is None else float(weight.sum()))
            total += float(weighted.sum())
            squares += float(np.einsum("i,i", weighted.ravel(), values.ravel()))
        if not np.isfinite(squares):
            raise DataError(OVERFLOW)
        return max(squares / count - (total / count) ** 2, 0.0) if count else 0.0

    def largest_square_distance(self, origin: np.ndarray | None, rows: int) -> float:
        """Of any row from `origin`, or from zero. Of more than `rows` rows, stretches are read."""
        largest = 0.0
        for batch in self.small_blocks(every=-(-len(self) // rows)):
            x: Any = batch.x
            with np.errstate(over="ignore"):  # infinity is far enough
                if origin is None:
                    squares = (x * x).sum(1)
                else:
                    x -= origin.astype(x.dtype)
                    squares = np.einsum("ij,ij->i", x, x)
            largest = max(largest, float(squares.max()))
        return largest

    def small_blocks(self, every: int = 1) -> Iterator[Batch]:
        """The rows in blocks that stay in the cache; or only one in `every` of those blocks."""
        size = max(1, 4 * CACHED_VALUES * len(self) // max(self.nbytes, 1))
        for start in range(0, len(self), size * every):
            yield self.take(np.arange(start, min(start + size, len(self))))


class ArrayDataset(Dataset):
    """Rows in memory. A float32 or float64 `x` is kept as it is, without a copy."""

    def __init__(self, x: Any, y: Any, num_strata: int, weight: Any = None) -> None:
        x = sparse.csr_array(x) if sparse.issparse(x) else np.asarray(x)
        self.x = x if x.dtype in (np.float32, np.float64) else x.astype(np.float32)
        self.y = np.asarray(y, np.int64 if np.ndim(y) == 1 else None)
        self.weight = None if weight is None else np.asarray(weight, self.x.dtype)
        self.num_features = x.shape[1]
        self.num_strata = num_strata
        self.is_sparse = sparse.issparse(x)
        self.nbytes = self.x.data.nbytes + x.indices.nbytes if self.is_sparse else self.x.nbytes

    def __len__(self) -> int:
        return len(self.y)

    def take(self, indices: np.ndarray) -> Batch:
        if self.is_sparse:
            x = self.x[indices]
        elif self.x.flags.c_contiguous:  # `take` is thrice as fast, but would first copy any other
            x = self.x.take(indices, 0)
        else:
            x = np.ascontiguousarray(self.x[indices])
        return Batch(x, self.y[indices], None if self.weight is None else self.weight[indices])

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        return self.y[indices]

    def largest_square_distance(self, origin: np.ndarray | None, rows: int) -> float:
        """Sparse values are read in place: multiplying rows with unsorted columns is slow."""
        if not self.is_sparse:
            return super().largest_square_distance(origin, rows)
        largest, size = 0.0, max(1, CACHED_VALUES * len(self) // max(self.x.nnz, 1))
        for first in range(0, len(self), size):
            starts = self.x.indptr[first : first + size + 1]
            values = np.append(self.x.data[starts[0] : starts[-1]], np.zeros(1))  # to float64
            with np.errstate(over="ignore"):
                largest = max(largest, np.add.reduceat(values**2, starts[:-1] - starts[0]).max())
        return float(largest)

    def check(self) -> None:
        """Refuse rows that nothing can be learned from."""
        if self.x.ndim != 2 or self.y.shape[:1] != self.x.shape[:1]:
            raise DataError(
                f"Expected rows and a label each, got {self.x.shape} and {self.y.shape}."
            )
        if not np.isfinite(self.x.data if self.is_sparse else self.x).all():
            raise DataError("The features contain NaN or infinite values.")

    def load(self) -> Batch:
        """All rows: the caller's own arrays, unless they are read-only or not contiguous."""
        x = self.x if self.is_sparse else np.require(self.x, requirements=("C", "W"))
        weight = None if self.weight is None else np.require(self.weight, requirements=("C", "W"))
        return Batch(x, np.require(self.y, requirements=("C", "W")), weight)
