"""LIBSVM text: `label index:value index:value ... # comment`."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import Block, count, parse_blocks, read_blocks

LARGEST_INDEX = 1 << 26  # past the widest public sets; a slip beyond it would take gigabytes
_EXPECTED = (
    f"expected numeric labels, then index:value pairs with indices from 0 to {LARGEST_INDEX:,}"
)


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    return parse_blocks(_parse_or_explain, read_blocks(path, request))


def _parse_or_explain(block: Block) -> Chunk:
    try:
        return _parse(block)
    except ValueError:
        lines = range(count(block.data, "\n"))
        bad = bisect_left(lines, True, key=lambda line: bool(_fault(block.lines(0, line + 1))))
    line = block.lines(bad, bad + 1)
    raise DataError(
        f"{block.path}, line {line.first_line}: {_fault(line)}: {line.text().strip()[:80]!r}"
    )


def _fault(block: Block) -> str | None:
    try:
        _parse(block)
    except ValueError as error:
        return str(error) if isinstance(error, DataError) else _EXPECTED
    return None


def _parse(block: Block) -> Chunk:
    data = block.data
    for mark, pattern in ((b"#", rb"#.*"), (b"q", rb"[ \t]qid:\d+")):
        data = re.sub(pattern, b"", data) if mark in data else data
    whole = pa.array([data], pa.binary()).cast(pa.string())
    lines = pc.ascii_trim_whitespace(pc.split_pattern(whole, "\n").values)
    filled = np.flatnonzero(pc.binary_length(lines).to_numpy())
    words = pc.ascii_split_whitespace(lines.take(filled))
    halves = pc.split_pattern(words.values, ":")
    line_starts, word_starts = words.offsets.to_numpy(), halves.offsets.to_numpy()
    is_pair = np.diff(word_starts) == 2
    has_label = np.diff(word_starts)[line_starts[:-1]] == 1
    if is_pair.sum() + has_label.sum() != len(is_pair):
        raise DataError(_EXPECTED)

    labels = words.values.take(pa.array(line_starts[:-1], mask=~has_label))
    # Only a check: as text, large whole numbers stay exact. Commas part a row's several labels.
    pc.list_flatten(pc.split_pattern(labels, ",")).cast(pa.float64())
    pairs = word_starts[:-1][is_pair]
    indices = halves.values.take(pairs).cast(pa.int32()).to_numpy().copy()
    values = halves.values.take(pairs + 1).cast(pa.float64()).to_numpy().copy()
    if indices.min(initial=0) < 0 or indices.max(initial=0) > LARGEST_INDEX:
        raise DataError(_EXPECTED)

    row_starts = (line_starts - np.r_[0, has_label.cumsum()]).astype(np.int32)
    shape = len(filled), int(indices.max(initial=0)) + 1
    x = sparse.csr_array((values, indices, row_starts), shape)
    x.sort_indices()
    x.sum_duplicates()
    if x.nnz != len(pairs):
        raise DataError("an index appears twice")
    numbers = block.first_line + filled
    return Chunk(x, str(block.path), lambda row: f"line {numbers[row]}", labels, open_ended=True)
