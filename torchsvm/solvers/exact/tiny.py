"""A descent on problems so small that a batch takes all rows, and can try for the optimum."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchsvm.solvers.exact import interior_point
from torchsvm.solvers.exact.active_set import exact_solution
from torchsvm.solvers.exact.descent import Controls, DualDescent
from torchsvm.solvers.exact.problems import Duals, put
from torchsvm.tiles.dense import Tiles

MOST_ROWS, MOST_VALUES = 320, 1 << 19  # of a problem, and of a stack's Gram matrices


class TinyDescent(DualDescent):
    def choose_batch(self) -> Tensor:
        return torch.arange(self.active.shape[1], device="cpu").expand_as(self.active)

    def _move(self, batch: Tensor) -> Tensor:
        if batch.shape[1] < self.size:
            return super()._move(batch)
        duals, gram, rows = self.near.at(batch), self.kernel.gram(batch), self.kernel.rows
        is_linear = self.tiles.traits.form == "linear"
        if is_linear and not self.steps and interior_point.suits(duals, rows):
            kept, condition = duals.coef, gram.new_ones(())
            coef, bias, is_solved = self._from_inside(duals.map(Tensor.double), rows.double())
        else:
            kept, condition = self._solve(duals, batch, gram.clone())
            start = kept, self.near_bias, self.rho
            coef, bias, is_solved = exact_solution(duals, gram, *start, self._slack)
        coef = coef.to(kept).where(is_solved, kept)
        self.near_bias = bias.to(kept).where(is_solved, self.near_bias)
        put(self.near.coef, batch, coef)
        self.near.scores.baddbmm_(coef - duals.coef, gram)
        return condition

    def _from_inside(self, duals: Duals, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `exact_solution`, in float64: float32 could not confirm what it finds."""
        coef, bias = interior_point.near_solution(duals, rows)
        rho = self._damping(replace(duals, coef=coef), self.near_reach)
        return exact_solution(duals, rows @ rows.mT, coef, bias, rho, self._slack)

    def _sample_size(self) -> int:
        return self.size if self.duals.has_margin else super()._sample_size()


def new_descent(
    duals: Duals,
    bias: Tensor,
    tiles: Tiles,
    embedded: Tensor,
    rows: Tensor,
    controls: Controls,
    state: dict[str, Any] | None = None,
) -> DualDescent:
    """The kind that suits these problems."""
    problems, outputs, size = duals.coef.shape
    is_tiny = rows.is_cpu and size <= MOST_ROWS and problems * size**2 <= MOST_VALUES
    is_plain = outputs == 1 and duals.balance is None and duals.budget is None
    is_plain &= controls.has_bias and not (controls.bias_penalty or controls.batch_size)
    if is_tiny and is_plain and tiles.traits.is_definite:
        whole = replace(controls, batch_size=size)
        return TinyDescent(duals, bias, tiles, embedded, rows, whole, state)
    return DualDescent(duals, bias, tiles, embedded, rows, controls, state)
