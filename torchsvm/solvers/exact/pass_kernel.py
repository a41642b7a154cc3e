"""Kernel values among the rows of one pass, which are given by their positions in it."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchsvm.linalg import large_empty
from torchsvm.solvers.exact.problems import take
from torchsvm.tiles.dense import Tiles
from torchsvm.tiles.indexed import GramTiles, fill_gram
from torchsvm.tiles.positions import positions, round_length

DIAGONAL_BLOCK = 128  # rows; a tile is the only way to a kernel's values, and this wastes few
LARGE_ROWS = 4096  # on a CPU, the products of a larger problem fill the cores by themselves
MOVES = 2.5  # in a pass, for each row that starts it on the margin or in violation
TABLE_COST = 80  # of storing a value and reading it, in the units of `Tiles.value_cost`


def repays_table(value_cost: float, rows: int, restless: int) -> bool:
    """Whether a pass would compute more than the half of its Gram matrix that fills a table."""
    return MOVES * restless * value_cost > rows * (value_cost / 2 + TABLE_COST)


class PassKernel:
    """Computes what it is asked for from ``(problems, rows, width)`` embedded rows."""

    def __init__(self, tiles: Tiles, rows: Tensor) -> None:
        self.tiles, self.rows = tiles, rows

    def only(self, problems: Tensor) -> PassKernel:
        return PassKernel(self.tiles, self.rows[problems])

    def tabulated(self) -> PassKernel:
        """For one problem: a kernel that reads its Gram matrix."""
        size = self.rows.shape[1]
        gram = fill_gram(large_empty(size, size, like=self.tiles.origin), self.tiles, self.rows)
        numbers = torch.arange(size, device=gram.device)
        return PassKernel(GramTiles(self.tiles.kernel, gram), numbers[None, :, None])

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
        if change.is_cpu or change.shape[2] > LARGE_ROWS:  # the search would make a host wait
            moved = positions(change.any(1))
            change, batch = take(change, moved), batch.gather(1, moved)
        return self.tiles.expand(change, self.tiles.as_centres(self._rows(batch)), self.rows)

    def _rows(self, batch: Tensor) -> Tensor:
        if len(batch) == 1:
            return self.rows[0].index_select(0, batch[0])[None]
        starts = torch.arange(len(batch), device=batch.device)[:, None] * self.rows.shape[1]
        flat = self.rows.flatten(0, 1).index_select(0, (batch + starts).flatten())
        return flat.unflatten(0, batch.shape)


class RaggedKernel(PassKernel):
    """For large problems, whose passes differ in length. Past its own, a problem's values are 0.

    Args:
        rows: Each problem's ``(rows, width)`` embedded rows.
        length: That of the longest, or more.
    """

    def __init__(self, tiles: Tiles, rows: Sequence[Tensor], length: int) -> None:
        self.tiles, self.parts, self.length = tiles, rows, length

    def only(self, problems: Tensor) -> RaggedKernel:
        return RaggedKernel(self.tiles, [self.parts[i] for i in problems.tolist()], self.length)

    def gram(self, batch: Tensor) -> Tensor:
        rows = self._rows(batch)
        centres = self.tiles.as_centres(rows)
        return torch.stack(
            list(map(self.tiles.tile, centres.split(1), rows.split(1), strict=True))
        )[:, 0]

    def against_all(self, batch: Tensor) -> Tensor:
        centres = self.tiles.as_centres(self._rows(batch)).split(1)
        return self._padded(
            map(self.tiles.tile, centres, (rows[None] for rows in self.parts), strict=True)
        )

    def effect(self, change: Tensor, batch: Tensor) -> Tensor:
        has_moved = change.any(1)
        moved, counts = positions(has_moved), map(round_length, has_moved.sum(1).tolist())
        centres = self.tiles.as_centres(self._rows(batch.gather(1, moved)))
        parts = zip(take(change, moved), centres, self.parts, counts, strict=True)
        return self._padded(
            self.tiles.expand(coef[None, :, :count], own[None, :count], rows[None])
            for coef, own, rows, count in parts
        )

    def _rows(self, batch: Tensor) -> Tensor:
        parts = zip(self.parts, batch, strict=True)
        return torch.stack([x.index_select(0, at.clamp_max(len(x) - 1)) for x, at in parts])

    def _padded(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat([nn.functional.pad(x, (0, self.length - x.shape[2])) for x in parts])
