"""Files of one column of strings, whose spaces and commas part no fields."""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.notation import Notation
from torchsvm.data.preprocessing import Column
from torchsvm.data.readers.header import MOST_TITLE_ROWS
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block
from torchsvm.data.spelling import Lookup, fold_name

NO_SEPARATOR = "\x1f"  # a control character, which no text has
_SEPARATORS = (",(?! )", ";(?! )", "\t", r"\|")  # in a sentence, a space would follow


def is_one_column(head: Block, request: ReadRequest, separator: str | None = None) -> bool:
    """Whether the first line is just the name of a column of strings; or, if the `separator` seems
    to be a space, whether it lacks all the names that a table of such strings would have.
    """
    schema = request.schema
    names = [column.name for column in schema.strings] if schema else request.texts
    if not names or request.separator:
        return False
    first, find = head.text().strip().partition("\n")[0], Lookup(names, fold_name)
    if separator == " " and schema and schema.has_header:
        return all(find(word.strip('"')) < 0 for word in first.split())
    return find(first.strip('" ')) >= 0


def column_of_lines(first: Block, request: ReadRequest) -> Column | None:
    """The model's one column, if each line of the file is a cell of it, just as it stands."""
    used = [column for column in request.schema.columns if column.is_used] if request.schema else []
    suffixes = set(map(str.lower, first.path.suffixes))
    is_table = suffixes & {".csv", ".tsv"} or request.separator or request.header
    if len(used) != 1 or not used[0].is_string or is_table:
        return None
    head = first.lines(0, MOST_TITLE_ROWS)
    if is_one_column(head, request):  # a pipe may bring what pandas wrote
        return used[0] if ".txt" in suffixes else None
    lines = [re.sub('"[^"]*"', "", line) for line in head.text().split("\n") if line.strip()]
    for mark in _SEPARATORS if len(lines) > 1 else ():
        if all(re.search(mark, line) for line in lines[len(lines) // 3 :]):  # titles come first
            return None
    heading = [cell.strip('" ') for cell in re.split("[,;\t|]", head.text().partition("\n")[0])]
    return None if Lookup(heading, fold_name)(used[0].name) >= 0 else used[0]


def read_lines(blocks: Iterable[Block], column: Column, request: ReadRequest) -> Iterator[Chunk]:
    """An empty line is an empty text, so that predictions stay in line; but it is no image."""
    for block in blocks:
        rows = list(enumerate(block.text().split("\n")[:-1], block.first_line))
        if block.first_line == 1 and fold_name(rows[0][1]) == fold_name(column.name):
            rows = rows[1:]
        rows = [row for row in rows if row[1].strip() or column.kind == "text"]
        yield Chunk(
            pa.table({column.name: pa.array([line for _, line in rows], pa.string())}),
            str(block.path),
            [f"line {number}" for number, _ in rows].__getitem__,
            named=True,
            notation=Notation(request),
        )
