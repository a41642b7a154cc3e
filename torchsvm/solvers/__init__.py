"""Minibatch steps on a task's objective, with nothing to tune."""

import torch

from torchsvm.data import Dataset
from torchsvm.solvers.exact.solver import ExactSolver
from torchsvm.solvers.fixed import FIXED_SOLVERS
from torchsvm.solvers.local.solver import LocalSolver
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.solver import Ranks, Solver, State

_GROWING_SOLVERS: dict[str, type[Solver]] = {"exact": ExactSolver, "local": LocalSolver}


def make_solver(
    plan: Plan,
    data: Dataset,
    device: torch.device,
    ranks: Ranks | None = None,
    start: State | None = None,
) -> Solver:
    kind = _GROWING_SOLVERS.get(plan.features) or FIXED_SOLVERS[plan.method]
    return kind(plan, data, device, ranks or Ranks(), start)
