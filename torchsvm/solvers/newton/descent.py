"""Minimises the objective on kept rows, for all outputs side by side.

A coefficient is ``clamp(multiplier + rate * residual)``. That is the squared hinge's own slope, and
for the hinge that of an augmented Lagrangian: a smoothed hinge, whose minimum moves to the true one
as the multipliers take on the coefficients' values. The coefficients always lie inside their
bounds, so each step has a duality gap.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsvm.solvers.newton.blocks import Block
from torchsvm.solvers.newton.curvature import Geometry, Preconditioner
from torchsvm.solvers.solver import State

FIRST_RATE = 1.0  # smooths the hinge over a whole margin, so that the first steps are long
NEAR_RATE = 4.0  # times that, if the start is near the minimum
RATE_GROWTH = 2.0  # at each renewal; more would leave the last minimum a poor start
MOST_RATE = 1000.0  # float32 scores would then fix too few digits of a coefficient
MOST_DIAGONAL_RATE = 4.0  # without Hessians, a sharper hinge slows the steps more than it saves
SETTLED = 0.005  # a step that gains under this share of the smoothing's error renews multipliers
FLAT = 0.5  # of its first slope, at which a line search ends with one more correction
LEAST_STEPS = 5  # with a tiny C, even zero weights are within the gap, but tell no rows apart
STALE_STEPS = 16  # between looks for a stale bound, which would show in the time of a cheap step
SEARCHES = 40  # enough to find the margin of a row a million million times the usual size
STRETCH = 4.0  # the most that a line search multiplies or divides its step by


class Standing(NamedTuple):
    """For each output. `slack` is the part of the gap that is due to smoothing."""

    objective: Tensor
    gap: Tensor
    slack: Tensor


class Descent:
    """Conjugate directions, each with a line search on cached residuals.

    Gradients and directions take the bias as that of centred features.

    Attributes:
        offset: The pull of the rows that are not kept, which is taken to be constant.
        constant: The rest of their loss, at the present point.
        bowl_height, bowl_slope: Here, of a quadratic that lies under the objective everywhere.
    """

    SAVED = (
        *("point", "residuals", "multipliers", "rate", "offset", "constant", "steps"),
        *("direction", "last_step", "last_product", "bowl_height", "bowl_slope"),
    )

    def __init__(self, blocks: list[Block], point: Tensor, preconditioner: Preconditioner) -> None:
        self.blocks, self.point, self.preconditioner = blocks, point, preconditioner
        self.geometry: Geometry = preconditioner.geometry
        self.bias_penalty = preconditioner.bias_penalty
        self.ridge = blocks[0].terms.ridge
        self.residuals = [block.terms.target - block.scores(point) for block in blocks]
        self.multipliers = [] if self.ridge else list(map(torch.zeros_like, self.residuals))
        self.offset: Tensor | None = None
        self.constant = point.new_zeros(len(point))
        self.rate = point.new_full([len(point)], 1 / self.ridge if self.ridge else FIRST_RATE)
        self.start_afresh()

    @property
    def is_early(self) -> bool:
        return self.steps < LEAST_STEPS

    def start_afresh(self) -> None:
        """For when the rows' costs have changed."""
        self.bowl_height = torch.full_like(self.rate, -torch.inf)
        self.bowl_slope = torch.zeros_like(self.point)
        self.direction = self.last_step = torch.zeros_like(self.point)
        self.steps = self.preconditioner.uses = 0
        self.last_product = torch.full_like(self.rate, torch.inf)

    def start_near(self, coefs: list[Tensor]) -> None:
        """For a point near the minimum, at which the blocks have these coefficients."""
        if not self.ridge:
            self.rate = self.rate * NEAR_RATE
            is_steep = ~self.is_level()
            self.multipliers = [
                c * b.own(is_steep) for b, c in zip(self.blocks, coefs, strict=True)
            ]

    def is_level(self) -> Tensor:
        """Outputs whose scores spread less widely than the smoothing.

        The hinge's optimum may have no weights at all, as with a rare class that overlaps the
        rest. Multipliers would reach it and leave nothing to rank the rows by, whereas a sharper
        smoothing only scales the weights down. So these outputs do without multipliers.
        """
        return self.point[:, :-1].square() @ self.geometry.variance * self.rate.square() < 1

    def assess(self) -> Standing:
        """Also finds the gradient, which the next `advance` follows."""
        pull = -self.point if self.offset is None else self.offset - self.point
        pull[:, -1] = 0 if self.offset is None else self.offset[:, -1]
        if self.bias_penalty:
            pull[:, -1].sub_(self.point[:, -1], alpha=self.bias_penalty)
        sums = pull.new_zeros(3, len(pull))
        self.unbounded, self.is_free = self._unbounded(), []
        for block, residual, unbounded in zip(
            self.blocks, self.residuals, self.unbounded, strict=True
        ):
            coef = block.bounded(unbounded)
            self.is_free.append(torch.eq(coef, unbounded, out=torch.empty_like(coef)))
            block.add_pull(pull, coef)
            tangents = block.total(coef.mul_(residual))
            # With a ridge, a bound is zero or out of reach, and nothing is smoothed.
            losses = tangents / 2 if self.ridge else block.losses(residual)
            slack = losses - (losses if self.ridge else tangents)
            block.add(sums, torch.stack([losses, slack, block.total(self.is_free[-1])]))
        losses, slack, self.free_cost = sums
        imbalance = pull[:, -1].mul_(self.preconditioner.has_bias)
        pull[:, :-1].addr_(imbalance, self.geometry.mean, alpha=-1)
        self.downhill = pull
        objective = penalty(self.point, self.bias_penalty) + losses + self.constant
        return Standing(objective, self._gap(objective, slack, losses + self.free_cost), slack)

    def advance(self, standing: Standing, allowed: Tensor) -> None:
        """`allowed` is the gap that each output aims for."""
        step = self.preconditioner(self.downhill, self.is_free, self.rate, self.free_cost)
        product, carried = _dot(step, self.downhill), _dot(self.direction, self.downhill)
        # Polak and Ribiere's rule, unless it would lead much less steeply downhill.
        kept = (product - _dot(self.last_step, self.downhill)) / self.last_product
        kept = kept.nan_to_num_(0, 0, 0).clamp_min_(0)
        kept *= kept * carried > -product / 2
        self.direction = torch.addcmul(step, self.direction, kept[:, None])
        self.last_step, self.last_product = step, product
        move = self.direction.clone()
        move[:, -1] -= move[:, :-1] @ self.geometry.mean
        # An output that is well within its aim rests, and so prolongs no line search.
        steepness = (product + kept * carried) * ((standing.gap > allowed / 2) | self.is_early)
        length = self._move_along(move, steepness, torch.finfo(move.dtype).eps * standing.objective)
        self.steps += 1
        if not self.ridge:
            # A Newton step that the line search cuts short is still far from the minimum.
            gain = steepness / 2 * length.clamp_min(float(self.preconditioner.has_hessians))
            is_settled = (steepness > 0) & (gain <= SETTLED * standing.slack)
            self._renew_multipliers(is_settled & (standing.slack > allowed / 2))

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self.SAVED} | self.preconditioner.state_dict()

    def load_state_dict(self, state: State) -> None:
        for owner in (self, self.preconditioner):
            vars(owner).update({name: restored(state[name], self.point) for name in owner.SAVED})

    def _unbounded(self) -> list[Tensor]:
        if self.ridge:
            return [residual * (1 / self.ridge) for residual in self.residuals]
        parts = zip(self.blocks, self.multipliers, self.residuals, strict=True)
        return [
            torch.addcmul(coef, residual, block.own(self.rate)) for block, coef, residual in parts
        ]

    def _gap(self, objective: Tensor, slack: Tensor, coef_sizes: Tensor) -> Tensor:
        """Coefficients give a bowl under the objective, and so does any blend with earlier ones.

        Successive gradients are nearly orthogonal, so the best blend lies far higher than each.
        """
        towards, earlier = self.downhill - self.bowl_slope, objective - self.bowl_height
        gain = earlier - slack - _dot(towards, self.bowl_slope)
        share = (gain / _squares(towards)).nan_to_num_(1).clamp_(0, 1)
        self.bowl_slope.addcmul_(towards, share[:, None])
        blended = earlier.lerp(slack, share).where(share < 1, slack)
        gap = blended + self._depth(self.bowl_slope, coef_sizes)
        # The share takes the bias for a weight, and so can cling to a bowl that is steep along it.
        if self.preconditioner.has_hessians or not (self.steps + 1) % STALE_STEPS:
            alone = slack + self._depth(self.downhill, coef_sizes)
            self.bowl_slope[alone < gap] = self.downhill[alone < gap]
            blended, gap = slack.where(alone < gap, blended), gap.minimum(alone)
        self.bowl_height = objective - blended
        return gap

    def _depth(self, bowl_slope: Tensor, coef_sizes: Tensor) -> Tensor:
        """How far a bowl with this slope falls from here."""
        slope, (mean, variance) = bowl_slope[:, :-1], self.geometry
        if self.preconditioner.has_hessians:  # they get as near as rounding the features allows
            rounding = torch.finfo(slope.dtype).eps * (variance + mean.square()).sqrt()
            slope = slope.abs().addr_(coef_sizes, rounding, alpha=-1).clamp_min_(0)
        # No penalty curves the bowl along the bias. Allow for one that is off by its size plus 1.
        reach = (self.point[:, -1] + self.point[:, :-1] @ mean).abs() + 1
        return _squares(slope) / 2 + bowl_slope[:, -1].abs() * reach

    def _move_along(self, move: Tensor, steepness: Tensor, negligible: Tensor) -> Tensor:
        """Returns each output's step length. A `negligible` gain is not searched for."""
        changes = [block.scores(move) for block in self.blocks]
        square = _squares(move[:, :-1])
        outside = 0.0 if self.offset is None else _dot(move, self.offset)
        start = _dot(move[:, :-1], self.point[:, :-1]) - outside
        bend, charge = square, self.bias_penalty * move[:, -1]
        if self.bias_penalty:
            start, bend = start + charge * self.point[:, -1], square + charge * move[:, -1]
        length = self._search(changes, start, bend, steepness, negligible)
        self.constant = self.constant - length * outside
        self.bowl_height += length * (length * square / 2 - _dot(self.bowl_slope, self.direction))
        self.bowl_slope[:, :-1].addcmul_(move[:, :-1], length[:, None], value=-1)
        self.point = torch.addcmul(self.point, move, length[:, None])
        for block, residual, change in zip(self.blocks, self.residuals, changes, strict=True):
            residual.addcmul_(change, block.own(length), value=-1)
        return length

    def _search(
        self,
        changes: list[Tensor],
        start: Tensor,
        square: Tensor,
        steepness: Tensor,
        negligible: Tensor,
    ) -> Tensor:
        """Newton's method inside a bracket. Apart from the kept rows, the slope at a length is
        ``start + length * square``.
        """
        bend = torch.zeros_like(square)
        for block, is_free, change in zip(self.blocks, self.is_free, changes, strict=True):
            block.add(bend, block.total(is_free.mul_(change).square_()))
        length = (steepness / (square + self.rate * bend)).nan_to_num_(0, 1, 0)
        low, high = torch.zeros_like(length), torch.full_like(length, torch.inf)
        is_flat = steepness <= 0
        for _ in range(SEARCHES):
            sums, shift = square.new_zeros(2, len(square)), length * self.rate
            for block, before, change in zip(self.blocks, self.unbounded, changes, strict=True):
                after = torch.addcmul(before, change, block.own(shift), value=-1)
                coef = block.bounded(after)
                bends = torch.eq(coef, after, out=after).mul_(change).square_()
                block.add(sums, torch.stack([block.total(coef.mul_(change)), block.total(bends)]))
            slope = start + length * square - sums[0]
            low, high = length.where(slope < 0, low), high.where(slope < 0, length)
            better = length - slope / (square + self.rate * sums[1])
            is_inside = (better >= low) & (better <= high.minimum(STRETCH * length))
            # Past the margin of one huge row, any slope is flat beside the first.
            is_near = (slope.abs() <= FLAT * steepness) & (better >= (1 - FLAT) * length)
            is_flat |= is_near | (low >= (1 - FLAT / 2) * high) | ~(steepness * high > negligible)
            middle = torch.where(low > 0, (low + high) / 2, high / STRETCH)
            other = torch.where(high.isinf(), STRETCH * length, middle)
            length = better.where(is_inside, length.where(is_near, low.where(is_flat, other)))
            if is_flat.all():
                break
        return length.where(is_flat, low) * (steepness > 0)

    def _renew_multipliers(self, is_due: Tensor) -> None:
        if not is_due.any():
            return
        is_level = self.is_level() & (self.rate < MOST_RATE)
        for block, coef, new in zip(self.blocks, self.multipliers, self._unbounded(), strict=True):
            coef.lerp_(block.bounded(new) * block.own(~is_level), block.own(is_due).to(coef))
        most = MOST_RATE if self.preconditioner.has_hessians else MOST_DIAGONAL_RATE
        grows = is_due & (is_level | (self.rate < most))
        self.rate = self.rate.where(~grows, self.rate * RATE_GROWTH)
        self.last_product = self.last_product.masked_fill(is_due, torch.inf)


def penalty(point: Tensor, bias_penalty: float) -> Tensor:
    """Each output's."""
    weights = _squares(point[:, :-1]) / 2
    return weights + bias_penalty / 2 * point[:, -1].square() if bias_penalty else weights


def restored(value: Any, like: Tensor) -> Any:
    """A checkpoint's value, with copies of its tensors on the device of `like`."""
    if isinstance(value, list):
        return [restored(part, like) for part in value]
    return value.to(like, copy=True) if isinstance(value, Tensor) else value


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.vecdot(a, b)


def _squares(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=1).square_()
