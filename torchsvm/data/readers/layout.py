"""The layout of a text table, from its first lines: dialect, title, header, first row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from torchsvm.data.errors import DataError
from torchsvm.data.notation import Notation, is_number
from torchsvm.data.readers.header import FirstRows, is_lone_cell
from torchsvm.data.readers.lines import NO_SEPARATOR, is_one_column
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block

_MOST_COLUMNS = 1 << 20  # each costs kilobytes, however few the rows
# The lines that show the layout: enough to outnumber titles, and fewer if they are long.
_FEWEST_LINES, _MOST_LINES, _SAMPLE_BYTES = 8, 100, 1 << 15
_ODD_QUOTING = re.compile(r"""\\["']|(^|[,;\t| ])'|\t"|^"[^"\n]*\t""", re.MULTILINE)


class Record(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str | None = '"'
    escape: str | None = None

    def records(self, block: Block, blank: list[int] | None = None) -> Iterator[Record]:
        """The block's rows, trimmed. The lines of those with only blank fields go to `blank`."""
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
                elif cells and not any(cells) and blank is not None:
                    blank.append(line)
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
    written_header: list[str] | None = None
    title: str = ""  # the first above the data that is padded with empty fields, like a row


def detect_layout(
    block: Block, request: ReadRequest, notation: Notation, dialect: Dialect | None
) -> Layout:
    lines = min(max(block.data.count(b"\n", 0, _SAMPLE_BYTES), _FEWEST_LINES), _MOST_LINES)
    head = block.lines(0, lines)
    if max(map(head.data.split(b"\n", 1)[0].count, b",;\t|")) >= _MOST_COLUMNS:
        raise DataError(f"{block.path}: a table may have at most {_MOST_COLUMNS:,} columns.")
    if dialect is None and is_one_column(head, request):
        dialect = Dialect(NO_SEPARATOR)
    elif dialect is None:
        dialect = _detect_dialect(head, request.separator)
        if is_one_column(head, request, dialect.separator):
            dialect = Dialect(NO_SEPARATOR)
    records: list[Record] = []
    with suppress(DataError):  # the sample may end inside a quoted field
        for record in dialect.records(head):
            if not (record.line == 1 and record.cells[0].startswith("sep=")):
                records.append(record)
    records = records or list(dialect.records(block))
    if not records:
        return Layout(dialect, None, 0, 1, [])

    # Titles are at the top, so the last two thirds of the rows tell the width.
    widths = Counter(len(cells) for _, cells in reversed(records[len(records) // 3 :]))
    width = widths.most_common(1)[0][0]
    first_rows = FirstRows([cells for _, cells in records], width, notation)
    header, first = first_rows.split(request.header, request.names)
    rows = [cells for _, cells in records[first:] if len(cells) == width]
    first_line = records[first].line if first < len(records) else records[-1].line + 1
    title = next((cells[0] for _, cells in records[:first] if is_lone_cell(cells)), "")
    if header is None:
        return Layout(dialect, None, width, first_line, rows, None, title)
    line, written = records[header]
    rows = [row for row in rows if row != written]
    cells = [written[0].removeprefix("# "), *written[1:]]  # numpy.savetxt marks its header so
    if cells[0] == "#" and len(cells) > width:
        cells = cells[1:]
    if len(cells) == width - 1 and _has_row_names(rows, b'"' in head.lines(line - 1, line).data):
        cells = ["", *cells]
    if any(cells[width:]) or any(cell for row in rows for cell in row[len(cells) :]):
        raise DataError(
            f"{block.path}, line {line}: the header has {len(cells)} fields, "
            f"but line {first_line} and the rows after it have {width}."
        )
    cells += [""] * (width - len(cells))
    for position in (position for position in range(width) if not cells[position]):
        name = f"Unnamed: {position}"
        while name in cells:  # pandas has read and saved the file before
            name += ".1"
        cells[position] = name
    return Layout(dialect, cells[:width], width, first_line, rows, written, title)


def _has_row_names(rows: list[list[str]], is_header_quoted: bool) -> bool:
    """R starts each row with a name or its number, and gives that column no heading."""
    firsts = [row[0] for row in rows]
    if len(set(firsts)) < len(firsts) or not any(row[-1] for row in rows):
        return False
    if not all(map(str.isdecimal, firsts)):
        return not all(map(is_number, firsts))
    return is_header_quoted or firsts == [str(row + 1) for row in range(len(rows))]


def _detect_dialect(head: Block, separator: str | None) -> Dialect:
    lines = [line for line in head.text().replace("\0", "").split("\n") if line.strip()]
    if lines and lines[0].startswith("sep=") and len(lines[0].encode()) == 5:
        separator = separator or lines[0][4]
    lines = [line for line in lines if not line.startswith(("#", "```", "sep="))]
    bare = [re.sub('"[^"]*"', "", line) for line in lines]
    common = [mark for mark in ",;\t| " if 2 * sum(mark in line for line in bare) > len(bare)]
    in_last = [mark for mark in ",;\t|" if bare and mark in bare[-1]]  # below a long title
    candidates = [separator] if separator else [m for m in common if m != " "] or in_last or common
    sample = "\n".join(lines)
    # The detector takes a quarter of a second to start, so it is asked only where there is doubt.
    if len(candidates) <= 1 and not _ODD_QUOTING.search(sample):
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
