"""The rows of a text table that are not data: repeated headers, their titles, and totals."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from torchsvm.data.errors import DataError
from torchsvm.data.notation import is_number, parse_number
from torchsvm.data.readers.header import MOST_TITLE_ROWS, is_lone_cell, is_lone_word, is_title
from torchsvm.data.readers.layout import Layout, Record
from torchsvm.data.readers.text import Block, count

TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_ROUNDING = 1e-3  # a sheet adds up more digits than it shows


def keep_titles_with_sections(
    block: Block, others: Iterator[Block], layout: Layout
) -> Iterator[Block]:
    """The blocks, with closing titles and empty rows moved on, since what follows explains them."""
    for following in others:
        end = _end_of_data(block, layout)
        yield block._replace(data=block.data[:end])
        moved = block.data[end:]
        block = Block(moved + following.data, block.path, following.first_line - count(moved, "\n"))
    yield block


def _end_of_data(block: Block, layout: Layout) -> int:
    end, dialect = len(block.data), layout.dialect
    with suppress(DataError):  # a faulty line stays, to be reported in its turn
        for _ in range(MOST_TITLE_ROWS):
            start = block.data.rfind(b"\n", 0, max(end - 1, 0)) + 1
            line = block._replace(data=block.data[start:end])
            text = re.sub(r"\\.", "", line.text()) if dialect.escape else line.text()
            closes_field = dialect.quote and text.count(dialect.quote) % 2
            rows = dialect.records(line)
            if closes_field or not all(_may_be_title(cells, layout) for _, cells in rows):
                break
            end = start
    return end


def _may_be_title(cells: list[str], layout: Layout) -> bool:
    """A lone number, such as a year, is a title only if the table's first title is one too."""
    return is_title(cells, layout.width) or (is_lone_cell(cells) and is_number(layout.title))


def data_records(block: Block, layout: Layout, blank: list[int] | None = None) -> list[Record]:
    """The rows of data: not a repeated header, its titles, nor a section's closing totals."""
    records: list[Record] = []

    def drop_total() -> None:
        totals = [record for record in records if TOTAL.fullmatch(record.cells[0])]
        if (totals and totals == records[-1:] and "" in totals[0].cells) or _ends_in_sums(records):
            records.pop()

    for record in layout.dialect.records(block, blank):
        if record.cells not in (layout.header, layout.written_header):
            records.append(record)
            continue
        while records and _may_be_title(records[-1].cells, layout):
            records.pop()
        drop_total()
    drop_total()
    for line, cells in records:
        if len(cells) < layout.width or any(cells[layout.width :]):
            raise DataError(
                f"{block.path}, line {line}: expected {layout.width} fields separated by "
                f"{layout.dialect.separator!r}, but found {len(cells)}."
                + f" If {cells[0][:80]!r} is a title, remove it."
                * is_title(cells, layout.width)
            )
    return records


def _ends_in_sums(records: list[Record]) -> bool:
    """Whether the last row alone has a word such as Total, and adds up a column above it."""
    if len(records) < 3 or not any(map(TOTAL.fullmatch, records[-1].cells)):
        return False
    adds_up = False
    for *above, last in zip(*(cells for _, cells in records), strict=False):
        if TOTAL.fullmatch(last) and last in above:
            return False
        for mark in ".,":
            parts = [number for cell in above if (number := parse_number(cell, mark))]
            total = parse_number(last, mark)
            if total and len(parts) > 1 and math.isclose(sum(parts), total, rel_tol=_ROUNDING):
                adds_up = True
    return adds_up


def refuse_likely_titles(records: list[Record], block: Block, layout: Layout) -> None:
    """With no header below it, a lone word may be a title or a row whose other values are missing.

    It is taken for a row, unless an empty row sets it apart or the table opened with a title.
    """
    above = [Record(block.first_line - 1, []), *records]
    gaps = [b.line > a.line + 1 + "".join(a.cells).count("\n") for a, b in pairwise(above)]
    is_double_spaced = 2 * sum(gaps[1:]) > len(gaps)
    for (line, cells), follows_gap in zip(records, gaps, strict=True):
        is_set_apart = follows_gap and not is_double_spaced and is_lone_word(cells, fewest_fields=2)
        if is_set_apart or (layout.title and is_lone_word(cells)):
            raise DataError(
                f"{block.path}, line {line}: only the first field is filled. If {cells[0][:80]!r} "
                "is a title, remove it. If it is a row of data, write NA in its empty fields."
            )


def place(record: Record) -> str:
    """For a message about this row, whose real fault may be that it is no row."""
    doubt = f" (remove it if {record.cells[0][:80]!r} is a title)"
    return f"line {record.line}{doubt * is_lone_word(record.cells)}"
