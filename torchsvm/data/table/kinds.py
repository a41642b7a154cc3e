"""The kinds of column: how each is recognised, read and fitted to the training rows.

To add one, write a subclass of `ColumnKind`, enter it in `KINDS`, and add its name to `Kind`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import ISO, SECONDS_A_DAY, is_number
from torchsvm.data.preprocessing import IMAGE_NAME, Column, Kind
from torchsvm.data.spelling import Value, canonical, merge_spellings
from torchsvm.data.strings.prose import has_text_heading, is_prose, lacks_words, mean_words
from torchsvm.data.strings.terms import LETTERS
from torchsvm.data.table import cells
from torchsvm.data.table.cells import FirstCells
from torchsvm.data.table.identifiers import is_identifier
from torchsvm.data.table.statistics import ColumnSummary
from torchsvm.data.table.units import split_unit

Coder = Callable[[Value], int]
TOLD = "as the options say"
IDENTIFIER = "an identifier or a name; for its words, list it in `text`"
EMPTY = "empty"
_MOST_CATEGORIES = 100  # each is a dense feature, so the rarest cost more than they tell
_FEW_WORDS = 20  # this many are plausible as categories even if they seldom repeat
_SENTENCE_WORDS = 4  # cells with fewer that repeat are categories, such as 'Strongly agree'


class ColumnKind(ABC):
    is_coded = False  # whether `read` gives codes of words, which are counted and never scaled

    @abstractmethod
    def recognise(self, first: FirstCells) -> Column | None:
        """The column, if its first cells show it to be of this kind."""

    @abstractmethod
    def read(self, chunk: Chunk, column: Column, values: Any, code: Coder) -> np.ndarray:
        """A raw number for each cell. A missing one is NaN, or -1 among codes."""

    def fit(self, column: Column, seen: ColumnSummary) -> Column:
        """The column with what the training rows tell of it, apart from its scaling."""
        if seen.missing == seen.rows:
            return Column(column.name, "ignored", note=EMPTY)
        note = f"{seen.missing:,} missing, filled with the mean" if seen.missing else ""
        return replace(column, fill=seen.mean, note=note)


class Ignored(ColumnKind):
    def recognise(self, first: FirstCells) -> Column | None:
        note = f"of type {first.values.type}"
        return Column(first.name, "ignored", note=note) if first.is_opaque else None

    def read(self, chunk: Chunk, column: Column, values: Any, code: Coder) -> np.ndarray:
        return np.zeros(chunk.x.shape[0])

    def fit(self, column: Column, seen: ColumnSummary) -> Column:
        return column


class Date(ColumnKind):
    """Read as days since 1970."""

    def recognise(self, first: FirstCells) -> Column | None:
        if cells.is_dated(first.values):
            return Column(first.name, "date")
        if first.is_declared_category or first.unit == "":  # 20240131 stays a number
            return None
        written = self._format(first.chunk, first.name, first.words)
        return Column(first.name, "date", date_format=written) if written else None

    def read(self, chunk: Chunk, column: Column, values: Any, code: Coder) -> np.ndarray:
        if not cells.is_dated(values):
            name, usual = column.name, column.date_format
            text = cells.as_text(chunk, name, values)
            written = self._format(chunk, name, cells.first_words(chunk, text), usual)
            written = written or usual or ISO
            with suppress(pa.ArrowInvalid):
                values = text.cast(pa.timestamp("us")) if written == ISO else text
            if not cells.is_dated(values):
                date = chunk.notation.date
                return cells.map_distinct(chunk, name, text, lambda c: date(c or "", written))
        microseconds = values.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return np.asarray(microseconds.cast(pa.float64(), safe=False)) / (1e6 * SECONDS_A_DAY)

    def _format(self, chunk: Chunk, name: str, words: list[str], usual: str = "") -> str | None:
        try:
            return chunk.notation.date_format(name, words, usual)
        except DataError as cause:
            raise DataError(f"{chunk.file}, column {name!r}: {cause}") from None


class StringKind(Ignored):
    """Its cells are kept as strings, and its raw numbers mean nothing."""

    def strings(self, chunk: Chunk, column: Column, values: Any) -> list[str]:
        return cells.as_text(chunk, column.name, values).fill_null("").to_pylist()


class Text(StringKind):
    def recognise(self, first: FirstCells) -> Column | None:
        if not first.may_be_text or not first.words or first.unit is not None:
            return None
        counts = pc.value_counts(first.text.drop_null()).flatten()
        counts = np.asarray(counts[1])[np.asarray(pc.binary_length(counts[0])) > 0]
        is_varied = len(counts) > _MOST_CATEGORIES or _are_unique(len(counts), int(counts.sum()))
        is_wanted = first.is_only_input or (first.is_text_wanted and has_text_heading(first.name))
        if not is_varied and (is_wanted or len(counts) > _FEW_WORDS):  # a new one would be missing
            is_varied = mean_words(first.words) >= _SENTENCE_WORDS
        is_free = is_varied and not (first.is_declared_category or _are_images(first.words))
        is_text = is_free and is_prose(first.name, first.words, first.is_only_input)
        return self.as_told(first) if is_text else None

    def as_told(self, first: FirstCells) -> Column | None:
        if not (words := cells.first_words(first.chunk, first.text)):
            return None
        return Column(first.name, "text", unit=LETTERS * lacks_words(words))


class Image(StringKind):
    """A relative path starts at the table's folder or, failing that, at the working one."""

    def recognise(self, first: FirstCells) -> Column | None:
        return None  # only a network that takes images asks for one

    def strings(self, chunk: Chunk, column: Column, values: Any) -> list[str]:
        folders, paths = (chunk.folder or os.path.dirname(chunk.file), ""), []
        for row, cell in enumerate(super().strings(chunk, column, values)):
            spellings = os.path.expanduser(cell), cell.replace("\\", "/")  # as Windows writes it
            tries = (os.path.join(folder, name) for folder in folders for name in spellings)
            if (path := next(filter(os.path.isfile, tries), None)) is None:
                cause = f"there is no file {cell!r} beside the table, or in the working folder."
                raise chunk.error(row, column.name, cause if cell else "the path is missing.")
            paths.append(os.path.abspath(path))
        return paths


