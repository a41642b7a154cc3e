"""Chunks to encoded batches, under a schema that is already learned."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from scipy import sparse

from torchsvm.data.chunk import Chunk, as_labels
from torchsvm.data.dataset import Batch, Matrix
from torchsvm.data.errors import DataError, listing
from torchsvm.data.options import Target
from torchsvm.data.preprocessing import Preprocessing
from torchsvm.data.spelling import Lookup, Value, fold_name
from torchsvm.data.strings.embedder import Embedder
from torchsvm.data.strings.features import Cells, StringFeatures
from torchsvm.data.table import cells
from torchsvm.data.table.kinds import KINDS, image_positions, strings_of
from torchsvm.data.table.matching import ColumnMatcher
from torchsvm.data.table.targets import known_target

_log = logging.getLogger(__name__)


class ChunkEncoder:
    """`target` names the label column of files that do not call it what training did.

    If `id_column` is given, a batch without labels has that column's cells in their place.
    """

    def __init__(
        self,
        schema: Preprocessing,
        target: Target = None,
        id_column: Any = None,
        embedder: Embedder | None = None,
    ) -> None:
        self._schema, self._id_column, self._embedder = schema, id_column, embedder
        self._target = target
        self._match = ColumnMatcher(schema.columns, schema.has_header)
        self._known_target = known_target(schema)
        self._category_index = [Lookup(column.categories) for column in schema.inputs]
        self._warned: set[int] = set()
        self._has_values = np.zeros(len(schema.inputs), bool)  # in the present file

    def batches(self, chunks: Iterable[Chunk], labels: bool) -> Iterator[Batch]:
        features = StringFeatures(self._schema, self._embedder)
        for batch, strings in self.with_strings(chunks, labels):
            yield batch._replace(x=features.of_cells(batch.x, strings)) if strings else batch

    def with_strings(self, chunks: Iterable[Chunk], labels: bool) -> Iterator[tuple[Batch, Cells]]:
        """Batches that lack the features of string columns, each with the cells of those."""
        for file, parts in groupby(chunks, lambda chunk: chunk.file):
            self._has_values[:] = False
            for number, chunk in enumerate(parts):
                batch, strings = self._batch(chunk, labels, is_first=not number)
                if batch.x.shape[0] or not labels:
                    yield batch, strings
            empty = [self._schema.inputs[i].name for i in np.flatnonzero(~self._has_values)]
            if empty and chunk.x.shape[0]:
                message = "%s has no values in %s: every row is taken to be missing there."
                _log.warning(message, file, listing(empty, 10))

    def _batch(self, chunk: Chunk, labels: bool, is_first: bool) -> tuple[Batch, Cells]:
        schema = self._schema
        chunk = self._with_image_heading(chunk)
        chunk.notation.percent_is_unit = schema.percent_is_unit
        ids = None if self._id_column is None else self._ids(chunk.as_table())
        chunk, raw, strings = (
            self._read_table(chunk.as_table(), is_first)
            if schema.columns
            else (*self._read_numbers(chunk), {})
        )
        if labels and chunk.labels is None and chunk.is_table and schema.task != "one_class":
            label = f" {listing(schema.target_columns, 5)}".rstrip()
            known = f" Its columns are {listing(chunk.names)}." if chunk.named else ""
            advice = " If it has another name, set `target`." * chunk.named
            raise DataError(f"{chunk.file} lacks the label column{label}.{known}{advice}")
        if not labels:
            return Batch(schema.features(raw), ids), strings
        targets = self._known_target(chunk)
        return Batch(schema.features(targets.rows_of(raw)), targets.y), targets.cells_of(strings)

    def _with_image_heading(self, chunk: Chunk) -> Chunk:
        """A table's one column of images serves under any name, since a folder gives it none."""
        name = next((c.name for c in self._schema.columns if c.kind == "image"), None)
        if name is None or not chunk.named or Lookup(chunk.names, fold_name)(name) >= 0:
            return chunk
        if len(found := image_positions(chunk)) != 1:
            raise DataError(
                f"The model takes images, and {chunk.file} has {len(found) or 'no'} columns of "
                f"their paths. Call the one to use {name!r}."
            )
        if self._id_column not in (None, name):  # it may be the same column
            return replace(chunk, x=chunk.x.append_column(name, chunk.x[found[0]]))
        return replace(chunk, x=chunk.x.set_column(found[0], name, chunk.x[found[0]]))

    def _ids(self, chunk: Chunk) -> np.ndarray:
        if chunk.named or not self._schema.columns or self._id_column != self._schema.id_column:
            try:
                column = chunk.x[chunk.position(self._id_column)]
            except DataError as error:
                raise DataError(f"{error} Set `id` to another, or to '' for none.") from None
        else:
            column = self._match(chunk)[self._id_column]
        return np.array(cells.as_text(chunk, self._id_column, column).to_pylist(), object)

    def _read_table(self, chunk: Chunk, is_first: bool) -> tuple[Chunk, Matrix, Cells]:
        names = self._schema.target_columns
        if self._target is not None:
            chunk = chunk.with_labels_from(chunk.target_positions(self._target))
        elif not names and chunk.named:  # only a one-class model trains without labels
            usual = chunk.target_positions(None, is_optional=True)
            known = Lookup([column.name for column in self._schema.columns])
            chunk = chunk.with_labels_from([i for i in usual if known(chunk.names[i]) < 0])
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
        if names and all(name in found for name in names):
            chunk = replace(chunk, labels=as_labels([found[name] for name in names], names))
        strings = {c.name: strings_of(chunk, c, found[c.name]) for c in self._schema.strings}
        return chunk, raw.T, strings

    def _check_last_column(self, chunk: Chunk) -> None:
        """Without the label, but with a separator after each line, all columns would shift."""
        columns = self._schema.columns
        could_shift = not chunk.named and chunk.x.shape[1] == len(columns) and columns[-1].is_used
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
        spare = chunk.x.shape[1] - width if chunk.labels is None else 0
        if spare in (1, len(schema.classes)) and spare and (target is not None or chunk.named):
            chunk = chunk.with_labels_from(chunk.target_positions(target))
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
