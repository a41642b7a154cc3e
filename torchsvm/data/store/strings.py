"""A column of strings on disk: their UTF-8 bytes in one file, and where each ends in another."""

from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

END = np.dtype("<i8")


class Strings(NamedTuple):
    """`ends` starts with a 0."""

    content: np.ndarray
    ends: np.ndarray

    def take(self, rows: np.ndarray) -> list[str]:
        content, edges = self.content.data, (self.ends[rows + i].tolist() for i in (0, 1))
        return [str(content[start:stop], "utf-8") for start, stop in zip(*edges, strict=True)]


def append_strings(
    content: IO[bytes], ends: IO[bytes], first_row: int, cells: Sequence[str]
) -> None:
    """Rows before `first_row` that the column lacks are empty."""
    lacking = first_row + 1 - ends.tell() // END.itemsize
    encoded = [b""] * lacking + [cell.encode() for cell in cells]
    sizes = np.fromiter(map(len, encoded), END, len(encoded))
    ends.write((content.tell() + sizes.cumsum()).astype(END).data)
    content.write(b"".join(encoded))
