"""Which kind of target a file has, and what a store's codes for it mean."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.preprocessing import Preprocessing
from torchsvm.data.spelling import Lookup, Value
from torchsvm.data.table import cells
from torchsvm.data.table.class_target import ClassTarget, KnownClasses, KnownNormal, NormalTarget
from torchsvm.data.table.label_targets import (
    FlagTarget,
    KnownLists,
    ListTarget,
    are_flags,
    flags_of,
    is_list_column,
)
from torchsvm.data.table.number_target import NumberTarget
from torchsvm.data.table.target import Targets, TrainingTarget, label_columns
from torchsvm.data.table.task_guess import are_lists

TASK_NAMES = ("auto", "classification", "regression", "multilabel", "one_class")


def training_target(first: Chunk, names: Sequence[Any], task: str, place: str) -> TrainingTarget:
    """For the `first` chunk, with its labels. `names` are their columns', if they have any."""
    if task == "one_class":
        return NormalTarget()
    columns = label_columns(first)
    if len(columns) > 1:
        if task == "classification":
            raise DataError(
                f"{place}: classes take one column; for several, leave out `model.task`."
            )
        names = names or range(len(columns))
        is_multilabel = task == "multilabel" or (task == "auto" and are_flags(first))
        return FlagTarget(names) if is_multilabel else NumberTarget(names)
    if task == "regression":
        return NumberTarget(names or ["target"])
    column = columns[0][1]
    if task == "multilabel" or (task == "auto" and is_list_column(column)):
        return ListTarget()
    if task == "auto" and not cells.is_numeric(column):
        # Now, since classes would refuse an empty cell.
        words = cells.first_words(first, cells.as_text(first, None, column))
        if are_lists(words, first.notation, first.open_ended, place):
            return ListTarget()
    return ClassTarget(next(iter(names), None), may_be_other=task == "auto")


def known_target(schema: Preprocessing) -> Callable[[Chunk], Targets]:
    """Reads the labels of later files, encoded as the schema's task encodes them."""
    if schema.task == "regression":
        return NumberTarget(schema.classes, schema.target_units).read
    if schema.task == "one_class":
        return KnownNormal(schema.classes).read
    if schema.task == "classification":
        return KnownClasses(schema.classes).read
    flags, lists = FlagTarget(schema.classes), KnownLists(schema.classes, schema.splits_at_spaces)
    return lambda chunk: (flags if len(label_columns(chunk)) > 1 else lists).read(chunk)


class StoredTarget:
    """The meaning of a store's codes, from the `notes` of its `TrainingTarget`.

    Attributes:
        decode: From what the store holds to encoded targets.
        stratum_of_code: Each class is a stratum. Other targets have a single one.
    """

    decode: Callable[[np.ndarray], np.ndarray] | None = None

    def __init__(self, notes: dict[str, Any], rows: int) -> None:
        self.classes: list[Value] = notes["classes"]
        codes = np.array([*map(Lookup(self.classes), notes.get("labels", ()))] or [0])
        self.stratum_of_code = np.zeros(len(notes.get("lists", codes)), int)
        self.stratum_sizes = np.array([rows])
        if notes["task"] == "classification":
            self.stratum_of_code, self.decode = codes, codes.take
            self.stratum_sizes = np.bincount(codes, notes["counts"]).astype(np.int64)
        elif notes["task"] == "one_class":
            self.decode = (codes[:, None] != 0).astype(np.int64).__getitem__
        elif "lists" in notes:
            flags = flags_of(notes["lists"], self.classes, notes["at_spaces"])[0]
            self.decode = lambda codes: flags[codes].toarray()
