"""Chunks to encoded batches, under a schema that is already learned."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
from scipy import sparse

from torchsvm.data.chunk import Chunk
from torchsvm.data.dataset import Batch, Matrix
from torchsvm.data.errors import DataError, listing
from torchsvm.data.preprocessing import Preprocessing
from torchsvm.data.spelling import Lookup, Value
from torchsvm.data.table import cells
from torchsvm.data.table.class_target import KnownTarget
from torchsvm.data.table.kinds import KINDS
from torchsvm.data.table.matching import ColumnMatcher

_log = logging.getLogger(__name__)


class ChunkEncoder:
    """`target` names the label column of files that do not call it what training did."""

    def __init__(self, schema: Preprocessing, target: str | int | None = None) -> None:
        self._schema = schema
        self._target = target
        self._match = ColumnMatcher(schema.columns, schema.has_header)
        self._known_target = KnownTarget(schema.classes)
        self._category_index = [Lookup(column.categories) for column in schema.inputs]
        self._warned: set[int] = set()
        self._has_values = np.zeros(len(schema.inputs), bool)  # in the present file

    def batches(self, chunks: Iterable[Chunk], labels: bool) -> Iterator[Batch]:
        for file, parts in groupby(chunks, lambda chunk: chunk.file):
            self._has_values[:] = False
            for number, chunk in enumerate(parts):
                batch = self._batch(chunk, labels, is_first=not number)
                if batch.x.shape[0] or not labels:
                    yield batch
            empty = [self._schema.inputs[i].name for i in np.flatnonzero(~self._has_values)]
            if empty and chunk.x.shape[0]:
                message = "%s has no values in %s: every row is taken to be missing there."
                _log.warning(message, file, listing(empty, 10))

    def _batch(self, chunk: Chunk, labels: bool, is_first: bool) -> Batch:
        schema = self._schema
        chunk.notation.percent_is_unit = schema.percent_is_unit
        chunk, raw = (
            self._read_table(chunk.as_table(), is_first)
            if schema.columns
            else self._read_numbers(chunk)
        )
        if labels and chunk.labels is None and chunk.is_table:
            label = [f" {column.name!r}" for column in schema.columns if column.kind == "label"]
            known = f" Its columns are {listing(chunk.names)}." if chunk.named else ""
            raise DataError(f"{chunk.file} lacks the label column{''.join(label)}.{known}")
        raw, y = self._known_target.read(chunk, raw) if labels else (raw, None)
        return Batch(schema.features(raw), y)

    def _read_table(self, chunk: Chunk, is_first: bool) -> tuple[Chunk, Matrix]:
        if self._target is not None:
            chunk = chunk.with_labels_from(chunk.position(self._target))
        if is_first:
            self._check_last_column(chunk)
        found, inputs = self._match(chunk), self._schema.inputs
        raw = np.empty((len(inputs), chunk.x.shape[0]))
        for index, column in enumerate(inputs):
            code = partial(self._category, chunk.file, index)
            raw[index] = KINDS[column.kind].read(chunk, column, found[column.name], code)
            if not (column.categories or self._has_values[index]):
                self._has_values[index] = not np.isnan(raw[index]).all()
        cells.check_finite(chunk, raw.T, [column.name for column in inputs])
        label = next(column.name for column in self._schema.columns if column.kind == "label")
        return replace(chunk, labels=found.get(label, chunk.labels)), raw.T

    def _check_last_column(self, chunk: Chunk) -> None:
        """Without the label, but with a separator after each line, all columns would shift."""
        columns = self._schema.columns
        could_shift = not chunk.named and chunk.x.shape[1] == len(columns) and columns[-1].width
        if could_shift and chunk.ends_blank:
            raise DataError(
                f"{chunk.file}: the last column is empty, so the columns cannot be matched. "
                "Remove the separator that ends each line, or write NA for missing values."
            )

    def _category(self, file: str, index: int, value: Value) -> int:
        found, column = self._category_index[index](value), self._schema.inputs[index]
        self._has_values[index] = True
        if found < 0 and index not in self._warned:
            self._warned.add(index)
            message = "%s, column %r: unknown categories, such as %r, count as missing."
            _log.warning(message, file, column.name, value)
        return found

    def _read_numbers(self, chunk: Chunk) -> tuple[Chunk, Matrix]:
        schema, width = self._schema, self._schema.input_width or self._schema.num_features
        target = schema.label_position if self._target is None else self._target
        has_spare_column = chunk.labels is None and chunk.x.shape[1] == width + 1
        if has_spare_column and (target is not None or chunk.named):
            chunk = chunk.with_labels_from(chunk.target_position(target))
        x = chunk.x
        if not chunk.open_ended and x.shape[1] != width:
            raise DataError(
                f"{chunk.file} has {x.shape[1]:,} features, but the training data had {width:,}."
            )
        if chunk.is_table:
            columns = zip(chunk.names, x.columns, strict=True)
            x = np.array([cells.numbers(chunk, name, column) for name, column in columns]).T
        cells.check_finite(chunk, x)
        if chunk.open_ended:
            x = self._fit_width(chunk, width)
        x = x.astype(np.result_type(x.dtype, np.float32))
        if schema.is_sparse:
            return chunk, sparse.csr_array(x)
        return chunk, x.toarray() if sparse.issparse(x) else x

    def _fit_width(self, chunk: Chunk, width: int) -> Matrix:
        """Pad LIBSVM rows, and drop indices beyond training's, for which there is no weight."""
        x, first = chunk.x, self._schema.first_index
        if x.indices.min(initial=first) < first:
            row = np.searchsorted(x.indptr, x.indices.argmin(), "right") - 1
            raise chunk.error(row, None, "index 0 is used, but the training data counts from 1.")
        x.resize(x.shape[0], first + width)
        return x[:, first:]
