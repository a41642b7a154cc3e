"""Rows on disk as flat binary files, written once and then read through memory maps.

Dense rows are in `values` (float32, row after row). Sparse rows are in `data`, `indices` and
`ends`, as in CSR. `labels` has a code for each row; targets that are a matrix are in `matrix`
instead. `weights` and `groups` may be empty. Each column of strings has two more files.
`store.json` has the sizes and notes.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy import sparse

from torchsvm.data.dataset import Matrix
from torchsvm.data.store.strings import END, Strings, append_strings

_DTYPES = {"values": "<f4", "data": "<f4", "indices": "<i4", "ends": "<i8", "labels": "<i4"}
_DTYPES |= {"matrix": "u1", "weights": "<f4", "groups": "<u4"}  # a matrix has a type of its own
_MANIFEST = "store.json"


def map_file(file: IO[bytes], dtype: Any) -> np.ndarray:
    """The file as a read-only array, which outlives both the handle and the file's name."""
    is_empty = not os.fstat(file.fileno()).st_size
    return np.empty(0, dtype) if is_empty else np.asarray(np.memmap(file, dtype, "r"))


def _string_files(number: int) -> tuple[str, str]:
    return f"strings-{number}", f"string-ends-{number}"


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _DTYPES}
        self.start_again()

    def start_again(self) -> None:
        self.rows = self.width = self.entries = 0
        self._matrix_type: str | None = None
        self._strings: list[str] = []
        self._empty(*self._files)
        self._write(ends=[0])

    def append(self, x: Matrix, y: np.ndarray, weights: Any = None, groups: Any = None) -> None:
        if isinstance(x, sparse.csr_array):
            ends = x.indptr[1:].astype(np.int64) + self.entries
            self._write(data=x.data, indices=x.indices, ends=ends)
            self.entries += x.nnz
        else:
            self._write(values=x)
        if y.ndim == 2:
            self._matrix_type = y.dtype.str
            self._write(matrix=np.ascontiguousarray(y).view(np.uint8), labels=np.zeros(len(y)))
        else:
            self._write(labels=y)
        given = {"weights": weights, "groups": groups}
        self._write(**{name: values for name, values in given.items() if values is not None})
        self.rows += x.shape[0]
        self.width = max(self.width, x.shape[1])

    def append_strings(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Of the rows that `append` gets next."""
        for name, cells in columns.items():
            if name not in self._strings:
                self._strings.append(name)
            names = _string_files(self._strings.index(name))
            for file in set(names) - self._files.keys():
                self._files[file] = self.enter_context((self.folder / file).open("wb"))
            append_strings(self._files[names[0]], self._files[names[1]], self.rows, cells)

    def overwrite_column(self, column: int, value: float) -> None:
        """In the dense rows so far. Missing values stay missing."""
        if self.rows:
            self._files["values"].flush()
            x = np.memmap(self.folder / "values", _DTYPES["values"], "r+").reshape(self.rows, -1)
            x[:, column] *= 0
            x[:, column] += value

    def finish(self, first_index: int = 0, densify: bool = False, **notes: Any) -> None:
        """Complete the store. Sparse columns before `first_index` are empty, and left out."""
        self.width -= first_index
        self._write_manifest(first_index, notes)
        if densify:
            store = Store(self.folder)
            step = max((1 << 20) // self.width, 1)  # 4 MB at a time
            for start in range(0, self.rows, step):
                rows = np.arange(start, min(start + step, self.rows))
                self._write(values=store.take_sparse(rows).toarray())
            del store
            self._empty("data", "indices", "ends")
            self._write_manifest(first_index, notes)

    def _empty(self, *names: str) -> None:
        for name in names:
            self._files[name].seek(0)
            self._files[name].truncate()

    def _write(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            self._files[name].write(np.ascontiguousarray(array, _DTYPES[name]).ravel().data)

    def _write_manifest(self, first_index: int, notes: dict[str, Any]) -> None:
        for file in self._files.values():
            file.flush()
        sizes = {name: file.tell() for name, file in self._files.items()}
        manifest = {"sizes": sizes, "width": self.width, "first_index": first_index, "notes": notes}
        manifest |= {"matrix_type": self._matrix_type, "strings": self._strings}
        (self.folder / _MANIFEST).write_text(json.dumps(manifest))


class Store:
    """Raises `OSError` or `ValueError` if the folder does not hold a whole store."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / _MANIFEST).read_text())
        self._arrays = {}
        strings = {name: _string_files(i) for i, name in enumerate(manifest["strings"])}
        types = {
            file: kind
            for pair in strings.values()
            for file, kind in zip(pair, ("u1", END), strict=True)
        }
        for name, dtype in (_DTYPES | types).items():
            with (folder / name).open("rb") as file:
                self._arrays[name] = map_file(file, dtype)
            if self._arrays[name].nbytes != manifest["sizes"][name]:
                raise ValueError(f"{folder / name} is incomplete")
        self.strings = {
            name: Strings(*map(self._arrays.__getitem__, pair)) for name, pair in strings.items()
        }
        self.folder = folder
        self.notes: dict[str, Any] = manifest["notes"]
        self.width: int = manifest["width"]
        self.first_index: int = manifest["first_index"]
        self.labels = self._arrays["labels"]
        self._matrix = None
        if manifest["matrix_type"] and len(self.labels):
            self._matrix = (
                self._arrays["matrix"].view(manifest["matrix_type"]).reshape(len(self), -1)
            )
        self.weights, self.groups = (
            self._arrays[name] if len(self._arrays[name]) else None
            for name in ("weights", "groups")
        )
        self.entries = len(self._arrays["data"]) + len(self._arrays["values"])
        self.is_sparse = len(self._arrays["ends"]) > 1

    def __len__(self) -> int:
        return len(self.labels)

    def targets(self, rows: np.ndarray) -> np.ndarray:
        return self.labels[rows].astype(np.int64) if self._matrix is None else self._matrix[rows]

    def take(self, rows: np.ndarray) -> Matrix:
        if self.is_sparse:
            return self.take_sparse(rows)
        return self._arrays["values"].reshape(len(self), self.width).take(rows, axis=0)

    def take_sparse(self, rows: np.ndarray) -> sparse.csr_array:
        # SciPy's own indexing would first copy the whole store's indices to one integer type.
        starts = self._arrays["ends"][:-1][rows]
        lengths = self._arrays["ends"][1:][rows] - starts
        ends = np.r_[0, lengths.cumsum()]
        entries = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], lengths)
        data, indices = self._arrays["data"][entries], self._arrays["indices"][entries]
        ends = ends.astype(np.int32) if ends[-1] < 2**31 else ends
        return sparse.csr_array((data, indices - self.first_index, ends), (len(rows), self.width))
