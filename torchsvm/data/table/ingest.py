"""The one pass over the training files, which writes their raw values into a store.

Imputing, scaling and one-hot coding wait until a batch is taken, so one store serves every
hold-out and every choice of scaling.
"""

from collections.abc import Iterator
from itertools import chain

from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.store.files import StoreWriter
from torchsvm.data.store.origins import Origins
from torchsvm.data.table.cells import check_finite
from torchsvm.data.table.class_target import TrainingTarget
from torchsvm.data.table.scanner import TableScanner

# Dense products are so much faster that sparse input is stored dense...
_NARROW = 64  # ...if it has at most this many columns,
_DENSE_FILL = 0.05  # or if this share of its entries is filled.


def write_store(chunks: Iterator[Chunk], options: ReadOptions, writer: StoreWriter) -> None:
    first = next(chunks)
    table = TableScanner(first, options) if first.is_table else None
    if not table and (options.categorical or options.ignore):
        raise DataError(f"{first.file} is not a table, so `categorical` and `ignore` do not apply.")
    is_inside = not table and first.labels is None and not sparse.issparse(first.x)
    label_position = first.target_position(options.target) if is_inside else None
    target, origins, lowest_index, rows = TrainingTarget(), None, 1, 0
    for chunk in chain([first], chunks):
        _check_alike(first, chunk)
        if table:
            chunk, raw = table.read(chunk)
        else:
            chunk = chunk if label_position is None else chunk.with_labels_from(label_position)
            check_finite(chunk, raw := chunk.x)
        if isinstance(raw, sparse.csr_array):
            lowest_index = int(raw.indices.min(initial=lowest_index))
        else:
            origins = origins or Origins(raw.shape[1], writer)
            raw = origins.subtract(raw)
        rows += raw.shape[0]
        writer.append(*target.read(chunk, raw))
        if target.is_hopeless:
            break

    column = table.target_name if table else label_position
    notes = target.notes(first.file if column is None else f"{first.file}, column {column!r}")
    first_index = lowest_index if first.open_ended else 0
    width = writer.width - first_index
    if width < 1:
        raise DataError(f"{first.file} has labels but no features.")
    is_dense = width <= _NARROW or writer.entries >= _DENSE_FILL * width * writer.rows
    writer.finish(
        first_index,
        densify=origins is None and is_dense,
        file=first.file,
        target=notes,
        label_position=label_position if is_inside or table else first.target,
        unlabelled=rows - writer.rows,
        has_header=first.named,
        open_ended=first.open_ended,
        columns=list(map(vars, table.columns)) if table else [],
        words={name: list(seen) for name, seen in table.vocabularies.items()} if table else {},
        origin=origins.values.tolist() if origins else [],
    )


def _check_alike(first: Chunk, chunk: Chunk) -> None:
    if len({(c.is_table, sparse.issparse(c.x), c.open_ended) for c in (first, chunk)}) > 1:
        raise DataError(f"{chunk.file} and {first.file} are different kinds of file.")
    if (chunk.labels is None) != (first.labels is None):
        raise DataError(f"Of {chunk.file} and {first.file}, only one has a file of labels.")
    if not (chunk.is_table or chunk.open_ended) and chunk.x.shape[1] != first.x.shape[1]:
        raise DataError(
            f"{chunk.file} has {chunk.x.shape[1]:,} columns, "
            f"but {first.file} has {first.x.shape[1]:,}."
        )
