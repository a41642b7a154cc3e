"""Solves the dual problems of a batch of cells, side by side."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.linalg import rows_like, tensor_like
from torchsvm.nn.local import Expansions
from torchsvm.nn.svm import as_centres
from torchsvm.solvers.exact.descent import STEP_WORK, Controls
from torchsvm.solvers.exact.pass_kernel import LARGE_ROWS
from torchsvm.solvers.exact.problems import Duals
from torchsvm.solvers.exact.small import MANY_PROBLEMS, SMALL_TOLERANCE, SmallProblems, most_rows
from torchsvm.solvers.exact.tiny import new_descent
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.solvers.local.batches import CellRows
from torchsvm.solvers.plan import Plan
from torchsvm.strata import strata_of
from torchsvm.tasks.task import DualStack, StackLimits

ALIKE = 0.5  # of a stack's largest problem; a smaller one would be mostly padding
GROUP_STACKS = 8  # are sorted by size at a time, which bounds the memory of many pairs


class Problems(NamedTuple):
    """Like a `DualStack`, of any cells. `biases` are places among ``(cells, outputs)``."""

    rows: Tensor
    biases: Tensor
    duals: Duals

    def only(self, kept: Tensor) -> Problems:
        return Problems(self.rows[kept], self.biases[kept], self.duals.only(kept))


class Solved(NamedTuple):
    """`unsettled` counts the problems that were given up."""

    expansions: Expansions
    unsettled: int
    has_local_optima: bool


def solve_cells(
    plan: Plan, rows: CellRows, stack_rows: int, like: Tensor, given: Tensor | None = None
) -> Solved:
    """`like` holds each stratum's weight. The result adds to any `given` scores of the rows."""
    task, settings, (x, targets, weight) = plan.task, plan.settings, rows.batch
    numbers, places = np.unique(rows.cells, return_inverse=True)
    cell, y = (torch.from_numpy(values).to(like.device) for values in (places, targets))
    cost = settings.C * like[strata_of(y)] * (1 if weight is None else tensor_like(weight, like))
    order = torch.from_numpy(np.random.default_rng(settings.seed).permutation(len(y))).to(cell)
    order = order[cost[order] > 0]
    members = order[cell[order].argsort(stable=True)].split(
        cell[order].bincount(minlength=len(numbers)).tolist()
    )
    bias = like.new_zeros(len(numbers), task.outputs)
    places_of = torch.arange(bias.numel(), device=like.device).view_as(bias)
    pending = (
        _unsettled(_after(make(), given), own_places, bias, settings.fit_intercept)
        for own, own_places in zip(members, places_of, strict=True)
        if len(own)
        for make in task.dual_problems(y, cost, own, StackLimits(stack_rows, math.inf))
    )
    terms = [(cell[:0].int(), cell[:0].int(), like[:0])]
    unsettled, has_local_optima, are_many = 0, False, len(numbers) * task.problems > MANY_PROBLEMS
    prepared = cache(partial(TrainingRows, plan, plan.kernel, x, like))

    def keep(stack: Problems, coef: Tensor, found: Tensor) -> None:
        bias.view(-1)[stack.biases] = found
        problem, output, row = ((coef != 0) & (stack.duals.upper > stack.duals.lower)).nonzero().T
        places = stack.rows[problem, row].int(), stack.biases[problem, output].int()
        terms.append((*places, coef[problem, output, row]))

    # Ranking rows that all lie on one side is left to the model of the whole space.
    controls = Controls(
        settings.fit_intercept, settings.tol, None, settings.seed, STEP_WORK, ranks_finely=False
    )
    groups = _grouped(filter(None, pending), GROUP_STACKS * stack_rows)
    for stack in (stack for group in groups for stack in _stacked(group, stack_rows)):
        if are_many and settings.fit_intercept and _is_small(stack, prepared()):
            small = SmallProblems.of(stack.duals, prepared(), stack.rows)
            found, is_settled = small.settle(SMALL_TOLERANCE * settings.tol)
            keep(stack, small.result()[0] * is_settled[:, None, None], found[:, None])
            if not len((stack := stack.only(~is_settled)).rows):
                continue
        tiles, embedded = prepared().exact if prepared().is_rounded else prepared().fastest
        zero = torch.zeros_like(stack.duals.coef[..., :1])
        descent = new_descent(stack.duals, zero, tiles, embedded, stack.rows, controls)
        while not (descent.done or descent.is_exhausted):
            descent.step(descent.choose_batch())
        unsettled += descent.unsettled
        has_local_optima |= descent.has_local_optima
        duals, found = descent.result()
        keep(stack, duals.coef, found[..., 0])
    cells = torch.from_numpy(numbers).to(cell)
    parts = _expansions(x, cell, bias, *map(torch.cat, zip(*terms, strict=True)))
    return Solved(Expansions(cells, *parts), unsettled, has_local_optima)


