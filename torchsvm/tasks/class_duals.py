"""The dual problems of classification: one for each pair of classes, or one for all of them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchsvm.functional.strategies import Strategy, class_pairs
from torchsvm.linalg import ascending
from torchsvm.tasks.task import DualStack, StackLimits

ALIKE = 0.6  # of a stack's largest pair; a smaller one would be mostly padding
JOINT = ("crammer_singer", "weston_watkins")


def hinge_stack(
    strategy: Strategy,
    squared: bool,
    rows: Tensor,
    slots: Tensor,
    outputs: Tensor | slice,
    signs: Tensor,
    cost: Tensor,
) -> DualStack:
    """`signs` is the side of each output that a row belongs on, or 0 for padding."""
    is_real, own = signs != 0, signs > 0
    cost = cost[rows][:, None] * is_real[:, :1]
    counts = cost > 0  # a row that costs nothing is pinned at zero
    # Which entries the loss charges for; the others only balance their row.
    charged = {"crammer_singer": own, "weston_watkins": ~own}.get(strategy, counts)
    limit = torch.where(counts, torch.inf, cost).expand_as(signs)
    ridge = None
    if squared:
        ridge = torch.where(charged & counts, 0.5 / cost, 0).expand_as(signs)
    else:
        limit = torch.where(charged, cost, limit)
    target = signs.clamp_min(0) if strategy in JOINT else signs
    bounds = torch.where(own, 0, -limit), torch.where(own, limit, 0)
    return DualStack(rows, slots, outputs, is_real, target, *bounds, ridge, strategy in JOINT)


class Pairs:
    """One-vs-one. A row has a slot for each rival class. `factors` scale each pair's cost."""

    def __init__(
        self,
        classes: int,
        squared: bool,
        y: Tensor,
        cost: Tensor,
        order: Tensor,
        nu: float | None = None,
        factors: Tensor | None = None,
    ) -> None:
        self.squared, self.y, self.cost, self.order = squared, y, cost, order
        self.nu, self.factors = nu, factors
        self.pairs = class_pairs(classes, y.device)
        self.counts = y[order].bincount(minlength=classes)
        self.by_class = y[order].argsort(stable=True)  # positions in `order`

    def stacks(self, limits: StackLimits) -> list[Callable[[], DualStack]]:
        """Pairs of like size are solved side by side, so that they share a step's overhead."""
        ranked, outputs = (-self.counts[self.pairs].sum(0)).sort(stable=True)
        negated = ranked.cpu().numpy()
        stacks: list[Callable[[], DualStack]] = []
        first = 0
        while first < len(negated):
            size = -int(negated[first])
            alike = int(negated.searchsorted(math.floor(-ALIKE * size), side="right"))
            rows = limits.large_rows if size > limits.problem_rows else limits.rows
            stop = min(alike, first + max(1, rows // max(1, size)))
            stacks.append(partial(self._stack, outputs[first:stop], limits.small_rows))
            first = stop
        return stacks

    def _stack(self, outputs: Tensor, small_rows: int) -> DualStack:
        """Each pair's rows keep their `order` unless they are few, and are followed by padding."""
        first, second = self.pairs[:, outputs, None]
        counts, starts = self.counts, self.counts.cumsum(0) - self.counts
        size = counts[first] + counts[second]
        place = torch.arange(max(1, int(size.max())), device=outputs.device)
        offset = starts[first].where(place < counts[first], starts[second] - counts[first])
        last = len(self.order) - 1
        position = self.by_class[(place + offset).clamp_max(last)].where(place < size, last + 1)
        if len(place) > small_rows:
            position = position.gather(1, ascending(position, stable=True))  # merges two runs
        rows = self.order[position.clamp_max(last)]
        is_first = self.y[rows] == first
        signs = (torch.where(is_first, 1, -1) * (position <= last)).to(self.cost)[:, None]
        slots = torch.where(is_first, second - 1, first)[:, None]
        stack = hinge_stack("ovo", self.squared, rows, slots, outputs, signs, self.cost)
        if self.factors is not None:
            factors = self.factors[outputs, None, None]
            stack.lower, stack.upper = stack.lower * factors, stack.upper * factors
        if self.nu is not None:
            stack.budget = self.nu * (stack.upper - stack.lower)
        return stack
