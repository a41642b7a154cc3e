"""CSV, TSV and their kin.

pyarrow parses each block that is regular. Python's `csv` module, which is slower but knows line
numbers, takes the others: those with empty rows, fields over several lines, or faults.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.notation import Notation
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.layout import Dialect, Record, detect
from torchsvm.data.readers.text import Block, count, parse_blocks, read_blocks

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def read(path: Path, options: ReadOptions, names: Sequence[str]) -> Iterator[Chunk]:
    blocks = read_blocks(path, options.encoding, quoted=True)
    if (first := next(blocks, None)) is None:
        return
    notation = Notation(options)
    dialect, header, width, first_line, rows = detect(first, options, names, notation)
    notation.point_may_group = dialect.separator == ";"
    notation.settle_decimal(chain.from_iterable(rows))
    columns = header or list(map(str, range(width)))
    # Parsing straight to numbers is only a short cut: the cells decide what a column is.
    fraction = rf"([{notation.decimal}]\d*)?" if notation.decimal else ""
    plain = re.compile(rf"[+-]?(0|[1-9]\d{{0,14}})?{fraction}([eE][+-]?\d+)?")
    is_plain = [
        any(plain.fullmatch(row[i]) and not notation.is_missing(row[i]) for row in rows)
        and all(plain.fullmatch(row[i]) or row[i] in notation.markers for row in rows)
        for i in range(width)
    ]
    # Where a point may yet turn out to group thousands, pyarrow must not read one.
    number = "int64" if notation.point_may_group and not notation.decimal else "float64"
    conversion = pyarrow.csv.ConvertOptions(
        column_types={str(i): number if is_plain[i] else "string" for i in range(width)},
        null_values=[marker for marker in notation.markers if not plain.fullmatch(marker or "-")],
        decimal_point=notation.decimal or ".",
    )

    def parse(block: Block) -> Chunk:
        table = _parse_regular(block, dialect, width, conversion)
        if table is None:
            records = _records(block, dialect, width)
            table = [pa.array([r.cells[i] for r in records], pa.string()) for i in range(width)]
        locate = partial(_locate, block, dialect)
        table = pa.table(table, columns)
        return Chunk(table, str(path), locate, named=header is not None, notation=notation)

    if width:
        yield from parse_blocks(parse, chain([first.lines(first_line - 1)], blocks))


def _parse_regular(block: Block, dialect: Dialect, width: int, conversion: Any) -> list[Any] | None:
    """The block's columns, if each of its lines is one well-formed row."""
    data, separator, quote = block.data, dialect.separator, dialect.quote
    is_quoted = quote is not None and quote.encode() in data
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :].decode(errors="replace")
    if _TOTAL.match(last_line.lstrip('"')) or width == 1:
        return None
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=list(map(str, range(width))),
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, quote_char=quote or False, escape_char=dialect.escape or False
            ),
            conversion,
        )
        texts = [column for column in table.columns if column.type == pa.string()]
        # pyarrow takes a quote that follows a space for text, and lets an open one eat lines.
        if is_quoted and (
            table.num_rows != count(data, "\n")
            or any(pc.any(pc.match_substring_regex(c, f"^ +{quote}")).as_py() for c in texts)
        ):
            return None
        # An empty row leaves a null in every column of numbers.
        nulls = [column.null_count for column in table.columns if column.type != pa.string()]
        empty_row = rb"^[ %s\"]+$" % re.escape(separator.encode())
        if not (all(nulls) and re.search(empty_row, data, re.MULTILINE)):
            return table.columns
    return None


def _records(block: Block, dialect: Dialect, width: int) -> list[Record]:
    records = list(dialect.records(block))
    totals = [record for record in records if _TOTAL.fullmatch(record.cells[0])]
    if totals and totals == records[-1:] and "" in totals[0].cells:
        records.pop()
    for line, cells in records:
        if len(cells) < width or any(cells[width:]):
            raise DataError(
                f"{block.path}, line {line}: expected {width} fields separated by "
                f"{dialect.separator!r}, but found {len(cells)}."
            )
    return records


def _locate(block: Block, dialect: Dialect, row: int) -> str:
    return f"line {list(dialect.records(block))[row].line}"
