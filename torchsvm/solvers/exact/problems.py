"""A stack of dual problems as the solver works on it. `DualStack` gives their objective.

Tensors are shaped ``(problems, outputs, rows)``: one-vs-one is many problems of one output, and the
other strategies are one problem of many outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from torchsvm.linalg import ascending
from torchsvm.tasks.task import DualStack


@dataclass
class Duals:
    """Some rows' coefficients, their scores without the bias, and their terms of the dual."""

    coef: Tensor
    scores: Tensor
    target: Tensor
    lower: Tensor
    upper: Tensor
    ridge: Tensor | None
    sums_to_zero: bool
    tube: Tensor | None = None
    balance: Tensor | None = None
    budget: Tensor | None = None
    has_margin: bool = True

    @classmethod
    def of(cls, stack: DualStack, coef: Tensor, scores: Tensor) -> Duals:
        return cls(coef, scores, *(getattr(stack, field.name) for field in fields(cls)[2:]))

    def map(self, change: Callable[[Tensor], Tensor]) -> Duals:
        """The result of slicing or gathering every tensor alike."""
        changed: dict[str, Any] = {
            k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        return replace(self, **changed)

    def only(self, problems: Tensor | slice) -> Duals:
        return self.map(lambda values: values[problems])

    def at(self, rows: Tensor) -> Duals:
        """A copy of ``(problems, k)`` rows."""
        return self.map(lambda values: take(values, rows))

    def hold(self, rows: Tensor) -> None:
        """Close the bounds on the coefficients of ``(problems, rows)`` true rows."""
        self.lower = self.coef.where(rows[:, None], self.lower)
        self.upper = self.coef.where(rows[:, None], self.upper)

    def clear_one_sided(self, rows: int) -> None:
        """Restart the problems whose first `rows` are of one class. Their coefficients are mere
        rounding, and would pass for the typical size.
        """
        target = self.target[..., :rows]
        is_mixed = total(target != target[..., :1]) > 0
        self.coef *= is_mixed
        self.scores *= is_mixed

    def project(self, point: Tensor, rho: Tensor) -> Tensor:
        """The feasible ``c`` that minimises ``rho |c - point|^2 + 2 tube . |c| + ridge . c^2``."""
        return self.projection(rho)(point)

    def projection(self, rho: Tensor) -> Callable[[Tensor], Tensor]:
        """`project`, for many points."""
        shrink = None if self.ridge is None else rho / (rho + self.ridge)
        reach = None if self.tube is None else (-self.tube / rho, self.tube / rho)

        def project(point: Tensor) -> Tensor:
            if reach is not None:
                point = point - point.clamp(*reach)
            if self.sums_to_zero:
                point = point - self._balancing_shift(point, shrink)
            return (point if shrink is None else point * shrink).clamp(self.lower, self.upper)

        return project

    def move(self, bias: Tensor, rho: Tensor) -> Tensor:
        """A projected gradient step of size ``1 / rho``: zero exactly at the optimum."""
        slope = (self.target - bias).sub_(self.scores)
        return self.project(torch.addcdiv(self.coef, slope, rho), rho).sub_(self.coef)

    def distance_to_margin(self, bias: Tensor) -> Tensor:
        """``(problems, rows)``: how far a row's scores may move before it crosses a margin."""
        slope = self.target - bias - self.scores
        if self.sums_to_zero:  # margins are between a row's own class and each rival
            own = self.upper > 0
            slope = (slope - (slope * own).sum(1, keepdim=True)).masked_fill_(own, torch.inf)
        if self.tube is not None:
            slope = slope.abs_().sub_(self.tube)
        return slope.abs_().masked_fill_(self.upper == self.lower, torch.inf).amin(1)

    def is_free(self) -> Tensor:
        """``(problems, rows)``: rows on the margin, whose coefficients can move either way."""
        inside = (self.coef > self.lower) & (self.coef < self.upper)
        if self.tube is not None:
            inside &= self.coef != 0
        return inside.sum(1) > 1 if self.sums_to_zero else inside.any(1)

    def is_outside(self) -> Tensor:
        """``(problems, rows)``: rows with a coefficient beyond its bounds."""
        return ((self.coef < self.lower) | (self.coef > self.upper)).any(1)

    def excess(self) -> Tensor:
        """Each coefficient's part in what the bias must bring to zero."""
        return self.coef if self.balance is None else self.coef - self.balance

    def best_bias(self) -> Tensor:
        """The bias with the least hinge loss; where a range of them ties, its middle."""
        kinks, drops = self.target - self.scores, self.upper - self.lower
        if self.tube is not None:
            kinks = torch.cat([kinks - self.tube, kinks + self.tube], 2)
            drops = torch.cat([self.upper, -self.lower], 2)
        order = ascending(kinks)
        slope = drops.gather(2, order).double().cumsum(2)
        level = self.upper.double().sum(2, keepdim=True)
        if self.balance is not None:
            level = level - self.balance.double().sum(2, keepdim=True)
        ends = torch.searchsorted(slope, torch.cat([level * (1 - 1e-9), level * (1 + 1e-9)], 2))
        ends = order.gather(2, ends.clamp_max(kinks.shape[2] - 1))
        return kinks.gather(2, ends).mean(2, keepdim=True)

    def fill(self, first: int) -> None:
        """Share the `balance` of the rows from `first` on among those with the lowest scores."""
        assert self.balance is not None
        order = self.scores[..., first:].argsort(dim=2, stable=True)
        room = self.upper[..., first:].gather(2, order)
        taken = room.double().cumsum(2) - room
        left = self.balance[..., first:].double().sum(2, keepdim=True) - taken
        self.coef[..., first:].scatter_(2, order, left.to(room).clamp_min_(0).minimum(room))

    def _balancing_shift(self, point: Tensor, shrink: Tensor | None) -> Tensor:
        """The root of each row's sum, which is piecewise linear and falling in the shift."""
        rate = torch.ones_like(point) if shrink is None else shrink
        least, most = point.aminmax(dim=1, keepdim=True)
        kinks = torch.cat([point - self.upper / rate, point - self.lower / rate], 1)
        kinks, order = kinks.clamp_(least, most).sort(dim=1)
        steepness = torch.cat([rate, -rate], 1).gather(1, order).cumsum(1)[:, :-1]
        excess = ((point - least) * rate).clamp_(self.lower, self.upper).sum(1, keepdim=True)
        widths = kinks.diff(dim=1)
        drops = steepness * widths
        left = excess - (drops.cumsum(1) - drops)
        crossed = torch.minimum(left / steepness.clamp_min(1e-12), widths).clamp_min_(0)
        return kinks[:, :1] + crossed.sum(1, keepdim=True)


def take(values: Tensor, rows: Tensor) -> Tensor:
    """``(problems, outputs, n)`` values at ``(problems, k)`` rows."""
    return values.gather(2, rows[:, None].expand(-1, values.shape[1], -1))


def put(values: Tensor, rows: Tensor, new: Tensor) -> None:
    """The inverse of `take`, in place."""
    values.scatter_(2, rows[:, None].expand_as(new), new)


def total(values: Tensor) -> Tensor:
    """One sum for each problem, shaped to broadcast against `values`."""
    return values.sum((1, 2), keepdim=True)
