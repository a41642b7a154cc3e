"""Minibatch descent on a stack of dual problems.

Training runs in passes. A pass scores the rows, screens out those far from the margin, and steps
on minibatches of the rest until they are settled. Early passes see a growing sample of the rows,
so that most rows are screened by a good model before they ever cost a step. It ends when a pass
over all rows finds nothing left to settle.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torchsvm.nn.tiles import Tiles
from torchsvm.optim.batch_step import batch_step
from torchsvm.optim.duals import Duals, put, take, total
from torchsvm.optim.objective import rival_margins

import os

E = lambda k, v: float(os.environ.get(k, v))
GROWTH = int(E("GROWTH", 4))
SAMPLE_TOLERANCE = E("ST", 0.3)  # enough to screen by
SCREEN = E("SCREEN", 0.3)  # rows this close to the margin stay in a pass
DAMPING = E("DAMP", 2.0)  # rho, in units of one over the typical coefficient
BIAS_STIFFNESS = E("BS", 0.3)  # in units of rho
PATIENCE = E("PAT", 12)  # epochs of a pass, after which its batches double
RECHECK_SLACK = E("RS", 1.25)
RESCORE_ROWS = 2048
MAX_BATCH, MAX_GRAM = 2048, 1 << 24


class DualDescent:
    """Solves `duals`, whose rows are ``operands[rows]`` in random order.

    The bias is the multiplier of ``sum(coef) = 0``, found by the method of multipliers.
    """

    SAVED = ("bias", "unfinished", "open", "active", "in_pass", "scored", "unseen_scores")
    COUNTERS = ("seen", "batch_size", "steps", "pass_steps")

    def __init__(
        self,
        duals: Duals,
        bias: Tensor,
        tiles: Tiles,
        operands: Tensor,
        rows: Tensor,
        *,
        has_bias: bool,
        tolerance: float,
        batch_size: int | None,
        seed: int,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.duals, self.tiles, self.operands, self.rows = duals, tiles, operands, rows
        self.stiffness = BIAS_STIFFNESS if has_bias else 0.0
        self.tolerance, self.seed = tolerance, seed
        self.generator = torch.Generator(rows.device)
        problems, _, self.size = duals.coef.shape
        self.batch_size = batch_size or _batch_size(self.size, problems, rows.is_cpu)
        self.bias = bias
        self.unfinished = torch.arange(problems, device=rows.device)
        self.in_pass = torch.ones_like(rows, dtype=torch.bool)  # the given scores are current
        self.scored = torch.zeros_like(duals.coef)  # coef when the other rows were last scored
        self.unseen_scores = self.scored[..., :0]  # of the last rows, before they were trained on
        self.seen = self.steps = self.pass_steps = 0
        reach = float((duals.upper - duals.lower).amin(1).max())
        self.first_guess = min(reach or 1, 3 / _typical_kernel(tiles, operands[rows[:1, :32]]))
        self._next_pass() if state is None else self._restore(state)

    @property
    def done(self) -> bool:
        return not len(self.open)

    def step(self, chosen: Tensor) -> None:
        """Step on the rows that `choose_batch` gave, and update the scores of the pass."""
        batch = self.near.map(lambda values: take(values, chosen))
        rows = _rows(self.near_operands, chosen)
        centres = self.tiles.as_centres(rows)
        stiffness = self.stiffness * self.rho
        gram = self.tiles.tile(centres, rows).add_(stiffness)
        coef = batch_step(batch, gram, self.near_bias + stiffness * self._imbalance(), self.rho)
        change = coef - batch.coef
        put(self.near.coef, chosen, coef)
        self.near_bias = self.near_bias + stiffness * self._imbalance()
        moved = _where(change.any(1))
        self.near.scores += self.tiles.expand(
            take(change, moved), _rows(centres, moved), self.near_operands
        )
        self.steps += 1
        self.pass_steps += 1
        self._review()

    def result(self) -> tuple[Duals, Tensor]:
        """The coefficients and the bias as they stand."""
        self._put_back()
        duals = self.duals
        is_plain_hinge = duals.ridge is None and not duals.sums_to_zero
        exact = self.done and self.stiffness and is_plain_hinge
        return duals, duals.best_bias() if exact else self.bias

    def unseen_margins(self) -> Tensor:
        """Margins that rows had before they were trained on, at the final scores' scale."""
        rows = slice(self.size - self.unseen_scores.shape[2], None)
        target, final = self.duals.target[..., rows], self.duals.scores[..., rows] + self.bias
        growth = total(final.abs()) / total(self.unseen_scores.abs()).clamp_min(1e-30)
        return rival_margins(self.unseen_scores * growth, target)

    def state_dict(self) -> dict[str, Any]:
        self._put_back()
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        return state | {"coef": self.duals.coef, "scores": self.duals.scores}

    def _restore(self, state: dict[str, Any]) -> None:
        self.duals.coef.copy_(state["coef"])
        self.duals.scores.copy_(state["scores"])
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.rows.device))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self._gather()

    def choose_batch(self) -> Tensor:
        """Half rows on the margin, which can absorb what the others disturb, and half violators.

        Violators are drawn at random by the size of their violation, as much for one side as the
        other. Where the margin has more rows than fit, the batch keeps to one neighbourhood: rows
        far apart cannot offset each other.
        """
        size = min(self.batch_size, self.active.shape[1])
        self.generator.manual_seed(self.seed + self.steps)
        noise = torch.empty_like(self.move[:, 0]).uniform_(1e-6, 1, generator=self.generator)
        sides = (self.move.clamp_min(0), self.move.clamp_max(0))
        up, down = (side / (side.sum(2, keepdim=True).abs() + 1e-30) for side in sides)
        priority = (up - down).sum(1).add_(1e-12).div_(noise)
        free = self.near.is_free()
        if free.sum(1).max() > size // 2:
            closeness = noise
            if self.tiles.falls_with_distance:
                pivot = _rows(self.near_operands, priority.argmax(1, keepdim=True))
                closeness = self.tiles.tile(self.tiles.as_centres(pivot), self.near_operands)[:, 0]
                closeness = closeness.mul_(1 + 1e-3 * noise)  # separates ties
            nearest = torch.where(free, closeness, -1).topk(size // 2, sorted=False).values
            within = closeness >= nearest.amin(1, keepdim=True)
            free &= within
            if self.tiles.falls_with_distance:
                priority = torch.where(within, priority, priority * 1e-6)
        return priority.masked_fill_(free, torch.inf).topk(size, sorted=False).indices

    def _review(self) -> None:
        """Drop settled problems from the pass, and start the next pass after the last."""
        self._measure()
        goal = self.tolerance if self.seen == self.size else max(self.tolerance, SAMPLE_TOLERANCE)
        unsettled = self.error > goal
        if self.pass_steps * self.batch_size > PATIENCE * max(
            self.active.shape[1], self.batch_size
        ):
            largest = min(MAX_BATCH, math.isqrt(MAX_GRAM // len(self.open)))
            self.batch_size = max(self.batch_size, min(2 * self.batch_size, largest))
            self.pass_steps = 0
        remaining = int(unsettled.sum())
        if remaining <= 0.8 * len(self.open):
            self._put_back()
            self.open, self.active = self.open[unsettled], self.active[unsettled]
            self._gather() if remaining else self._next_pass()

    def _next_pass(self) -> None:
        seen = self.size
        if self.seen or not self.duals.coef.any():  # a warm start needs no samples
            while seen // GROWTH >= max(self.seen + 1, self.batch_size):
                seen //= GROWTH
            if seen == self.size and not self.seen:
                seen -= seen // 2
        problems = self.unfinished
        self._rescore(problems, seen, from_scratch=seen > self.seen)
        if 0 < self.seen < seen == self.size:
            self.unseen_scores = self.duals.scores[..., self.seen :] + self.bias
        self.seen, self.pass_steps = seen, 0
        duals = self.duals.map(lambda values: values[problems, :, :seen])
        bias, rho = self.bias[problems], self._damping(duals)
        error = self._error(duals.move(bias, rho), duals, rho, self.duals.coef[problems])
        movable = sum(duals.move(bias, rho, 1 + side).abs() for side in (-SCREEN, SCREEN))
        near = (movable.amax(1) * rho[:, 0] > 1e-4) | duals.is_free()
        if E("KEEP", 0):
            near |= duals.coef.any(1)
        if seen == self.size:
            unsettled = error > self.tolerance * RECHECK_SLACK
            problems, near = problems[unsettled], near[unsettled]
        self.unfinished = self.open = problems
        self.active = _where(near, at_least=self.batch_size)
        self.in_pass[problems] = torch.zeros_like(self.in_pass[problems]).scatter(1, self.active, 1)
        if E("V", 0):
            print(
                "pass",
                seen,
                len(problems),
                self.active.shape,
                self.steps,
                self.batch_size,
                float(error.max()),
                int(self.duals.coef.count_nonzero()),
            )
        self._gather()

    def _rescore(self, problems: Tensor, seen: int, from_scratch: bool) -> None:
        """Bring up to date the scores of the rows that sat out the last pass."""
        duals, rows = self.duals, self.rows[problems]
        stale = ~self.in_pass[problems, :seen]
        change = duals.coef[problems] - (0 if from_scratch else self.scored[problems])
        moved, targets = _where(change.any(1)), _where(stale)
        centres = self.tiles.as_centres(self._operands(rows.gather(1, moved)))
        change, scores = take(change, moved), duals.scores[problems]
        # A slice at a time, so that the copied rows are still in the cache when they are used.
        for part in targets.split(RESCORE_ROWS, 1):
            new = self.tiles.expand(change, centres, self._operands(rows.gather(1, part)))
            old = take(scores, part)
            new = new if from_scratch else new + old
            put(scores, part, torch.where(stale.gather(1, part)[:, None], new, old))
        duals.scores[problems] = scores
        self.scored.copy_(duals.coef)

    def _gather(self) -> None:
        """Copy out the pass's rows, so that steps work on compact tensors."""
        if self.done:
            return
        self.near = self.duals.map(lambda values: take(values[self.open], self.active))
        self.near_operands = self._operands(self.rows[self.open].gather(1, self.active))
        self.near_bias = self.bias[self.open]
        screened = self.duals.coef[self.open] * ~self.in_pass[self.open, None]
        self.screened_sum = screened.sum(2, keepdim=True)
        self._measure()

    def _put_back(self) -> None:
        if self.done:
            return
        for name in ("coef", "scores"):
            values = getattr(self.duals, name)[self.open]
            put(values, self.active, getattr(self.near, name))
            getattr(self.duals, name)[self.open] = values
        self.bias[self.open] = self.near_bias

    def _measure(self) -> None:
        self.rho = self._damping(self.near)
        self.move = self.near.move(self.near_bias, self.rho)
        self.error = self._error(self.move, self.near, self.rho, self._imbalance())

    def _imbalance(self) -> Tensor:
        return self.near.coef.sum(2, keepdim=True) + self.screened_sum

    def _damping(self, duals: Duals) -> Tensor:
        """``rho``, which puts coefficients on the scale of scores."""
        size, count = total(duals.coef.abs()), total(duals.coef != 0)
        return DAMPING / torch.where(count > 0, size / count, self.first_guess)

    def _error(self, move: Tensor, duals: Duals, rho: Tensor, coef: Tensor) -> Tensor:
        """The typical violation of the optimality conditions, in units of the margin."""
        violation = rho * total(move.square()) / (total(move.abs()) + 1e-30)
        drift = self.stiffness * rho * coef.sum(2, keepdim=True).abs().amax(1, keepdim=True)
        # With a small C all scores lie close together, and must be resolved that much finer.
        least, most = duals.scores.flatten(1).aminmax(dim=1)
        return torch.maximum(violation, drift / 4).flatten() / (most - least).div(2).clamp(0.1, 1)

    def _operands(self, rows: Tensor) -> Tensor:
        return self.operands.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _rows(operands: Tensor, chosen: Tensor) -> Tensor:
    """``(problems, n, width)`` operands at ``(problems, k)`` rows."""
    starts = torch.arange(len(chosen), device=chosen.device)[:, None] * operands.shape[1]
    flat = operands.flatten(0, 1).index_select(0, (chosen + starts).flatten())
    return flat.unflatten(0, chosen.shape)


def _where(mask: Tensor, at_least: int = 0) -> Tensor:
    """Each problem's true positions, filled up with false ones to a common, round length.

    Round lengths let oneDNN reuse the routines that it compiles for each shape.
    """
    count = max(at_least, int(mask.sum(1).max())) if len(mask) else 0
    unit = 1 << max(3, count.bit_length() - 5)
    return mask.sort(dim=1, descending=True, stable=True).indices[:, : -(-count // unit) * unit]


def _batch_size(rows: int, problems: int, on_cpu: bool) -> int:
    """Larger batches need fewer steps, but each costs the cube of its size to precondition."""
    size = E("BF", 4) * math.sqrt(rows) * (1 if on_cpu else 4)
    size = max(
        size, (E("BW", 3e7) / problems) ** (1 / 3)
    )  # below this, overhead is all of a step's cost
    return min(32 * round(size / 32) or 32, int(E("BM", 512)) if on_cpu else MAX_BATCH)


def _typical_kernel(tiles: Tiles, rows: Tensor) -> float:
    return float(tiles.tile(tiles.as_centres(rows), rows).abs().amax(-1).mean()) or 1.0
