"""The one pass over the training files, which writes their raw values into a store.

Imputing, scaling and one-hot coding wait until a batch is taken, so one store serves every
hold-out and every choice of scaling.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.options import ReadOptions
from torchsvm.data.preprocessing import Kind
from torchsvm.data.store.files import StoreWriter
from torchsvm.data.store.origins import Origins
from torchsvm.data.table.cells import check_finite
from torchsvm.data.table.row_columns import ROLES
from torchsvm.data.table.scanner import TableScanner
from torchsvm.data.table.targets import training_target

# Dense products are so much faster that sparse input is stored dense...
_NARROW = 64  # ...if it has at most this many columns,
_DENSE_FILL = 0.05  # or if this share of its entries is filled.
_GRAM_ROWS = 8  # features are not symmetric over so many by chance


def write_store(
    chunks: Iterator[Chunk],
    options: ReadOptions,
    task: str,
    embedded: Kind | None,
    writer: StoreWriter,
) -> None:
    """Raises `OtherTaskError` if the `task` is "auto", and the labels are not what they seemed.

    `embedded` is the kind of column that a pretrained network takes.
    """
    first = next(chunks)
    _check_first(first, options)
    is_inside = first.is_table or (first.labels is None and not sparse.issparse(first.x))
    inside = first.target_positions(options.target, task == "one_class") if is_inside else []
    table = TableScanner(first, options, inside, embedded) if first.is_table else None
    names = [first.names[position] if table else position for position in inside]
    place = (
        f"{first.file}, column{'s' * (len(names) > 1)} {listing(names, 3)}" if names else first.file
    )
    target, origins, lowest_index, rows = None, None, 1, 0
    for chunk in chain([first], chunks):
        _check_alike(first, chunk)
        if table:
            chunk, raw, weights, groups, strings = table.read(chunk)
        else:
            chunk, weights, groups, strings = chunk.with_labels_from(inside), None, None, {}
            check_finite(chunk, raw := chunk.x)
        if isinstance(raw, sparse.csr_array):
            lowest_index = int(raw.indices.min(initial=lowest_index))
        else:
            origins = origins or Origins(raw.shape[1], writer)
            raw = origins.subtract(raw)
        rows += raw.shape[0]
        own_names = list(map(str, names)) or getattr(chunk.labels, "column_names", [])
        target = target or training_target(chunk, own_names, task, place)
        found = target.read(chunk)
        writer.append_strings(found.cells_of(strings))
        writer.append(found.rows_of(raw), found.y, found.rows_of(weights), found.rows_of(groups))
        if target.is_decided:
            break

    assert target is not None
    notes = target.notes(place)
    columns = table.columns if table else []
    if embedded and not any(column.kind == embedded for column in columns):
        raise DataError(
            f"The pretrained network takes {embedded}, but {first.file} seems to have no such "
            f"column. Name it in the option `{embedded}`."
        )
    first_index = lowest_index if first.open_ended else 0
    width = writer.width - first_index
    if width < 1:
        raise DataError(f"{first.file} has labels but no features.")
    is_dense = width <= _NARROW or writer.entries >= _DENSE_FILL * width * writer.rows
    positions = [] if table else inside if is_inside else list(first.target)
    images = (column.name for column in columns if column.kind == "image")
    writer.finish(
        first_index,
        densify=origins is None and is_dense,
        file=first.file,
        target=notes,
        label_position=(positions[0] if len(positions) == 1 else positions) if positions else None,
        unlabelled=rows - writer.rows,
        has_header=first.named,
        open_ended=first.open_ended,
        columns=list(map(vars, columns)),
        id_column=table.roles.get("id", next(images, None)) if table else None,
        words={name: list(seen) for name, seen in table.vocabularies.items()} if table else {},
        origin=origins.values.tolist() if origins else [],
    )


def _check_first(first: Chunk, options: ReadOptions) -> None:
    if not first.is_table and (options.categorical or options.ignore or options.texts):
        raise DataError(
            f"{first.file} is not a table, so `categorical`, `text` and `ignore` do not apply."
        )
    for role in ROLES:
        if not first.is_table and getattr(options, role) is not None:
            raise DataError(f"{first.file} is not a table, so `{role}` does not apply.")
    if first.open_ended and _is_gram(first.x[:_GRAM_ROWS]):
        raise DataError(
            f"{first.file} holds a precomputed kernel: index 0 numbers its rows, and its other "
            "values are no features. In Python, pass the matrix to SVC(kernel='precomputed')."
        )


def _is_gram(x: sparse.csr_array) -> bool:
    """LIBSVM writes a kernel's values after each row's number."""
    numbers = x[:, [0]].toarray()[:, 0]
    are_numbers = (numbers % 1 == 0) & (numbers >= 1) & (numbers < x.shape[1])
    if not (are_numbers.all() and len(set(numbers)) == len(numbers) > 1):
        return False
    gram = x[:, numbers.astype(int)].toarray()
    return bool(
        gram.diagonal().any() and np.allclose(gram, gram.T, 1e-3, 1e-3 * np.abs(gram).max())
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
