"""A target of numbers, in one column or several."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.table import cells
from torchsvm.data.table.target import Targets, TrainingTarget, label_columns


class NumberTarget(TrainingTarget):
    """Later files are read in the `units` that training found."""

    def __init__(self, names: Sequence[Any], units: Sequence[str] = ()) -> None:
        self._names, self._units = list(names), list(units)
        self._lowest, self._highest = np.full(len(names), np.inf), np.full(len(names), -np.inf)

    def read(self, chunk: Chunk) -> Targets:
        if len(columns := [column for _, column in label_columns(chunk, self._names)]) != len(
            self._names
        ):
            raise DataError(f"{chunk.file} has {len(columns)} targets, not {len(self._names)}.")
        named = list(zip(map(str, self._names), columns, strict=True))
        self._units = self._units or [
            cells.FirstCells(chunk, *one, False).unit or "" for one in named
        ]
        parts = zip(named, self._units, strict=True)
        try:
            y = np.stack([cells.numbers(chunk, *one, unit) for one, unit in parts], 1)
        except DataError as error:  # the rest of its advice is for features
            raise DataError(re.sub("; in training, .*", ".", str(error))) from None
        is_faulty = np.isinf(y) if chunk.notation.missing_labels == "drop" else ~np.isfinite(y)
        for row, place in np.argwhere(is_faulty)[:1]:
            cause = "missing. Fill it in, or set `missing_labels` to 'drop' to leave such rows out"
            cause = cause if np.isnan(y[row, place]) else "infinite"
            raise chunk.error(row, named[place][0], f"the target is {cause}.")
        targets = Targets.without(np.isnan(y).any(1), y)
        self._lowest = np.minimum(self._lowest, targets.y.min(0, initial=np.inf))
        self._highest = np.maximum(self._highest, targets.y.max(0, initial=-np.inf))
        return targets

    def notes(self, place: str) -> dict[str, Any]:
        if (self._lowest > self._highest).any():
            raise DataError(f"{place}: every target is missing.")
        if (self._lowest == self._highest).all():
            raise DataError(f"{place} is the same in every row, so there is nothing to learn.")
        return {"task": "regression", "classes": self._names, "units": self._units}
