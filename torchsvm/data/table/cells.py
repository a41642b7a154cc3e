"""A chunk's cells as text or numbers, for every kind of column. A faulty cell is named."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError
from torchsvm.data.notation import is_number
from torchsvm.data.table.units import PERCENT, find_unit, in_unit, split_unit, without_unit

DECIDING_WORDS = 1000  # distinct cells that settle how a column is read; more would only be slower
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class FirstCells:
    """A column's values in one chunk, with what the kinds ask in order to recognise it."""

    chunk: Chunk
    name: str
    values: Any
    is_only_input: bool
    may_be_text: bool = False
    is_text_wanted: bool = False  # by a pretrained network

    @property
    def is_opaque(self) -> bool:
        return pa.types.is_nested(self.values.type) or "binary" in str(self.values.type)

    @property
    def is_declared_category(self) -> bool:
        return pa.types.is_dictionary(self.values.type)

    @cached_property
    def text(self) -> Any:
        return as_text(self.chunk, self.name, self.values)

    @cached_property
    def words(self) -> list[str]:
        """The first distinct cells, unless the file itself stores numbers."""
        if is_numeric(self.values):
            return []
        return first_words(self.chunk, self.text, self.is_declared_category)

    @cached_property
    def unit(self) -> str | None:
        """Empty for plain numbers, and `None` if the words are not numbers."""
        return find_unit(self.words) if self.words else ""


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


def first_words(chunk: Chunk, text: Any, is_declared: bool = False) -> list[str]:
    """The first distinct cells that are not missing."""
    cells = pc.unique(text).drop_null()[:DECIDING_WORDS].to_pylist()
    return [cell for cell in cells if not chunk.notation.is_missing(cell, is_declared)]


def map_distinct(chunk: Chunk, name: str | None, column: Any, read: Callable[[Any], float]) -> Any:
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
    if unit != PERCENT and (is_numeric(column) or pa.types.is_boolean(column.type)):
        values = np.asarray(column.cast(pa.float64(), safe=False))
        marked = notation.missing_numbers
        return np.where(np.isin(values, marked), np.nan, values) if marked else values
    text = as_text(chunk, name, column)
    has_points = notation.decimal == "." or not (notation.decimal or notation.point_may_group)
    if has_points and unit != PERCENT:
        with suppress(pa.ArrowInvalid):
            return numbers(chunk, name, text.cast(pa.float64()))
    first = first_words(chunk, text)
    notation.settle_decimal(split_unit(cell)[0] for cell in first)
    if not unit:
        return map_distinct(chunk, name, text, lambda cell: without_unit(cell or "", notation))
    allow_bare = all(map(is_number, first))  # "800" among "5k" and "12k" is no 800k
    return map_distinct(chunk, name, text, lambda c: in_unit(c or "", unit, notation, allow_bare))


def check_finite(chunk: Chunk, x: Matrix, names: list[str] | None = None) -> None:
    """Refuse what float32 cannot hold. Named columns may have NaN, for a missing value."""
    values = x.data if isinstance(x, sparse.csr_array) else x
    highest: Any = np.fmax if names else np.maximum
    lowest: Any = np.fmin if names else np.minimum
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
