"""A store's rows as a dataset."""

from collections.abc import Callable

import numpy as np

from torchsvm.data.dataset import Batch, Dataset, Matrix
from torchsvm.data.schema import Schema
from torchsvm.data.store.files import Store


class StoredDataset(Dataset):
    """The store's `rows` (all, if `None`), passed through `encode` and `class_of_code` if given."""

    on_disk = True

    def __init__(
        self,
        store: Store,
        schema: Schema,
        rows: np.ndarray | None = None,
        encode: Callable[[Matrix], Matrix] | None = None,
        class_of_code: np.ndarray | None = None,
    ) -> None:
        self._store, self.scratch = store, store.folder.parent
        self._rows = rows
        self._encode = encode
        self._class_of_code = class_of_code
        self.num_features = schema.num_features
        self.num_strata = len(schema.classes)
        self.is_sparse = store.is_sparse
        sparse_bytes = 8 * store.entries * len(self) // len(store)
        self.nbytes = sparse_bytes if self.is_sparse else 4 * len(self) * self.num_features

    def __len__(self) -> int:
        return len(self._store if self._rows is None else self._rows)

    def strata_of(self, indices: np.ndarray) -> np.ndarray:
        codes = self._store.labels[indices if self._rows is None else self._rows[indices]]
        return codes.astype(np.int64) if self._class_of_code is None else self._class_of_code[codes]

    def take(self, indices: np.ndarray) -> Batch:
        rows = indices if self._rows is None else self._rows[indices]
        x = self._store.take(rows)
        return Batch(self._encode(x) if self._encode else x, self.strata_of(indices))
