"""What a target of class labels means: which are missing, which are one class, and their codes.

The rest of the package sees only a code for each row, and the strata that a split keeps in
proportion.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import ALWAYS_MISSING, USUALLY_MISSING
from torchsvm.data.spelling import Lookup, Value, Vocabulary, fold, merge_spellings
from torchsvm.data.table.cells import map_distinct

_DROPPED = -2  # the code of a row that is left out; -1 is a class that training never saw
_FEW_CLASSES = 20  # this many are plausible as classes even in a tiny file
_FEW_FRACTIONS = 11  # ratings from 0 to 5 in halves
_FEW_ROWS = 5  # so few labels may all differ by chance


class TrainingTarget:
    """Codes and counts the labels of the training files, whose classes are known only after."""

    def __init__(self) -> None:
        self._labels, self._counts = Vocabulary(), np.zeros(0, np.int64)

    def read(self, chunk: Chunk, x: Matrix) -> tuple[Matrix, np.ndarray]:
        """The rows of `x` that are kept, and the codes of their labels."""
        x, codes = _labelled_rows(chunk, x, self._labels.code)
        self._counts = np.pad(self._counts, (0, len(self._labels) - len(self._counts)))
        self._counts += np.bincount(codes, minlength=len(self._labels))
        return x, codes

    @property
    def is_hopeless(self) -> bool:
        """Whether `notes` will refuse the target, whatever rows follow."""
        return self._labels.is_overfull

    def notes(self, place: str) -> dict[str, Any]:
        """What the store keeps for `StoredTarget`. `place` names the target in errors."""
        labels, counts = list(self._labels), self._counts.tolist()
        classes, rows = list(merge_spellings(labels, counts)), sum(counts)
        if not classes:
            raise DataError(f"{place}: every label is missing.")
        if len(classes) == 1:
            raise DataError(
                f"{place} has only one class, {classes[0]!r}. Training needs two or more."
            )
        has_fractions = any(isinstance(value, float) for value in classes)
        few = _FEW_FRACTIONS if has_fractions else _FEW_CLASSES
        is_many = len(classes) > few or len(classes) == rows > _FEW_ROWS
        seldom_repeats = 2 * len(classes) > rows
        if self.is_hopeless or has_fractions + is_many + seldom_repeats >= 2:
            raise DataError(
                f"{place} looks continuous or like an identifier, not like class labels: it has "
                f"{len(classes):,} distinct values in {rows:,} rows, such as "
                f"{listing(classes[:3])}. Set `target` to a column of classes, or group the values."
            )
        if any(isinstance(value, str) for value in classes):
            classes = list(map(str, classes))
        elif has_fractions:
            classes = list(map(float, classes))
        return {"classes": sorted(classes), "labels": labels, "counts": counts}


class StoredTarget:
    """The meaning of a store's codes. Each class is a stratum."""

    def __init__(self, notes: dict[str, Any]) -> None:
        self.classes: list[Value] = notes["classes"]
        self.stratum_of_code = np.array(list(map(Lookup(self.classes), notes["labels"])))
        self.stratum_sizes = np.bincount(self.stratum_of_code, notes["counts"]).astype(np.int64)


class KnownTarget:
    """Reads the labels of later files as indices into the classes that training found."""

    def __init__(self, classes: Sequence[Value]) -> None:
        self._index = Lookup(classes)

    def read(self, chunk: Chunk, x: Matrix) -> tuple[Matrix, np.ndarray]:
        return _labelled_rows(chunk, x, self._index)


def _labelled_rows(
    chunk: Chunk, x: Matrix, code: Callable[[Value], int]
) -> tuple[Matrix, np.ndarray]:
    notation = chunk.notation
    # "None" and "-" are missing features, but they can be classes.
    is_declared = chunk.labels is not None and pa.types.is_dictionary(chunk.labels.type)
    usual = () if is_declared else USUALLY_MISSING
    words = () if notation.missing_labels == "keep" else (*usual, *notation.told_missing)
    missing = set(map(fold, (*ALWAYS_MISSING, *words)))

    def read(value: Value | None) -> int:
        if value is not None and fold(value) not in missing:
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
    codes = map_distinct(chunk, None, chunk.labels, read).astype(np.int64)
    kept = np.flatnonzero(codes != _DROPPED)
    return (x, codes) if len(kept) == len(codes) else (x[kept], codes[kept])
