"""Minibatch steps on a task's objective, with nothing to tune."""

import torch

from torchsvm.data import Dataset
from torchsvm.solvers.exact.solver import ExactSolver
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd.solver import SGDSolver
from torchsvm.solvers.solver import Ranks, Solver, State


def make_solver(
    plan: Plan,
    data: Dataset,
    device: torch.device,
    ranks: Ranks | None = None,
    start: State | None = None,
) -> Solver:
    kind = ExactSolver if plan.features == "exact" else SGDSolver
    return kind(plan, data, device, ranks or Ranks(), start)
