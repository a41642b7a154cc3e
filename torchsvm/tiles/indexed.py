"""Tiles between rows that the dual solver knows by number, since it can stack only tensors."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.linalg import large_empty, product, times
from torchsvm.tiles.dense import Tiles
from torchsvm.tiles.sparse import SPARSE_TILE, SparseTiles

LINES = 256  # of the Gram matrix, fetched at once: few enough to stay in the cache
SPARSE_COST = 1000  # of a kernel value, in dense columns; documents take this or more
PIECES = 8  # of a line, so that the cores share a single sum
LINE_SPEED = 32  # entries of a line that are read in the time of one scattered entry


def indexed_tiles(kernel: nn.Module, x: Any, like: Tensor, memory: float) -> Tiles:
    """For sparse rows. Their Gram matrix is kept whole if it fits."""
    tiles = SparseRowTiles(kernel, x, like)
    if x.shape[0] ** 2 * like.element_size() > memory / 2:
        return tiles
    gram = large_empty(x.shape[0], x.shape[0], like=like)
    return GramTiles(kernel, fill_gram(gram, tiles.sparse, x))


def fill_gram(gram: Tensor, tiles: Tiles, rows: Any) -> Tensor:
    """With the kernel values among one problem's embedded rows. Only half are computed."""
    height = 2 * LINES if len(gram) > 32 * LINES else LINES  # the first square is computed whole
    for start in range(0, len(gram), height):
        centres = tiles.as_centres(rows[..., start : start + height, :])
        band = tiles.tile(centres, rows[..., start:, :]).flatten(0, -2)
        gram[start : start + height, start:] = band
        for first in range(height, band.shape[1], height):  # squares turn over within the cache
            square = band[:, first : first + height]
            gram[start + first : start + first + height, start : start + height] = square.T
    return gram


class SparseRowTiles(Tiles):
    def __init__(self, kernel: nn.Module, x: Any, like: Tensor) -> None:
        super().__init__(kernel, like)
        self.sparse, self.x = SparseTiles(kernel, like), x
        self.size = self.sparse.size

    def value_cost(self, rows: Tensor) -> float:
        return 0 if self.traits.form == "linear" else SPARSE_COST

    def tile(self, centres: Tensor, rows: Tensor) -> Tensor:
        return torch.stack([self.sparse.tile(*pair) for pair in self._sparse(centres, rows)])

    def expand(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        if not centres.shape[1] or self.traits.form != "linear":
            return super().expand(coef, centres, rows)
        parts = zip(coef, self._sparse(centres, rows), strict=True)
        return torch.stack([times(x, times(z.T.tocsr(), c.T)).T for c, (z, x) in parts])

    def _sparse(self, centres: Tensor, rows: Tensor) -> Iterator[tuple[Any, Any]]:
        """Each problem's centres and rows."""
        for numbers in zip(centres[..., 0].cpu().numpy(), rows[..., 0].cpu().numpy(), strict=True):
            yield self.x[numbers[0]], self.x[numbers[1]]


class GramTiles(Tiles):
    """Reads a whole Gram matrix."""

    def __init__(self, kernel: nn.Module, gram: Tensor) -> None:
        super().__init__(kernel, gram.new_zeros(1))
        self.gram, self.size = gram, SPARSE_TILE

    def value_cost(self, rows: Tensor) -> float:
        return 0

    def entries(self, lines: Tensor, columns: Tensor) -> Tensor:
        """At ``(n, 1)`` lines and ``(n or 1, k)`` columns. Several times faster than `take`."""
        flat = self.gram.reshape(1, -1).expand(len(lines), -1)
        return flat.gather(1, lines * self.gram.shape[1] + columns)

    def tile(self, centres: Tensor, rows: Tensor) -> Tensor:
        if len(rows) == 1 and 2 * rows.shape[1] < len(self.gram):
            return self.entries(centres[0], rows[0].T)[None]
        if len(rows) == 1:
            lines = self.gram.index_select(0, centres.flatten())
            return lines.index_select(1, rows.flatten())[None]
        return self.gram[centres, rows.mT]

    def expand(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        is_scattered = LINE_SPEED * rows.shape[1] < len(self.gram) or coef.shape[1] > 1
        if not centres.shape[1] or (len(rows) > 1 and is_scattered):
            return super().expand(coef, centres, rows)
        # Whole lines of the matrix are far cheaper to fetch than scattered entries.
        if len(rows) > 1:
            sums = nn.functional.embedding_bag(
                centres[..., 0], self.gram, mode="sum", per_sample_weights=coef[:, 0]
            )
            return sums.gather(1, rows[..., 0])[:, None]
        pieces = math.gcd(self.gram.shape[1], PIECES)
        if coef.shape[1] == 1 and pieces > 1 and rows.numel() >= centres.numel():
            places = centres[0].T * pieces + torch.arange(pieces, device=coef.device)[:, None]
            stretches, weights = self.gram.reshape(len(self.gram) * pieces, -1), coef[0]
            sums = nn.functional.embedding_bag(
                places, stretches, mode="sum", per_sample_weights=weights.expand_as(places)
            )
            return sums.view(1, 1, -1).index_select(2, rows.flatten())
        sums = coef.new_zeros(coef.shape[1], len(self.gram))
        if rows.numel() < centres.numel():
            sums.index_add_(1, centres.flatten(), coef[0])
            return torch.cat([product(sums, lines) for lines in self._lines(rows)], 1)[None]
        for weights, lines in zip(coef[0].split(LINES, 1), self._lines(centres), strict=True):
            sums += product(weights, lines.T)
        return sums[None, :, rows.flatten()]

    def _lines(self, numbers: Tensor) -> Iterator[Tensor]:
        for part in numbers.flatten().split(LINES):
            yield self.gram.index_select(0, part)
