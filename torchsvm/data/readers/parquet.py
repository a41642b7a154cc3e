"""Parquet, a batch of rows at a time."""

from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from torchsvm.data.chunk import (
    CHUNK_VALUES,
    Chunk,
    rows_from,
    spread_sizes,
    spread_vectors,
    vector_sizes,
)
from torchsvm.data.notation import Notation
from torchsvm.data.readers.files import open_seekable
from torchsvm.data.readers.request import ReadRequest

_TYPICAL_VECTOR = 128  # a guess at a list's length, which only sizes the batches
_FEWEST_ROWS = 1024  # each batch costs a little for every column


def read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    notation, start = Notation(request), 0
    with open_seekable(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        fields = [
            field
            for field in file.schema_arrow
            if not field.name.startswith("__index_level_")
            and (field.name not in index or request.mentions(field.name))
        ]
        sizes = dict(spread_sizes(list(set(request.names))))
        for name in (field.name for field in fields if pa.types.is_nested(field.type)):
            batches = file.iter_batches(_FEWEST_ROWS, columns=[name], use_threads=False)
            if first := next(
                (vector_sizes(b[0]) for b in batches if b[0].null_count < len(b)), None
            ):
                sizes[name] = first[0]
        width = sum(_TYPICAL_VECTOR if pa.types.is_nested(f.type) else 1 for f in fields)
        rows = max(CHUNK_VALUES // max(width, 1), _FEWEST_ROWS)
        coded = set() if request.schema else _whole_number_categories(file)
        for batch in file.iter_batches(rows, columns=[f.name for f in fields], use_threads=False):
            table = spread_vectors(batch, sizes)
            for position, name in enumerate(table.column_names):
                if name in coded:
                    table = table.set_column(position, name, table[position].dictionary_encode())
            for name, value in request.partition.items():
                if name not in table.column_names:
                    cells = pa.repeat(pa.scalar(value, pa.string()), len(batch))
                    table = table.append_column(name, cells.dictionary_encode())
            yield Chunk(table, str(path), rows_from(start), named=True, notation=notation)
            start += len(batch)


def _whole_number_categories(file: Any) -> set[str]:
    """pyarrow restores only dictionaries of text, but the file keeps the types as written."""
    written = (file.metadata.metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(b64decode(written))) if written else []
    coded = (field for field in fields if pa.types.is_dictionary(field.type))
    return {field.name for field in coded if pa.types.is_integer(field.type.value_type)}
