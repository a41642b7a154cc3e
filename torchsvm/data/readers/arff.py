"""Weka's ARFF, with dense or sparse rows."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import arff
import numpy as np
import pyarrow as pa
from scipy import sparse

from torchsvm.data.chunk import CHUNK_VALUES, USUAL_TARGETS, Chunk, as_labels
from torchsvm.data.errors import DataError
from torchsvm.data.notation import Notation
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import read_blocks

_WIDEST_TABLE = 1000  # sparse rows of more attributes would take long to fill with zeros
_FEWEST_ROWS = 256  # each chunk costs a little for every column
_NUMBERS = ("NUMERIC", "REAL", ["0", "1"])
# The library has no dates, cuts the fractions off INTEGER values, and refuses some tabs.
_RESPELLINGS = {
    r"^\s*(@\w+)\s+": r"\1 ",
    r"""^(@attribute (?:'.*?'|".*?"|\S+)\s+)date\b.*""": r"\1string",
    r"""^(@attribute (?:'.*?'|".*?"|\S+)\s+)(?:integer|real|numeric)\b.*""": r"\1numeric",
}


class _Lines:
    """The file's lines. The library takes them one at a time, so `number` is that of its row."""

    def __init__(self, path: Path, request: ReadRequest) -> None:
        self._path, self._request = path, request
        self.number, self.text = 0, ""

    def __iter__(self) -> Iterator[str]:
        for block in read_blocks(self._path, self._request):
            for number, line in enumerate(block.text().split("\n")[:-1], block.first_line):
                self.number, self.text = number, line
                for old, new in _RESPELLINGS.items() if line.lstrip().startswith("@") else ():
                    line = re.sub(old, new, line, flags=re.IGNORECASE)
                yield line.strip()


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    lines = _Lines(path, request)
    try:
        yield from _read(path, lines, request)
    except DataError:
        raise
    except (arff.ArffException, ValueError) as error:
        is_named = isinstance(error, arff.ArffException)
        fault = re.sub(r"\B(?=[A-Z])", " ", type(error).__name__).lower() if is_named else error
        raise DataError(
            f"{path}, line {lines.number}: this is not valid ARFF ({fault}): {lines.text[:80]!r}"
        ) from None


def _read(path: Path, lines: _Lines, request: ReadRequest) -> Iterator[Chunk]:
    content = arff.load(lines, return_type=arff.DENSE_GEN)
    names, kinds = zip(*content["attributes"], strict=True)
    nominal = [i for i, kind in enumerate(kinds) if isinstance(kind, list)]
    target = [next((i for i in nominal if names[i].lower() in USUAL_TARGETS[:-1]), len(names) - 1)]
    if (first := next(content["data"], None)) is None:
        return
    rows, schema, notation = chain([first], content["data"]), request.schema, Notation(request)
    has_roles = any(role is not None for role in (request.id, request.weight, request.group))
    wants_table = request.ignore or request.categorical or has_roles or len(names) <= _WIDEST_TABLE
    is_sparse = lines.text.lstrip().startswith("{") and not (
        schema.columns if schema else wants_table
    )
    if is_sparse:
        told = schema.label_position if schema and request.target is None else request.target
        heading = Chunk(
            pa.table([[]] * len(names), names), str(path), str, named=True, target=target
        )
        target = heading.target_positions(told)
        is_sparse = all(kind in _NUMBERS for i, kind in enumerate(kinds) if i not in target)
    if is_sparse:
        rows = arff.load(lines, return_type=arff.LOD_GEN)["data"]
    numbered = ((lines.number, row) for row in rows)
    while part := list(islice(numbered, max(CHUNK_VALUES // len(names), _FEWEST_ROWS))):
        numbers, values = zip(*part, strict=True)
        x, labels = (
            _matrix(values, kinds, names, target)
            if is_sparse
            else (_table(values, kinds, names), None)
        )
        locate = [f"line {number}" for number in numbers].__getitem__
        yield Chunk(x, str(path), locate, labels, not is_sparse, notation=notation, target=target)


def _table(rows: Any, kinds: Any, names: Any) -> Any:
    columns = []
    for kind, cells in zip(kinds, zip(*rows, strict=True), strict=True):
        column = pa.array(cells).cast(pa.float64() if kind in _NUMBERS else pa.string())
        is_category = isinstance(kind, list) and kind not in _NUMBERS
        columns.append(column.dictionary_encode() if is_category else column)
    return pa.table(columns, names)


def _matrix(rows: Any, kinds: Any, names: Any, targets: list[int]) -> tuple[sparse.csr_array, Any]:
    columns = [_popped(rows, kinds[target], target) for target in targets]
    before = np.searchsorted(sorted(targets), np.arange(len(kinds))).tolist()
    places = [(i, key - before[key]) for i, row in enumerate(rows) for key in row]
    values = [float("nan" if value is None else value) for row in rows for value in row.values()]
    indices = tuple(zip(*places, strict=True)) or ([], [])
    x = sparse.csr_array((values, indices), (len(rows), len(kinds) - len(targets)))
    return x, as_labels(columns, [names[target] for target in targets])


def _popped(rows: Any, kind: Any, position: int) -> Any:
    """A value that a row leaves out is 0, or the first that its attribute declares."""
    labels = (row.pop(position, kind[0] if isinstance(kind, list) else 0) for row in rows)
    column = pa.array([None if label is None else str(label) for label in labels], pa.string())
    return column.dictionary_encode() if isinstance(kind, list) else column
