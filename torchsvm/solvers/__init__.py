"""Minibatch steps on a task's objective, with nothing to tune."""

import torch

from torchsvm.data import Dataset
from torchsvm.solvers.exact.solver import ExactSolver
from torchsvm.solvers.fixed import FIXED_SOLVERS
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.solver import Ranks, Solver, State


def make_solver(
    plan: Plan,
    data: Dataset,
    device: torch.device,
    ranks: Ranks | None = None,
    start: State | None = None,
) -> Solver:
    kind = ExactSolver if plan.features == "exact" else FIXED_SOLVERS[plan.method]
    return kind(plan, data, device, ranks or Ranks(), start)
