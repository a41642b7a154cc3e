"""What the array formats share: reading a flat array in slices, and pairing rows with labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from torchsvm.data.chunk import CHUNK_VALUES, Chunk, as_column, as_labels, rows_from
from torchsvm.data.errors import DataError


@dataclass(frozen=True)
class StreamedArray:
    """A C-ordered array in a file, which gives up its slices once, in order."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = rows.stop - rows.start, *self.shape[1:]
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self.stream.read(size)) < size:
            raise EOFError("the file is cut short")
        values = np.frombuffer(data, self.dtype).reshape(shape)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def array_chunks(file: str, x: Any, y: Any) -> Iterator[Chunk]:
    """Slices of the features `x`, with images flattened, and of the labels `y` if there are any."""
    if len(x.shape) < 2 or x.dtype.kind not in "biuf":
        raise DataError(
            f"{file}: expected rows of numbers, but found {x.dtype} of shape {x.shape}."
        )
    rows, width = x.shape[0], math.prod(x.shape[1:])
    if y is not None and (y.shape[:1] != (rows,) or len(y.shape) > 2):
        raise DataError(
            f"{file}: expected one label for each of {rows:,} rows, "
            f"but the labels have the shape {y.shape}."
        )
    values_a_row = x.nnz // max(rows, 1) if hasattr(x, "nnz") else width
    step = max(CHUNK_VALUES // max(values_a_row, 1), 1)
    for start in range(0, rows, step):
        span = slice(start, min(start + step, rows))
        columns = (
            [] if y is None else list(map(as_column, y[span].reshape(span.stop - start, -1).T))
        )
        labels = as_labels(columns, list(map(str, range(len(columns)))))
        yield Chunk(x[span].reshape(span.stop - start, width), file, rows_from(start), labels)
