"""Kernel values among the rows of one pass, which are given by their positions in it."""

import torch
from torch import Tensor

from torchsvm.solvers.exact.problems import positions, take
from torchsvm.tiles.dense import Tiles

DIAGONAL_BLOCK = 128  # rows; a tile is the only way to a kernel's values, and this wastes few


class PassKernel:
    """Computes what it is asked for from ``(problems, rows, width)`` embedded rows."""

    def __init__(self, tiles: Tiles, rows: Tensor) -> None:
        self.tiles, self.rows = tiles, rows

    def gram(self, batch: Tensor) -> Tensor:
        rows = self._rows(batch)
        return self.tiles.tile(self.tiles.as_centres(rows), rows)

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        return self.tiles.tile(self.tiles.as_centres(self._rows(left)), self._rows(right))

    def diagonal(self, batch: Tensor) -> Tensor:
        """Each row's kernel value with itself."""
        blocks = (self.gram(part) for part in batch.split(DIAGONAL_BLOCK, 1))
        return torch.cat([block.diagonal(dim1=1, dim2=2) for block in blocks], 1)

    def against_all(self, batch: Tensor) -> Tensor:
        return self.tiles.tile(self.tiles.as_centres(self._rows(batch)), self.rows)

    def effect(self, change: Tensor, batch: Tensor) -> Tensor:
        """What a change in the batch's coefficients adds to the scores of all rows."""
        moved = positions(change.any(1))
        centres = self.tiles.as_centres(self._rows(batch.gather(1, moved)))
        return self.tiles.expand(take(change, moved), centres, self.rows)

    def _rows(self, batch: Tensor) -> Tensor:
        starts = torch.arange(len(batch), device=batch.device)[:, None] * self.rows.shape[1]
        flat = self.rows.flatten(0, 1).index_select(0, (batch + starts).flatten())
        return flat.unflatten(0, batch.shape)
