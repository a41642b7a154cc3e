"""What the kinds of target share. Each reads a chunk's labels as codes or as a matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.notation import ALWAYS_MISSING, USUALLY_MISSING
from torchsvm.data.spelling import Lookup, Value, fold, fold_name
from torchsvm.data.table.cells import map_distinct

DROPPED = -2  # the code of a row that is left out; -1 is a class that training never saw
MISSING_LABEL = (
    "the label is missing. Fill it in, or set `missing_labels` to 'drop' to leave such rows out, "
    "or to 'keep' if a word such as NA is a class."
)
MISSING_FLAG = (
    "the cell is empty or missing. Write 0 for a label that does not apply, or set "
    "`missing_labels` to 'drop' to leave such rows out."
)


class Targets(NamedTuple):
    """`y` has those of the rows that are `kept`."""

    kept: np.ndarray | slice
    y: np.ndarray

    @classmethod
    def without(cls, is_dropped: np.ndarray, y: np.ndarray) -> Targets:
        kept = np.flatnonzero(~is_dropped) if is_dropped.any() else slice(None)
        return cls(kept, y[kept])

    def rows_of(self, x: Any) -> Any:
        return x if x is None or isinstance(self.kept, slice) else x[self.kept]

    def cells_of(self, columns: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
        return {name: self.rows_of(np.array(cells, object)) for name, cells in columns.items()}


class OtherTaskError(Exception):
    """The labels have turned out to be for another task, so the files must be read again."""

    def __init__(self, task: str) -> None:
        self.task = task


class TrainingTarget(ABC):
    """Reads the labels of the training files, whose meaning is known only after."""

    @abstractmethod
    def read(self, chunk: Chunk) -> Targets: ...

    @property
    def is_decided(self) -> bool:
        """Whether `notes` will raise, whatever rows follow."""
        return False

    @abstractmethod
    def notes(self, place: str) -> dict[str, Any]:
        """What the store keeps, with the ``task`` and the ``classes``. `place` is for errors."""


def labels_of(chunk: Chunk, several: bool = False) -> Any:
    """The chunk's column of labels, or its table of them if there may be `several`."""
    if chunk.labels is None or getattr(chunk.labels, "type", None) == pa.null():
        raise DataError(
            f"{chunk.file} has no labels."
            if chunk.is_table
            else f"{chunk.file} has no labels. An array's labels go in a file beside it: y.npy "
            "for x.npy or x.npz, and *-labels-idx1-ubyte for *-images-idx3-ubyte."
        )
    if isinstance(chunk.labels, pa.Table) and not several:
        raise DataError(
            f"{chunk.file}: expected one label for each row, but there are "
            f"{chunk.labels.num_columns} columns of them."
        )
    return chunk.labels


def label_columns(chunk: Chunk, names: Sequence[Any] = ()) -> list[tuple[Any, Any]]:
    """The name and the cells of each column of labels. A single one goes unnamed.

    If they have just these `names`, they come in that order.
    """
    labels = labels_of(chunk, several=True)
    if not isinstance(labels, pa.Table):
        return [(None, labels)]
    order = list(map(Lookup(labels.column_names, fold_name), names))
    labels = labels.select(order) if sorted(order) == list(range(labels.num_columns)) else labels
    return list(zip(labels.column_names, labels.columns, strict=True))


def coded(
    chunk: Chunk, column: Any, code: Callable[[Value], int], name: Any = None, blank: Any = None
) -> np.ndarray:
    """The code of each cell, or `DROPPED`. Lists give `blank`, for an empty cell to stand for."""
    notation = chunk.notation
    # "None" and "-" are missing features, but they can be classes.
    usual = () if pa.types.is_dictionary(column.type) else USUALLY_MISSING
    words = () if notation.missing_labels == "keep" else (*usual, *notation.told_missing)
    missing = set(map(fold, (*ALWAYS_MISSING, *words)))

    def read(value: Value | None) -> int:
        if blank is not None and value in (None, ""):
            return code(blank)
        if value is not None and fold(value) not in missing:
            return code(value if blank is not None else notation.word(value))
        if notation.missing_labels == "drop":
            return DROPPED
        raise DataError(MISSING_LABEL if name is None else MISSING_FLAG)

    return map_distinct(chunk, name, column, read).astype(np.int64)
