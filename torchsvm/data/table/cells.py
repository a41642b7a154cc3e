"""A chunk's cells as numbers, dates or codes. A cell that is none of these is named."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError
from torchsvm.data.notation import ISO, SECONDS_A_DAY, is_number
from torchsvm.data.spelling import Value, canonical
from torchsvm.data.table.units import measure, split_unit

SAMPLE = 1000  # distinct cells that decide how a column is read
_DROPPED = -2  # as the code of a label; -1 is a class that training never saw
_LARGEST = float(np.finfo(np.float32).max)


def is_numeric(column: Any) -> bool:
    kind = column.type
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def is_dated(column: Any) -> bool:
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def as_text(chunk: Chunk, name: str | None, column: Any) -> Any:
    try:
        return pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowException:
        cause = f"values of type {column.type} cannot be read. Name the column in `ignore`."
        raise chunk.error(0, name, cause) from None


def sample(chunk: Chunk, text: Any) -> list[str]:
    """The first distinct cells that are not missing."""
    cells = pc.unique(text).drop_null()[:SAMPLE].to_pylist()
    return [cell for cell in cells if not chunk.notation.is_missing(cell)]


def translate(chunk: Chunk, name: str | None, column: Any, read: Callable[[Any], float]) -> Any:
    """`read` of every cell, at the cost of one call for each distinct value. Null is `None`."""
    if not (pa.types.is_boolean(column.type) or pa.types.is_integer(column.type)):
        column = column if column.type == pa.float64() else as_text(chunk, name, column)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    encoded = column.dictionary_encode(null_encoding="encode")
    indices = encoded.indices.to_numpy()
    results = np.empty(len(encoded.dictionary))
    for index, value in enumerate(encoded.dictionary.to_pylist()):
        try:
            results[index] = read(None if value != value else value)
        except DataError as cause:
            raise chunk.error(np.argmax(indices == index), name, cause) from None
    return results[indices]


def numbers(chunk: Chunk, name: str, column: Any, unit: str = "") -> np.ndarray:
    """The column as float64, with NaN for missing values."""
    notation = chunk.notation
    if is_numeric(column) or pa.types.is_boolean(column.type):
        values = np.asarray(column.cast(pa.float64(), safe=False))
        marked = notation.missing_numbers
        return np.where(np.isin(values, marked), np.nan, values) if marked else values
    text = as_text(chunk, name, column)
    if notation.decimal == "." or not (notation.decimal or notation.point_may_group):
        with suppress(pa.ArrowInvalid):
            return numbers(chunk, name, text.cast(pa.float64()))
    first = sample(chunk, text)
    notation.settle_decimal(split_unit(cell)[0] for cell in first)
    if not unit:
        return translate(chunk, name, text, lambda cell: notation.number(cell or ""))
    allow_bare = all(map(is_number, first))  # "800" among "5k" and "12k" is no 800k
    return translate(chunk, name, text, lambda c: measure(c or "", unit, notation, allow_bare))


def date_format(chunk: Chunk, name: str, text: Any, usual: str = "") -> str | None:
    try:
        return chunk.notation.date_format(name, sample(chunk, text), usual)
    except DataError as cause:
        raise DataError(f"{chunk.file}, column {name!r}: {cause}") from None


def dates(chunk: Chunk, name: str, column: Any, usual: str = "") -> np.ndarray:
    """The column in days since 1970, with NaN for missing values."""
    if not is_dated(column):
        text = as_text(chunk, name, column)
        written = date_format(chunk, name, text, usual) or usual or ISO
        with suppress(pa.ArrowInvalid):
            column = text.cast(pa.timestamp("us")) if written == ISO else text
        if not is_dated(column):
            return translate(chunk, name, text, lambda c: chunk.notation.date(c or "", written))
    microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    return np.asarray(microseconds.cast(pa.float64(), safe=False)) / (1e6 * SECONDS_A_DAY)


def categories(chunk: Chunk, name: str, column: Any, code: Callable[[Value], int]) -> np.ndarray:
    """The code of each cell, with -1 for missing values."""

    def read(value: Value | None) -> int:
        if value is None or chunk.notation.is_missing(str(canonical(value))):
            return -1
        return code(chunk.notation.word(value))

    return translate(chunk, name, column, read)


def labelled(chunk: Chunk, x: Matrix, code: Callable[[Value], int]) -> tuple[Matrix, np.ndarray]:
    """The rows of `x` that are kept, and the codes of their labels."""
    notation = chunk.notation

    def read(value: Value | None) -> int:
        if value is not None and not notation.is_missing_label(value):
            return code(notation.word(value))
        if notation.missing_labels == "drop":
            return _DROPPED
        raise DataError(
            "the label is missing. Fill it in, or set `missing_labels` to 'drop' to leave such "
            "rows out, or to 'keep' if a word such as NA is a class."
        )

    if chunk.labels is None or chunk.labels.type == pa.null():
        raise DataError(
            f"{chunk.file} has no labels."
            if chunk.is_table
            else f"{chunk.file} has no labels. An array's labels go in a file beside it: y.npy "
            "for x.npy or x.npz, and *-labels-idx1-ubyte for *-images-idx3-ubyte."
        )
    codes = translate(chunk, None, chunk.labels, read).astype(np.int64)
    kept = np.flatnonzero(codes != _DROPPED)
    return (x, codes) if len(kept) == len(codes) else (x[kept], codes[kept])


def check_finite(chunk: Chunk, x: Matrix, names: list[str] | None = None) -> None:
    """Refuse what float32 cannot hold. Named columns may have NaN, for a missing value."""
    values = x.data if isinstance(x, sparse.csr_array) else x
    highest, lowest = (np.fmax, np.fmin) if names else (np.maximum, np.minimum)
    peak = max(float(highest.reduce(values, None, initial=0)), 0.0)
    if peak <= _LARGEST and float(lowest.reduce(values, None, initial=0)) >= -_LARGEST:
        return
    values = values.astype(np.float64)
    first = int(np.argmax(np.abs(values) > _LARGEST if names else ~(np.abs(values) <= _LARGEST)))
    if isinstance(x, sparse.csr_array):
        row, column = int(np.searchsorted(x.indptr, first, "right")) - 1, int(x.indices[first])
    else:
        row, column = divmod(first, x.shape[1])
    value = values.flat[first]
    fault = "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else f"too large ({value})"
    cause = f"the value is {fault}, and features must be finite float32 numbers."
    raise chunk.error(row, names[column] if names else column, cause)
