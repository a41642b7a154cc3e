"""A store's rows as a dataset."""

from collections.abc import Callable

import numpy as np

from torchsvm.data.dataset import Batch, Dataset, Matrix
from torchsvm.data.schema import Schema
from torchsvm.data.store.files import Store


class StoredDataset(Dataset):
    """The store's `rows` (all, if `None`), through any `encode` and, for targets, `decode`."""

    on_disk = True

    def __init__(
        self,
        store: Store,
        schema: Schema,
        rows: np.ndarray | None = None,
        encode: Callable[[Matrix], Matrix] | None = None,
        decode: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._store, self.scratch = store, store.folder.parent
        self._rows, self._encode, self._decode = rows, encode, decode
        self.num_features = schema.num_features
        self.num_strata = schema.strata
        self.is_sparse = store.is_sparse
        self.weight, self.groups = (
            values if values is None or rows is None else values[rows]
            for values in (store.weights, store.groups)
        )
        sparse_bytes = 8 * store.entries * len(self) // len(store)
        self.nbytes = sparse_bytes if self.is_sparse else 4 * len(self) * self.num_features

    def __len__(self) -> int:
        return len(self._store if self._rows is None else self._rows)

    def targets_of(self, indices: np.ndarray) -> np.ndarray:
        stored = self._store.targets(indices if self._rows is None else self._rows[indices])
        return stored if self._decode is None else self._decode(stored)

    def take(self, indices: np.ndarray) -> Batch:
        x = self._store.take(indices if self._rows is None else self._rows[indices])
        weight = None if self.weight is None else self.weight[indices]
        return Batch(self._encode(x) if self._encode else x, self.targets_of(indices), weight)
