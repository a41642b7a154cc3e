"""What the tasks share whose outputs each have a loss of their own, over the same rows."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.tasks.task import DualStack, SlotTerms, StackLimits, Task


class SeparateOutputs(Task):
    """Targets are a matrix, so all rows are one stratum.

    The outputs make a single dual problem, and so share every kernel value.
    """

    @classmethod
    def of_targets(cls, targets: np.ndarray) -> Self:
        return cls(list(range(as_matrix(targets).shape[1])))  # type: ignore[call-arg]

    def named(self, names: list[Any]) -> Self:
        are_names = all(isinstance(name, str) for name in names)
        fits = are_names and len(set(names)) == len(names) == len(self.labels)
        return type(self)(names) if fits else self  # type: ignore[call-arg]

    @property
    def strata(self) -> int:
        return 1

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @property
    def slots(self) -> int:
        return self.outputs

    @property
    def problems(self) -> int:
        return 1

    @property
    def is_joint(self) -> bool:
        return False

    def stratum_weights(self, settings: Settings, counts: np.ndarray) -> np.ndarray:
        return np.ones(1)

    def check(self, counts: np.ndarray, weights: np.ndarray, more_may_come: bool) -> None:
        if not weights.any():
            raise ValueError("the weights are zero for all rows")

    def dual_problems(
        self, y: Tensor, cost: Tensor, order: Tensor, limits: StackLimits
    ) -> Sequence[Callable[[], DualStack]]:
        return [lambda: self._stack(y[order], cost[order], order)]

    def loss_and_slope(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        terms = self.slot_terms(y, scores)
        residual = terms.target - scores.T.repeat(1, self.terms // self.outputs)
        coef = terms.coef_at(residual)
        loss = torch.add(residual, coef, alpha=-terms.ridge / 2).mul_(coef)
        loss, slope = (
            terms.weighted(values).unflatten(1, (-1, self.outputs)).sum(1).T
            for values in (loss, coef)
        )
        return loss, slope

    def machine(
        self,
        in_features: int,
        basis: nn.Module | None,
        coef: Tensor,
        bias: Tensor,
        sizes: list[int] | None = None,
    ) -> SVM:
        return SVM(in_features, self.outputs, None, basis, coef, bias, units=self.units)

    def label_scores(self, scores: Tensor) -> Tensor:
        return scores if self.units is None else self.units.applied_to(scores)

    def in_slots(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores

    @abstractmethod
    def _stack(self, y: Tensor, cost: Tensor, order: Tensor) -> DualStack:
        """For the targets and costs of the rows in `order`."""

    def _checked_matrix(self, targets: np.ndarray) -> np.ndarray:
        if (matrix := as_matrix(targets)).shape[1] != self.outputs:
            raise ValueError(f"expected {self.outputs} targets in a row, got {matrix.shape[1]}")
        return matrix


def stack_of(terms: SlotTerms, cost: Tensor, order: Tensor) -> DualStack:
    """The one problem whose outputs are the slots of `terms`."""
    shape = len(cost), terms.target.shape[1]
    cost = terms.weighted(cost[:, None].expand(shape))
    target, lower, upper, cost = (
        values.expand(shape).T[None].contiguous() for values in (*terms[:3], cost)
    )
    ridge, limit = None, cost
    if terms.ridge:
        ridge, limit = (
            torch.where(cost > 0, value, 0) for value in (terms.ridge / cost, torch.inf)
        )
    bounds = torch.where(lower < 0, -limit, 0), torch.where(upper > 0, limit, 0)
    slots = torch.arange(shape[1], device=cost.device)[None, :, None]
    is_real = torch.ones_like(target, dtype=torch.bool)
    return DualStack(order[None], slots, slice(None), is_real, target, *bounds, ridge, False)


def as_matrix(targets: np.ndarray) -> np.ndarray:
    targets = np.asarray(targets)
    return targets[:, None] if targets.ndim == 1 else targets
