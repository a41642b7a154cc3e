"""Lining a chunk's columns up with those that training saw."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.preprocessing import Column
from torchsvm.data.spelling import Lookup, fold_name


class ColumnMatcher:
    """Matches columns by name where both sides have names, and otherwise by position."""

    def __init__(self, columns: Sequence[Column], has_header: bool) -> None:
        self._columns = columns
        self._has_header = has_header
        self._positions: dict[tuple[Any, ...], dict[str, int]] = {}

    def __call__(self, chunk: Chunk) -> dict[str, Any]:
        """The chunk's columns under their training names. Only unused ones may be absent."""
        heading = (chunk.named, *chunk.names)
        if heading not in self._positions:
            by_name = chunk.named and self._has_header
            self._positions[heading] = self._by_name(chunk) if by_name else self._in_order(chunk)
        columns = chunk.x.columns
        return {name: columns[position] for name, position in self._positions[heading].items()}

    def _by_name(self, chunk: Chunk) -> dict[str, int]:
        names, positions = chunk.names, {}
        find, repeats = Lookup(names, fold_name), Counter(names)
        trained = {column.name for column in self._columns}
        for column in self._columns:
            position = find(column.name)
            # "A" stands in for "a" only if training did not have both.
            if position >= 0 and (names[position] == column.name or names[position] not in trained):
                positions[column.name] = position
                if repeats[names[position]] > 1:
                    raise DataError(f"{chunk.file} has two columns named {column.name!r}.")
        if absent := [c.name for c in self._columns if c.is_used and c.name not in positions]:
            raise DataError(
                f"{chunk.file} lacks the column{'s' * (len(absent) > 1)} {listing(absent)}. "
                f"Its columns are {listing(names)}."
            )
        return positions

    def _in_order(self, chunk: Chunk) -> dict[str, int]:
        width, full = chunk.x.shape[1], len(self._columns)
        width -= width > full and chunk.ends_blank
        unlabelled = sum(column.kind != "label" for column in self._columns)
        if width not in (full, unlabelled):
            raise DataError(
                f"{chunk.file} has {width} columns, but the training data had {unlabelled} besides "
                "the label. Without a header on both, columns are matched by position."
            )
        names = [column.name for column in self._columns if width == full or column.kind != "label"]
        return {name: position for position, name in enumerate(names)}
