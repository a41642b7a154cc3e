"""Each row has one number or several, and errors within epsilon cost nothing."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsvm.devices import in_float64
from torchsvm.nn.svm import Units
from torchsvm.settings import Settings
from torchsvm.tasks.separate import SeparateOutputs, stack_of
from torchsvm.tasks.tallies import RegressionTally
from torchsvm.tasks.task import DualStack, Pilot, SlotTerms, are_numbers, require

OUTLYING = 20  # times the span of the middle four fifths; a target beyond would set the scale alone
WILD_ERROR = 3  # in deviations; a few larger ones would hide how two models differ
FIRST_TUBE = 0.2  # in deviations, where nu is to decide it


@dataclass(frozen=True, eq=False)
class Regression(SeparateOutputs):
    """Solvers see standardised targets, so that their constants suit any unit.

    Unless the settings ask for `scale_target`, C and epsilon are converted along with the targets,
    which leaves the problem the same.

    Attributes:
        labels: The targets' names.
        mean, deviation: Of each target, apart from outliers.
        is_centred: Only a free bias can make up for subtracting the mean.
        tube: Epsilon, in each target's deviations.
        costs: Each target's factor on C.
        nu: If set, it decides the `tube`.
    """

    name = "regression"
    metric = "r2"
    logged = "mse"
    finest_unit = 0.1

    labels: list[Any]
    mean: list[float] | None = None
    deviation: list[float] | None = None
    is_centred: bool = True
    squared: bool = False
    tube: list[float] | None = None
    costs: list[float] | None = None
    nu: float | None = None

    @cached_property
    def units(self) -> Units | None:  # type: ignore[override]
        if self.mean is None or self.deviation is None:
            return None
        return Units(self.deviation, [mean * self.is_centred for mean in self.mean])

    @property
    def terms(self) -> int:
        """One for each side of the tube, if it has two."""
        return self.outputs * (1 + any(self.tube or ()))

    def encode(self, targets: Any) -> np.ndarray:
        try:
            matrix = self._checked_matrix(targets).astype(np.float64)
        except TypeError as error:
            raise ValueError(f"regression needs targets that are numbers: {error}") from None
        if not np.isfinite(matrix).all():
            raise ValueError("the targets contain NaN or infinite values")
        return matrix

    def measured(self, settings: Settings, y: np.ndarray, weight: Any, total: float) -> Self:
        if settings.class_weight is not None:
            raise ValueError(
                "regression has no classes: use weights for the rows, not class_weight"
            )
        if self.tube is not None:
            return self
        y = y if weight is None or not weight.any() else y[weight > 0]
        low, high = np.quantile(y, [0.1, 0.9], axis=0)
        reach = np.where(high > low, OUTLYING * (high - low), np.inf)
        y = y.clip(low - reach, high + reach)
        deviation = np.where(np.ptp(y, axis=0) > 0, y.std(0), 1)
        unit = np.ones(self.outputs) if settings.scale_target else deviation
        tube = settings.epsilon / unit if settings.nu is None else np.full(len(unit), FIRST_TUBE)
        return replace(
            self,
            mean=y.mean(0).tolist(),
            deviation=deviation.tolist(),
            is_centred=settings.has_free_bias,
            squared=settings.is_squared,
            tube=tube.tolist(),
            costs=(unit ** (settings.is_squared - 1)).tolist(),
            nu=settings.nu,
        )

    def for_solvers(self, settings: Settings) -> Settings:
        return replace(settings, C=settings.C * self._usual_cost)

    def settled(self, pilot: Pilot) -> Self:
        """The tube leaves out a share `nu` of the rows. More rows would fit less closely than the
        pilot's own, and better than those that it has not seen.
        """
        assert self.nu is not None
        edges = [
            (self._standard(y, scores) - scores).abs().quantile(1 - self.nu, 0)
            for scores, y in (pilot.seen, pilot.unseen)
        ]
        return replace(self, nu=None, tube=edges[0].lerp(edges[1], pilot.thinning / 2).tolist())

    def slot_outputs(self, device: torch.device) -> Tensor | None:
        if self.terms == self.outputs:
            return None
        return torch.arange(self.outputs, device=device).repeat(1, 2)

    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        terms = self._without_tube(y, like)
        if self.terms == self.outputs:
            return terms
        tube, weight = like.new_tensor(self.tube), terms.weight
        return SlotTerms(
            torch.cat([terms.target - tube, terms.target + tube], 1),
            torch.cat([0 * terms.lower, terms.lower], 1),
            torch.cat([terms.upper, 0 * terms.upper], 1),
            terms.ridge,
            None if weight is None else weight.repeat(1, 2),
        )

    def score_unit(self, loss: Tensor) -> Tensor:
        """The typical error of the worst-fitted target is no use to the best-fitted one."""
        weight = loss.new_tensor(self.costs) / self._usual_cost
        beyond = (loss / weight) ** (1 / (1 + self.squared))
        return (beyond + loss.new_tensor(self.tube)).min().clamp_min(self.finest_unit)

    def decide(self, scores: Tensor) -> Tensor:
        return self.label_scores(in_float64(scores))

    def answers(self, predicted: np.ndarray) -> np.ndarray:
        return predicted[:, 0] if self.outputs == 1 else predicted

    def misfit(self, scores: Tensor, y: Tensor) -> Tensor:
        errors = (self._standard(y, scores) - scores).clamp_(-WILD_ERROR, WILD_ERROR)
        return errors.square().mean(1)[None]

    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor:
        return (predicted - y).square().mean(1)

    def tally(self) -> RegressionTally:
        assert self.mean is not None
        assert self.deviation is not None
        return RegressionTally(self.labels, self.mean, self.deviation)

    @classmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        task = super().from_fields(saved)
        for entry in ("mean", "deviation", "tube", "costs"):
            require(entry, are_numbers(saved[entry], task.outputs))
        return task

    def describe(self) -> list[str]:
        return [self.name]

    @property
    def _usual_cost(self) -> float:
        return float(np.exp(np.log(self.costs or 1).mean()))

    def _standard(self, y: Tensor, like: Tensor) -> Tensor:
        assert self.units is not None
        scale, shift = (y.new_tensor(values) for values in self.units)
        return ((y - shift) / scale).to(like)

    def _without_tube(self, y: Tensor, like: Tensor) -> SlotTerms:
        limit = like.new_full((1, self.outputs), torch.finfo(like.dtype).max if self.squared else 1)
        weight = like.new_tensor([self.costs]) / self._usual_cost if self.outputs > 1 else None
        return SlotTerms(self._standard(y, like), -limit, limit, 0.5 * self.squared, weight)

    def _stack(self, y: Tensor, cost: Tensor, order: Tensor) -> DualStack:
        stack = stack_of(self._without_tube(y, cost), cost, order)
        stack.has_margin = False
        if self.terms > self.outputs:
            stack.tube = cost.new_tensor(self.tube)[:, None].repeat(1, 1, len(order))
        if self.nu is not None:
            stack.budget = self.nu * stack.upper
        return stack
