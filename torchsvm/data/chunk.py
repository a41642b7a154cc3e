"""What every reader hands over: some consecutive rows of one file, not yet interpreted."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import Notation
from torchsvm.data.options import ReadOptions, Target
from torchsvm.data.spelling import Lookup, fold_name

CHUNK_VALUES = 1 << 19  # 4 MB as float64, like a block of text
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
USUAL_TARGETS = ("label", "labels", "target", "class", "y")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")


@dataclass(frozen=True)
class Chunk:
    x: Any  # a pyarrow Table, a 2-D array or a CSR array
    file: str
    locate: Callable[[int], str]  # from a row of `x` to "line 12" or "row 12"
    labels: Any = None  # a pyarrow array, or a table of several, where the format keeps them apart
    named: bool = False  # whether the columns have names of their own
    open_ended: bool = False  # LIBSVM text: indices are as written, and the width is not stated
    notation: Notation = field(default_factory=lambda: Notation(ReadOptions()))
    target: Sequence[int] = ()  # the columns that have or had the labels, if the format has a rule
    folder: Path | None = None  # where paths in the cells start, if not beside the file

    @property
    def is_table(self) -> bool:
        return isinstance(self.x, pa.Table)

    @property
    def names(self) -> list[str]:
        return self.x.column_names if self.is_table else list(map(str, range(self.x.shape[1])))

    @property
    def ends_blank(self) -> bool:
        """Whether the last column is empty, as a separator at the end of each line leaves it."""
        is_text = self.is_table and self.x.shape[1] > 1 and self.x.columns[-1].type == pa.string()
        return is_text and not pc.max(pc.binary_length(self.x.columns[-1])).as_py()

    def error(self, row: SupportsInt, column: str | int | None, cause: object) -> DataError:
        in_column = "" if column is None else f", column {column!r}"
        return DataError(f"{self.file}, {self.locate(int(row))}{in_column}: {cause}")

    def position(self, column: str | int) -> int:
        """Where the column is that the user named or numbered."""
        names = self.names
        if (found := Lookup(names, fold_name)(column)) >= 0:
            return found
        if str(column).removeprefix("-").isdecimal() and -len(names) <= int(column) < len(names):
            return int(column) % len(names)
        known = listing(names) if self.named else f"unnamed, numbered 0 to {len(names) - 1}"
        raise DataError(f"{self.file} has no column {column!r}. Its columns are {known}.")

    def target_positions(self, target: Target, is_optional: bool = False) -> list[int]:
        """Where the labels are: as told, else under the one usual name, else last if unnamed."""
        if target is not None:
            parts = [target] if isinstance(target, str | int) else target
            return list(dict.fromkeys(found for part in parts for found in self._positions(part)))
        if self.target and not is_optional:
            return list(self.target)
        if not self.named:
            return [] if is_optional else [self.position(-2 if self.ends_blank else -1)]
        usual = [found for found in map(Lookup(self.names), USUAL_TARGETS) if found >= 0]
        if len(usual) > 1 or not (usual or is_optional):
            raise DataError(
                f"{self.file}: set `target` to the column that holds the labels. "
                f"The columns are {listing(self.names)}."
            )
        return usual

    def with_labels_from(self, positions: Sequence[int]) -> Chunk:
        """The chunk with these columns, if any, moved from `x` to `labels`."""
        if not positions:
            return self
        if sparse.issparse(self.x):
            raise DataError(f"{self.file} has no labels. Save them beside it, as y.npy for x.npz.")
        if self.is_table:
            x = self.x.select(sorted(set(range(self.x.shape[1])) - set(positions)))
            columns = [self.x[position] for position in positions]
        else:
            x = np.delete(self.x, list(positions), axis=1)
            columns = [as_column(self.x[:, position]) for position in positions]
        names = self.names
        return replace(self, x=x, labels=as_labels(columns, [names[place] for place in positions]))

    def as_table(self) -> Chunk:
        if self.is_table:
            return self
        if self.open_ended:
            raise DataError(f"{self.file} is LIBSVM text, but the training data was a table.")
        x = self.x.toarray() if sparse.issparse(self.x) else self.x
        return replace(self, x=pa.table([as_column(column) for column in x.T], self.names))

    def _positions(self, column: str | int) -> list[int]:
        """A column that has just this name comes before anything else that it could mean."""
        names, text = self.names, str(column)
        find = Lookup(names, fold_name)
        if find(column) < 0:
            if "," in text:
                parts = text.strip("[]").split(",")
                return [found for part in parts for found in self._positions(part.strip())]
            if ends := _SLICE.fullmatch(text):
                first, stop = (int(end) if end else None for end in ends.groups())
                return list(range(len(names))[first:stop]) or [self.position(column)]
            pattern, vector = text.casefold(), text.casefold() + "["
            folded = enumerate(name.casefold() for name in names)
            if like := [i for i, n in folded if fnmatchcase(n, pattern) or n.startswith(vector)]:
                return like
        return [self.position(column)]


def as_labels(columns: Sequence[Any], names: Sequence[str]) -> Any:
    """For `Chunk.labels`."""
    return pa.table(columns, names) if len(columns) > 1 else next(iter(columns), None)


def rows_from(start: int) -> Callable[[int], str]:
    """Names the rows of a chunk that follows `start` others, counting from 1."""
    return lambda row: f"row {start + row + 1}"


def as_column(values: Any) -> Any:
    """A NumPy array or pandas Series as a pyarrow array; as text if its types are mixed."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        return pa.array([None if value is None else str(value) for value in values])


