"""Fast scoring with a `LocalSVM`."""

from typing import Any

import torch
from torch import Tensor

from torchsvm.linalg import chunks, dense_like
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.router import by_group
from torchsvm.nn.svm import SVM
from torchsvm.tiles.scorer import Scorer, basis_tiles

CHUNK_VALUES = 1 << 23  # of the rows or their scores; the more rows a cell gets at once the better


class LocalScorer(Scorer):
    model: LocalSVM

    def __init__(self, model: LocalSVM) -> None:
        super().__init__(model)
        self.vectors = model.vector_rows()

    @property
    def chunk_rows(self) -> int:
        columns = len(self.model.router.columns)
        return max(super().chunk_rows, CHUNK_VALUES // max(len(self.bias), columns, 64))

    @torch.no_grad()
    def __call__(self, x: Any) -> Tensor:
        model, apart = self.model, None
        if not model.vectors.is_sparse:
            x, apart = dense_like(x, self.coef), model.apart
        places = model.places[model.router(x)]
        local = by_group(x, places.clamp_min(0), self._together, apart, model.row_values)
        return model.blended(super().__call__(x), local, places)

    def _together(self, x: Any, place: int) -> Tensor:
        basis = self.model.basis_of(place, self.vectors)
        if not len(basis.centres):
            return self.coef.new_zeros(x.shape[0], len(self.bias))
        tiles, centres = basis_tiles(basis, self.coef)
        pieces = chunks(tiles.embed(x), max(64, tiles.size // len(basis.centres)))
        return torch.cat([self.model.summed(tiles.tile(centres, rows), place) for rows in pieces])


def scorer_of(model: SVM) -> Scorer:
    return LocalScorer(model) if isinstance(model, LocalSVM) else Scorer(model)


def scores_of(model: SVM, x: Any) -> Tensor:
    """For solvers, which score a model once."""
    scorer = scorer_of(model)
    return torch.cat([scorer(chunk) for chunk in chunks(x, scorer.chunk_rows)])
