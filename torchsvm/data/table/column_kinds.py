"""Reading a training table for the first time: deciding what each column is."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import listing
from torchsvm.data.notation import is_number
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Kind
from torchsvm.data.table import cells
from torchsvm.data.table.identifiers import is_identifier
from torchsvm.data.table.matching import Matcher
from torchsvm.data.table.units import find_unit, split_unit
from torchsvm.data.table.vocabulary import MOST_VALUES, Vocabulary

TOLD = "as the options say"
FREE_TEXT = "an identifier or free text"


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
        self._undecided = {i for i, column in enumerate(self.columns) if column.kind == "number"}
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
            return cells.numbers(chunk, column.name, values, column.unit)
        if column.kind == "date":
            return cells.dates(chunk, column.name, values, column.date_format)
        if column.kind == "category":
            return cells.categories(chunk, column.name, values, self.vocabularies[column.name].code)
        return 0.0

    def _decide(self, chunk: Chunk, index: int, values: Any) -> Column | None:
        column, unit = self.columns[index], ""
        name, is_told = column.name, column.note == TOLD
        if pa.types.is_nested(values.type) or "binary" in str(values.type):
            return column if is_told else Column(name, "ignored", note=f"of type {values.type}")
        if cells.is_dated(values):
            return column if is_told else Column(name, "date")
        if not cells.is_numeric(values):
            text = cells.as_text(chunk, name, values)
            if not (sample := cells.sample(chunk, text)):
                return None
            found = find_unit(sample)
            if is_told:
                return replace(column, unit=found or split_unit(sample[0])[1])
            if pa.types.is_dictionary(values.type):
                return Column(name, "category")
            if found != "" and (written := cells.date_format(chunk, name, text)):
                return Column(name, "date", date_format=written)
            if found is None:
                return Column(name, "category")
            if not (unit := found):
                _check_mostly_numbers(chunk, name, text, sample)
        numbers = cells.numbers(chunk, name, values, unit)
        if np.isnan(numbers).all():
            return None
        if not (is_told or unit) and is_identifier(name, numbers, len(self.columns) <= 2):
            return Column(name, "ignored", note="an identifier")
        return replace(column, unit=unit)


def _check_mostly_numbers(chunk: Chunk, name: str, text: Any, sample: list[str]) -> None:
    """A few words can fill most rows. Then the numbers are the odd cells, and are named."""
    if not (words := [cell for cell in sample if not is_number(cell)]):
        return
    numbers = list(filter(is_number, sample))
    has_word, has_number = (np.asarray(pc.is_in(text, pa.array(c))) for c in (words, numbers))
    if has_word.sum() > has_number.sum() and len(sample) < cells.SAMPLE:
        cause = (
            f"most cells are words ({listing(words, 3)}), but some are numbers: "
            f"{listing(numbers, 5)}. Correct them, or name the words in the option `missing`, "
            "or put the column in `categorical` or `ignore`."
        )
        raise chunk.error(has_number.argmax(), name, cause)