def _is_small(stack: Problems, rows: TrainingRows) -> bool:
    _, outputs, size = stack.duals.coef.shape
    return (
        stack.duals.has_margin and outputs == 1 and size <= most_rows(rows.fastest[0], rows.width)
    )


def _after(stack: DualStack, given: Tensor | None) -> DualStack:
    if given is None:
        return stack
    outputs = torch.arange(given.shape[1], device=given.device)[stack.outputs]
    scores = given[stack.rows[:, None], outputs.view(len(stack.rows), -1, 1)]
    return replace(stack, target=stack.target - scores * stack.is_real)


def _unsettled(stack: DualStack, places: Tensor, bias: Tensor, has_bias: bool) -> Problems | None:
    """A problem whose rows all pull one way needs only a bias, which is written into `bias`."""
    places = places[stack.outputs].view(len(stack.rows), -1)
    up, down = (stack.upper > 0).any(2), (stack.lower < 0).any(2)
    bias.view(-1)[places] = (up.to(bias) - down.to(bias)) * has_bias
    kept = (up & down if has_bias else up | down).any(1).nonzero()[:, 0]
    if not len(kept):
        return None
    size = int(stack.is_real[kept].sum(2).max())
    duals = Duals.of(stack, stack.target, stack.target).map(lambda values: values[kept, :, :size])
    return Problems(stack.rows[kept, :size], places[kept], duals)


def _grouped(pending: Iterator[Problems], limit: int) -> Iterator[list[Problems]]:
    group, rows = [], 0
    for one in pending:
        group.append(one)
        if (rows := rows + one.rows.numel()) > limit:
            yield group
            group, rows = [], 0
    yield group


def _stacked(pending: list[Problems], stack_rows: int) -> Iterator[Problems]:
    """Problems of like size together, each starting from zero."""
    pending.sort(key=lambda one: one.rows.shape[1])
    while pending:
        stack = [pending.pop()]
        (count, size), is_cpu = stack[0].rows.shape, stack[0].rows.is_cpu
        while pending and not (is_cpu and size > LARGE_ROWS):
            more, length = pending[-1].rows.shape
            if length < ALIKE * size or (count := count + more) * size > stack_rows:
                break
            stack.append(pending.pop())
        rows, biases, parts = zip(*stack, strict=True)
        terms = {
            name: _padded([getattr(one, name) for one in parts], size)
            for name in ("target", "lower", "upper", "ridge", "tube")
        }
        zeros = {name: torch.zeros_like(terms["target"]) for name in ("coef", "scores")}
        duals = replace(parts[0], **terms, **zeros)
        yield Problems(_padded(rows, size), torch.cat(biases), duals)


def _padded(parts: Any, size: int) -> Any:
    if parts[0] is None:
        return None
    return torch.cat([nn.functional.pad(part, (0, size - part.shape[-1])) for part in parts])


def _expansions(
    x: Any, cell: Tensor, bias: Tensor, rows: Tensor, places: Tensor, coef: Tensor
) -> tuple[Tensor, ...]:
    """The rest of `Expansions`, from each term's row, place among the biases, and coefficient."""
    support = rows.bincount(minlength=len(cell)).nonzero()[:, 0]
    support = support[cell[support].argsort(stable=True)]
    cells = cell[support], places // bias.shape[1]
    sizes = torch.stack([some.bincount(minlength=len(bias)) for some in cells], 1)
    firsts = (sizes[:, 0].cumsum(0) - sizes[:, 0])[cells[0]]
    vector = rows.new_zeros(len(cell))
    vector[support] = (torch.arange(len(support), device=cell.device) - firsts).int()
    places, order = places.sort(stable=True)
    terms = torch.stack([vector[rows[order]], places % bias.shape[1]], 1)
    return (
        sizes,
        bias,
        as_centres(rows_like(x[support.cpu().numpy()], bias), bias),
        terms,
        coef[order],
    )
