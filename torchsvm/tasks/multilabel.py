"""Each row has any number of labels. Each label is a two-class problem."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsvm.nn.calibration import Calibration
from torchsvm.nn.logistic import fit_labels
from torchsvm.settings import Settings
from torchsvm.tasks.separate import SeparateOutputs, stack_of
from torchsvm.tasks.tallies import MultilabelTally
from torchsvm.tasks.task import DualStack, SlotTerms, are_numbers, margin_misfit, require
from torchsvm.tasks.unseen import Unseen


@dataclass(frozen=True, eq=False)
class Multilabel(SeparateOutputs):
    """Targets are a 0/1 matrix with a column for each of `labels`.

    Attributes:
        shares: Of the training rows that have each label.
        costs: If given, each label's factor on C for the rows without it, then for those with it.
    """

    name = "multilabel"
    metric = "f1_micro"
    is_calibrated = True

    labels: list[Any]
    squared: bool = False
    shares: list[float] | None = None
    costs: list[list[float]] | None = None

    def encode(self, targets: Any) -> np.ndarray:
        matrix = self._checked_matrix(targets)
        if not ((is_on := matrix == 1) | (matrix == 0)).all():
            odd = matrix[~is_on & (matrix != 0)][:1].tolist()
            raise ValueError(f"multilabel targets must be 0 or 1, but one is {odd[0]!r}")
        return is_on.view(np.uint8)

    def measured(self, settings: Settings, y: np.ndarray, weight: Any, total: float) -> Self:
        if settings.nu is not None:
            raise ValueError("multilabel targets take C, not nu")
        if self.shares is not None:
            return self
        least, given, costs = 0.5 / len(y), settings.class_weight, None
        shares = np.average(y, 0, weight if weight is not None and weight.any() else None)
        if given == "balanced":
            counted = y.mean(0).clip(least, 1 - least)
            costs = (0.5 / np.stack([1 - counted, counted])).tolist()
        elif given is not None:
            sides = {str(key): value for key, value in dict(given).items()}  # type: ignore[arg-type]
            if not sides.keys() <= {"0", "1"}:
                raise ValueError(
                    "with multilabel targets, class_weight is 'balanced', or gives weights to 0 "
                    f"and 1 for every label alike; got {given!r}"
                )
            costs = [[float(sides.get(side, 1))] * self.outputs for side in "01"]
        shares = shares.clip(least, 1 - least).tolist()
        return replace(self, squared=settings.is_squared, shares=shares, costs=costs)

    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        terms = SlotTerms.of_signs(2 * y.to(like) - 1, self.squared)
        if self.costs is None:
            return terms
        without, having = like.new_tensor(self.costs)
        return terms._replace(weight=torch.where(y > 0, having, without))

    def score_unit(self, loss: Tensor) -> Tensor:
        return super().score_unit(loss.mean())

    def decide(self, scores: Tensor) -> Tensor:
        return (scores > 0).long()

    def probabilities(self, calibration: Calibration, scores: Tensor) -> Tensor:
        return calibration.of_labels(scores)

    def misfit(self, scores: Tensor, y: Tensor) -> Tensor:
        terms = self.slot_terms(y, scores)
        losses = margin_misfit(terms.target * scores)
        return torch.stack([terms.weighted(loss).sum(1) for loss in losses])

    def calibrate(self, unseen: Unseen, is_weighted: bool) -> Calibration:
        slope, offset = fit_labels(unseen.values, unseen.y, unseen.weight, np.array(self.shares))
        return Calibration(slope, pair_offset=offset, follows_scores=self.costs is None)

    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor:
        return (predicted == y).float().mean(1)

    def tally(self) -> MultilabelTally:
        return MultilabelTally(self.labels)

    @classmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        task = super().from_fields(saved)
        require("shares", are_numbers(task.shares, task.outputs))
        require("costs", task.costs is None or are_numbers(task.costs, 2, task.outputs))
        return task

    def describe(self) -> list[str]:
        return [f"{self.outputs:,} labels"]

    def _stack(self, y: Tensor, cost: Tensor, order: Tensor) -> DualStack:
        return stack_of(self.slot_terms(y, cost), cost, order)
