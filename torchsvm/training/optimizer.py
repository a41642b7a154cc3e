"""A solver as a torch optimiser, so that Lightning counts its steps and checkpoints its state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchsvm.solvers.exact.solver import ExpansionSolver
from torchsvm.solvers.sgd.solver import PrimalSolver

VERSION = 1


class CannotResumeError(ValueError):
    """The checkpoint is not one of this run."""


class SolverOptimizer(torch.optim.Optimizer):
    """`fingerprint` stands for the data and the model; a state resumes only where it matches."""

    def __init__(
        self, anchor: nn.Parameter, solver: ExpansionSolver | PrimalSolver, fingerprint: list[Any]
    ) -> None:
        super().__init__([anchor], {})
        self.solver, self.fingerprint = solver, fingerprint

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """The closure hands its batch to the solver, which needs no autograd."""
        return closure()

    def state_dict(self) -> dict[str, Any]:
        solver = self.solver.state_dict()
        return {"version": VERSION, "fingerprint": self.fingerprint, "solver": solver}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > VERSION:
            raise CannotResumeError("the checkpoint is from a newer torchsvm; upgrade torchsvm")
        if state_dict["fingerprint"] != self.fingerprint:
            raise CannotResumeError("the checkpoint is of other data or another model")
        for name in (*self.solver.SAVED, *self.solver.COUNTERS):
            if not _is_alike(state_dict["solver"].get(name), getattr(self.solver, name)):
                raise CannotResumeError(f"the solver's {name} has the wrong shape or type")
        with torch.no_grad():
            self.solver.load_state_dict(state_dict["solver"])


def _is_alike(saved: Any, fresh: Any) -> bool:
    """What is missing is left to the solver, which knows what older releases did not save."""
    if isinstance(fresh, torch.Tensor) and isinstance(saved, torch.Tensor):
        return saved.shape == fresh.shape or not fresh.numel()  # what starts empty grows
    return saved is None or (isinstance(saved, int | float) and not torch.is_tensor(fresh))
