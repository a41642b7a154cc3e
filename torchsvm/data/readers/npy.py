"""NumPy's .npy and .npz, and SciPy's sparse .npz. Nothing is ever unpickled."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.readers.arrays import StreamedArray, array_chunks
from torchsvm.data.readers.files import labels_file, open_bytes, open_seekable
from torchsvm.data.readers.request import ReadRequest


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    with ExitStack() as stack:
        stream = stack.enter_context(open_bytes(path))
        if stream.peek(2).startswith(b"PK"):  # type: ignore[attr-defined]
            x, y = _open_archive(path, stack.enter_context(open_seekable(path)), request.target)
        else:
            x, y = _open_array(path, stream), None
        if y is None and (sibling := labels_file(path)):
            y = _open_array(sibling, stack.enter_context(open_bytes(sibling)))
        yield from array_chunks(str(path), x, y)


def _open_array(path: Path, stream: IO[bytes]) -> Any:
    npy = np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_by_column, dtype = read_header(stream)
    if dtype.hasobject:
        raise DataError(f"{path} holds pickled objects. Save numbers, or labels as .astype(str).")
    if not is_by_column:
        return StreamedArray(stream, shape, dtype)
    if isinstance(getattr(stream, "raw", None), FileIO):  # not compressed, so it can be mapped
        return np.load(path, mmap_mode="r")
    return StreamedArray(stream, shape[::-1], dtype)[0 : shape[-1]].T


def _open_archive(path: Path, stream: IO[bytes], target: Any) -> tuple[Any, Any]:
    """The one array with rows and columns, and the one with a value for each row."""
    archive = zipfile.ZipFile(stream)
    members = archive.namelist()
    if not all(member.endswith(".npy") for member in members):
        raise DataError(f"{path} is an archive of several files. Unpack it.")
    if "format.npy" in members:
        stream.seek(0)
        matrix = sparse.csr_array(sparse.load_npz(stream))
        matrix.check_format()
        matrix.sum_duplicates()
        return matrix, None
    arrays = {name.removesuffix(".npy"): _open_array(path, archive.open(name)) for name in members}
    labels = [name for name in arrays if name == target]
    labels = labels or [name for name in arrays if name.lower() in ("y", "labels", "target")]
    features = [name for name in arrays if len(arrays[name].shape) > 1 and name not in labels]
    if len(features) == 1 and not labels:
        rows = arrays[features[0]].shape[:1]
        labels = [name for name in arrays if arrays[name].shape == rows]
    if len(features) != 1 or len(labels) > 1:
        raise DataError(
            f"{path}: expected one array of features and one of labels, such as x and y, "
            f"but found {listing(list(arrays))}."
        )
    return arrays[features[0]], arrays[labels[0]] if labels else None
