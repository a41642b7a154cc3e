"""IDX, the format of MNIST: `*-images-idx3-ubyte` beside `*-labels-idx1-ubyte`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.readers.arrays import StreamedArray, array_chunks
from torchsvm.data.readers.files import labels_file, open_bytes
from torchsvm.data.readers.request import ReadRequest

_MAGIC = b"\0\0\x08"


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    with ExitStack() as stack:
        x, y = (
            file and _open_array(file, stack.enter_context(open_bytes(file)))
            for file in (path, labels_file(path))
        )
        for chunk in array_chunks(str(path), x, y):
            # Nulls, so that a pixel is never taken for the label that is not there.
            labels = pa.nulls(len(chunk.x)) if y is None else chunk.labels
            yield replace(chunk, x=chunk.x / np.float32(255), labels=labels)


def _open_array(path: Path, stream: IO[bytes]) -> StreamedArray:
    magic = stream.read(4)
    if magic[:-1] != _MAGIC:
        raise DataError(f"{path} is not an IDX file of unsigned bytes.")
    shape = np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()
    return StreamedArray(stream, tuple(shape), np.dtype(np.uint8))
