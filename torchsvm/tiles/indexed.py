"""Tiles between sparse training rows, which the dual solver indexes and stacks as tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.linalg import large_empty, product, times
from torchsvm.tiles.dense import Tiles
from torchsvm.tiles.sparse import SparseTiles

LINES = 256  # of the Gram matrix, fetched at once: few enough to stay in the cache
LINE_SPEED = 32  # entries of a line that are read in the time of one scattered entry


class IndexedTiles(Tiles):
    """Sparse rows are known by their numbers. Their Gram matrix is kept whole if it fits."""

    def __init__(self, kernel: nn.Module, x: Any, like: Tensor, memory: float) -> None:
        super().__init__(kernel, like)
        self.sparse, self.x = SparseTiles(kernel, like), x
        self.size = self.sparse.size
        self.gram = None
        if x.shape[0] ** 2 * like.element_size() <= memory / 2:
            self.gram = large_empty(x.shape[0], x.shape[0], like=like)
            height = 2 * LINES
            for start in range(0, x.shape[0], height):
                band = self.sparse.tile(x[start : start + height], x[start:])
                self.gram[start : start + height, start:] = band
                self.gram[start:, start : start + height] = band.T

    def tile(self, centres: Tensor, rows: Tensor) -> Tensor:
        if self.gram is None:
            return torch.stack([self.sparse.tile(*pair) for pair in self._sparse(centres, rows)])
        if len(rows) == 1:
            lines = self.gram.index_select(0, centres.flatten())
            return lines.index_select(1, rows.flatten())[None]
        return self.gram[centres, rows.mT]

    def expand(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        if not centres.shape[1]:
            return super().expand(coef, centres, rows)
        if self.gram is None and self.traits.form == "linear":
            parts = zip(coef, self._sparse(centres, rows), strict=True)
            return torch.stack([times(x, times(z.T.tocsr(), c.T)).T for c, (z, x) in parts])
        if self.gram is None or (len(rows) > 1 and LINE_SPEED * rows.shape[1] < len(self.gram)):
            return super().expand(coef, centres, rows)
        # Whole lines of the matrix are far cheaper to fetch than scattered entries.
        if len(rows) > 1:
            sums = nn.functional.embedding_bag(
                centres[..., 0], self.gram, mode="sum", per_sample_weights=coef[:, 0]
            )
            return sums.gather(1, rows[..., 0])[:, None]
        sums = coef.new_zeros(coef.shape[1], len(self.gram))
        if rows.numel() < centres.numel():
            sums.index_add_(1, centres.flatten(), coef[0])
            return torch.cat([product(sums, lines) for lines in self._lines(rows)], 1)[None]
        for weights, lines in zip(coef[0].split(LINES, 1), self._lines(centres), strict=True):
            sums += product(weights, lines.T)
        return sums[None, :, rows.flatten()]

    def _sparse(self, centres: Tensor, rows: Tensor) -> Iterator[tuple[Any, Any]]:
        """Each problem's centres and rows."""
        for numbers in zip(centres[..., 0].cpu().numpy(), rows[..., 0].cpu().numpy(), strict=True):
            yield self.x[numbers[0]], self.x[numbers[1]]

    def _lines(self, numbers: Tensor) -> Iterator[Tensor]:
        assert self.gram is not None
        for part in numbers.flatten().split(LINES):
            yield self.gram.index_select(0, part)
