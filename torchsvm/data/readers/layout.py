"""The layout of a text table, from its first lines: dialect, title, header, first row."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torchsvm.data.errors import DataError
from torchsvm.data.notation import Notation, is_number
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.text import Block
from torchsvm.data.spelling import Lookup

_SAMPLE_LINES = 100
_SAMPLE_BYTES = 1 << 15


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str | None = '"'
    escape: str | None = None

    def records(self, block: Block) -> Iterator[Record]:
        """The block's rows, trimmed, without the empty ones."""
        text = io.StringIO(block.text())
        reader = csv.reader(
            (line.strip() + "\n" for line in text) if self.separator == " " else text,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=True,
        )
        line = block.first_line
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not (len(cells) == 1 and cells[0].startswith("```")):
                    yield Record(line, cells)
                line = block.first_line + reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{block.path}, line {line}: a quoted field is not closed properly ({error})."
            ) from None


class Layout(NamedTuple):
    dialect: Dialect
    header: list[str] | None
    width: int
    first_line: int  # of the data
    rows: list[list[str]]  # the first rows of data


def detect(block: Block, options: ReadOptions, names: Sequence[str], notation: Notation) -> Layout:
    """`names` are columns that the table is expected to have, which give its header away."""
    lines = min(max(block.data.count(b"\n", 0, _SAMPLE_BYTES), 8), _SAMPLE_LINES)
    head = block.lines(0, lines)
    dialect = _detect_dialect(head, options.separator)
    records: list[Record] = []
    with suppress(DataError):  # the sample may end inside a quoted field
        for record in dialect.records(head):
            if not (record.line == 1 and record.cells[0].startswith("sep=")):
                records.append(record)
    records = records or list(dialect.records(block))
    if not records:
        return Layout(dialect, None, 0, 1, [])

    widths = Counter(len(cells) for _, cells in reversed(records[len(records) // 3 :]))
    width = widths.most_common(1)[0][0]
    header, first = _find_header([r.cells for r in records], width, options.header, names, notation)
    rows = [cells for _, cells in records[first:] if len(cells) == width]
    first_line = records[first].line if first < len(records) else records[-1].line + 1
    if header is None:
        return Layout(dialect, None, width, first_line, rows)
    line, cells = records[header]
    cells = [cells[0].removeprefix("# "), *cells[1:]]  # numpy.savetxt marks its header so
    if cells[0] == "#" and len(cells) > width:
        cells = cells[1:]
    if any(cells[width:]) or any(cell for row in rows for cell in row[len(cells) :]):
        raise DataError(
            f"{block.path}, line {line}: the header has {len(cells)} fields, "
            f"but line {first_line} and the rows after it have {width}."
        )
    cells = [cell or f"Unnamed: {i}" for i, cell in enumerate([*cells, *[""] * width][:width])]
    return Layout(dialect, cells, width, first_line, rows)


def _detect_dialect(head: Block, separator: str | None) -> Dialect:
    lines = [line for line in head.text().replace("\0", "").split("\n") if line.strip()]
    if lines and lines[0].startswith("sep=") and len(lines[0].encode()) == 5:
        separator = separator or lines[0][4]
    lines = [line for line in lines if not line.startswith(("#", "```", "sep="))]
    common = [mark for mark in ",;\t| " if 2 * sum(mark in line for line in lines) > len(lines)]
    present = [mark for mark in ",;\t|" if lines and mark in lines[0]]
    candidates = [separator] if separator else [m for m in common if m != " "] or present or common
    sample = "\n".join(lines)
    if len(candidates) <= 1 and not any(mark in sample for mark in "\"'"):
        return Dialect(candidates[0] if candidates else ",")

    from clevercsv import Detector

    found = Detector().detect(sample, delimiters=candidates or [","])
    if not (found and found.delimiter):
        if len(candidates) > 1:
            raise DataError(
                f"{head.path}: fields could end at any of {candidates}. Set `separator`."
            )
        return Dialect(candidates[0] if candidates else ",")
    # A tab-separated file often has no quoting at all, and quotes that are plain text.
    unquoted = found.delimiter == "\t" and '"' in sample and not found.quotechar
    quote = "'" if found.quotechar == "'" else None if unquoted else '"'
    return Dialect(found.delimiter, quote, "\\" if found.escapechar == "\\" else None)


def _find_header(
    rows: list[list[str]], width: int, told: bool | None, names: Sequence[str], notation: Notation
) -> tuple[int | None, int]:
    """The index of the header, if there is one, and that of the first row of data."""
    body = [row for row in rows[len(rows) // 2 :] if len(row) == width][-8:]
    filled = [
        [cell for cell in cells if not notation.is_missing(cell)]
        for cells in zip(*body, strict=True)
    ]
    numeric = {i for i, cells in enumerate(filled) if 2 * sum(map(is_number, cells)) > len(cells)}

    def is_data(row: list[str]) -> bool:
        cells = [row[i] for i in numeric if len(row) == width and not notation.is_missing(row[i])]
        return bool(cells) and all(map(is_number, cells))

    def is_units(row: list[str]) -> bool:
        notes = [cell for cell in row if cell]
        only_above_numbers = all(i in numeric for i, cell in enumerate(row) if cell)
        worded = all(cell == "-" or not notation.is_missing(cell) for cell in notes)
        return only_above_numbers and worded and not any(map(is_number, notes))

    fitting = [i for i, row in enumerate(rows) if len(row) == width and not row[0].startswith("# ")]
    start = fitting[0] if fitting else 0
    header = None if told is False else _row_with_names(rows, width, names)
    if header is None and told is not False:
        full = next((i for i in fitting if 2 * sum(map(bool, rows[i])) > width), start)
        first_data = next((i for i, row in enumerate(rows) if is_data(row)), full + 1)
        wide = [i for i in range(first_data) if 2 * sum(map(bool, rows[i])) > width]
        header = max(wide, key=lambda i: (i in fitting, len(set(rows[i]) - {""})), default=None)
        counts_up = width > 3 and rows[full][:-1] == list(map(str, range(width - 1)))
        if counts_up or (told and header is None):  # pandas numbers the columns that have no name
            header = full
        elif not told and header is not None and _reads_as_data(rows, header, numeric, notation):
            header = None
    if header is None:
        # Titles are skipped, but a short row with numbers in it is data, and at fault.
        numbered = (i for i, row in enumerate(rows[:start]) if sum(map(is_number, row)) > 1)
        return None, next(numbered, start)
    return header, header + 1 + (header + 1 < len(rows) and is_units(rows[header + 1]))


def _row_with_names(rows: list[list[str]], width: int, names: Sequence[str]) -> int | None:
    """The first row that holds the most of `names`. A number counts only if all cells are names."""
    find = Lookup(names)

    def matches(row: list[str]) -> int:
        found = {cell for cell in row if find(cell.removeprefix("# ")) >= 0}
        return len(found) if len(found) == len(row) > 1 else sum(not is_number(c) for c in found)

    scores = [matches(row) * (2 * len(row) > width) for row in rows[: 30 if names else 0]]
    return scores.index(max(scores)) if any(scores) else None


def _reads_as_data(
    rows: list[list[str]], index: int, numeric: set[int], notation: Notation
) -> bool:
    """Whether the row has no word above a column of numbers, and a cell that recurs below."""
    row = rows[index]
    if any(
        not is_number(c) and not notation.is_missing(c) for i, c in enumerate(row) if i in numeric
    ):
        return False
    return any(
        a and a == b for below in rows[index + 1 :] for a, b in zip(row, below, strict=False)
    )
