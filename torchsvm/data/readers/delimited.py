"""CSV, TSV and their kin.

pyarrow parses each block that is regular. Python's `csv` module, which is slower but knows line
numbers, takes the others: those with rows to skip, fields over several lines, or faults.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.notation import ALWAYS_MISSING, Notation
from torchsvm.data.readers import sections
from torchsvm.data.readers.layout import Dialect, Layout, detect_layout
from torchsvm.data.readers.lines import column_of_lines, read_lines
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block, count, parse_blocks, read_blocks

_log = logging.getLogger(__name__)
_Parsed = tuple[Chunk, list[int], int]  # with the lines of its blank rows and last row


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    blocks = read_blocks(path, request, quoted=True)
    first = list(islice(blocks, 1))
    if first and (column := column_of_lines(first[0], request)):
        return read_lines(chain(first, blocks), column, request)
    return read_table(chain(first, blocks), request)


def read_table(
    blocks: Iterator[Block], request: ReadRequest, dialect: Dialect | None = None
) -> Iterator[Chunk]:
    if (first := next(blocks, None)) is None:
        return
    notation = Notation(request)
    layout = detect_layout(first, request, notation, dialect)
    notation.point_may_group = layout.dialect.separator == ";"
    notation.settle_decimal(chain.from_iterable(layout.rows))
    conversion = _conversion(layout, notation, request)
    drops_titles = request.schema is None and request.missing_labels == "drop"  # as unlabelled

    def parse(block: Block) -> _Parsed:
        blank: list[int] = []
        last_row = block.first_line
        if not (columns := _parse_regular(block, layout, conversion)):
            records = sections.data_records(block, layout, blank)
            last_row = records[-1].line if records else 0
            if not drops_titles:
                sections.refuse_likely_titles(records, block, layout)
            rows = [cells for _, cells in records]
            columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(layout.width)]
        chunk = Chunk(
            pa.table(columns, layout.header or list(map(str, range(layout.width)))),
            str(block.path),
            lambda row: sections.place(sections.data_records(block, layout)[row]),
            named=layout.header is not None,
            notation=notation,
        )
        return chunk, blank, last_row if chunk.x.num_rows else 0

    if layout.width:
        blank: list[int] = []
        above = list(layout.dialect.records(first.lines(0, layout.first_line - 1), blank))
        blank = [line for line in blank if not above or line > above[-1].line]
        first = first.lines(layout.first_line - 1)
        parsed = parse_blocks(parse, sections.keep_titles_with_sections(first, blocks, layout))
        yield from _log_blank_rows(parsed, blank) if request.schema else (p[0] for p in parsed)


def _log_blank_rows(parsed: Iterator[_Parsed], leading: list[int]) -> Iterator[Chunk]:
    """Each one above a row of data moves that row's prediction up by a line."""
    seen, first, skipped = len(leading), leading[:1], 0
    for chunk, blank, last_row in parsed:
        if last_row:
            skipped = seen + sum(line < last_row for line in blank)
        seen, first = seen + len(blank), first or blank[:1]
        yield chunk
    if skipped:
        message = (
            "%s: skipped %s among the data, the first on line %d. "
            "To get a prediction for such a row, write NA in its fields."
        )
        _log.warning(message, chunk.file, f"{skipped:,} blank row{'s' * (skipped > 1)}", *first)


def _conversion(layout: Layout, notation: Notation, request: ReadRequest) -> Any:
    """Parses straight to numbers the columns that start with plain ones. It is only a short cut."""
    fraction = rf"([{notation.decimal}]\d*)?" if notation.decimal else ""
    plain = re.compile(rf"[+-]?(0|[1-9]\d{{0,14}})?{fraction}([eE][+-]?\d+)?")
    # Where a point may yet turn out to group thousands, pyarrow must not read one.
    number = "int64" if notation.point_may_group and not notation.decimal else "float64"
    types = {}
    # Words such as NA must reach the target as text if they are to be kept.
    markers = ALWAYS_MISSING if notation.missing_labels == "keep" else notation.markers
    for position in range(layout.width):
        cells = {row[position] for row in layout.rows}.difference(markers)
        types[str(position)] = number if cells and all(map(plain.fullmatch, cells)) else "string"
    names = layout.header or list(types)
    heading = Chunk(pa.table([[]] * len(names), names), "", str, named=layout.header is not None)
    for columns in request.verbatim:
        with suppress(DataError):  # whoever needs the column will say that it is absent
            types |= {str(position): "string" for position in heading.target_positions(columns)}
    return pyarrow.csv.ConvertOptions(
        column_types=types, null_values=markers, decimal_point=notation.decimal or "."
    )


def _parse_regular(block: Block, layout: Layout, conversion: Any) -> list[Any] | None:
    """The block's columns, if each of its lines is one well-formed row of data."""
    data, dialect = block.data, layout.dialect
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
    if any(
        sections.TOTAL.fullmatch(cell.strip('" \t\n'))
        for cell in last_line.split(dialect.separator)
    ):
        return None
    if layout.width == 1 and b"```" in data:  # a Markdown fence would pass for a row
        return None
    names = list(map(str, range(layout.width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=dialect.quote or False,
                escape_char=dialect.escape or False,
            ),
            conversion,
        )
    except pa.ArrowInvalid:
        return None
    texts = [column for column in table.columns if column.type == pa.string()]
    nulls = [column.null_count for column in table.columns if column.type != pa.string()]
    has_extra_lines = table.num_rows != count(data, "\n")
    # pyarrow takes a quote that follows a space for text, and lets an open one eat lines.
    if (dialect.quote and dialect.quote.encode() in data) and (
        has_extra_lines
        or any(pc.any(pc.starts_with(text, f" {dialect.quote}")).as_py() for text in texts)
    ):
        return None
    # An empty row leaves a null in every column of numbers, and a repeated header fails in one.
    empty_row = rb'^[ \t%s"]+$' % re.escape(dialect.separator.encode())
    if all(nulls) and re.search(empty_row, data, re.MULTILINE):
        return None
    padding = (dialect.separator * (layout.width - 1) + "\n").encode()
    if (layout.title or has_extra_lines) and padding in data:
        return None  # a row with only its first field may be a title
    header = layout.written_header
    if header and not nulls and pc.any(pc.equal(texts[-1], header[-1])).as_py():
        return None
    return table.columns
