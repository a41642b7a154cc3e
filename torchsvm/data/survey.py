"""Reading a training table for the first time: deciding what each column is."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from torchsvm.data import cells
from torchsvm.data.chunk import Chunk
from torchsvm.data.matching import Matcher
from torchsvm.data.notation import is_number
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Kind
from torchsvm.data.vocabulary import MOST_VALUES, Vocabulary

TOLD = "as the options say"
FREE_TEXT = "an identifier or free text"
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|index)$|^id[\W_]|^unnamed: 0$)|[a-z]I[dD]$")


class Survey:
    """Turns chunks of a table into raw numbers, one for each column but the label.

    A column's kind is decided by the first chunk in which it has values.
    """

    def __init__(self, first: Chunk, options: ReadOptions) -> None:
        told: dict[int, Kind] = {first.position(name): "number" for name in options.numeric}
        told |= {first.position(name): "category" for name in options.categorical}
        told |= {first.position(name): "ignored" for name in options.ignore}
        told[first.target_position(options.target)] = "label"
        self.columns = [
            Column(
                name, told.get(i, "number"), note=TOLD if told.get(i, "label") != "label" else ""
            )
            for i, name in enumerate(first.names)
        ]
        self.vocabularies = {column.name: Vocabulary() for column in self.columns}
        self._undecided = set(range(len(self.columns))) - set(told)
        self._match = Matcher(self.columns, first.named)

    def read(self, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        """The chunk with its labels, and its numbers, dates and category codes."""
        found = self._match(chunk)
        raw = np.empty((len(self.columns) - 1, chunk.x.shape[0]))
        names: list[str] = []
        for index, column in enumerate(self.columns):
            values = found.get(column.name)
            if column.kind == "label":
                chunk = replace(chunk, labels=values)
                continue
            if index in self._undecided and (decided := self._decide(chunk, index, values)):
                column = self.columns[index] = decided
                self._undecided.remove(index)
            raw[len(names)] = self._convert(chunk, column, values)
            names.append(column.name)
            if len(self.vocabularies[column.name]) > MOST_VALUES:
                self.columns[index] = Column(column.name, "ignored", note=FREE_TEXT)
                self.vocabularies[column.name].clear()
        cells.check_finite(chunk, raw.T, names)
        return chunk, raw.T

    def _convert(self, chunk: Chunk, column: Column, values: Any) -> np.ndarray | float:
        if column.kind == "number":
            return cells.numbers(chunk, column.name, values)
        if column.kind == "date":
            return cells.dates(chunk, column.name, values, column.date_format)
        if column.kind == "category":
            return cells.categories(chunk, column.name, values, self.vocabularies[column.name].code)
        return 0.0

    def _decide(self, chunk: Chunk, index: int, values: Any) -> Column | None:
        name = self.columns[index].name
        if pa.types.is_nested(values.type) or "binary" in str(values.type):
            return Column(name, "ignored", note=f"of type {values.type}")
        if cells.is_dated(values):
            return Column(name, "date")
        if not cells.is_numeric(values):
            text = cells.as_text(chunk, name, values)
            if not (sample := cells.sample(chunk, text)):
                return None
            if pa.types.is_dictionary(values.type):
                return Column(name, "category")
            if not _holds_numbers(sample):
                written = cells.date_format(chunk, name, text)
                return (
                    Column(name, "date", date_format=written)
                    if written
                    else Column(name, "category")
                )
        numbers = cells.numbers(chunk, name, values)
        if np.isnan(numbers).all():
            return None
        may_count_rows = index == 0 and len(self.columns) > 3
        if _is_identifier(name, numbers, may_count_rows):
            return Column(name, "ignored", note="an identifier")
        return Column(name, "number")


def _holds_numbers(sample: list[str]) -> bool:
    """Whether these distinct cells are numbers, but for a few strays that will be reported.

    Mixed codes ("A/5 21171", "113803") and short scales ("1", "2", "3+") are categories.
    """
    numbers = [cell for cell in sample if is_number(cell)]
    strays = len(sample) - len(numbers)
    is_measured = len(numbers) >= 8 or any("." in cell or "," in cell for cell in numbers)
    return not strays or (is_measured and strays < len(numbers) and strays <= 3 + len(sample) / 20)


def _is_identifier(name: str, numbers: np.ndarray, may_count_rows: bool) -> bool:
    if _IDENTIFIER.search(name):
        is_whole = bool((numbers == np.round(numbers)).all())
        return is_whole and len(np.unique(numbers)) > 0.9 * len(numbers)
    return may_count_rows and len(numbers) >= 20 and bool((np.diff(numbers) == 1).all())
