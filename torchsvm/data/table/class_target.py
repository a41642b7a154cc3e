"""A target of class labels: which are one class, and whether they are classes at all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.spelling import Lookup, Value, Vocabulary, fold, merge_spellings
from torchsvm.data.table.target import (
    DROPPED,
    OtherTaskError,
    Targets,
    TrainingTarget,
    coded,
    labels_of,
)
from torchsvm.data.table.task_guess import are_lists, are_quantities, looks_continuous

_PLAINLY_MANY = 5000  # distinct labels, from which the task is judged before the files end


class ClassTarget(TrainingTarget):
    """With `may_be_other`, the labels may turn out to be numbers or lists."""

    def __init__(self, name: str | None, may_be_other: bool) -> None:
        self._labels, self._counts = Vocabulary(), np.zeros(0, np.int64)
        self._name, self._may_be_other = name, may_be_other

    def read(self, chunk: Chunk) -> Targets:
        codes = coded(chunk, labels_of(chunk), self._labels.code)
        targets = Targets.without(codes == DROPPED, codes)
        self._style = chunk.notation, chunk.open_ended
        self._counts = np.pad(self._counts, (0, len(self._labels) - len(self._counts)))
        self._counts += np.bincount(targets.y, minlength=len(self._labels))
        return targets

    @property
    def is_decided(self) -> bool:
        is_many = self._may_be_other and len(self._labels) > _PLAINLY_MANY
        has_fractions = is_many and any(isinstance(label, float) for label in self._labels)
        return has_fractions or self._labels.is_overfull

    def notes(self, place: str) -> dict[str, Any]:
        merged = self._merged(place)
        if len(classes := list(merged)) == 1:
            raise DataError(
                f"{place} has only one class, {classes[0]!r}. Training needs two or more; to find "
                "the rows that are unlike these, set `model.task` to one_class."
            )
        if self._may_be_other and are_lists(classes, *self._style, place):
            raise OtherTaskError("multilabel")
        if self._may_be_other and are_quantities(merged, self._name, place):
            raise OtherTaskError("regression")
        if self._labels.is_overfull or looks_continuous(merged):
            raise DataError(
                f"{place} looks continuous or like an identifier, not like class labels: it has "
                f"{len(classes):,} distinct values in {sum(merged.values()):,} rows, such as "
                f"{listing(classes[:3])}. Set `target` to a column of classes (0 is the first), "
                "or `model.task` to regression."
            )
        return {"task": "classification", "classes": in_order(classes), **self._codes()}

    def _merged(self, place: str) -> dict[Value, int]:
        if not (merged := merge_spellings(list(self._labels), self._counts.tolist())):
            raise DataError(f"{place}: every label is missing.")
        return merged

    def _codes(self) -> dict[str, Any]:
        return {"labels": list(self._labels), "counts": self._counts.tolist()}


class NormalTarget(ClassTarget):
    """For a one-class SVM, which needs no labels. If there are any, the commonest is normal."""

    def __init__(self) -> None:
        super().__init__(None, may_be_other=False)

    def read(self, chunk: Chunk) -> Targets:
        if chunk.labels is None or chunk.labels.null_count == len(chunk.labels):
            return Targets(slice(None), np.zeros(chunk.x.shape[0], np.int64))
        return super().read(chunk)

    def notes(self, place: str) -> dict[str, Any]:
        if self._labels.is_overfull:
            raise DataError(f"{place} has too many values to mark anomalies. Put it in `ignore`.")
        normal = list(self._merged(place))[:1] if self._labels else []
        return {"task": "one_class", "classes": normal, **self._codes()}


class KnownClasses:
    """Reads the labels of later files as indices into the classes that training found."""

    def __init__(self, classes: Sequence[Value]) -> None:
        self._index = Lookup(classes)

    def read(self, chunk: Chunk) -> Targets:
        codes = coded(chunk, labels_of(chunk), self._index)
        return Targets.without(codes == DROPPED, codes)


class KnownNormal:
    """Gives each label a code. The normal one, if training found it, has 0; so have no labels."""

    def __init__(self, normal: Sequence[Value]) -> None:
        self._codes = {fold(label): 0 for label in normal}

    def read(self, chunk: Chunk) -> Targets:
        if chunk.labels is None or chunk.labels.null_count == len(chunk.labels):
            return Targets(slice(None), np.zeros((chunk.x.shape[0], 1), np.int64))
        known = self._codes
        codes = coded(
            chunk, labels_of(chunk), lambda label: known.setdefault(fold(label), len(known))
        )
        return Targets.without(codes == DROPPED, codes[:, None])


def in_order(labels: Sequence[Value]) -> list[Any]:
    """Sorted, and all of one type."""
    if any(isinstance(value, str) for value in labels):
        return sorted(map(str, labels))
    has_fractions = any(isinstance(value, float) for value in labels)
    return sorted(map(float, labels)) if has_fractions else sorted(labels)
