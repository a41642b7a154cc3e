"""Parquet, a batch of rows at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from torchsvm.data.chunk import CHUNK_VALUES, Chunk, rows_from, spread_vectors
from torchsvm.data.notation import Notation
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.files import open_seekable

_TYPICAL_VECTOR = 128


def read(path: Path, options: ReadOptions, names: Sequence[str]) -> Iterator[Chunk]:
    notation, start = Notation(options), 0
    with open_seekable(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        fields = [f for f in file.schema_arrow if not f.name.startswith("__index_level_")]
        width = sum(_TYPICAL_VECTOR if pa.types.is_nested(f.type) else 1 for f in fields)
        rows = max(CHUNK_VALUES // max(width, 1), 1024)
        for batch in file.iter_batches(rows, columns=[f.name for f in fields], use_threads=False):
            table = spread_vectors(batch)
            yield Chunk(table, str(path), rows_from(start), named=True, notation=notation)
            start += len(batch)
