"""What is minimised: ``|w|^2 / 2 + sum of C * weight * loss`` over the rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsvm.functional.strategies import Strategy, pair_sides


@dataclass(frozen=True)
class Objective:
    """A strategy together with its loss, so the two cannot disagree. Two classes are one pair."""

    strategy: Strategy
    num_classes: int
    C: float
    squared: bool = False
    bias: bool = True

    @property
    def columns(self) -> int:
        return math.comb(self.num_classes, 2) if self.strategy == "ovo" else self.num_classes

    @property
    def is_joint(self) -> bool:
        """Whether the loss ties the columns together, rather than summing over them."""
        return self.strategy in ("crammer_singer", "weston_watkins")

    def signs(self, like: Tensor) -> Tensor:
        """``(columns, classes)``: the side of each column that a class belongs on, or 0."""
        if self.strategy == "ovo":
            return pair_sides(self.num_classes, like)
        return 2 * torch.eye(self.num_classes, dtype=like.dtype, device=like.device) - 1

    def loss_and_slope(self, scores: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        """Losses and their negated gradient, for ``(..., columns, rows)`` scores.

        The losses keep a row for each column, or a single row if the strategy is joint.
        """
        if not self.is_joint:
            violation = torch.addcmul(signs.abs(), signs, scores, value=-1).clamp_min_(0)
            loss, pull = self._power(violation)
            return loss, pull.mul_(signs)
        own = signs.clamp_min(0)
        violation = (scores - (scores * own).sum(-2, keepdim=True) + 1 - own).clamp_min_(0)
        if self.strategy == "crammer_singer":
            worst, rival = violation.max(-2, keepdim=True)
            violation = torch.zeros_like(violation).scatter_(-2, rival, worst)
        loss, pull = self._power(violation)
        return loss.sum(-2, keepdim=True), own * pull.sum(-2, keepdim=True) - pull

    def _power(self, violation: Tensor) -> tuple[Tensor, Tensor]:
        return (
            (violation.square(), 2 * violation) if self.squared else (violation, violation.sign())
        )
