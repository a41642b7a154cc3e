"""The columns that say something about a row without being features: its weight and its group."""

import zlib
from typing import Any

import numpy as np

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.spelling import Value, fold
from torchsvm.data.table import cells

# By option, with the note that such a column gets.
ROLES = {"id": "copied to the predictions", "weight": "the weights", "group": "the groups"}


def read_weights(chunk: Chunk, name: str, column: Any) -> np.ndarray:
    unit = cells.FirstCells(chunk, name, column, is_only_input=False).unit
    weights = cells.numbers(chunk, name, column, unit or "")
    for row in np.flatnonzero(~((weights >= 0) & (weights <= np.finfo(np.float32).max)))[:1]:
        found = "missing" if np.isnan(weights[row]) else weights[row]
        raise chunk.error(
            row, name, f"a weight must be a number of at least 0, but this is {found}."
        )
    return weights


def read_groups(chunk: Chunk, name: str, column: Any) -> np.ndarray:
    """A hash of each row's group. Groups that share one by chance are merely held out together."""

    def read(value: Value | None) -> int:
        if value is None or chunk.notation.is_missing(str(value), is_declared=True):
            raise DataError("the group is missing. Fill it in, if need be with a value of its own.")
        return zlib.crc32(fold(value).encode())

    return cells.map_distinct(chunk, name, column, read)
