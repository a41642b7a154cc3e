"""Text files in blocks of whole lines, which can be parsed side by side."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchsvm.data.errors import DataError
from torchsvm.data.prefetch import map_ahead
from torchsvm.data.readers.files import open_bytes
from torchsvm.data.readers.request import ReadRequest

BLOCK_BYTES = 1 << 22  # enough rows to tell a column's kind, and little memory for each thread
LONGEST_LINE = 1 << 25  # room for a million numbers; parsing takes ten times a line's size
_LINE_END = re.compile(rb"[\r\n]")
_FEW_LINES = 1000  # a block costs a little for every column, so one with fewer lines is enlarged
_MOST_THREADS = 8  # each holds a block, and one thread has to take in all that they parse
_LONGEST_FIELD_LINES = 10_000  # a quote still open after these is a stray one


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

    def lines(self, start: int, stop: int | None = None) -> Block:
        """The block's lines in `range(start, stop)`."""
        ends = [0, *(np.flatnonzero(np.frombuffer(self.data, np.uint8) == 10) + 1)]
        edges = ends[start : None if stop is None else stop + 1] or [0]
        return Block(self.data[edges[0] : edges[-1]], self.path, self.first_line + start)


def count(data: bytes, character: str) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))


def encoding_of(path: Path, request: ReadRequest) -> str:
    """Training's encoding serves many files, so it must not garble those that are UTF-8."""
    encoding = request.encoding or "utf-8"
    if encoding == "utf-8" or (request.schema and request.schema.encoding != encoding):
        return encoding
    with open_bytes(path) as stream:
        try:
            texts = codecs.iterdecode(iter(lambda: stream.read(BLOCK_BYTES), b""), "utf-8")
            # UTF-16 and ISO 2022 can be valid UTF-8, but for these control characters.
            return encoding if any("\0" in text or "\x1b" in text for text in texts) else "utf-8"
        except UnicodeDecodeError:
            return encoding


def _rest_of_line(stream: Any, room: int) -> bytes:
    """Like `readline`, but a carriage return also ends a line. It stops once past `room`."""
    line, end = bytearray(), None
    while not end and len(line) <= room and (ahead := stream.peek(1)):
        end = _LINE_END.search(ahead)
        line += stream.read(end.end() if end else len(ahead))
    if line.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
        line += stream.read(1)
    return bytes(line)


def read_blocks(path: Path, request: ReadRequest, quoted: bool = False) -> Iterator[Block]:
    """With `quoted`, a block does not end inside double quotes."""
    encoding, keeps_marks = request.encoding, request.keeps_byte_order_marks
    with open_bytes(path) as stream:
        if encoding != "utf-8":
            recoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), encoding, "utf-8")
            stream = io.BufferedReader(recoded)
        line, size = 1, BLOCK_BYTES
        while data := stream.read(size):
            room = LONGEST_LINE - (len(data) - 1 - max(map(data.rfind, b"\r\n")))
            parts = [data, _rest_of_line(stream, room)]
            quotes = sum(count(part, '"') for part in parts if quoted and b'"' in part)
            while quotes % 2 and 0 < len(parts[-1]) <= room and len(parts) < _LONGEST_FIELD_LINES:
                parts.append(_rest_of_line(stream, room := LONGEST_LINE))
                quotes += parts[-1].count(b'"')
            if len(parts[-1]) > room:
                line += sum(count(part, "\n") for part in parts[:-1])
                raise DataError(
                    f"{path}, line {line}: a line may have at most {LONGEST_LINE >> 20} MB."
                )
            data = b"".join(parts).removeprefix(codecs.BOM_UTF8)
            if codecs.BOM_UTF8[0] in data and not keeps_marks:  # each joined file brings its own
                data = data.replace(codecs.BOM_UTF8, b"")
            if b"\r" in data:
                data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield Block(data if data.endswith(b"\n") else data + b"\n", path, line)
            line += (lines := count(data, "\n"))
            size = min(2 * size, 4 * BLOCK_BYTES) if lines < _FEW_LINES else size


def parse_blocks[Parsed](
    parse: Callable[[Block], Parsed], blocks: Iterable[Block]
) -> Iterator[Parsed]:
    return map_ahead(parse, blocks, min(pa.cpu_count(), _MOST_THREADS))
