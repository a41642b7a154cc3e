"""The one pass over the training files, which writes their raw values into a store.

Imputing, scaling and one-hot coding wait until a batch is taken, so one store serves every
hold-out and every choice of scaling.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.store.files import StoreWriter
from torchsvm.data.table import cells
from torchsvm.data.table.column_kinds import Survey
from torchsvm.data.table.vocabulary import MOST_VALUES, Vocabulary, find_classes

NARROW = 64  # sparse input is stored dense if it has at most this many columns...
DENSE_FILL = 0.05  # ...or this share of its entries is filled


def ingest(chunks: Iterator[Chunk], options: ReadOptions, writer: StoreWriter) -> None:
    first = next(chunks)
    survey = Survey(first, options) if first.is_table else None
    if not survey and (options.categorical or options.ignore):
        raise DataError(f"{first.file} is not a table, so `categorical` and `ignore` do not apply.")
    is_inside = not survey and first.labels is None and not sparse.issparse(first.x)
    label_position = first.target_position(options.target) if is_inside else None
    labels, counts = Vocabulary(), np.zeros(0, np.int64)
    origin, lowest_index, unlabelled = None, 1, 0
    for chunk in chain([first], chunks):
        _check_alike(first, chunk)
        if survey:
            chunk, raw = survey.read(chunk)
        else:
            chunk = chunk if label_position is None else chunk.with_labels_from(label_position)
            cells.check_finite(chunk, raw := chunk.x)
        if isinstance(raw, sparse.csr_array):
            lowest_index = int(raw.indices.min(initial=lowest_index))
        else:
            origin = _origin(raw) if origin is None else origin
            raw = raw - origin if origin.any() else raw
        raw, codes = cells.labelled(chunk, raw, labels.code)
        unlabelled += chunk.x.shape[0] - len(codes)
        counts = np.pad(counts, (0, len(labels) - len(counts)))
        counts += np.bincount(codes, minlength=len(labels))
        writer.append(raw, codes)
        if len(labels) > MOST_VALUES:
            break  # `find_classes` explains

    columns = survey.columns if survey else []
    label = next((column.name for column in columns if column.kind == "label"), label_position)
    where = first.file if label is None else f"{first.file}, column {label!r}"
    if not labels:
        raise DataError(f"{where}: every label is missing.")
    classes = find_classes(list(labels), counts.tolist(), where)
    first_index = lowest_index if first.open_ended else 0
    width = writer.width - first_index
    if width < 1:
        raise DataError(f"{first.file} has labels but no features.")
    is_dense = width <= NARROW or writer.entries >= DENSE_FILL * width * writer.rows
    writer.finish(
        first_index,
        densify=origin is None and is_dense,
        file=first.file,
        classes=classes,
        labels=list(labels),
        label_counts=counts.tolist(),
        label_position=label_position if is_inside or survey else first.target,
        unlabelled=unlabelled,
        has_header=first.named,
        open_ended=first.open_ended,
        columns=list(map(vars, columns)),
        values={name: list(seen) for name, seen in survey.vocabularies.items()} if survey else {},
        origin=[] if origin is None else origin.tolist(),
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


def _origin(raw: np.ndarray) -> np.ndarray:
    """What to subtract from each column so that float32 keeps its detail, as in timestamps."""
    low, high = (extreme.reduce(raw, axis=0).astype(np.float64) for extreme in (np.fmin, np.fmax))
    return np.where((low < high) & (1000 * (high - low) < np.abs(low)), low, 0.0)
