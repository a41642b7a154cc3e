"""The questions that every task answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.tasks.unseen import Unseen


@dataclass
class DualStack:
    """Dual problems that are solved side by side. Each one is

        minimise  coef K coef / 2 - target . coef + ridge . coef^2 / 2,   lower <= coef <= upper,

    where ``scores = coef @ K + bias``. Tensors are ``(problems, outputs, rows)``.

    Attributes:
        rows: ``(problems, rows)`` row numbers.
        slots: Which of its row's `Task.slots` each coefficient is.
        outputs: Which of the model's outputs these problems give.
        is_real: False for the padding of smaller problems.
        sums_to_zero: Whether each row's coefficients must also sum to zero.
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


class SlotTerms(NamedTuple):
    """The terms of `DualStack` for a cost of 1. Tensors broadcast to ``(rows, slots)``.

    A slot's loss is the most of ``coef * (target - score) - ridge * coef^2 / 2`` within the bounds.
    """

    target: Tensor
    lower: Tensor
    upper: Tensor
    ridge: float


class StackLimits(NamedTuple):
    """The most rows that a stack should hold, and that a problem may have to share one.

    Problems of at most `small_rows` rows are solved whole, so their rows may come in any order.
    """

    rows: int
    problem_rows: float
    small_rows: int = 0


class Task(ABC):
    """What the targets mean. Data gives a task, and `planned` settles how a model is to learn it.

    Targets travel in the encoded form that `encode` gives. Rows fall into strata, which samples and
    folds keep in proportion and which may be weighted. A model gives each row `outputs` scores.

    Attributes:
        name: Names the task in a model file.
        metric: Names the mean of `row_metric`, of which more is better.
        labels: What the results of `decide` are indices into.
    """

    name: ClassVar[str]
    metric: ClassVar[str]
    labels: list[Any]

    # Targets

    @property
    @abstractmethod
    def strata(self) -> int: ...

    @abstractmethod
    def encode(self, targets: Any) -> np.ndarray:
        """A user's targets as solvers take them. One that cannot be learned or met is negative."""

    @abstractmethod
    def stratum_weights(self, settings: Settings, counts: np.ndarray) -> np.ndarray:
        """The factor on C for each stratum, given their sizes."""

    @abstractmethod
    def check(self, counts: np.ndarray, weights: np.ndarray, more_may_come: bool) -> None:
        """Refuse strata of these sizes and total weights if nothing can be learned from them."""

    # Training

    @abstractmethod
    def planned(self, settings: Settings, weights: int | None, shares_rows: bool) -> Self:
        """The task with every "auto" settled.

        Args:
            settings: The user's.
            weights: How many weights an output has, unless it stays a sum over support vectors.
            shares_rows: Whether the outputs are trained as sums over shared support vectors.
        """

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def slots(self) -> int:
        """How many dual coefficients a row has."""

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
        """``(strata, slots)``: the output that each slot pulls on. None if slots are outputs."""
        return None

    @abstractmethod
    def slot_terms(self, y: Tensor, like: Tensor) -> SlotTerms:
        """Unless the task `is_joint`. If it has `slot_outputs`, the rows are of one stratum."""

    @abstractmethod
    def loss_and_slope(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Losses and their negated gradient, for ``(outputs, rows)`` scores.

        The losses keep a line for each output, or a single line if the task `is_joint`.
        """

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

    @abstractmethod
    def label_scores(self, scores: Tensor) -> Tensor:
        """``(rows, labels)`` scores, which agree with `decide`. It must be traceable."""

    @abstractmethod
    def probabilities(self, calibration: Calibration, scores: Tensor) -> Tensor:
        """``(rows, labels)``. It must be traceable."""

    @abstractmethod
    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """For each row, the least of the values that the loss wants above 1."""

    @abstractmethod
    def in_slots(self, scores: Tensor, y: Tensor) -> Tensor:
        """``(rows, slots)``: of each row's scores, those that it has dual coefficients for."""

    @abstractmethod
    def calibrate(self, unseen: Unseen, is_weighted: bool) -> Calibration:
        """`is_weighted` tells that training favoured some strata, which must not show."""

    # Judging

    @abstractmethod
    def row_metric(self, predicted: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def tally(self, predict: Callable[[Any], Tensor], batches: Iterable[Any]) -> Tensor:
        """All that `report` needs of these batches. The tallies of several folds can be added."""

    @abstractmethod
    def report(self, tally: Tensor) -> dict[str, Any]:
        """JSON values, with the `metric` and the number of ``rows`` among them."""

    @abstractmethod
    def guess(self, tally: Tensor) -> str | None:
        """A guess that scores as well as the model, if there is one."""

    # Storing

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """JSON values for `from_fields`."""

    @classmethod
    @abstractmethod
    def from_fields(cls, saved: dict[str, Any]) -> Self:
        """Raises ValueError, naming the entry, if one makes no sense."""

    @abstractmethod
    def describe(self) -> list[str]:
        """What `planned` chose, in words."""