def image_positions(chunk: Chunk) -> list[int]:
    """Of the columns that hold names of image files."""
    firsts = (
        FirstCells(chunk, *column, False)
        for column in zip(chunk.names, chunk.x.columns, strict=True)
    )
    return [i for i, first in enumerate(firsts) if not first.is_opaque and _are_images(first.words)]


def _are_images(words: list[str]) -> bool:
    return 2 * sum(bool(IMAGE_NAME.search(word)) for word in words) > len(words)


def _are_unique(distinct: int, filled: int) -> bool:
    return (distinct > _FEW_WORDS and 2 * distinct > filled) or 2 < distinct == filled


class Category(ColumnKind):
    is_coded = True

    def recognise(self, first: FirstCells) -> Column | None:
        is_category = first.words and (first.is_declared_category or first.unit is None)
        return Column(first.name, "category") if is_category else None

    def read(self, chunk: Chunk, column: Column, values: Any, code: Coder) -> np.ndarray:
        def read_cell(value: Value | None) -> int:
            is_declared = pa.types.is_dictionary(values.type) or value in column.categories
            if value is None or chunk.notation.is_missing(str(canonical(value)), is_declared):
                return -1
            return code(chunk.notation.word(value))

        return cells.map_distinct(chunk, column.name, values, read_cell)

    def fit(self, column: Column, seen: ColumnSummary) -> Column:
        merged = merge_spellings(seen.words, seen.word_counts)
        filled, distinct = sum(seen.word_counts), len(merged)
        if not merged or (_are_unique(distinct, filled) and column.note != TOLD):
            return Column(column.name, "ignored", note=IDENTIFIER if merged else EMPTY)
        if distinct == 1 and filled == seen.rows:
            return Column(column.name, "ignored", note="the same in every row")
        kept = sorted(map(str, list(merged)[:_MOST_CATEGORIES]))
        note = f"{distinct - len(kept):,} rarer values count as missing" * (distinct > len(kept))
        return Column(column.name, "category", categories=tuple(kept), note=note)


class Number(ColumnKind):
    """Plain, with a unit, or a time of day."""

    def recognise(self, first: FirstCells) -> Column | None:
        if first.words and not first.unit:
            self._refuse_mostly_words(first)
        numbers = cells.numbers(first.chunk, first.name, first.values, first.unit or "")
        if np.isnan(numbers).all():
            return None
        if not first.unit and is_identifier(first.name, numbers, first.is_only_input):
            return Column(first.name, "ignored", note="an identifier")
        return Column(first.name, "number", unit=first.unit or "")

    def as_told(self, first: FirstCells) -> Column | None:
        """`recognise` for a column that the options call numeric, which leaves only the unit."""
        column = Column(first.name, "number", note=TOLD)
        if first.is_opaque or cells.is_dated(first.values):
            return column  # for `read` to explain
        if first.words:
            return replace(column, unit=first.unit or split_unit(first.words[0])[1])
        return (
            None if np.isnan(cells.numbers(first.chunk, first.name, first.values)).all() else column
        )

    def read(self, chunk: Chunk, column: Column, values: Any, code: Coder) -> np.ndarray:
        return cells.numbers(chunk, column.name, values, column.unit)

    def _refuse_mostly_words(self, first: FirstCells) -> None:
        """A few words can fill most rows. Then the numbers are the odd cells, and are named."""
        if not (words := [cell for cell in first.words if not is_number(cell)]):
            return
        numbers = list(filter(is_number, first.words))
        has_word, has_number = (
            np.asarray(pc.is_in(first.text, pa.array(part))) for part in (words, numbers)
        )
        if has_word.sum() > has_number.sum() and len(first.words) < cells.DECIDING_WORDS:
            cause = (
                f"most cells are words ({listing(words, 3)}), but some are numbers: "
                f"{listing(numbers, 5)}. Correct them, or name the words in the option `missing`, "
                "or put the column in `categorical` or `ignore`."
            )
            raise first.chunk.error(has_number.argmax(), first.name, cause)


# In the order in which they get to recognise a column.
KINDS: dict[Kind, ColumnKind] = {
    "ignored": Ignored(),
    "date": Date(),
    "image": Image(),
    "text": Text(),
    "category": Category(),
    "number": Number(),
}


def strings_of(chunk: Chunk, column: Column, values: Any) -> list[str]:
    return cast(StringKind, KINDS[column.kind]).strings(chunk, column, values)


def recognise(first: FirstCells, told: Kind | None) -> Column | None:
    """What the column is, or `None` if it has no values yet."""
    if told is not None:
        return (Text() if told == "text" else Number()).as_told(first)
    return next(filter(None, (kind.recognise(first) for kind in KINDS.values())), None)
