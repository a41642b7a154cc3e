"""Text files in blocks of whole lines, which can be parsed side by side."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.prefetch import map_ahead
from torchsvm.data.readers.files import open_bytes

BLOCK_BYTES = 1 << 22
_FEW_LINES = 1000
_MOST_THREADS = 8
_LONGEST_FIELD_LINES = 10_000


class Block(NamedTuple):
    data: bytes  # UTF-8, each line ended by a line feed
    path: Path
    first_line: int

    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            line = self.first_line + self.data.count(b"\n", 0, error.start)
            raise DataError(
                f"{self.path}, line {line}: the text is not UTF-8. Save it as UTF-8, or set "
                "`encoding`, for example to cp1252 or utf-16."
            ) from None

    def lines(self, start: int, stop: int | None = None) -> "Block":
        """The block's lines in `range(start, stop)`."""
        ends = [0, *(np.flatnonzero(np.frombuffer(self.data, np.uint8) == 10) + 1)]
        edges = ends[start : None if stop is None else stop + 1] or [0]
        return Block(self.data[edges[0] : edges[-1]], self.path, self.first_line + start)


def count(data: bytes, character: str) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def read_blocks(path: Path, encoding: str, quoted: bool = False) -> Iterator[Block]:
    """With `quoted`, a block does not end inside double quotes."""
    with open_bytes(path) as stream:
        if encoding != "utf-8":
            recoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
            stream = io.BufferedReader(recoded)
        line, size = 1, BLOCK_BYTES
        while data := stream.read(size):
            parts = [data, stream.readline()]
            quotes = sum(count(part, '"') for part in parts if quoted and b'"' in part)
            while quotes % 2 and parts[-1] and len(parts) < _LONGEST_FIELD_LINES:
                parts.append(stream.readline())
                quotes += parts[-1].count(b'"')
            data = b"".join(parts).removeprefix(codecs.BOM_UTF8)
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield Block(data if data.endswith(b"\n") else data + b"\n", path, line)
            line += (lines := count(data, "\n"))
            # Each block costs a little for every column, so wide rows get larger blocks.
            size = min(2 * size, 4 * BLOCK_BYTES) if lines < _FEW_LINES else size


def parse_blocks(parse: Callable[[Block], Chunk], blocks: Iterable[Block]) -> Iterator[Chunk]:
    return map_ahead(parse, blocks, min(pa.cpu_count(), _MOST_THREADS))
