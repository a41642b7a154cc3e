"""The hinge objectives in the coefficients of the kernel expansion ``f = coef @ K + bias``.

Every strategy and loss has the same dual,

    minimise  coef K coef / 2 - target . coef + ridge . coef^2 / 2,   lower <= coef <= upper,

where joint strategies also make each row's coefficients sum to zero. Tensors are shaped
``(problems, columns, rows)``: one-vs-one is many problems of one column, the others are one
problem of many columns.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchsvm.tasks.objective import Objective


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

    @classmethod
    def at_zero(cls, objective: Objective, signs: Tensor, cost: Tensor) -> "Duals":
        """`cost` is C times each row's weight. A row that costs nothing is pinned at zero."""
        counts = cost > 0
        own = signs > 0
        # Which entries the loss charges for; the others only balance their row.
        charged = {"crammer_singer": own, "weston_watkins": ~own}.get(objective.strategy, counts)
        limit = torch.where(counts, torch.inf, cost).expand_as(signs)
        ridge = None
        if objective.squared:
            ridge = torch.where(charged & counts, 0.5 / cost, 0).expand_as(signs)
        else:
            limit = torch.where(charged, cost, limit)
        return cls(
            coef=torch.zeros_like(signs),
            scores=torch.zeros_like(signs),
            target=signs.clamp_min(0) if objective.is_joint else signs,
            lower=torch.where(own, 0, -limit),
            upper=torch.where(own, limit, 0),
            ridge=ridge,
            sums_to_zero=objective.is_joint,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Duals":
        """The result of slicing or gathering every tensor alike."""
        changed: dict[str, Any] = {
            k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)
        }
        return replace(self, **changed)

    def at(self, rows: Tensor) -> "Duals":
        """A copy of ``(problems, k)`` rows."""
        return self.map(lambda values: take(values, rows))

    def project(self, point: Tensor, rho: Tensor) -> Tensor:
        """The feasible ``c`` that minimises ``rho |c - point|^2 + ridge . c^2``."""
        shrink = None if self.ridge is None else rho / (rho + self.ridge)
        if self.sums_to_zero:
            point = point - self._balancing_shift(point, shrink)
        return (point if shrink is None else point * shrink).clamp(self.lower, self.upper)

    def move(self, bias: Tensor, rho: Tensor) -> Tensor:
        """A projected gradient step of size ``1 / rho``: zero exactly at the optimum."""
        slope = (self.target - bias).sub_(self.scores)
        return self.project(torch.addcdiv(self.coef, slope, rho), rho).sub_(self.coef)

    def distance_to_margin(self, bias: Tensor) -> Tensor:
        """``(problems, rows)``: how far a row's scores may move before it crosses a margin."""
        slope = self.target - bias - self.scores
        if self.sums_to_zero:  # margins are between a row's own class and each rival
            slope = (slope - (slope * self.target).sum(1, keepdim=True)).masked_fill_(
                self.target > 0, torch.inf
            )
        return slope.abs_().masked_fill_(self.upper == self.lower, torch.inf).amin(1)

    def is_free(self) -> Tensor:
        """``(problems, rows)``: rows on the margin, whose coefficients can move either way."""
        inside = (self.coef > self.lower) & (self.coef < self.upper)
        return inside.sum(1) > 1 if self.sums_to_zero else inside.any(1)

    def is_outside(self) -> Tensor:
        """``(problems, rows)``: rows with a coefficient beyond its bounds."""
        return ((self.coef < self.lower) | (self.coef > self.upper)).any(1)

    def best_bias(self) -> Tensor:
        """The bias with the least hinge loss; where a range of them ties, its middle."""
        kinks, order = (self.target - self.scores).sort(dim=2)
        slope = (self.upper - self.lower).gather(2, order).double().cumsum(2)
        level = self.upper.double().sum(2, keepdim=True)
        ends = torch.searchsorted(slope, torch.cat([level * (1 - 1e-9), level * (1 + 1e-9)], 2))
        return kinks.gather(2, ends.clamp_max(kinks.shape[2] - 1)).mean(2, keepdim=True)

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
    """``(problems, columns, n)`` values at ``(problems, k)`` rows."""
    return values.gather(2, rows[:, None].expand(-1, values.shape[1], -1))


def put(values: Tensor, rows: Tensor, new: Tensor) -> None:
    """The inverse of `take`, in place."""
    values.scatter_(2, rows[:, None].expand_as(new), new)


def positions(mask: Tensor, at_least: int = 0) -> Tensor:
    """Each problem's true positions, filled up with false ones to a common, round length.

    Round lengths let oneDNN reuse the routines that it compiles for each shape.
    """
    count = max(at_least, int(mask.sum(1).max())) if len(mask) else 0
    unit = 1 << max(3, count.bit_length() - 4) if count < 4096 else 512
    return mask.sort(dim=1, descending=True, stable=True).indices[:, : -(-count // unit) * unit]


def total(values: Tensor) -> Tensor:
    """One sum for each problem, shaped to broadcast against `values`."""
    return values.sum((1, 2), keepdim=True)
