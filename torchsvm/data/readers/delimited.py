"""CSV, TSV and their kin.

pyarrow parses each block that is regular. Python's `csv` module, which is slower but knows line
numbers, takes the others: those with rows to skip, fields over several lines, or faults.
"""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.notation import ALWAYS_MISSING, Notation
from torchsvm.data.readers.header import is_title
from torchsvm.data.readers.layout import Dialect, Layout, Record, detect_layout
from torchsvm.data.readers.request import Request
from torchsvm.data.readers.text import Block, count, parse_blocks, read_blocks

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def read(path: Path, request: Request) -> Iterator[Chunk]:
    return read_table(read_blocks(path, request, quoted=True), request)


def read_table(
    blocks: Iterator[Block], request: Request, dialect: Dialect | None = None
) -> Iterator[Chunk]:
    if (first := next(blocks, None)) is None:
        return
    notation = Notation(request)
    layout = detect_layout(first, request, notation, dialect)
    notation.point_may_group = layout.dialect.separator == ";"
    notation.settle_decimal(chain.from_iterable(layout.rows))
    conversion = _conversion(layout, notation)

    def parse(block: Block) -> Chunk:
        columns = _parse_regular(block, layout, conversion) or _parse_any(block, layout)
        return Chunk(
            pa.table(columns, layout.header or list(map(str, range(layout.width)))),
            str(block.path),
            lambda row: f"line {_records(block, layout)[row].line}",
            named=layout.header is not None,
            notation=notation,
        )

    if layout.width:
        yield from parse_blocks(parse, chain([first.lines(layout.first_line - 1)], blocks))


def _conversion(layout: Layout, notation: Notation) -> Any:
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
    return pyarrow.csv.ConvertOptions(
        column_types=types, null_values=markers, decimal_point=notation.decimal or "."
    )


def _parse_regular(block: Block, layout: Layout, conversion: Any) -> list[Any] | None:
    """The block's columns, if each of its lines is one well-formed row of data."""
    data, dialect = block.data, layout.dialect
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
    if _TOTAL.match(last_line.lstrip('"')):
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
    # pyarrow takes a quote that follows a space for text, and lets an open one eat lines.
    if (dialect.quote and dialect.quote.encode() in data) and (
        table.num_rows != count(data, "\n")
        or any(pc.any(pc.starts_with(text, f" {dialect.quote}")).as_py() for text in texts)
    ):
        return None
    # An empty row leaves a null in every column of numbers, and a repeated header fails in one.
    empty_row = rb'^[ \t%s"]+$' % re.escape(dialect.separator.encode())
    if all(nulls) and re.search(empty_row, data, re.MULTILINE):
        return None
    header = layout.written_header
    if header and not nulls and pc.any(pc.equal(texts[-1], header[-1])).as_py():
        return None
    return table.columns


def _parse_any(block: Block, layout: Layout) -> list[Any]:
    rows = [record.cells for record in _records(block, layout)]
    return [pa.array([row[i] for row in rows], pa.string()) for i in range(layout.width)]


def _records(block: Block, layout: Layout) -> list[Record]:
    """The rows of data: not a repeated header, its titles, nor a section's closing totals."""
    records: list[Record] = []

    def drop_total() -> None:
        totals = [record for record in records if _TOTAL.fullmatch(record.cells[0])]
        if totals and totals == records[-1:] and "" in totals[0].cells:
            records.pop()

    for record in layout.dialect.records(block):
        if record.cells not in (layout.header, layout.written_header):
            records.append(record)
            continue
        while records and is_title(records[-1].cells, layout.width):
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
