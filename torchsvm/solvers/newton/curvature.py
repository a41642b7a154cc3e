"""The preconditioner: each output's Hessian once that has paid for itself, till then a diagonal.

Both are of centred features, so that the bias does not have to follow every change of a weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchsvm.linalg import dense_like, invert_factor, product
from torchsvm.settings import Settings
from torchsvm.solvers.newton.blocks import Block
from torchsvm.solvers.newton.needs import CURVATURE_SHARE
from torchsvm.solvers.solver import State
from torchsvm.tiles.positions import positions

GATHERED_VALUES = 1 << 20  # of rows on the margin at a time, which the cache holds
DAMPING = 16  # roundings of the diagonal, which keep a Hessian of dependent features definite
LEAST_BIAS = 1e-3  # of a row's curvature; the bias has no penalty to stand on if no row is free
CENTRING_STEPS = 3  # centring costs half a step, and the free rows change little in as many
SAMPLED_STEPS = 24  # a fit that needs more may have heavy tails, which a sample's variance misses
# Work is in multiply-adds of a large dense product. These are what other things cost in them.
READ_WORK, SPARSE_WORK, SLOT_WORK, BLOCK_WORK = 16, 2, 300, 3e7


class Geometry(NamedTuple):
    """Of each feature: its `mean`, or 0 if there is no bias to absorb it, and its `variance`."""

    mean: Tensor
    variance: Tensor


class Preconditioner:
    """New Hessians are worth their work once the steps since the last have cost as much.

    So narrow rows take Newton's steps from the start, and very wide ones never do.

    Attributes:
        root: ``root @ root.mT`` inverts each output's Hessian.
        centre: The free rows' mean less that of all rows, for the diagonal's `uses`.
        work: Of all steps so far. It was `paid` when `root` was made.
    """

    SAVED = ("root", "work", "paid", "centre", "uses")

    def __init__(
        self, blocks: list[Block], geometry: Geometry, settings: Settings, values: float, slots: int
    ) -> None:
        """A row has this many `values`."""
        self.blocks, self.geometry, self.has_bias = blocks, geometry, settings.fit_intercept
        self.bias_penalty = settings.bias_penalty
        self.room = CURVATURE_SHARE * settings.memory_mb * 2**20 / geometry.mean.element_size()
        self.is_sparse = values != len(geometry.mean)
        values *= 2 * SPARSE_WORK if self.is_sparse else 2
        row_work = values * (READ_WORK + slots) + SLOT_WORK * slots
        self.step_work = sum(BLOCK_WORK + len(block.cost) * row_work for block in blocks)
        self.root: Tensor | None = None
        self.work = self.paid = 0.0
        self.centre, self.uses = geometry.mean, 0

    @property
    def has_hessians(self) -> bool:
        return self.root is not None

    def __call__(
        self, gradient: Tensor, is_free: list[Tensor], rate: Tensor, free_cost: Tensor
    ) -> Tensor:
        """Only free coefficients curve the objective, each by its row's cost times the `rate`."""
        outputs, size = gradient.shape
        one_row = rate * self.blocks[0].cost.mean().clamp_min(1e-30)
        self.work += self.step_work
        if 3 * outputs * size**2 <= self.room:  # for the Hessians, their roots and a product
            free_rows = float(sum(free.sum() for free in is_free))
            if self.work - self.paid >= size**2 * (free_rows + outputs * size):
                self.root, self.paid = None, self.work
                self.root = self._roots(is_free, rate, LEAST_BIAS * one_row)
        if self.root is None:
            return self._scaled(gradient, is_free, rate, rate * free_cost, one_row)
        self.work += 2 * READ_WORK * self.root.numel()
        return (gradient[:, None] @ self.root @ self.root.mT)[:, 0]

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self.SAVED}

    def _scaled(
        self,
        gradient: Tensor,
        is_free: list[Tensor],
        rate: Tensor,
        curvature: Tensor,
        one_row: Tensor,
    ) -> Tensor:
        """By a diagonal, with each output's features centred on its own free rows."""
        if not self.uses % CENTRING_STEPS:
            sums = torch.zeros_like(gradient)
            for block, free in zip(self.blocks, is_free, strict=True):
                block.add_pull(sums, free)
            mean, cost = pad(self.geometry.mean, (0, 1)), sums[:, -1:].clone()
            self.centre = sums.addcmul_(cost, mean, value=-1).mul_(
                self.has_bias / cost.clamp_min(1e-30)
            )
            self.centre[:, -1] = 0
        self.uses += 1
        diagonal = torch.outer(curvature, pad(self.geometry.variance, (0, 1))).add_(1)
        if self.uses > SAMPLED_STEPS and self.is_sparse:
            # The true one alone would change too much from step to step.
            diagonal[:, :-1].mul_(self._sparse_diagonal(is_free, rate)).sqrt_()
        diagonal[:, -1] = curvature + one_row + self.bias_penalty
        step = torch.addcmul(gradient, self.centre, gradient[:, -1:], value=-1).div_(diagonal)
        step[:, -1] -= torch.mul(self.centre, step, out=diagonal).sum(1)
        return step

    def _sparse_diagonal(self, is_free: list[Tensor], rate: Tensor) -> Tensor:
        squares = rate.new_zeros(len(rate), len(self.geometry.mean))
        for block, free in zip(self.blocks, is_free, strict=True):
            columns, weight = block.read().transposed, block.costed(free)
            block.add(squares, columns.times(weight, columns.values.square()).T, 0)
        return squares.mul_(rate[:, None]).add_(1)

    def _roots(self, is_free: list[Tensor], rate: Tensor, least_bias: Tensor) -> Tensor:
        mean = self.geometry.mean
        size = len(mean) + 1
        hessian = mean.new_zeros(len(rate), size, size)
        for block, free in zip(self.blocks, is_free, strict=True):
            x, weight = block.read(), block.costed(free).T
            count = max(GATHERED_VALUES // len(weight) // size, size // 4)
            for chosen in positions(weight > 0).split(count, 1):
                flat = chosen.flatten()
                rows = x[flat] if isinstance(x, Tensor) else x.rows[flat.cpu().numpy()]
                rows = pad(dense_like(rows, mean) - mean, (0, 1), value=float(self.has_bias))
                rows = rows.view(*chosen.shape, size) * weight.gather(1, chosen).sqrt()[..., None]
                block.add(hessian, product(rows.mT, rows.mT), 0)
        diagonal = hessian.mul_(rate[:, None, None]).diagonal(dim1=1, dim2=2)
        if self.bias_penalty:  # it is on the score at the origin
            origin = pad(-mean, (0, 1), value=1.0)
            hessian += self.bias_penalty * origin.outer(origin)
        diagonal.mul_(1 + DAMPING * torch.finfo(mean.dtype).eps)
        diagonal[:, :-1] += 1
        diagonal[:, -1] += least_bias
        root = torch.zeros_like(hessian)
        failed = invert_factor(hessian, root)
        root[failed] = diagonal[failed].rsqrt().diag_embed()
        return root
