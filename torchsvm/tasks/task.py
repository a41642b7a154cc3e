"""The questions that every task answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM, Units
from torchsvm.settings import Settings
from torchsvm.tasks.tally import Tally
from torchsvm.tasks.unseen import Unseen

SMALL_LOSS = 0.2  # below it, so few rows are near the margin that an error counts for less
SLOPES = 0.1, 100.0, 48  # the range and the number that a misfit tries: 16% apart


@dataclass
class DualStack:
    """Dual problems that are solved side by side. Each one is

        minimise  coef K coef / 2 - target . coef + tube . |coef| + ridge . coef^2 / 2,

    with ``lower <= coef <= upper`` and ``scores = coef @ K + bias``. A bias makes each output's
    coefficients sum to what its `balance` does, or to zero. Tensors are
    ``(problems, outputs, rows)``.

    Attributes:
        rows: ``(problems, rows)`` row numbers.
        slots: Which of its row's `Task.slots` each coefficient is.
        outputs: Which of the model's outputs these problems give.
        is_real: False for the padding of smaller problems.
        sums_to_zero: Whether each row's coefficients must also sum to zero.
        budget: What each output's ``|coef|`` is to sum to, by the solver's choice of `tube`. With
            no tube, it scales the bounds and the budget together instead.
        has_margin: Whether errors count in units of 1, rather than of the typical residual.
    """

    rows: Tensor
    slots: Tensor
    outputs: Tensor | slice
    is_real: Tensor
    target: Tensor
    lower: Tensor
    upper: Tensor
    ridge: Tensor | None
    sums_to_zero: bool
    tube: Tensor | None = None
    balance: Tensor | None = None
    budget: Tensor | None = None
    has_margin: bool = True


class SlotTerms(NamedTuple):
    """The terms of `DualStack` for a cost of 1. Tensors broadcast to ``(rows, terms)``.

    A slot's loss is the most of ``coef * (target - score) - ridge * coef^2 / 2`` within the bounds,
    times any `weight`.
    """

    target: Tensor
    lower: Tensor
    upper: Tensor
    ridge: float
    weight: Tensor | None = None

    @classmethod
    def of_signs(cls, signs: Tensor, squared: bool) -> Self:
        """The hinge, for the side of each output that a row belongs on."""
        limits = signs * torch.finfo(signs.dtype).max if squared else signs
        return cls(signs, limits.clamp_max(0), limits.clamp_min(0), 0.5 * squared)

    def coef_at(self, residual: Tensor) -> Tensor:
        """The negated slope of the loss, where the target less the score is `residual`."""
        coef = residual / self.ridge if self.ridge else residual.sign()
        return coef.clamp(self.lower, self.upper)

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight


class Pilot(NamedTuple):
    """An exact solution on a sample.

    Attributes:
        svm: Its sum over support vectors.
        totals: Each stratum's weight in all the data, class weights included.
        seen, unseen: Scores and targets, of its own rows and of others.
        thinning: The share of all rows that it left out.
    """

    svm: SVM
    totals: np.ndarray
    seen: tuple[Tensor, Tensor]
    unseen: tuple[Tensor, Tensor]
    thinning: float


class StackLimits(NamedTuple):
    """The most rows that a stack should hold, by the size of its problems.

    Problems of at most `small_rows` rows are solved whole, so their rows may come in any order.
    Those of over `problem_rows` share only a stack of up to `large_rows`.
    """

    rows: int
    problem_rows: float
    small_rows: int = 0
    large_rows: int = 0


class Task(ABC):
    """What the targets mean. Data gives a task, and `planned` settles how a model is to learn it.

    Targets travel in the encoded form that `encode` gives. Rows fall into strata, which samples and
    folds keep in proportion and which may be weighted. A model gives each row `outputs` scores.

    Attributes:
        name: Names the task in a model file.
        metric: Names the figure of a report that counts most. More is better.
        logged: Names the mean of `row_metric`.
        is_calibrated: Whether it has probabilities.
        finest_unit: About the least that an error in the scores will count against.
        labels: The classes or labels, or the targets' names.
        nu: If set, the solver is to find the C or epsilon that gives it. Only the exact one can.
        units: From scores to what the user sees, if those differ.
    """

    name: ClassVar[str]
    metric: ClassVar[str]
    logged: ClassVar[str] = "accuracy"
    is_calibrated: ClassVar[bool] = False
    finest_unit: ClassVar[float] = 1.0
    labels: list[Any]
    nu: float | None = None
    units: Units | None = None

    # Targets

    @classmethod
    @abstractmethod
    def of_targets(cls, targets: np.ndarray) -> Self:
        """For a user's training targets."""

    def named(self, names: list[Any]) -> Self:
        """With the names of the targets' columns, if those are what its `labels` stand for."""
        return self

    @property
    @abstractmethod
    def strata(self) -> int: ...

    @abstractmethod
    def encode(self, targets: Any) -> np.ndarray:
        """A user's targets as solvers take them. An unknown class is negative."""

    @abstractmethod
    def stratum_weights(self, settings: Settings, counts: np.ndarray) -> np.ndarray:
        """The factor on C for each stratum, given their sizes."""

    @abstractmethod
    def check(self, counts: np.ndarray, weights: np.ndarray, more_may_come: bool) -> None:
        """Refuse strata of these sizes and total weights if nothing can be learned from them."""

    # Training

    @abstractmethod
    def measured(self, settings: Settings, y: np.ndarray, weight: Any, total: float) -> Self:
        """With what the settings and a sample of the targets say; all rows weigh `total`.

        Whatever an earlier call or a pilot has settled stays as it is.
        """

    def settled(self, pilot: Pilot) -> Self:
        """Without `nu`, and with what gave it in the pilot. Any solver can then train it."""
        raise NotImplementedError

    def aligned(self, scored: Callable[[], tuple[np.ndarray, np.ndarray]]) -> Self:
        """For a trained model. `scored` gives its scores and the weights of some training rows."""
        return self

    def for_solvers(self, settings: Settings) -> Settings:
        """The settings in the units of the encoded problem."""
        return settings

    def planned(self, settings: Settings, weights: int | None, shares_rows: bool) -> Self:
        """The task with every "auto" settled.

        Args:
            settings: The user's.
            weights: How many weights an output has, unless it stays a sum over support vectors.
            shares_rows: Whether the outputs are trained as sums over shared support vectors.
        """
        return self

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many dual coefficients a row has."""

    @property
    def terms(self) -> int:
        """How many columns `slot_terms` has."""
        return self.slots

    @property
    def is_balanced(self) -> bool:
        """Whether a bias makes the coefficients sum to zero, so that the origin does not matter."""
        return True

    @property
    @abstractmethod
    def problems(self) -> int:
        """How many independent dual problems there are."""

    @property
    @abstractmethod
    def is_joint(self) -> bool:
        """Whether the loss ties the outputs together, rather than summing over them."""

    @abstractmethod
    def dual_problems(
        self, y: Tensor, cost: Tensor, order: Tensor, limits: StackLimits
    ) -> Sequence[Callable[[], DualStack]]:
        """Makers of the stacks, for the rows in `order`. `cost` is C times each row's weight."""

    def slot_outputs(self, device: torch.device) -> Tensor | None:
        """``(strata, terms)``: the output that each term pulls on. None if terms are outputs."""
        return None

    @abstractmethod
    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        """Unless the task `is_joint`. If it has `slot_outputs`, the rows are of one stratum."""

    @abstractmethod
    def loss_and_slope(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Losses and their negated gradient, for ``(outputs, rows)`` scores.

        The losses keep a line for each output, or a single line if the task `is_joint`.
        """

    def score_unit(self, loss: Tensor) -> Tensor:
        """What an error in the scores counts against, given `loss_and_slope`'s mean losses."""
        return (loss.sum() / SMALL_LOSS).clamp_max(1).rsqrt()

    @abstractmethod
    def machine(
        self,
        in_features: int,
        basis: nn.Module | None,
        coef: Tensor,
        bias: Tensor,
        sizes: list[int] | None = None,
    ) -> SVM:
        """The module. With `sizes`, `coef` has the `slots` of support vectors sorted by stratum."""

    # Predicting

    @abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """Encoded predictions, from ``(rows, outputs)`` scores."""

    def answers(self, predicted: np.ndarray) -> np.ndarray:
        """Encoded predictions in the form of a user's targets."""
        return predicted

    @abstractmethod
    def label_scores(self, scores: Tensor) -> Tensor:
        """``(rows, labels)`` scores, which agree with `decide`. It must be traceable."""

    def decision_scores(self, scores: Tensor) -> Tensor:
        """As scikit-learn's ``decision_function`` gives them, but always in columns."""
        return self.label_scores(scores)

    def ranking(self, calibration: Calibration | None, scores: Tensor) -> Tensor:
        """``(rows, labels)`` scores that compare best from row to row."""
        return self.label_scores(scores)

    def probabilities(self, calibration: Calibration, scores: Tensor) -> Tensor:
        """``(rows, labels)``, if the task `is_calibrated`. It must be traceable."""
        raise NotImplementedError

    @abstractmethod
    def misfit(self, scores: Tensor, y: Tensor) -> Tensor:
        """``(ways, rows)`` losses, by whose best way models are compared on held-out rows."""

    @abstractmethod
    def in_slots(self, scores: Tensor, y: Tensor) -> Tensor:
        """``(rows, slots)``: of each row's scores, those that it has dual coefficients for."""

    def calibrate(self, unseen: Unseen, is_weighted: bool) -> Calibration:
        """`is_weighted` tells that training favoured some strata, which must not show."""
        raise NotImplementedError

    # Judging

    @abstractmethod
    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def tally(self) -> Tally:
        """An empty one."""

    # Storing

    def fields(self) -> dict[str, Any]:
        """JSON values for `from_fields`. Every task keeps its `labels` under "classes"."""
        values = {name: getattr(self, name) for name in self._field_names()}
        return {"task": self.name, "classes": values.pop("labels"), **values}

    @classmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        """Raises ValueError, naming the entry, if one makes no sense."""
        labels = saved["classes"]
        require("classes", isinstance(labels, list) and len(set(labels)) == len(labels))
        # What earlier versions lack takes its default.
        values = {name: saved[name] for name in cls._field_names() if name in saved}
        return cls(**values | {"labels": labels})

    @abstractmethod
    def describe(self) -> list[str]:
        """What was chosen, in words."""

    @classmethod
    def _field_names(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.init]  # type: ignore[arg-type]


def margin_misfit(margins: Tensor) -> Iterator[Tensor]:
    """The log loss of margins at each of many scales. It varies less than the errors do."""
    for slope in np.geomspace(*SLOPES).tolist():
        yield nn.functional.softplus(-slope * margins)


def are_numbers(values: Any, *shape: int) -> bool:
    """Whether a stored entry is an array of this shape, of finite numbers."""
    array = np.asarray(values)
    return array.shape == shape and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def require(entry: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"the entry for {entry} does not fit the rest of the model")
