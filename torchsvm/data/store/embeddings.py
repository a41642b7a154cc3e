"""A pretrained network's features on disk, found by each cell's content and extracted once.

`keys` and `values` only grow. A row of values counts once its key is written, so a kill loses one
piece at most. Processes that need the same rows share the pieces among them.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from torchsvm.data.errors import DataError
from torchsvm.data.progress import row_bar
from torchsvm.data.store.cache import writing_to
from torchsvm.data.store.files import map_file
from torchsvm.data.strings.embedder import Embedder

# Seconds of work. Texts are sorted by length within a piece, so more of them waste less padding.
PIECE_ROWS = {"image": 256, "text": 2048}
LOCKS = 64  # pieces share them
KEY = np.dtype("<u8")


class Embeddings:
    """The features of `count` rows, whose `cells` can be read by their numbers."""

    def __init__(
        self,
        folder: Path,
        embedder: Embedder,
        cells: Callable[[np.ndarray], list[str]],
        count: int,
        roughly: bool,
        progress: bool,
    ) -> None:
        self._folder, self._width, size = folder, embedder.width, PIECE_ROWS[embedder.takes]
        keys = np.empty(count, KEY)
        for start in range(0, count, size):
            rows = np.arange(start, min(start + size, count))
            keys[rows] = _keys(cells(rows), embedder.takes == "image")
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        # Numbered among all rows, so that a process that comes late has the same pieces.
        known = self._stored("keys", KEY)
        is_new, checked = ~np.isin(keys[firsts], known), len(known)
        pieces = {
            int(number): firsts[(span := slice(number * size, (number + 1) * size))][is_new[span]]
            for number in np.unique(np.flatnonzero(is_new) // size)
        }
        with row_bar("Extracting features", progress, int(is_new.sum())) as bar:
            for patience in (0, -1):  # first the pieces that no other process is at
                for number, rows in list(pieces.items()):
                    lock = FileLock(folder / f"lock-{number % LOCKS}", timeout=patience)
                    with suppress(Timeout), lock:
                        left = rows[~np.isin(keys[rows], self._stored("keys", KEY)[checked:])]
                        if len(left):
                            self._append(keys[left], embedder.embed(cells(left), roughly))
                        bar.update(len(pieces.pop(number)))
        known = self._stored("keys", KEY)
        order = known.argsort(kind="stable")
        self._places = order[known.searchsorted(keys, sorter=order)]
        values = self._stored("values", np.dtype("<f4"))
        self._values = values[: len(known) * self._width].reshape(-1, self._width)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self._values.take(self._places[rows], axis=0)

    def _stored(self, name: str, dtype: np.dtype) -> np.ndarray:
        with (self._folder / name).open("a+b") as file:
            content = map_file(file, np.uint8)
        return content[: len(content) - len(content) % dtype.itemsize].view(dtype)

    def _append(self, keys: np.ndarray, values: np.ndarray) -> None:
        with writing_to(self._folder.parent), FileLock(self._folder / "lock"):
            count = len(self._stored("keys", KEY))
            for name, array in {"values": values.astype("<f4"), "keys": keys}.items():
                with open(os.open(self._folder / name, os.O_RDWR | os.O_CREAT), "r+b") as file:
                    file.seek(count * array[0].nbytes)
                    file.write(array.tobytes())
                    file.flush()
                    os.fsync(file.fileno())
            os.utime(self._folder)  # so that it counts as in use


def _keys(cells: Sequence[str], are_paths: bool) -> np.ndarray:
    contents = map(_stamp, cells) if are_paths else cells
    digests = (hashlib.blake2b(text.encode(), digest_size=KEY.itemsize) for text in contents)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), KEY)


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    return repr([path, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
