"""Reading a training table for the first time, while deciding what each column is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchsvm.data.chunk import Chunk, as_labels
from torchsvm.data.errors import DataError, listing
from torchsvm.data.options import ReadOptions
from torchsvm.data.preprocessing import Column, Kind
from torchsvm.data.spelling import Vocabulary
from torchsvm.data.strings.features import Cells
from torchsvm.data.table.cells import FirstCells, check_finite
from torchsvm.data.table.kinds import (
    IDENTIFIER,
    KINDS,
    TOLD,
    image_positions,
    recognise,
    strings_of,
)
from torchsvm.data.table.matching import ColumnMatcher
from torchsvm.data.table.row_columns import ROLES, read_groups, read_weights


class TableScanner:
    """Turns chunks of a table into raw numbers, one for each column but the `targets`.

    A column counts as a number until the first chunk in which it has values decides its kind.
    """

    def __init__(
        self, first: Chunk, options: ReadOptions, targets: Sequence[int], embedded: Kind | None
    ) -> None:
        """`embedded` is the kind of column that a pretrained network is there for."""
        told: dict[int, Kind] = {first.position(name): "number" for name in options.numeric}
        told |= {first.position(name): "category" for name in options.categorical}
        told |= {first.position(name): "text" for name in options.texts}
        told |= {first.position(name): "ignored" for name in options.ignore}
        if embedded == "image":
            told[_image_position(first, options, [*told, *targets])] = "image"
        elif options.image is not None:
            raise DataError("`image` needs a `network.pretrained` that takes images.")
        self._about_text = options.text == "auto", embedded == "text"
        self.columns = [
            Column(
                name, told.get(index, "number"), note=TOLD * (told.get(index, "image") != "image")
            )
            for index, name in enumerate(first.names)
        ]
        self.roles: dict[str, str] = {}
        for role, note in ROLES.items():
            if (given := getattr(options, role)) is not None:
                name = self.roles[role] = first.names[position := first.position(given)]
                if position in targets:
                    raise DataError(f"{first.file}: {name!r} cannot be both `target` and `{role}`.")
                if not self.columns[position].is_string:
                    self.columns[position] = Column(name, "ignored", note=note)
        self._targets = [first.names[position] for position in targets]
        for position, name in zip(targets, self._targets, strict=True):
            self.columns[position] = Column(name, "label")
        self.vocabularies = {column.name: Vocabulary() for column in self.columns}
        self._inputs = [i for i, column in enumerate(self.columns) if column.kind != "label"]
        self._undecided = {i for i in self._inputs if self.columns[i].kind in ("number", "text")}
        self._match = ColumnMatcher(self.columns, first.named)

    def read(self, chunk: Chunk) -> tuple[Chunk, np.ndarray, Any, Any, Cells]:
        """The chunk with its targets, its raw numbers, any weights and groups, and its strings."""
        found = self._match(chunk)
        for name in {*self._targets, *self.roles.values()} - found.keys():
            raise DataError(f"{chunk.file} lacks the column {name!r}.")
        raw = np.empty((len(self._inputs), chunk.x.shape[0]))
        for slot, index in enumerate(self._inputs):
            column = self.columns[index]
            values, vocabulary = found.get(column.name), self.vocabularies[column.name]
            if index in self._undecided:
                first = FirstCells(
                    chunk, column.name, values, len(self._inputs) == 1, *self._about_text
                )
                if decided := recognise(first, column.kind if column.note == TOLD else None):
                    column = self.columns[index] = decided
                    self._undecided.remove(index)
            raw[slot] = KINDS[column.kind].read(chunk, column, values, vocabulary.code)
            if vocabulary.is_overfull:
                self.columns[index] = Column(column.name, "ignored", note=IDENTIFIER)
                vocabulary.clear()
        check_finite(chunk, raw.T, [self.columns[index].name for index in self._inputs])
        weights, groups = (
            read(chunk, self.roles[role], found[self.roles[role]]) if role in self.roles else None
            for role, read in (("weight", read_weights), ("group", read_groups))
        )
        strings = {c.name: strings_of(chunk, c, found[c.name]) for c in self.columns if c.is_string}
        labels = as_labels([found[name] for name in self._targets], self._targets)
        return replace(chunk, labels=labels), raw.T, weights, groups, strings


def _image_position(first: Chunk, options: ReadOptions, taken: Sequence[int]) -> int:
    if options.image is not None:
        return first.position(options.image)
    found = [position for position in image_positions(first) if position not in taken]
    if len(found) != 1:
        raise DataError(
            f"{first.file} has {len(found) or 'no'} columns with the names of image files. Set "
            f"`image` to the one that the network is to take, of {listing(first.names)}."
        )
    return found[0]
