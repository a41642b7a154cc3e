"""The row numbers of a split store, kept on disk so that memory stays flat."""

import tempfile
from collections.abc import Iterable

import numpy as np

from torchsvm.data.store.cache import writing_to
from torchsvm.data.store.files import Store, map_file


def split_rows(store: Store, masks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The training rows and the held-out rows, which consecutive `masks` mark."""
    root, start = store.folder.parent, 0
    with (
        writing_to(root),
        tempfile.TemporaryFile(dir=root) as kept_file,
        tempfile.TemporaryFile(dir=root) as held_file,
    ):
        for is_held in masks:
            for file, mask in ((kept_file, ~is_held), (held_file, is_held)):
                file.write((start + np.flatnonzero(mask)).data)
                file.flush()
            start += len(is_held)
        return map_file(kept_file, np.intp), map_file(held_file, np.intp)
