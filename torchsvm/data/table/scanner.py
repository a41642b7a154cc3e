"""Reading a training table for the first time, while deciding what each column is."""

from dataclasses import replace

import numpy as np

from torchsvm.data.chunk import Chunk
from torchsvm.data.options import ReadOptions
from torchsvm.data.preprocessing import Column, Kind
from torchsvm.data.spelling import Vocabulary
from torchsvm.data.table.cells import FirstCells, check_finite
from torchsvm.data.table.kinds import FREE_TEXT, KINDS, TOLD, recognise
from torchsvm.data.table.matching import ColumnMatcher


class TableScanner:
    """Turns chunks of a table into raw numbers, one for each column but the target.

    A column counts as a number until the first chunk in which it has values decides its kind.
    """

    def __init__(self, first: Chunk, options: ReadOptions) -> None:
        told: dict[int, Kind] = {first.position(name): "number" for name in options.numeric}
        told |= {first.position(name): "category" for name in options.categorical}
        told |= {first.position(name): "ignored" for name in options.ignore}
        self.columns = [
            Column(name, told.get(index, "number"), note=TOLD * (index in told))
            for index, name in enumerate(first.names)
        ]
        target = first.target_position(options.target)
        self.target_name = first.names[target]
        self.columns[target] = Column(self.target_name, "label")
        self.vocabularies = {column.name: Vocabulary() for column in self.columns}
        self._inputs = [index for index in range(len(self.columns)) if index != target]
        self._undecided = {i for i in self._inputs if self.columns[i].kind == "number"}
        self._match = ColumnMatcher(self.columns, first.named)

    def read(self, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        """The chunk with its targets, and its raw numbers."""
        found = self._match(chunk)
        raw = np.empty((len(self._inputs), chunk.x.shape[0]))
        for slot, index in enumerate(self._inputs):
            column = self.columns[index]
            values, vocabulary = found.get(column.name), self.vocabularies[column.name]
            if index in self._undecided:
                first = FirstCells(chunk, column.name, values, len(self._inputs) == 1)
                if decided := recognise(first, column.note == TOLD):
                    column = self.columns[index] = decided
                    self._undecided.remove(index)
            raw[slot] = KINDS[column.kind].read(chunk, column, values, vocabulary.code)
            if vocabulary.is_overfull:
                self.columns[index] = Column(column.name, "ignored", note=FREE_TEXT)
                vocabulary.clear()
        check_finite(chunk, raw.T, [self.columns[index].name for index in self._inputs])
        return replace(chunk, labels=found.get(self.target_name)), raw.T
