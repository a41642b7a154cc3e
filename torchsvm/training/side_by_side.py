"""Trains a small search's folds and candidates at once, where single fits would be all overhead."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.model.fitted import Model
from torchsvm.nn.kernels import traits_of
from torchsvm.settings import Settings
from torchsvm.solvers.exact.problems import Duals
from torchsvm.solvers.exact.small import SmallProblems
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.solvers.plan import Plan, make_kernel
from torchsvm.tasks import Classification
from torchsvm.tasks.task import DualStack, StackLimits
from torchsvm.tiles.indexed import GramTiles

MOST_ROWS, MOST_TABLED_ROWS = 600, 3000  # of the data, and over all kernels: 72 MB of their values
MOST_COEFFICIENTS = 1 << 22  # of all pairs for all rows
TOLERANCE = 0.1  # of the fits' own; that is a typical violation, but here the worst counts

Ready = dict[tuple[float, Any], Model]  # a fold's, by C and gamma


@dataclass(eq=False)
class Scored(Model):
    """Stands in for a fold's model. It knows only the scores of that fold's held-out rows."""

    held_scores: Tensor = field(default_factory=Tensor)

    def predict(self, x: Any) -> Tensor:
        return self.task.decide(self.scores(x))

    def score_chunks(self, x: Any) -> Iterator[Tensor]:
        yield self.held_scores


def fold_models(
    plan: Plan, data: Dataset, splits: Sequence[tuple[Any, Any]], grid: Sequence[Settings]
) -> list[Ready]:
    """Those that could be trained this way. `splits` are each fold's kept and held rows."""
    gammas = list(dict.fromkeys(one.gamma for one in grid))
    costs = [C for C in dict.fromkeys(one.C for one in grid) if math.isfinite(C)]
    if not (costs and splits and _suits(plan, data, len(gammas), len(costs) * len(splits))):
        return []
    task, (x, targets, weight), size = plan.task, data.load(), len(data)
    weight = np.ones(size) if weight is None else weight
    y, every = torch.from_numpy(targets), torch.arange(size, device="cpu")
    stacks = []
    for kept, _ in splits:  # held rows stay in the problems, at no cost
        counts = np.bincount(targets[kept], minlength=task.strata)
        own = np.bincount(np.arange(size)[kept], minlength=size) * weight
        cost = own * task.stratum_weights(plan.settings, counts)[targets]
        if not np.bincount(targets, cost).all():  # a single fit says what a missing class means
            return []
        limits = StackLimits(MOST_COEFFICIENTS, math.inf, size)
        stacks.append([make() for make in task.dual_problems(y, torch.tensor(cost), every, limits)])
    grams = torch.stack([_gram(plan, data, x, gamma) for gamma in gammas])
    coef = grams.new_zeros(len(gammas), len(costs) * len(splits), task.outputs, size)
    bias, tiles = torch.zeros_like(coef[..., 0]), GramTiles(plan.kernel, torch.block_diag(*grams))
    is_solved = torch.ones_like(bias, dtype=torch.bool)
    for alike in zip(*stacks, strict=True):
        rows, outputs = alike[0].rows, alike[0].outputs
        shape = *coef.shape[:2], *rows.shape
        numbers = (rows + size * every[: len(gammas), None, None, None]).expand(shape).flatten(0, 2)
        duals = _stacked(alike, costs, len(gammas))
        problems = SmallProblems(duals, tiles, numbers[..., None], tiles.gram.diagonal()[numbers])
        found = problems.settle(TOLERANCE * plan.settings.tol)
        bias[:, :, outputs], is_solved[:, :, outputs] = (part.view(shape[:3]) for part in found)
        own_coef = problems.result()[0].view(shape)
        coef[:, :, outputs] = coef[:, :, outputs].scatter_add(3, rows.expand(shape), own_coef)
    scores = (coef.flatten(1, 2) @ grams).view_as(coef) + bias[..., None]
    blank = task.machine(data.num_features, None, coef.new_zeros(0, task.outputs), bias[0, 0])
    cases = product(gammas, costs, enumerate(splits))
    results = zip(cases, scores.flatten(0, 1).mT, is_solved.all(2).flatten().tolist(), strict=True)
    ready: list[Ready] = [{} for _ in splits]
    for (gamma, C, (number, (_, held))), own_scores, is_good in results:
        if is_good:
            ready[number][C, gamma] = Scored(task, blank, held_scores=own_scores[held])
    return ready


def _suits(plan: Plan, data: Dataset, kernels: int, fits: int) -> bool:
    task, settings = plan.task, plan.settings
    return (
        isinstance(task, Classification)
        and task.has_pairs
        and task.nu is None
        and plan.features == "exact"
        and plan.may_centre
        and settings.max_iter == -1
        and isinstance(settings.kernel, str)
        and traits_of(plan.kernel).is_definite
        and not data.is_sparse
        and len(data) <= min(MOST_ROWS, MOST_TABLED_ROWS // kernels)
        and kernels * fits * task.outputs * len(data) <= MOST_COEFFICIENTS
    )


def _gram(plan: Plan, data: Dataset, x: np.ndarray, gamma: Any) -> Tensor:
    kernel = make_kernel(replace(plan.settings, gamma=gamma), data)
    like = torch.zeros(0, dtype=torch.float64, device="cpu")
    tiles, rows = TrainingRows(plan, kernel, x, like).exact
    return tiles.tile(tiles.as_centres(rows), rows)


def _stacked(folds: Sequence[DualStack], costs: list[float], kernels: int) -> Duals:
    """For each kernel, each C and each fold. The folds' stacks are those of a C of 1."""

    def term(name: str, power: int) -> Any:
        if getattr(folds[0], name) is None:
            return None
        values = torch.cat([getattr(fold, name) for fold in folds])
        return torch.cat([values * C**power for C in costs] * kernels)

    target = term("target", 0)
    zeros, bounds = torch.zeros_like(target), (term("lower", 1), term("upper", 1))
    return Duals(zeros, zeros, target, *bounds, term("ridge", -1), sums_to_zero=False)
