"""Files of one column of text, whose spaces and commas part no fields."""

import re

from torchsvm.data.readers.header import MOST_TITLE_ROWS
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block
from torchsvm.data.spelling import Lookup, fold_name

NO_SEPARATOR = "\x1f"  # a control character, which no text has
_SEPARATORS = (",(?! )", ";(?! )", "\t", r"\|")  # in a sentence, a space would follow


def is_one_column(head: Block, request: ReadRequest) -> bool:
    """Whether the first line is just the name of a column of strings."""
    names = [column.name for column in request.schema.strings] if request.schema else request.texts
    if not names or request.separator:
        return False
    first = head.text().strip().partition("\n")[0]
    return Lookup(names, fold_name)(first.strip('" ')) >= 0


def column_of_lines(head: Block, request: ReadRequest) -> str | None:
    """The model's one column, if the file has no header and a cell of it on each line."""
    used = [column for column in request.schema.columns if column.is_used] if request.schema else []
    is_named_table = {".csv", ".tsv"} & set(map(str.lower, head.path.suffixes))
    if (
        len(used) != 1
        or not used[0].is_string
        or is_named_table
        or request.separator
        or request.header
    ):
        return None
    lines = [line for line in head.text().split("\n") if line.strip()]
    cells = (cell for line in lines[:MOST_TITLE_ROWS] for cell in re.split("[,;\t|]", line))
    if any(fold_name(cell.strip('" ')) == fold_name(used[0].name) for cell in cells):
        return None
    bare = [re.sub('"[^"]*"', "", line) for line in lines]
    is_table = len(lines) > 1 and any(all(re.search(mark, x) for x in bare) for mark in _SEPARATORS)
    return None if is_table else used[0].name
