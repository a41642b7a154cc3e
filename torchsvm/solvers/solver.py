"""What every solver offers the LightningModule that drives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Batch, Dataset
from torchsvm.nn.svm import SVM
from torchsvm.solvers.plan import Plan

State = dict[str, Any]  # of tensors and plain values


def _itself(value: Any) -> Any:
    return value


def _alone(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class Ranks:
    """The processes that train together; by default this one alone.

    Among several, `from_first` and `gathered` give tensors on the CPU.
    """

    rank: int = 0
    size: int = 1
    summed: Callable[[Tensor], Tensor] = _itself
    from_first: Callable[[Any], Any] = _itself
    gathered: Callable[[Any], list[Any]] = _alone  # each process's value, in order


class Machine(NamedTuple):
    """A solver's result.

    Attributes:
        support: The training rows that are support vectors, if it has any.
        expansion: The sum over them, if `svm` has summed it into weights.
    """

    svm: SVM
    support: Tensor | None = None
    expansion: SVM | None = None


class Solver(ABC):
    """It owns its batches, its stopping and its work across processes.

    Call it inside `full_precision`, and in every process alike.

    Args:
        start: What `warm_start` or, for a plan of one pass, `memory` gave.

    Attributes:
        SAVED: The tensors of a checkpoint.
        COUNTERS: Its plain numbers.
        epoch_steps: Steps that draw as many rows as there are.
        done: Whether it has converged or given up.
        trial_rows: More rows would hardly change the scores of a `trial`.
    """

    SAVED: ClassVar[tuple[str, ...]]
    COUNTERS: ClassVar[tuple[str, ...]]
    epoch_steps: int
    trial_rows: int

    def __init__(
        self, plan: Plan, data: Dataset, device: torch.device, ranks: Ranks, start: State | None
    ) -> None:
        self.plan, self.task, self.ranks = plan, plan.task, ranks
        self.stratum_weights = torch.as_tensor(plan.weights, dtype=plan.dtype, device=device)
        self.like = self.stratum_weights  # gives new tensors their device and dtype
        self.kernel = plan.kernel.to(device)
        self.steps, self.done, self.converged = 0, False, False

    @property
    def should_stop(self) -> bool:
        return self.done or self.steps >= self.plan.settings.max_iter > 0

    @property
    @abstractmethod
    def progress(self) -> dict[str, float]:
        """Figures for a training curve. Reading them makes the host wait for the device."""

    @property
    def outcome(self) -> Plan:
        """The plan of the model as it stands, where training has settled more of it."""
        return self.plan

    @property
    def caveat(self) -> str | None:
        """What the user should know about a converged model."""
        return None

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """Minibatches from the present step on, without end. Draw each just before its step."""

    @abstractmethod
    def step(self, batch: Any) -> None: ...

    @abstractmethod
    def machine(self) -> Machine:
        """A usable model, at any step."""

    def unseen_scores(self) -> Tensor | None:
        """``(rows, slots)`` scores as if each row had not been trained on, if they come cheaply."""
        return None

    def held_out(self) -> tuple[SVM, Batch] | None:
        """A model like this one, and rows that it was not trained on, if it has set some aside."""
        return None

    def early_trial(self) -> tuple[SVM, np.ndarray] | None:
        """A model that training has passed through, and rows that it had not yet seen by then."""
        return None

    @abstractmethod
    def trial(self, data: ArrayDataset) -> SVM:
        """A model like this one, of other rows, trained at once and in this process alone."""

    def warm_start(self) -> State | None:
        """What a solver of the same rows and kernel and a larger C can begin from."""
        return None

    @abstractmethod
    def memory(self) -> State:
        """What learning from more rows needs, besides the model."""

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    def _run(self, most_steps: float) -> None:
        """Step without a Trainer, for a model that nobody watches or resumes."""
        for batch in self.batches():
            self.step(batch)
            if self.should_stop or self.steps >= most_steps:
                return
