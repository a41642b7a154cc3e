"""The training rows in the forms that the dual solver computes with."""

import copy
import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.data.dataset import Memo
from torchsvm.linalg import large_empty, tensor_like
from torchsvm.nn.kernels import traits_of
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.solvers.plan import Plan
from torchsvm.tiles.compact import compact_tiles
from torchsvm.tiles.dense import LONE_WORK, LinearTiles, Tiles, dense_tiles
from torchsvm.tiles.indexed import GramTiles, fill_gram, indexed_tiles
from torchsvm.tiles.origin import mean_without_outliers

ROUNDING_WORK = 1 << 31  # multiply-adds in the smallest Gram matrix that repays rounding
ROUNDING_TOLERANCE = 0.03  # under this, rounding would nearly always show
FOLD_SLACK = 1.02  # the next fold may have a few more rows
TILE_SHARE = 1 / 8  # of the spare memory; a few tiles are alive at a time, beside a stack
LEAST_TILE = 1 << 17  # values; a smaller one would cost more to call than to compute


class TrainingRows:
    """`fastest` and `exact` are each tiles, and all rows as those tiles take them.

    Attributes:
        is_rounded: Whether `fastest` gives other kernel values than `exact`.
        width: Of a row in `exact`. It shapes checkpoints, so it is the same on every machine.
    """

    def __init__(self, plan: Plan, kernel: nn.Module, x: Any, like: Tensor) -> None:
        self.kernel, self.x, self.like = kernel, x, like
        self.may_centre, self.memory = plan.may_centre, plan.settings.memory_mb * 2**20
        work = x.shape[0] * x.size  # of sparse rows, only stored values count
        may_round = work >= ROUNDING_WORK and plan.settings.tol >= ROUNDING_TOLERANCE
        share = plan.task.slots / plan.task.outputs  # of the rows, in one problem
        # Compact rows are fast one problem at a time, so many small ones are faster as floats.
        compact, partners = None, share * (plan.cell_rows or x.shape[0])
        if work * share**2 >= LONE_WORK:
            compact = compact_tiles(kernel, x, like, partners, may_round)
        self.is_rounded = compact is not None and not compact[0].is_lossless
        self.fastest = compact or self.exact
        own_width = 1 if hasattr(x, "indptr") else x.shape[1] + 2
        self.width = own_width if compact else self.exact[1].shape[1]

    @property
    def value_cost(self) -> float:
        return self.fastest[0].value_cost(self.fastest[1])

    @property
    def stacked_width(self) -> int:
        """The values that a stack holds for each row, likewise on every machine."""
        return self.fastest[1].shape[1] if hasattr(self.x, "indptr") else self.width

    @cached_property
    def exact(self) -> tuple[Tiles, Tensor]:
        if traits_of(self.kernel).form == "table":
            numbers = torch.from_numpy(self.x).to(self.like.device, torch.int64)
            return GramTiles(self.kernel, tensor_like(self.kernel.values, self.like)), numbers
        if hasattr(self.x, "indptr"):
            numbers = torch.arange(self.x.shape[0], device=self.like.device)[:, None]
            return indexed_tiles(self.kernel, self.x, self.like, self.memory), numbers
        return self._dense_tiles, self._dense_tiles.embed(self.x)

    def tabulated(self, strata: Tensor, memo: Memo) -> TrainingRows:
        """A copy that reads the whole Gram matrix, which `memo` has or gets.

        Each stratum's rows lie together in it, so that a pair's line is two short stretches.
        """
        order, size, like = strata.argsort(stable=True), len(strata), self.like
        if memo.room is None or memo.room.dtype != like.dtype or len(memo.room) < size**2:
            memo.room = memo.gram = None  # so that two never live at once
            memo.room = large_empty(math.ceil(size * FOLD_SLACK) ** 2, like=like)
        if memo.gram is None:
            tiles, embedded = self.exact
            memo.gram = fill_gram(memo.room[: size**2].view(size, size), tiles, embedded[order])
        other = copy.copy(self)
        other.fastest = other.exact = GramTiles(self.kernel, memo.gram), order.argsort()[:, None]
        other.is_rounded = False
        return other

    @cached_property
    def diagonal(self) -> Tensor:
        """Each row's kernel value with itself."""
        tiles, rows = self.exact
        if isinstance(tiles, GramTiles):
            return tiles.gram.diagonal()[rows[:, 0]]
        every = torch.arange(len(rows), device=rows.device)
        return PassKernel(tiles, rows[None]).diagonal(every[None])[0]

    def limit_tiles(self, spare_bytes: float) -> None:
        tiles, values = self.fastest[0], TILE_SHARE * spare_bytes / self.like.element_size()
        tiles.size = min(tiles.size, max(int(values), LEAST_TILE))

    def exact_scores(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        """For stacks of row numbers. Only these rows are embedded."""
        tiles = self._dense_tiles
        centres, rows = (
            tiles.embed(self.x[part.flatten().cpu().numpy()]).unflatten(0, part.shape)
            for part in (centres, rows)
        )
        return tiles.expand(coef, centres, tiles.as_centres(rows))

    @cached_property
    def _dense_tiles(self) -> Tiles:
        origin = tensor_like(mean_without_outliers(self.x), self.like)
        if traits_of(self.kernel).form == "linear":
            return LinearTiles(self.kernel, origin * self.may_centre)
        return dense_tiles(self.kernel, origin)
