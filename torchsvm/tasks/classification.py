"""Each row has one of several classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.functional import strategies
from torchsvm.functional.strategies import Strategy, Ties
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.tasks.class_duals import JOINT, Pairs, hinge_stack
from torchsvm.tasks.strategy_choice import choose_strategy
from torchsvm.tasks.tallies import ClassTally
from torchsvm.tasks.task import (
    DualStack,
    Pilot,
    SlotTerms,
    StackLimits,
    Task,
    are_numbers,
    margin_misfit,
    require,
)
from torchsvm.tasks.unseen import Unseen

MAX_COUNTED_CLASSES = 128  # the product that counts votes grows with their cube
TIES: dict[bool | None, Ties] = {None: "defeats", False: "first", True: "margins"}  # by break_ties


@dataclass(frozen=True, eq=False)
class Classification(Task):
    """Targets are indices into `labels`, and each class is a stratum. Two classes are one pair.

    Attributes:
        costs: Each pair's factor on C, where a pilot has put them in the place of `nu`.
    """

    name = "classification"
    metric = "accuracy"
    is_calibrated = True

    labels: list[Any]
    strategy: Strategy = "ovo"
    squared: bool = False
    ties: Ties = "defeats"
    nu: float | None = None
    costs: list[float] | None = None
    _tables: dict[Any, Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of_targets(cls, targets: np.ndarray) -> Self:
        if targets.ndim > 1:
            raise ValueError(f"expected a class for each row, got the shape {targets.shape}")
        return cls(np.unique(targets).tolist())

    @classmethod
    def of_module(cls, svm: SVM, labels: Sequence[Any]) -> Self:
        assert svm.strategy is not None
        return cls(list(labels), svm.strategy, ties=svm.ties)

    @property
    def has_pairs(self) -> bool:
        return self.strategy == "ovo"

    @property
    def strata(self) -> int:
        return len(self.labels)

    @property
    def outputs(self) -> int:
        return math.comb(self.strata, 2) if self.has_pairs else self.strata

    @property
    def slots(self) -> int:
        return self.strata - self.has_pairs

    @property
    def problems(self) -> int:
        return self.outputs if self.has_pairs else 1

    @property
    def is_joint(self) -> bool:
        return self.strategy in JOINT

    def encode(self, targets: Any) -> np.ndarray:
        index = {label: position for position, label in enumerate(self.labels)}
        if getattr(targets, "dtype", None) == np.dtype(object):  # these are slow to sort
            return np.array([index.get(label, -1) for label in targets.tolist()], np.int64)
        distinct = np.unique(targets)
        positions = np.array([index.get(label, -1) for label in distinct.tolist()], np.int64)
        return positions[distinct.searchsorted(targets)]

    def stratum_weights(self, settings: Settings, counts: np.ndarray) -> np.ndarray:
        if settings.class_weight == "balanced":
            return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))
        # A YAML or JSON file may spell the label 1 as "1".
        index = {key: i for i, label in enumerate(self.labels) for key in (str(label), label)}
        weights = settings.class_weight or {}
        given = {index[label]: weight for label, weight in weights.items() if label in index}
        unknown = [label for label in weights if label not in index]
        # As in scikit-learn: a fold may lack a class, but beside an unweighted class it is a typo.
        if unknown and len(given) < self.strata:
            raise ValueError(f"class_weight names {unknown[0]!r}, which is not among {self.labels}")
        return np.array([given.get(position, 1) for position in range(self.strata)], float)

    def check(self, counts: np.ndarray, weights: np.ndarray, more_may_come: bool) -> None:
        if (self.strata if more_may_come else np.count_nonzero(counts)) < 2:
            raise ValueError("the labels hold only one class; an SVM needs at least two")
        if np.count_nonzero(weights) < 2 - more_may_come:
            raise ValueError("the weights are zero for all rows, or for all but one class")
        present = weights[weights > 0]
        if self.nu and self.nu > (most := 2 * present.min() / (present.min() + present.max())):
            raise ValueError(
                f"nu is {self.nu:g}, but classes this unequal allow at most {most:.4g}: lower it, "
                "or set class_weight='balanced'"
            )

    def measured(self, settings: Settings, y: np.ndarray, weight: Any, total: float) -> Self:
        ties = TIES[settings.break_ties]
        nu = None if self.costs else settings.nu
        return replace(self, squared=settings.is_squared, ties=ties, nu=nu)

    def settled(self, pilot: Pilot) -> Self:
        """More rows share the same sum of coefficients, of which the bounds allow a share `nu`."""
        coef, sums = pilot.svm.coef.detach().abs().cpu().double(), np.zeros(self.outputs)
        blocks = coef.split(pilot.svm.class_sizes or [len(coef)])
        for block, outputs in zip(
            blocks, strategies.pair_columns(self.strata, "cpu"), strict=False
        ):
            sums[outputs.numpy()] += block.sum(0).numpy()
        totals = pilot.totals[strategies.class_pairs(self.strata, "cpu").numpy()].sum(0)
        return replace(self, nu=None, costs=(sums / (self.nu * totals)).clip(1e-30).tolist())

    def for_solvers(self, settings: Settings) -> Settings:
        return settings if settings.nu is None else replace(settings, C=self._usual_cost)

    def planned(self, settings: Settings, weights: int | None, shares_rows: bool) -> Self:
        return replace(self, strategy=choose_strategy(settings, self.strata, weights, shares_rows))

    def dual_problems(
        self, y: Tensor, cost: Tensor, order: Tensor, limits: StackLimits
    ) -> Sequence[Callable[[], DualStack]]:
        if self.has_pairs:
            pairs = Pairs(self.strata, self.squared, y, cost, order, self.nu, self._factors(cost))
            return pairs.stacks(limits)

        def all_classes() -> DualStack:
            slots = torch.arange(self.slots, device=y.device)[None, :, None]
            parts = order[None], slots, slice(None), self._signs(cost)[None, :, y[order]]
            return hinge_stack(self.strategy, self.squared, *parts, cost)

        return [all_classes]

    def slot_outputs(self, device: torch.device) -> Tensor | None:
        return None if self.slots == self.outputs else strategies.pair_columns(self.strata, device)

    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        if self.slots == self.outputs:
            signs = self._signs(like).T.contiguous().index_select(0, y)
        else:
            is_first = torch.arange(self.slots, device=y.device) >= y[:1, None]
            signs = 2 * is_first.to(like) - 1
        terms, factors = SlotTerms.of_signs(signs, self.squared), self._factors(like)
        if factors is None:
            return terms
        return terms._replace(weight=factors[strategies.pair_columns(self.strata, y.device)[y[:1]]])

    def loss_and_slope(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        signs = self._signs(scores)[:, y]
        if not self.is_joint:
            violation = torch.addcmul(signs.abs(), signs, scores, value=-1).clamp_min_(0)
            loss, pull = self._power(violation)
            if (factors := self._factors(scores)) is not None:
                loss, pull = loss * factors[:, None], pull * factors[:, None]
            return loss, pull.mul_(signs)
        own = signs.clamp_min(0)
        violation = (scores - (scores * own).sum(0, keepdim=True) + 1 - own).clamp_min_(0)
        if self.strategy == "crammer_singer":
            worst, rival = violation.max(0, keepdim=True)
            violation = torch.zeros_like(violation).scatter_(0, rival, worst)
        loss, pull = self._power(violation)
        return loss.sum(0, keepdim=True), own * pull.sum(0, keepdim=True) - pull

    def machine(
        self,
        in_features: int,
        basis: nn.Module | None,
        coef: Tensor,
        bias: Tensor,
        sizes: list[int] | None = None,
    ) -> SVM:
        sizes = sizes if self.has_pairs and self.strata > 2 else None  # else slots are outputs
        svm = SVM(in_features, self.strata, self.strategy, basis, coef, bias, sizes)
        svm.ties = self.ties
        return svm

    def decide(self, scores: Tensor) -> Tensor:
        is_plain = self.has_pairs and self.ties == "defeats"
        if is_plain and self.strata == 2:
            return (scores[:, 0] < 0).long()
        if not is_plain or self.strata > MAX_COUNTED_CLASSES:
            return self.label_scores(scores).max(1).indices
        # One product counts the votes; only close calls need `vote` in full.
        best, classes = (scores.sign() @ self._signs(scores)).topk(2)
        is_close = best[:, 0] - best[:, 1] < 2
        if is_close.any():
            classes[is_close, 0] = self.label_scores(scores[is_close]).argmax(1)
        return classes[:, 0]

    def answers(self, predicted: np.ndarray) -> np.ndarray:
        return np.array(self.labels, object)[predicted]

    def decision_scores(self, scores: Tensor) -> Tensor:
        return -scores if self.strata == 2 else self.label_scores(scores)

    def ranking(self, calibration: Calibration | None, scores: Tensor) -> Tensor:
        if self.strata == 2:
            return torch.cat([scores, -scores], 1)
        if calibration is None:
            return self.label_scores(scores)
        return self.probabilities(calibration, scores)

    def label_scores(self, scores: Tensor) -> Tensor:
        if not self.has_pairs:
            return scores
        pairs = strategies.class_pairs(self.strata, scores.device)
        return strategies.vote(scores, pairs, self.strata, self.ties)

    def probabilities(self, calibration: Calibration, scores: Tensor) -> Tensor:
        return calibration(self.label_scores(scores), scores if self.has_pairs else None)

    def misfit(self, scores: Tensor, y: Tensor) -> Tensor:
        return torch.stack(list(margin_misfit(self.margins(scores, y))))

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """For each row, the least of the values that the loss wants above 1."""
        if self.has_pairs:
            return strategies.own_leads(scores, y, self.strata).amin(1)
        own, rival = scores.gather(1, y[:, None])[:, 0], scores.scatter(1, y[:, None], -math.inf)
        return own - rival.amax(1) if self.is_joint else own.minimum(-rival.amax(1))

    def in_slots(self, scores: Tensor, y: Tensor) -> Tensor:
        if not self.has_pairs:
            return scores
        return scores.gather(1, strategies.pair_columns(self.strata, scores.device)[y])

    def calibrate(self, unseen: Unseen, is_weighted: bool) -> Calibration:
        calibration, y, totals = (
            Calibration(follows_scores=not is_weighted),
            unseen.y,
            unseen.totals,
        )
        if not self.has_pairs:
            return calibration.fit_leads(unseen.values, y, unseen.weight, totals)
        sides = strategies.rival_sides(self.strata, "cpu").numpy()[y]
        calibration.fit_leads(unseen.values * sides, y, unseen.weight, totals)
        if unseen.scores is None or not len(unseen.scores):
            return calibration
        # The pairs without a row's class never trained on it, so the model's own scores are fair.
        scores, rows = unseen.scores.cpu(), unseen.scored
        own = strategies.pair_columns(self.strata, "cpu")[y[rows]]
        scores = scores.scatter(1, own, torch.from_numpy(unseen.values[rows]).to(scores))
        votes = self.label_scores(scores)
        return calibration.fit_coupling(votes, scores, y[rows], unseen.weight[rows], totals)

    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor:
        return predicted == y

    def tally(self) -> ClassTally:
        return ClassTally(self.labels)

    @classmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        task = super().from_fields(saved)
        require("strategy", saved["strategy"] in get_args(Strategy))
        require("ties", task.ties in get_args(Ties))
        require("costs", task.costs is None or are_numbers(task.costs, task.outputs))
        return task

    def describe(self) -> list[str]:
        return [self.strategy] if self.strata > 2 else []

    @property
    def _usual_cost(self) -> float:
        return float(np.median(self.costs or 1))

    def _factors(self, like: Tensor) -> Tensor | None:
        """Each pair's factor on the C of `for_solvers`."""
        return None if self.costs is None else like.new_tensor(self.costs) / self._usual_cost

    def _signs(self, like: Tensor) -> Tensor:
        """``(outputs, classes)``: the side of each output that a class belongs on, or 0."""
        if (key := (like.device, like.dtype)) not in self._tables:
            if self.has_pairs:
                self._tables[key] = strategies.pair_sides(self.strata, like)
            else:
                own = torch.eye(self.strata, dtype=like.dtype, device=like.device)
                self._tables[key] = 2 * own - 1
        return self._tables[key]

    def _power(self, violation: Tensor) -> tuple[Tensor, Tensor]:
        if self.squared:
            return violation.square(), 2 * violation
        return violation, violation.sign()
