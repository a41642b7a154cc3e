"""Multilabel targets: a 0/1 column for each label, or one column of lists."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.spelling import Lookup, Value, canonical, fold, merge_spellings
from torchsvm.data.table.class_target import in_order
from torchsvm.data.table.target import (
    DROPPED,
    Targets,
    TrainingTarget,
    coded,
    label_columns,
    labels_of,
)
from torchsvm.data.table.task_guess import ITEM, split_labels

_log = logging.getLogger(__name__)
_FLAGS = dict.fromkeys(("0", "-1", "false", "no", "n", "f"), 0)
_FLAGS |= dict.fromkeys(("1", "true", "yes", "y", "t"), 1)
_MOST_LISTS = 1 << 21  # distinct ones; each is held as text
_MOST_LABELS = 50_000  # as many as there may be classes


class FlagTarget(TrainingTarget):
    """For training and for later files alike."""

    def __init__(self, names: Sequence[Any]) -> None:
        self._names = list(names)

    def read(self, chunk: Chunk) -> Targets:
        if len(columns := label_columns(chunk, self._names)) != len(self._names):
            raise DataError(
                f"{chunk.file} has {len(columns)} labels a row, not {len(self._names)}."
            )
        codes = np.stack([coded(chunk, cells, _flag, name) for name, cells in columns], 1)
        return Targets.without((codes == DROPPED).any(1), codes.astype(np.uint8))

    def notes(self, place: str) -> dict[str, Any]:
        return {"task": "multilabel", "classes": self._names}


def are_flags(chunk: Chunk) -> bool:
    """Whether every column of labels holds only 0 and 1, or words for them."""
    found = (cell for _, column in label_columns(chunk) for cell in pc.unique(column).to_pylist())
    filled = (
        cell for cell in found if cell is not None and not chunk.notation.is_missing(str(cell))
    )
    return all(fold(cell) in _FLAGS for cell in filled)


def _flag(cell: Value) -> int:
    if (flag := _FLAGS.get(fold(cell))) is None:
        raise DataError(
            f"a multilabel column holds 0 or 1, not {cell!r}. For numbers to predict, set "
            "`model.task` to regression."
        )
    return flag


class ListTarget(TrainingTarget):
    """Gives each distinct list a code. An empty cell has no labels."""

    def __init__(self) -> None:
        self._lists: dict[Value, int] = {}
        self._counts: Counter[int] = Counter()

    def read(self, chunk: Chunk) -> Targets:
        targets = _coded_lists(chunk, self._lists)
        self._counts.update(targets.y.tolist())
        return targets

    @property
    def is_decided(self) -> bool:
        return len(self._lists) > _MOST_LISTS

    def notes(self, place: str) -> dict[str, Any]:
        cells = list(self._lists)
        is_stored = any(str(cell).startswith(ITEM) for cell in cells)
        at_spaces = not is_stored and all(len(split_labels(cell)) < 2 for cell in cells)
        counts: Counter[Value] = Counter()
        for code, cell in enumerate(cells):
            own = map(canonical, split_labels(cell, at_spaces))
            counts.update(dict.fromkeys(own, self._counts[code]))
        labels = in_order(list(merge_spellings(list(counts), list(counts.values()))))
        if self.is_decided or not 2 <= len(labels) <= _MOST_LABELS:
            raise DataError(
                f"{place} has {len(labels):,} labels in {len(cells):,} distinct lists. A "
                f"multilabel target takes 2 to {_MOST_LABELS:,}, in up to {_MOST_LISTS:,} lists."
            )
        return {"task": "multilabel", "classes": labels, "lists": cells, "at_spaces": at_spaces}


class KnownLists:
    def __init__(self, labels: Sequence[Value], at_spaces: bool) -> None:
        self._labels, self._at_spaces, self._has_warned = labels, at_spaces, False

    def read(self, chunk: Chunk) -> Targets:
        lists: dict[Value, int] = {}
        kept, codes = _coded_lists(chunk, lists)
        flags, unknown = flags_of(list(lists), self._labels, self._at_spaces)
        if unknown and not self._has_warned:
            self._has_warned = True
            message = "%s has labels that training never saw, such as %r; they are left out."
            _log.warning(message, chunk.file, unknown[0])
        return Targets(kept, flags[codes].toarray())


def flags_of(
    cells: Sequence[Value], labels: Sequence[Value], at_spaces: bool
) -> tuple[sparse.csr_array, list[str]]:
    """A 0/1 row for each cell, and what they name that is not among `labels`."""
    index, rows = Lookup(labels), [split_labels(cell, at_spaces) for cell in cells]
    places = {word: index(word) for word in dict.fromkeys(word for row in rows for word in row)}
    entries = {(i, places[word]) for i, row in enumerate(rows) for word in row if places[word] >= 0}
    positions = tuple(np.array(list(entries), int).reshape(-1, 2).T)
    flags = sparse.csr_array((np.ones(len(entries), np.uint8), positions), (len(rows), len(labels)))
    return flags, [word for word, place in places.items() if place < 0]


def is_list_column(column: Any) -> bool:
    return hasattr(column.type, "value_field")


def _coded_lists(chunk: Chunk, lists: dict[Value, int]) -> Targets:
    if is_list_column(column := labels_of(chunk)):
        joined = pc.binary_join(column.cast(pa.list_(pa.string())), ITEM)
        column = pc.binary_join_element_wise("", joined, ITEM)
    codes = coded(
        chunk, column, lambda cell: lists.setdefault(canonical(cell), len(lists)), blank=""
    )
    return Targets.without(codes == DROPPED, codes)
