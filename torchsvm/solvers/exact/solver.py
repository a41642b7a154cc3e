"""Solves a task's stacks of dual problems, one after another."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.linalg import rows_like, tensor_like
from torchsvm.nn.kernels import traits_of
from torchsvm.nn.svm import SVM, KernelBasis, as_centres
from torchsvm.solvers.exact.descent import Controls, DualDescent
from torchsvm.solvers.exact.problems import Duals, positions, take
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.solver import Machine, Ranks, Solver, State
from torchsvm.tasks.task import DualStack, StackLimits

STACK_VALUES = {"cpu": 1 << 23, "gpu": 1 << 28}  # row values in one stack: 32 MB or 1 GB
LEAST_ROW_VALUES = 32  # a row's solver state weighs about as much as this many
MAX_STACKED_ROWS = 4096  # on a CPU, a larger problem fills the cores by itself
CHECKED_ROWS = 64  # they give a typical error within a tenth
SPARE_WORK = 2e8  # kernel values; too short a time to notice
LEAVE_ONE_OUT_WORK = 1 << 31  # multiply-adds, about 20 ms; enough for 900 rows on the margin
LEAVE_ONE_OUT_STEP = 5e7  # more for each step taken: about a fifth of what a small one costs
LEAST_EPOCH_STEPS = 16  # so that they outweigh the validating and saving after each epoch
# A draft takes this share of the rows, and so about a tenth of the time, but seconds at most.
DRAFT_SHARE, MAX_DRAFT_ROWS = 0.25, 20_000
LEAST_DRAFT_ROWS = 32  # of each stratum, so that a rare one is not lost
DRAFT_TOLERANCE = 0.3  # its sample costs a draft more accuracy than this does


class Solution(NamedTuple):
    """`coef` and `unseen` are ``(rows, slots)``."""

    coef: Tensor
    bias: Tensor
    unseen: Tensor


class ExactSolver(Solver):
    """Its steps build on each other, so the first process takes them all.

    A `warm_start` is of a smaller C. Its coefficients are still feasible and its scores still hold,
    so going on costs no kernel values.
    """

    descent: DualDescent
    is_rounded: bool  # whether the open stack computes with rounded rows

    SAVED = ("coef", "bias", "unseen")
    COUNTERS = ("steps", "finished", "unsettled", "has_local_optima")

    def __init__(
        self, plan: Plan, data: Dataset, device: torch.device, ranks: Ranks, start: State | None
    ) -> None:
        super().__init__(plan, data, device, ranks, start)
        settings, (self.x, targets, self.weight) = plan.settings, data.load()
        self.y, self.trial_rows = torch.from_numpy(targets).to(device), len(data)
        self.strata = torch.from_numpy(data.strata_of(np.arange(len(data)))).to(device)
        weight = self.stratum_weights[self.strata]
        weight = weight if self.weight is None else weight * tensor_like(self.weight, weight)
        self.rows = TrainingRows(plan, self.kernel, self.x, self.like)
        shuffled = np.random.default_rng(settings.seed).permutation(len(data))
        order = torch.from_numpy(shuffled).to(device)
        self._start(order[weight[order] > 0], settings.C * weight, settings.tol, start)
        # Problems share rows, and a step draws a batch for each problem of its stack.
        drawn = self.descent.batch_size * self.task.outputs / len(self.stacks)
        steps = math.ceil(len(self.order) * self.task.slots / drawn)
        self.epoch_steps = max(steps, LEAST_EPOCH_STEPS)

    @property
    def progress(self) -> dict[str, float]:
        is_idle = self.done or self.descent.done
        violation = 0.0 if is_idle else float(self.descent.error.max())
        return {"solved": self.finished / len(self.stacks), "violation": violation}

    @property
    def caveat(self) -> str | None:
        if not self.has_local_optima:
            return None
        return (
            "the kernel is far from positive definite on these rows, so training converged to "
            "one of many local optima: a smaller gamma usually does better"
        )

    def batches(self) -> Iterator[Tensor]:
        """Positions in the open pass. They depend on the present scores."""
        while True:
            is_idle = self.done or self.descent.done or self.ranks.rank
            yield self.order[:0] if is_idle else self.descent.choose_batch()

    def step(self, batch: Tensor) -> None:
        if self.done:
            return
        self.steps += 1
        if not self.ranks.rank:
            self._advance(batch)
        self.done, self.converged = self.ranks.from_first(self._status())

    def machine(self) -> Machine:
        coef, bias, _ = self._solution(with_unseen=False)
        support = self._support(coef)
        sizes = self.strata[support].bincount(minlength=self.task.strata).tolist()
        coef = coef[support].to(self._summing_dtype(coef[support], support))
        vectors = rows_like(self.x[support.cpu().numpy()], coef)
        kernel = (
            self.kernel if coef.dtype == self.like.dtype else copy.deepcopy(self.kernel).double()
        )
        basis = KernelBasis(kernel, as_centres(vectors, coef))
        svm = self.task.machine(self.x.shape[1], basis, coef, bias.to(coef, copy=True), sizes)
        if traits_of(self.kernel).form == "linear":
            return Machine(svm.collapsed(self.rows.exact[0].origin.to(coef)), support, svm)
        return Machine(svm, support)

    def unseen_scores(self) -> Tensor:
        return self._solution(with_unseen=True).unseen

    def trial(self, data: ArrayDataset) -> SVM:
        solver = ExactSolver(self.plan, data, self.like.device, Ranks(), None)
        solver._run(math.inf)
        return solver.machine().svm

    def warm_start(self) -> State | None:
        state = {name: getattr(self, name) for name in ("coef", "scores", "bias")}
        return state if self.converged else None

    def memory(self) -> State:
        """Only the support vectors matter, and the model has their features."""
        rows = self._support(self._solution(with_unseen=False).coef).cpu()
        weight = torch.ones(len(self.y)) if self.weight is None else torch.from_numpy(self.weight)
        return {"y": self.y.cpu()[rows], "weight": weight[rows].double()}

    def state_dict(self) -> State:
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        descent = None if self.done else self.descent.state_dict()
        return state | {"descent": descent, "is_rounded": self.is_rounded}

    def load_state_dict(self, state: State) -> None:
        lacking: State = {"unseen": self.unseen, "is_rounded": False}  # in early releases
        state = lacking | state
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.like, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self.done, self.converged = self._status()
        self._open_stack(state["descent"], state["is_rounded"])

    def _start(self, order: Tensor, cost: Tensor, tolerance: float, start: State | None) -> None:
        """Set out to solve for the rows in `order`."""
        task, settings, on_cpu = self.task, self.plan.settings, self.like.is_cpu
        self.order, self.cost = order, cost
        self.coef = self.like.new_zeros(len(self.y), task.slots)
        self.scores, self.bias = torch.zeros_like(self.coef), self.like.new_zeros(task.outputs)
        self.unseen = torch.full_like(self.coef, torch.nan)
        if start is not None and start["coef"].dtype == self.like.dtype:
            for name, values in start.items():
                getattr(self, name).copy_(values)
        rows = STACK_VALUES["cpu" if on_cpu else "gpu"] // max(self.rows.width, LEAST_ROW_VALUES)
        limits = StackLimits(rows, MAX_STACKED_ROWS if on_cpu else math.inf)
        self.stacks = task.dual_problems(self.y, cost, order, limits)
        options = settings.fit_intercept, tolerance, settings.batch_size, settings.seed
        self.controls = Controls(*options, SPARE_WORK / len(self.stacks))
        self.steps = self.finished = self.unsettled = 0
        self.done = self.converged = self.has_local_optima = False
        self._open_stack()

    def _status(self) -> tuple[bool, bool]:
        done = self.finished == len(self.stacks)
        return done, done and not self.unsettled

    def _advance(self, batch: Tensor) -> None:
        descent = self.descent
        if not descent.done:
            descent.step(batch)
        if descent.done and self.is_rounded and self._rounding_shows():
            self.is_rounded = False
            descent.go_on_with(*self.rows.exact)
        if descent.done or descent.is_exhausted:
            self.unsettled += len(descent.unfinished)
            self.has_local_optima |= descent.has_local_optima
            self._collect(Solution(self.coef, self.bias, self.unseen), with_unseen=True)
            self.scores.view(-1)[self._places(self.stack)] = descent.duals.scores[
                self.stack.is_real
            ]
            self.finished += 1
            self._open_stack()

    def _open_stack(self, state: State | None = None, was_rounded: bool = False) -> None:
        self.is_rounded = self.rows.is_rounded if state is None else was_rounded
        if self.finished == len(self.stacks):
            return
        stack = self.stack = self.stacks[self.finished]()
        places = stack.rows[:, None] * self.task.slots + stack.slots
        duals = Duals.of(stack, self.coef.take(places) * stack.is_real, self.scores.take(places))
        gave_up_rounding = self.rows.is_rounded and not self.is_rounded
        self.descent = DualDescent(
            duals,
            self.bias[stack.outputs].view(len(stack.rows), -1, 1).clone(),
            *(self.rows.exact if gave_up_rounding else self.rows.fastest),
            stack.rows,
            self.controls,
            state,
        )

    def _support(self, coef: Tensor) -> Tensor:
        """The rows that are support vectors, sorted by stratum."""
        rows = coef.any(1).nonzero()[:, 0]
        return rows[self.strata[rows].argsort(stable=True)]

    def _places(self, stack: DualStack) -> Tensor:
        """Where a stack's real coefficients lie among all ``(rows, slots)``."""
        return (stack.rows[:, None] * self.task.slots + stack.slots)[stack.is_real]

    def _collect(self, solution: Solution, with_unseen: bool) -> None:
        """Write the open stack's present state into `solution`."""
        (duals, bias), stack = self.descent.result(), self.stack
        places = self._places(stack)
        solution.coef.view(-1)[places] = duals.coef[stack.is_real]
        solution.bias[stack.outputs] = bias.flatten()
        if with_unseen:
            share = LEAVE_ONE_OUT_WORK * bias.numel() / len(self.bias)
            scores = self.descent.unseen_scores(share + LEAVE_ONE_OUT_STEP * self.descent.steps)
            solution.unseen.view(-1)[places] = scores[stack.is_real]

    def _solution(self, with_unseen: bool) -> Solution:
        """The first process's, in all of them."""
        solution = Solution(self.coef, self.bias, self.unseen)
        if not (self.done or self.ranks.rank):
            solution = self._unfinished_solution(with_unseen)
        if self.ranks.size == 1:
            return solution
        shared = self.ranks.from_first([values.cpu() for values in solution])
        return Solution(*(values.to(self.like) for values in shared))

    def _unfinished_solution(self, with_unseen: bool) -> Solution:
        """Stacks that are not solved yet, or that have seen less than it, come from the `draft`."""
        solution = Solution(self.coef.clone(), self.bias.clone(), self.unseen.clone())
        self._collect(solution, with_unseen)
        is_ahead = self.descent.is_polishing or (len(self.stacks) == 1 and self.steps > 0)
        for make in self.stacks[self.finished + is_ahead :]:
            stack = make()
            places = self._places(stack)
            solution.coef.view(-1)[places] = self.draft.coef.view(-1)[places]
            solution.unseen.view(-1)[places] = self.draft.unseen.view(-1)[places]
            solution.bias[stack.outputs] = self.draft.bias[stack.outputs]
        return solution

    @cached_property
    def draft(self) -> Solution:
        """All stacks, solved on a sample. Only a run that is looked at early pays for it."""
        strata = self.strata[self.order]
        counts, by_stratum = (
            strata.bincount(minlength=self.task.strata),
            strata.argsort(stable=True),
        )
        share = min(DRAFT_SHARE, MAX_DRAFT_ROWS / len(strata))
        quotas = (counts * share).long().clamp_min(LEAST_DRAFT_ROWS).minimum(counts)
        place = by_stratum.argsort() - (counts.cumsum(0) - counts)[strata]
        cost = self.cost * (counts / quotas.clamp_min(1)).to(self.cost)[self.strata]
        draft = copy.copy(self)
        draft.ranks, settings = Ranks(), replace(self.plan.settings, max_iter=-1)
        draft.plan = replace(self.plan, settings=settings)
        draft._start(self.order[place < quotas[strata]], cost, DRAFT_TOLERANCE, None)
        draft._run(math.inf)
        return Solution(draft.coef, draft.bias, draft.unseen)

    def _summing_dtype(self, coef: Tensor, support: Tensor) -> torch.dtype:
        """A model sums stratum after stratum, so its sums grow far larger than training's before
        they cancel. With a large C, float32 would leave little of the result.
        """
        if not len(support):
            return coef.dtype
        tiles, embedded = self.rows.fastest
        some = embedded[support[:: 1 + len(support) // CHECKED_ROWS]][None]
        typical = tiles.tile(tiles.as_centres(some), some).abs().mean()
        sums = coef.new_zeros(self.task.strata, self.task.slots)
        largest = sums.index_add_(0, self.strata[support], coef.abs()).max()
        rounding = torch.finfo(coef.dtype).eps * typical * largest
        return torch.float64 if rounding > self.controls.tolerance / 4 else coef.dtype

    def _rounding_shows(self) -> bool:
        """Whether the scores of some rows differ much from those that the unrounded rows give."""
        duals, rows, is_current = self.descent.duals, self.descent.rows, self.descent.in_pass
        support, some = positions(duals.coef.any(1)), positions(is_current)[:, :CHECKED_ROWS]
        numbers = (rows.gather(1, part) for part in (support, some))
        exact = self.rows.exact_scores(take(duals.coef, support), *numbers)
        error = (exact - take(duals.scores, some)) * take(is_current[:, None], some)
        return bool(error.square().mean((1, 2)).max().sqrt() > self.controls.tolerance / 2)