def one_column(cells: Any, name: str) -> Any:
    """A table of strings or paths."""
    return pa.table({name: as_column(cells)})


def vector_sizes(column: Any) -> list[int]:
    """The lengths in a column of lists of floats, as embeddings are, apart from missing ones."""
    if not (isinstance(column.type, _LISTS) and pa.types.is_floating(column.type.value_type)):
        return []
    return list(filter(None, pc.list_value_length(column).unique().to_pylist()))


def spread_sizes(names: Sequence[str]) -> Counter[str]:
    """The length of each vector that `spread_vectors` made into some of these columns."""
    return Counter(name.rpartition("[")[0] for name in names if re.search(r".\[\d+]$", name))


def spread_vectors(table: Any, sizes: Mapping[str, int]) -> Any:
    """The table with a column for each entry of equally long vectors, all NaN for a missing one.

    `sizes` gives the length for a column that has no vector in these rows.
    """
    columns, names = [], []
    for name, column in zip(table.schema.names, table.columns, strict=True):
        found = vector_sizes(column)
        if len(found) == 1 or (name in sizes and column.null_count == len(column)):
            entries = np.full((found[0] if found else sizes[name], len(column)), np.nan)
            if found:
                is_filled = np.asarray(pc.list_value_length(column).fill_null(0)) > 0
                entries[:, is_filled] = np.asarray(pc.list_flatten(column)).reshape(-1, *found).T
            columns += list(entries)
            names += [f"{name}[{index}]" for index in range(len(entries))]
        else:
            columns.append(column)
            names.append(name)
    return pa.table(columns, names)


def in_memory(table: Any, names: Sequence[str] = ()) -> Chunk:
    """A DataFrame, pyarrow Table, array or sparse matrix as one chunk."""
    named = isinstance(table, pa.Table)
    if hasattr(table, "iloc") and table.ndim == 2:
        named = list(table.columns) != list(range(table.shape[1]))
        columns = [as_column(column) for _, column in table.items()]
        table = pa.table(columns, list(map(str, table.columns)))
    if isinstance(table, pa.Table):
        table = spread_vectors(table, spread_sizes(names))
    else:
        table = sparse.csr_array(table) if sparse.issparse(table) else np.asarray(table)
        if table.ndim != 2:
            raise DataError(f"The input must have rows and columns, not the shape {table.shape}.")
    chunk = Chunk(table, "The input", rows_from(0), named=named)
    return chunk.as_table() if not chunk.is_table and table.dtype.kind not in "biuf" else chunk
