"""Parquet. A column of equally long lists, such as an embedding, becomes one column an entry."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from torchsvm.data.chunk import CHUNK_VALUES, Chunk, rows_from
from torchsvm.data.notation import Notation
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.files import open_seekable

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read(path: Path, options: ReadOptions, names: Sequence[str]) -> Iterator[Chunk]:
    notation, start = Notation(options), 0
    with open_seekable(path) as stream:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
        fields = [f for f in file.schema_arrow if not f.name.startswith("__index_level_")]
        vectors = [
            field.name
            for field in fields
            if isinstance(field.type, _LISTS) and pa.types.is_floating(field.type.value_type)
        ]
        rows = max(CHUNK_VALUES // (len(fields) + 128 * len(vectors) + 1), 1024)
        for batch in file.iter_batches(rows, columns=[f.name for f in fields], use_threads=False):
            columns, headings = [], []
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                lengths = pc.list_value_length(column).unique() if name in vectors else ()
                if len(lengths) == 1 and not column.null_count:
                    entries = np.asarray(column.flatten()).reshape(len(column), -1).T
                    columns += list(np.ascontiguousarray(entries))
                    headings += [f"{name}[{index}]" for index in range(len(entries))]
                else:
                    columns.append(column)
                    headings.append(name)
            table = pa.table(columns, headings)
            yield Chunk(table, str(path), rows_from(start), named=True, notation=notation)
            start += len(batch)
