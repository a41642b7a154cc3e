"""The squared hinge with an L1 penalty, which leaves most weights exactly zero.

Quasi-Newton steps keep each weight on its side of zero (Andrew and Gao, 2007), for all outputs side
by side. Any coefficients whose pull on no weight exceeds 1 bound the objective from below.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vecdot

from torchsvm.solvers.newton.blocks import Block
from torchsvm.solvers.newton.descent import restored
from torchsvm.solvers.newton.solver import NewtonSolver
from torchsvm.solvers.solver import State

MEMORY, MEMORY_VALUES = (4, 20), 1 << 22  # steps that are remembered, and their values in all
SUFFICIENT = 1e-4  # of the fall that the slope promises
BACKTRACK, MOST_BACKTRACKS = 0.3, 20
MAX_STEPS = 5000  # unscaled, correlated columns take about a thousand
SMALL_WORK, SMALL_GAP = 1e6, 0.01  # so few values in the rows are solved this much more closely


class LassoDescent:
    """`penalty` has a factor for each weight and then for the bias."""

    SAVED = ("point", "moves", "turns", "bound", "is_stuck", "steps")

    def __init__(
        self, blocks: list[Block], point: Tensor, squares: Tensor, penalty: Tensor
    ) -> None:
        self.blocks, self.point, self.penalty = blocks, point, penalty
        self.scaling = squares.reciprocal().nan_to_num_(0, 0)
        self.moves: list[Tensor] = []
        self.turns: list[Tensor] = []
        self.bound, self.steps = point.new_zeros(len(point)), 0
        self.is_stuck = torch.zeros_like(
            self.bound
        )  # counts the steps in a row that gained nothing
        self._measure()

    def advance(self, is_open: Tensor) -> None:
        point, pull, memory = (
            self.point,
            self.pull,
            np.clip(MEMORY_VALUES // self.point.numel(), *MEMORY),
        )
        at_zero = pull - pull.clamp(-self.penalty, self.penalty)
        downhill = at_zero.where(point == 0, pull - self.penalty * point.sign())
        side = downhill.sign().where(point == 0, point.sign()) * self.penalty.sign()
        move = self._direction(downhill, (point != 0) | (downhill != 0)) * is_open[:, None]
        move.masked_fill_((point == 0) & (move * side < 0), 0)
        length = torch.ones_like(self.bound)
        for _ in range(MOST_BACKTRACKS):
            trial = torch.addcmul(point, move, length[:, None])
            trial.masked_fill_(trial * side < 0, 0)
            residuals = [block.terms.target - block.scores(trial) for block in self.blocks]
            promised = vecdot(downhill, trial - point).clamp_min(0)
            is_good = self._objective(trial, residuals) <= self.objective - SUFFICIENT * promised
            if is_good.all():
                break
            length = length.where(is_good, length * BACKTRACK)
        before, self.point = self.objective, trial.where(is_good[:, None], point)
        self._measure(residuals if is_good.all() else None)
        self.is_stuck = (self.is_stuck + 1) * (self.objective >= before)
        self.moves = [*self.moves, self.point - point][-memory:]
        self.turns = [*self.turns, pull - self.pull][-memory:]
        self.steps += 1

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self.SAVED}

    def load_state_dict(self, state: State) -> None:
        vars(self).update({name: restored(state[name], self.point) for name in self.SAVED})
        self._measure()

    def _objective(self, point: Tensor, residuals: list[Tensor]) -> Tensor:
        total = point.abs() @ self.penalty
        for block, residual in zip(self.blocks, residuals, strict=True):
            block.add(total, block.losses(residual))
        return total

    def _measure(self, residuals: list[Tensor] | None = None) -> None:
        point = self.point
        residuals = residuals or [block.terms.target - block.scores(point) for block in self.blocks]
        self.objective, self.pull = self._objective(point, residuals), torch.zeros_like(point)
        sums = point.new_zeros(2, len(point))
        for block, residual in zip(self.blocks, residuals, strict=True):
            coef = block.terms.coef_at(residual)
            block.add_pull(self.pull, coef)
            parts = coef * block.terms.target, coef.square() * (block.terms.ridge / 2)
            block.add(sums, torch.stack(list(map(block.total, parts))))
        self.pull *= self.scaling > 0
        is_free = self.penalty == 0
        shrink = 1 / (self.pull.abs() / self.penalty).masked_fill_(is_free, 0).amax(1).clamp_min(1)
        unbalanced = vecdot(self.pull.abs() * is_free, point.abs() + 1)
        self.bound = self.bound.maximum(shrink * (sums[0] - unbalanced - shrink * sums[1]))

    def _direction(self, downhill: Tensor, is_free: Tensor) -> Tensor:
        """L-BFGS's two loops, on the weights that can move. A stuck output forgets its steps."""
        direction, pairs = downhill.clone(), []
        for move, turn in zip(reversed(self.moves), reversed(self.turns), strict=True):
            move, turn = move * is_free, turn * is_free
            bend = vecdot(move, turn)
            inverse = (
                bend.reciprocal().where((bend > 0) & (self.is_stuck == 0), 0).nan_to_num_(0, 0)
            )
            share = inverse * vecdot(move, direction)
            direction.addcmul_(turn, share[:, None], value=-1)
            pairs.append((move, turn, inverse, share))
        size = torch.ones_like(self.bound)
        for _, turn, inverse, _ in pairs[:1]:
            size = (inverse * vecdot(turn * self.scaling, turn)).reciprocal().nan_to_num_(1, 1)
        direction *= self.scaling * size[:, None]
        for move, turn, inverse, share in reversed(pairs):
            direction.addcmul_(move, (share - inverse * vecdot(turn, direction))[:, None])
        return direction


class LassoSolver(NewtonSolver):
    """It steps on all rows, and reads them again for each product if they do not fit."""

    descent: Any

    def _kept_count(self) -> int:
        return len(self.data)

    def _held_out(self, strata: np.ndarray, *_: Any) -> np.ndarray:  # type: ignore[override]
        return np.zeros(len(strata), bool)

    def _new_descent(self) -> Any:
        settings, blocks = self.plan.settings, self._blocks()
        squares = self.like.new_zeros(self.features.size + 1)
        for block in blocks:
            squares += block.column_squares()
        squares[-1] *= settings.fit_intercept
        penalty = torch.ones_like(squares)
        penalty[-1] = settings.bias_penalty**0.5
        return LassoDescent(blocks, self.point, 2 * squares, penalty)

    def _descend(self) -> bool:
        descent = self.descent = self.descent or self._new_descent()
        goal = self._goal
        aim = goal * (SMALL_GAP if self.data.nbytes < SMALL_WORK else 1)
        gap = descent.objective - descent.bound
        self._note(descent.objective, gap)
        # Rounding ends the progress long before it lets the bound catch up with a tight tolerance.
        is_open = (gap > aim * descent.objective) & (descent.is_stuck < 2)
        if self.gap > aim and is_open.any() and descent.steps < MAX_STEPS:
            descent.advance(is_open)
            self.point = descent.point
        else:
            self.done, self.converged = True, self.gap <= goal or not is_open.any()
        return False
