"""Solves a task's stacks of dual problems, which it deals among the processes."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.dataset import Memo
from torchsvm.devices import free_bytes
from torchsvm.linalg import rows_like, tensor_like
from torchsvm.nn.kernels import traits_of
from torchsvm.nn.svm import SVM, KernelBasis, as_centres
from torchsvm.settings import HARD_C
from torchsvm.solvers.exact import needs, small
from torchsvm.solvers.exact.copies import Copies
from torchsvm.solvers.exact.dealing import Deal
from torchsvm.solvers.exact.descent import LOCAL_OPTIMA, Controls
from torchsvm.solvers.exact.open_stack import (
    CHECKED_ROWS,
    OpenStack,
    Part,
    Solution,
    places_of,
    solve_small,
)
from torchsvm.solvers.exact.pass_kernel import LARGE_ROWS
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.solver import Machine, Ranks, Solver, State
from torchsvm.tasks.task import StackLimits

STACK_VALUES = {"cpu": 1 << 23, "gpu": 1 << 28}  # row values in one stack: 32 MB or 1 GB
LEAST_ROW_VALUES = 32  # a row's solver state weighs about as much as this many
TABLED_WIDTH = 32  # a kernel value of fewer features is computed as soon as it is looked up
TABLED_STACK_ROWS = 1 << 19  # with fewer, a round's calls outweigh its work
LARGE_STACK_ROWS = 1 << 17  # of large problems, which share only the calls of a step
# Where kernel values cost so much, problems of so many rows go alone, and may table their passes.
DEAR_COST, DEAR_ROWS, TABLE_SHARE = 300, 2048, 1 / 3
PADDING = 1.1  # allowed for when stacks are cut to one for each process, so that none is left over
# Kernel values, a tenth of a second's. Processes wait for each other after each step, and single
# batches differ too much in cost for that.
SHARED_STEP_WORK = 1e8
HELD_OUT_EVERY = 5  # rows of a stratum, in small problems; as in five folds
SPARE_WORK = 2e8  # kernel values; too short a time to notice
LEAVE_ONE_OUT_WORK = 1 << 31  # multiply-adds, about 20 ms; enough for 900 rows on the margin
LEAVE_ONE_OUT_STEP = 5e7  # more for each step taken: about a fifth of what a small one costs
LEAST_EPOCH_STEPS = 16  # so that they outweigh the validating and saving after each epoch
# A draft takes this share of the rows, and so about a tenth of the time, but seconds at most.
DRAFT_SHARE, MAX_DRAFT_ROWS = 0.25, 20_000
LEAST_DRAFT_ROWS = 32  # of each stratum, so that a rare one is not lost
DRAFT_TOLERANCE = 0.3  # its sample costs a draft more accuracy than this does


class News(NamedTuple):
    """What a process tells the others when its step has solved some problems."""

    part: Part
    is_finished: bool
    unsettled: int = 0
    has_local_optima: bool = False


class ExactSolver(Solver):
    """Each process steps on a stack of its own, and all of them keep what has been solved.

    A `warm_start` is of a smaller C. Its coefficients are still feasible and its scores still hold,
    so going on costs no kernel values.

    Attributes:
        open: This process's descent. There is none while its stack is of small problems.
        begun: The states of stacks that a checkpoint's processes had open, until they are dealt.
    """

    open: OpenStack | None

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
        self.copies = Copies(self.x, targets, weight) if plan.merges_copies else None
        weight = weight if self.copies is None else self.copies.weight
        self.rows = self.plain_rows = TrainingRows(plan, self.kernel, self.x, self.like)
        shuffled = np.random.default_rng(settings.seed).permutation(len(data))
        order = torch.from_numpy(shuffled).to(device)
        spare_bytes = needs.spare_bytes(data, self.task, settings.memory_mb)
        self.spare_bytes = ranks.from_first(min(spare_bytes, free_bytes(device) / 2))
        if self._wants_gram(data):
            self.rows = self.rows.tabulated(self.strata, (data.memo and data.memo()) or Memo())
            self.spare_bytes -= len(data) ** 2 * self.like.element_size()
        self.rows.limit_tiles(self.spare_bytes)
        self._start(order[weight[order] > 0], settings.C * weight, settings.tol, start)
        steps = len(self.stacks)
        if self.open is not None:
            # Problems share rows, and a step draws a batch for each problem of its stack.
            drawn = self.open.descent.batch_size * self.task.outputs / len(self.stacks)
            steps = math.ceil(len(self.order) * self.task.slots / drawn)
        self.epoch_steps = ranks.from_first(max(math.ceil(steps / ranks.size), LEAST_EPOCH_STEPS))

    @property
    def progress(self) -> dict[str, float]:
        descent = self.open and self.open.descent
        violation = float(descent.error.max()) if descent and not descent.done else 0.0
        return {"solved": self.finished / len(self.stacks), "violation": violation}

    @property
    def caveat(self) -> str | None:
        if self.has_local_optima:
            return LOCAL_OPTIMA
        is_hard = self.plan.settings.C == HARD_C
        if is_hard and (self.coef.abs() > self.cost[:, None] / 2).any():
            return f"no hard margin parts these rows, so the model is that of C={HARD_C:g}"
        return None

    def batches(self) -> Iterator[Tensor]:
        """Positions in the open pass. They depend on the present scores."""
        while True:
            descent = self.open and self.open.descent
            yield descent.choose_batch() if descent and not descent.done else self.order[:0]

    def step(self, batch: Tensor) -> None:
        if self.done:
            return
        self.steps += 1
        own, held = self._advance(batch), self._held
        for process, news in enumerate(self.ranks.gathered(own)):
            if news is not None:
                news.part.write(self._solved)
                self.unsettled += news.unsettled
                self.has_local_optima |= news.has_local_optima
                if news.is_finished:
                    self.finished += 1
                    self.deal.finish(process)
        if own is not None and (self._held != held or self.open is None):
            self._open_stack()
        self.done, self.converged = self._status()
        if self.done:  # a Trainer keeps its module alive until the garbage collector comes
            self.rows = self.plain_rows

    def machine(self) -> Machine:
        coef, bias = self._coefficients()
        support = self._support(coef)
        sizes = self.strata[support].bincount(minlength=self.task.strata).tolist()
        coef = coef.index_select(0, support)
        coef = coef.to(self._summing_dtype(coef, support))
        vectors = rows_like(self.x[support.cpu().numpy()], coef)
        kernel = (
            self.kernel if coef.dtype == self.like.dtype else copy.deepcopy(self.kernel).double()
        )
        basis = KernelBasis(kernel, as_centres(vectors, coef))
        svm = self.task.machine(self.x.shape[1], basis, coef, bias.to(coef, copy=True), sizes)
        if traits_of(self.kernel).form == "linear":
            return Machine(svm.collapsed(self.plain_rows.exact[0].origin.to(coef)), support, svm)
        return Machine(svm, support)

    def unseen_scores(self) -> Tensor:
        _, scores, bias, unseen = self._solution(with_unseen=True)
        if self.copies is None:
            return unseen
        biases = self.task.in_slots(bias.expand(len(self.y), -1), self.y)
        return self.copies.unseen(unseen, scores + biases)

    def trial(self, data: ArrayDataset) -> SVM:
        return ExactSolver(self.plan, data, self.like.device, Ranks(), None).solved().svm

    def solved(self) -> Machine:
        """Train at once, for a model that needs no probabilities."""
        self.plan = replace(self.plan, is_calibrated=False)
        self._run(math.inf)
        return self.machine()

    def warm_start(self) -> State | None:
        state = {name: getattr(self, name) for name in ("coef", "scores", "bias")}
        return state if self.converged and self.task.nu is None else None

    def memory(self) -> State:
        """Only the support vectors matter, and the model has their features."""
        rows = self._support(self._coefficients()[0]).cpu()
        weight = torch.ones(len(self.y)) if self.weight is None else torch.from_numpy(self.weight)
        return {"y": self.y.cpu()[rows], "weight": weight[rows].double()}

    def state_dict(self) -> State:
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        own = {} if self.open is None else {self._held: self.open.state_dict()}
        begun = {k: v for k, v in self.begun.items() if k in self.deal.waiting}
        begun |= {k: v for each in self.ranks.gathered(own) for k, v in each.items()}
        return state | {"limits": list(self.limits), "left": self.deal.unfinished, "begun": begun}

    def load_state_dict(self, state: State) -> None:
        state = {"unseen": self.unseen} | state  # early releases have none
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.like, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        if "limits" in state:
            self._cut_stacks(StackLimits(*state["limits"]))
            left, begun = state["left"], dict(state["begun"])
        else:  # up to release 0.3, one process took the widest stacks in turn
            self._cut_stacks(self._widest_limits())
            left = range(self.finished, len(self.stacks))
            only = {"descent": state["descent"], "is_rounded": state.get("is_rounded", False)}
            begun = {self.finished: only} if left else {}
        self._deal(left, begun)

    @property
    def _held(self) -> int | None:
        return self.deal.held[self.ranks.rank]

    @property
    def _solved(self) -> Solution:
        return Solution(self.coef, self.scores, self.bias, self.unseen)

    def _start(self, order: Tensor, cost: Tensor, tolerance: float, start: State | None) -> None:
        """Set out to solve for the rows in `order`."""
        task, self.order, self.cost, self.tolerance = self.task, order, cost, tolerance
        self.coef = self.like.new_zeros(len(self.y), task.slots)
        self.scores, self.bias = torch.zeros_like(self.coef), self.like.new_zeros(task.outputs)
        self.unseen = torch.full_like(self.coef, torch.nan)
        self.is_warm = False
        if start is not None and start["coef"].dtype == self.like.dtype:
            self.is_warm = True
            for name, values in start.items():
                getattr(self, name).copy_(values)
        self.steps = self.finished = self.unsettled = 0
        self.has_local_optima = False
        self.joins_late = torch.zeros_like(self.strata, dtype=torch.bool)
        self.joins_late[order] = self._places_in_strata() % HELD_OUT_EVERY == 1  # never an only row
        self._cut_stacks(self._limits())
        self._deal(range(len(self.stacks)), {})

    def _wants_gram(self, data: Dataset) -> bool:
        """Each of many pairs would compute its two classes' own kernel values again."""
        is_wide = not data.is_sparse and data.num_features >= TABLED_WIDTH
        fits = len(data) ** 2 * self.like.element_size() <= self.spare_bytes / 2
        return (
            self._has_small_problems and is_wide and fits and traits_of(self.kernel).form != "table"
        )

    @property
    def _has_small_problems(self) -> bool:
        task = self.task
        return task.problems > small.MANY_PROBLEMS and self.plan.may_centre and task.nu is None

    def _widest_limits(self) -> StackLimits:
        on_cpu = self.like.is_cpu
        rows = STACK_VALUES["cpu" if on_cpu else "gpu"] // max(self.rows.width, LEAST_ROW_VALUES)
        return StackLimits(rows, LARGE_ROWS if on_cpu else math.inf)

    def _limits(self) -> StackLimits:
        """Stacks that fit the memory, and that give each process a like share."""
        (rows, problem_rows, small_rows, _), task = self._widest_limits(), self.task
        if self._has_small_problems:
            small_rows = small.most_rows(self.rows.fastest[0], self.rows.width)
        width = self.rows.stacked_width if self.rows is self.plain_rows else 1
        if self.rows is not self.plain_rows and self.like.is_cpu:
            rows = TABLED_STACK_ROWS
        row_bytes = needs.stacked_row_bytes(width, self.like.element_size())
        room = max(1, int(self.spare_bytes / row_bytes))
        rows, large_rows = max(1, min(rows, room)), min(LARGE_STACK_ROWS, room)
        if self.like.is_cpu and self.ranks.size == 1 and self.rows.value_cost >= DEAR_COST:
            problem_rows, large_rows = DEAR_ROWS, 0
        if self.ranks.size > 1:
            share = PADDING * len(self.order) * task.slots / self.ranks.size
            rows, large_rows = math.ceil(share / math.ceil(share / rows)), 0
        return StackLimits(rows, problem_rows, small_rows, large_rows)

    def _cut_stacks(self, limits: StackLimits) -> None:
        settings, self.limits = self.plan.settings, limits
        self.stacks = self.task.dual_problems(self.y, self.cost, self.order, limits)
        options = settings.fit_intercept, self.tolerance, settings.batch_size, settings.seed
        table = TABLE_SHARE * self.spare_bytes / self.like.element_size() * self.like.is_cpu
        work = SPARE_WORK / len(self.stacks)
        self.controls = Controls(
            *options, work, bias_penalty=settings.bias_penalty, table_values=table
        )

    def _deal(self, stacks: Any, begun: dict[int, State]) -> None:
        self.deal, self.begun = Deal(stacks, self.ranks.size), begun
        self.done, self.converged = self._status()
        self._open_stack()

    def _status(self) -> tuple[bool, bool]:
        done = self.finished == len(self.stacks)
        return done, done and not self.unsettled

    def _open_stack(self) -> None:
        self.open = None  # its memory is free for the next
        if self._held is None:
            return
        self.stack, state = self.stacks[self._held](), self.begun.pop(self._held, {})
        if state or self.stack.rows.shape[1] > self.limits.small_rows:
            self.open = OpenStack(self.stack, self.rows, self.controls, self._solved, state)

    def _advance(self, batch: Tensor) -> News | None:
        if self._held is None:
            return None
        if self.open is None:
            held_out = self.joins_late if self.plan.is_calibrated else None
            options = self.task.slots, self.rows, self.tolerance, held_out
            part, left = solve_small(self.stack, *options, self._solved if self.is_warm else None)
            if len(left):
                self.begun[self._held] = {"problems": left}
            return News(part, is_finished=not len(left))
        is_shared = self.ranks.size > 1 and len(self.stacks) > 1
        if not self.open.step(batch, SHARED_STEP_WORK * is_shared):
            return None
        descent, part = self.open.descent, self._open_part(self.open, self.plan.is_calibrated)
        return News(part, True, descent.unsettled, descent.has_local_optima)

    def _open_part(self, open: OpenStack, with_unseen: bool) -> Part:
        share = LEAVE_ONE_OUT_WORK * open.descent.bias.numel() / len(self.bias)
        return open.part(share + LEAVE_ONE_OUT_STEP * open.descent.steps if with_unseen else None)

    def _coefficients(self) -> tuple[Tensor, Tensor]:
        """Those of all rows, and the bias."""
        coef, _, bias, _ = self._solution(with_unseen=False)
        return coef if self.copies is None else self.copies.spread(coef), bias

    def _support(self, coef: Tensor) -> Tensor:
        """The rows that are support vectors, sorted by stratum."""
        rows = coef.any(1).nonzero()[:, 0]
        return rows[self.strata[rows].argsort(stable=True)]

    def _places_in_strata(self) -> Tensor:
        """For each row in `order`, how many of its stratum come before it."""
        strata = self.strata[self.order]
        counts = strata.bincount(minlength=self.task.strata)
        return strata.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[strata]

    def _solution(self, with_unseen: bool) -> Solution:
        """Stacks that are not solved yet, or that have seen less than it, come from the `draft`."""
        if self.done:
            return self._solved
        own = {}
        if self.open and (self.open.descent.is_polishing or (len(self.stacks) == 1 and self.steps)):
            own[self._held] = self._open_part(self.open, with_unseen)
        ahead = {index: part for each in self.ranks.gathered(own) for index, part in each.items()}
        solution = Solution(*(values.clone() for values in self._solved))
        for index in self.deal.unfinished:
            (ahead[index] if index in ahead else self._drafted(index)).write(solution)
        return solution

    def _drafted(self, index: int) -> Part:
        stack, (coef, scores, bias, unseen) = self.stacks[index](), self.draft
        places = places_of(stack, self.task.slots)
        values = bias[stack.outputs], coef.take(places), scores.take(places)
        return Part.of(stack, self.task.slots, *values, unseen=unseen.take(places))

    @cached_property
    def draft(self) -> Solution:
        """All stacks, solved on a sample. Only a run that is looked at early pays for it."""
        strata = self.strata[self.order]
        counts = strata.bincount(minlength=self.task.strata)
        share = min(DRAFT_SHARE, MAX_DRAFT_ROWS / len(strata))
        quotas = (counts * share).long().clamp_min(LEAST_DRAFT_ROWS).minimum(counts)
        cost = self.cost * (counts / quotas.clamp_min(1)).to(self.cost)[self.strata]
        draft, sample = copy.copy(self), self.order[self._places_in_strata() < quotas[strata]]
        draft.plan = replace(self.plan, settings=replace(self.plan.settings, max_iter=-1))
        draft._start(sample, cost, DRAFT_TOLERANCE, None)
        draft._run(math.inf)
        return draft._solved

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
        size = max(1, tiles.size // self.task.slots)  # spares a copy of all coefficients
        for strata, some in zip(self.strata[support].split(size), coef.split(size), strict=True):
            sums.index_add_(0, strata, some.abs())
        rounding = torch.finfo(coef.dtype).eps * typical * sums.max()
        allowed = self.controls.tolerance * self.task.finest_unit / 4
        return torch.float64 if rounding > allowed else coef.dtype
