"""A store's rows as a dataset."""

import copy
from collections.abc import Callable

import numpy as np
from scipy import sparse

from torchsvm.data.dataset import Batch, Dataset, Matrix
from torchsvm.data.schema import Schema
from torchsvm.data.strings.features import StringFeatures
from torchsvm.data.strings.stored import StoredStrings

PIECE_BYTES = 1 << 23  # of tf-idf rows, which take several times as much while they are made


class StoredDataset(Dataset):
    """A store's `rows` (all, if `None`), through any `encode` and, for targets, `decode`."""

    on_disk = True

    def __init__(
        self,
        strings: StoredStrings,
        schema: Schema,
        rows: np.ndarray | None = None,
        encode: Callable[[Matrix], Matrix] | None = None,
        decode: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self.strings, store = strings, strings.store
        self._store, self.scratch = store, store.folder.parent
        self._features = StringFeatures(schema, strings.embedder)
        self._counts = [strings.counts(column) for column in schema.counted]
        self._embedding = strings.embedding if schema.embedded else None
        self._rows, self._encode, self._decode = rows, encode, decode
        self.num_features = schema.num_features
        self.num_strata = schema.strata
        self.is_sparse = store.is_sparse or bool(self._counts)
        self.weight, self.groups = (
            values if values is None or rows is None else values[rows]
            for values in (store.weights, store.groups)
        )
        entries = sum(part.entries for part in self._counts) + len(store) * schema.embedding_width
        sparse_bytes = 8 * (store.entries + entries) * len(self) // len(store)
        self.nbytes = sparse_bytes if self.is_sparse else 4 * len(self) * self.num_features

    def __len__(self) -> int:
        return len(self._store if self._rows is None else self._rows)

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        stored = self._store.targets(self._stored(indices))
        return stored if self._decode is None else self._decode(stored)

    def take(self, indices: np.ndarray) -> Batch:
        rows = self._stored(indices)
        pieces = 1 + bool(self._counts) * len(rows) * self.nbytes // (len(self) * PIECE_BYTES)
        parts = list(map(self._rows_at, np.array_split(rows, pieces))) if pieces > 1 else []
        x = sparse.vstack(parts, format="csr") if parts else self._rows_at(rows)
        weight = None if self.weight is None else self.weight[indices]
        return Batch(x, self.targets_of(indices), weight)

    def cells(self, indices: np.ndarray) -> list[str]:
        """The texts or paths that the pretrained network takes."""
        return self.strings.cells(self._stored(indices))

    def portable(self) -> Dataset:
        if self._embedding is None:
            return self
        other = copy.copy(self)
        other._embedding = self.strings.checksums
        other._features = copy.copy(self._features)
        other._features.divisors = np.ones(1, np.float32)
        return other

    def _rows_at(self, rows: np.ndarray) -> Matrix:
        x = self._store.take(rows)
        x = self._encode(x) if self._encode else x
        if not (self._counts or self._embedding):
            return x
        counts = [part.take_sparse(rows) for part in self._counts]
        return self._features.joined(x, counts, self._embedding and self._embedding(rows))

    def _stored(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._rows is None else self._rows[indices]
