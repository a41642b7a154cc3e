"""All rows are of one kind, and the model tells which new rows are unlike them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from torchsvm.nn.svm import Units
from torchsvm.settings import Settings
from torchsvm.tasks.separate import SeparateOutputs, stack_of
from torchsvm.tasks.tallies import OneClassTally
from torchsvm.tasks.task import DualStack, Pilot, SlotTerms, are_numbers, require

USUAL_NU = 0.5  # as in LIBSVM
TIE = 1e-5  # of the level; rows that round to the threshold stay inside it
LEAST_LEVEL = 1e-6  # of the scores' spread; below it, the threshold is rounding


@dataclass(frozen=True, eq=False)
class OneClass(SeparateOutputs):
    """Schoelkopf's one-class SVM. Solvers see coefficients that sum to 1.

    Training never looks at the targets, which serve only for judging. They are a column of codes,
    in which 0 is the first of `labels`: the label of normal rows, if one is known.

    Attributes:
        share: The `nu` that was asked for, which stays when a pilot has settled that.
        mass: What LIBSVM's coefficients sum to.
        level: The threshold, once a pilot has settled it. Then solvers need no bias, and see
            scores in that unit.
        threshold: In that unit, where `aligned` has put it for the model as trained.
    """

    name = "one_class"
    metric = "roc_auc"
    logged = "inliers"
    finest_unit = 0.01

    labels: list[Any] = field(default_factory=list)
    nu: float | None = None
    mass: float = 1.0
    level: float | None = None
    threshold: float = 1.0
    share: float = USUAL_NU

    @classmethod
    def of_targets(cls, targets: np.ndarray) -> Self:
        return cls()

    @property
    def outputs(self) -> int:
        return 1

    @property
    def is_balanced(self) -> bool:
        return False

    @cached_property
    def units(self) -> Units:  # type: ignore[override]
        scale = self.mass * (self.level or 1)
        return Units([scale], [-scale * self.threshold if self.level else 0.0])

    def encode(self, targets: Any) -> np.ndarray:
        return np.zeros((len(targets), 1), np.int64)

    def measured(self, settings: Settings, y: np.ndarray, weight: Any, total: float) -> Self:
        if settings.is_squared or settings.class_weight or not settings.has_free_bias:
            raise ValueError("a one-class SVM takes no other loss, class_weight or intercept")
        nu = settings.nu or USUAL_NU
        return self if self.level else replace(self, nu=nu, share=nu, mass=nu * total)

    def for_solvers(self, settings: Settings) -> Settings:
        return replace(settings, C=1 / self.units.scale[0], fit_intercept=not self.level)

    def settled(self, pilot: Pilot) -> Self:
        """A row's own coefficient lifts its score in the pilot more than it will among all rows."""
        seen, unseen = (scores.quantile(self.share) for scores, _ in (pilot.seen, pilot.unseen))
        level = float(seen.lerp(unseen, pilot.thinning / 2)) - pilot.svm.bias.item()
        if not level > LEAST_LEVEL * float(pilot.seen[0].std(correction=0)):
            raise ValueError(
                "under this kernel the rows surround the origin, so a one-class SVM cannot set "
                "them apart from it: use kernel='rbf'"
            )
        return replace(self, nu=None, level=level)

    def aligned(self, scored: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Self:
        """Many rows lie close to the threshold, so a small error in a model would move them all."""
        if not self.level:
            return self
        scores, weight = scored()
        order = scores[:, 0].argsort()
        place = weight[order].cumsum().searchsorted(self.share * weight.sum())
        return replace(self, threshold=float(scores[order[min(place, len(order) - 1)], 0]) - TIE)

    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        terms = SlotTerms.of_signs(like.new_ones(1, 1), squared=False)
        return terms._replace(target=like.new_full((len(y), 1), bool(self.level)))

    def score_unit(self, loss: Tensor) -> Tensor:
        """How far the typical outlier lies beyond the threshold."""
        return (loss.sum() / self.share).clamp_min(self.finest_unit)

    def decide(self, scores: Tensor) -> Tensor:
        """1 for an outlier."""
        return (self.label_scores(scores) <= 0).long()

    def answers(self, predicted: np.ndarray) -> np.ndarray:
        return 1 - 2 * predicted[:, 0]

    def misfit(self, scores: Tensor, y: Tensor) -> Tensor:
        """Any model that falls short of the exact one leaves more rows under the threshold."""
        return self.loss_and_slope(scores.T, y)[0]

    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted[:, 0] == 0

    def tally(self) -> OneClassTally:
        return OneClassTally(knows_normal=bool(self.labels))

    @classmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        task = super().from_fields(saved)
        require("mass or level", are_numbers([task.mass, task.level or 1, task.threshold], 3))
        return task

    def describe(self) -> list[str]:
        return [f"one class with nu {self.share:g}"]

    def _stack(self, y: Tensor, cost: Tensor, order: Tensor) -> DualStack:
        stack = stack_of(self.slot_terms(y, cost), cost, order)
        stack.has_margin = False
        if self.nu is not None:
            stack.balance = self.nu * stack.upper
        return stack
