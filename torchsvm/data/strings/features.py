"""The features of string columns, which follow a table's others: tf-idf, then an embedding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from torchsvm.data.dataset import Matrix
from torchsvm.data.errors import DataError
from torchsvm.data.preprocessing import Preprocessing
from torchsvm.data.strings.embedder import Embedder
from torchsvm.data.strings.terms import TfIdf, count_terms

Cells = Mapping[str, Sequence[str]]  # by the column's name


class StringFeatures:
    def __init__(self, schema: Preprocessing, embedder: Embedder | None) -> None:
        if schema.embedded and embedder is None:
            raise DataError("These rows go through a pretrained network: use load_network.")
        self.schema, self.embedder = schema, embedder
        self.divisors = schema.embedding_divisors
        self.tf_idf = {column.name: TfIdf(column) for column in schema.counted}

    def of_cells(self, x: Matrix, cells: Cells) -> Matrix:
        """All features of some rows, of which `x` has those of the other columns."""
        counts = [count_terms(column, cells[column.name]) for column in self.schema.counted]
        own = [cells[column.name] for column in self.schema.embedded]
        return self.joined(x, counts, self.embedder and self.embedder.embed(as_one(own)))

    def joined(self, x: Matrix, counts: Sequence[sparse.csr_array], embedding: Any) -> Matrix:
        parts = [x, *(weigh(c) for weigh, c in zip(self.tf_idf.values(), counts, strict=True))]
        if embedding is not None:
            parts.append(embedding / self.divisors)
        if len(parts := [part for part in parts if part.shape[1]]) == 1:
            return parts[0]
        if not counts:
            return np.hstack(parts)
        return sparse.hstack(list(map(sparse.csr_array, parts)), format="csr")


def as_one(columns: Sequence[Sequence[str]]) -> list[str]:
    """A network reads a row's texts as one."""
    return ["\n".join(filter(None, cells)) for cells in zip(*columns, strict=True)]
