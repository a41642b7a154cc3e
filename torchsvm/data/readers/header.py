"""Telling a table's header from the titles above it and the data below it."""

import re
from collections.abc import Sequence

from torchsvm.data.notation import Notation, is_number
from torchsvm.data.spelling import Lookup, fold_name

MOST_TITLE_ROWS = 30  # further down, a cell that reads like a column's name is data
_LABEL_HEADINGS = ("label", "target", "class")
_YEAR = re.compile(r"(19|20)\d\d")


def is_title(row: list[str], width: int) -> bool:
    """Whether the row is a few words where data would have `width` fields."""
    is_padded = not row[-1] and 2 * sum(map(bool, row)) <= width
    return (len(row) < width or is_padded) and not any(map(is_number, row))


def is_lone_cell(row: list[str], fewest_fields: int = 3) -> bool:
    """Whether only the first field is filled. Of two fields, one is often just missing."""
    return len(row) >= fewest_fields and not any(row[1:])


def is_lone_word(row: list[str], fewest_fields: int = 3) -> bool:
    return is_lone_cell(row, fewest_fields) and not is_number(row[0])


class FirstRows:
    """The first rows of a table whose data has `width` fields."""

    def __init__(self, rows: list[list[str]], width: int, notation: Notation) -> None:
        self._rows = rows
        self._width = width
        self._is_missing = notation.is_missing
        body = [row for row in rows[len(rows) // 2 :] if len(row) == width]
        # A later section repeats the header, which is above the first number, under its own title.
        top = rows[: next((i for i, row in enumerate(rows) if any(map(is_number, row))), 0) or 1]
        body = [row for row in body if row not in top and not is_title(row, width)] or body
        self._numeric = {
            position
            for position, cells in enumerate(zip(*body, strict=True))
            if (filled := {cell for cell in cells if not self._is_missing(cell)})
            and all(map(is_number, filled))
        }

    def split(self, has_header: bool | None, names: Sequence[str]) -> tuple[int | None, int]:
        """The index of the header, if there is one, and that of the first row of data."""
        header = None if has_header is False else self._row_with(names)
        if header is None and has_header is not False:
            header = self._likely_header(is_certain=bool(has_header))
        if header is None:
            # Titles are skipped, but a short row of numbers is data, to be reported as faulty.
            is_data = (
                (self._fits(index) and not is_lone_word(row)) or sum(map(is_number, row)) > 1
                for index, row in enumerate(self._rows)
            )
            return None, next((index for index, found in enumerate(is_data) if found), 0)
        has_units = any(map(self._is_units, self._rows[header + 1 : header + 2]))
        return header, header + 1 + has_units

    def _row_with(self, names: Sequence[str]) -> int | None:
        """The first row with the most of `names`. Numbers count only if all cells are names."""
        find = Lookup(names, fold_name)

        def matches(row: list[str]) -> int:
            found = {cell for cell in row if find(cell.removeprefix("# ")) >= 0}
            is_all_names = len(found) == len(row) > 1
            return len(found) if is_all_names else sum(not is_number(cell) for cell in found)

        rows = self._rows[: MOST_TITLE_ROWS if names else 0]
        scores = [matches(row) if 2 * len(row) > self._width else 0 for row in rows]
        return scores.index(max(scores)) if any(scores) else None

    def _likely_header(self, is_certain: bool) -> int | None:
        """Of the well-filled rows above the data, the one with the most distinct cells."""
        rows, indices = self._rows, range(len(self._rows))
        filled = [index for index in indices if 2 * sum(map(bool, rows[index])) > self._width]
        first = next(filter(self._fits, filled), 0)
        if self._has_numbered_names(first):
            return first
        first_data = next(filter(self._is_data, indices), first + 1)
        return max(
            (index for index in filled if index < first_data),
            key=lambda index: (len(rows[index]) == self._width, len(set(rows[index]) - {""})),
            default=first if is_certain else None,
        )

    def _fits(self, index: int) -> bool:
        return len(self._rows[index]) == self._width and not self._rows[index][0].startswith("# ")

    def _is_data(self, index: int) -> bool:
        """Whether the row has numbers where the rows below do, or shares a word with them."""
        if not self._fits(index):
            return False
        cells = [self._rows[index][position] for position in self._numeric]
        numbers = sum(map(is_number, cells))
        words = sum(not self._is_missing(cell) for cell in cells) - numbers
        return (numbers > 0 and not words) or (numbers >= words and self._shares_a_word(index))

    def _shares_a_word(self, index: int) -> bool:
        return any(
            cell == other and cell and not is_number(cell)
            for below in self._rows[index + 1 :]
            if below != self._rows[index]  # joined files repeat their header
            for cell, other in zip(self._rows[index], below, strict=False)
        )

    def _has_numbered_names(self, index: int) -> bool:
        """Whether the row is like "400,410,label", or "0,1,2,3" as pandas names bare columns.

        So is "2019,2020,2021", if one of the years heads a column of words.
        """
        cells = [cell for cell in self._rows[index] if cell]
        numbers = [cell for cell in cells if is_number(cell)]
        counts_up = len(cells) > 3 and numbers == list(map(str, range(max(len(numbers), 3))))
        has_target = bool(numbers) and any(cell.lower() in _LABEL_HEADINGS for cell in cells)
        are_years = len(set(numbers)) == len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers))
        heads_words = are_years and any(
            is_number(name)
            and not any(map(is_number, below))
            and not all(map(self._is_missing, below))
            for name, *below in zip(
                *(r for r in self._rows[index:] if len(r) == self._width), strict=True
            )
        )
        return (counts_up or has_target or heads_words) and not self._shares_a_word(index)

    def _is_units(self, row: list[str]) -> bool:
        """Whether the row has only words or dashes, and those only above numbers."""
        return all(
            position in self._numeric
            and not is_number(cell)
            and (cell == "-" or not self._is_missing(cell))
            for position, cell in enumerate(row)
            if cell
        )
