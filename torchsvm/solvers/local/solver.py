"""Trains an SVM for each cell, and blends it with a Nystrom model of the whole space."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Batch, Dataset
from torchsvm.data.sampling import Without, standing_for, stratified_sample
from torchsvm.linalg import tensor_like
from torchsvm.nn.local import Expansions, LocalSVM
from torchsvm.nn.router import Router
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.solvers.exact.descent import LOCAL_OPTIMA
from torchsvm.solvers.fixed import FIXED_SOLVERS
from torchsvm.solvers.local import sizing, weighing
from torchsvm.solvers.local.batches import DealtRows, Schedule, is_held_out, schedule
from torchsvm.solvers.local.cell_problems import Solved, solve_cells
from torchsvm.solvers.local.partition import Partition, partition
from torchsvm.solvers.local.reduction import reduced, size_in_bytes
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd.setup import batch_rows
from torchsvm.solvers.solver import Machine, Ranks, Solver, State
from torchsvm.strata import strata_of

# A first model of the whole space, which takes a fraction of a second.
SCOUT_LANDMARKS, SCOUT_ROWS, SCOUT_STEPS = 256, 20_000, 128
# After these steps that model is nearly at its best, so it stops if the cells then take this share.
EARLY_STEPS, DECISIVE_SHARE = 64, 0.95
SMALL_MODEL_BYTES = 1 << 26  # shortening a smaller one would cost more time than it saves
MODEL_SHARE, LEAST_MODEL_BYTES = 0.25, 1 << 28  # of the memory; saving makes two more copies
REDUCTION_ERROR = 0.25  # of the tolerance


class LocalSolver(Solver):
    """It probes a few cells, trains the whole space's model, weighs the two, and solves all cells.

    A step solves one batch of cells in each process, or is a step of the whole space's solver.

    Attributes:
        whole: That solver. It is a small scout until the probe shows that more could help.
        solved: How many batches of cells are done, the probe's among them.
        share: The cells' part in the scores, or -1 until it is known.
    """

    SAVED = ()
    COUNTERS = ("steps", "solved", "share", "is_scout", "unsettled", "has_local_optima")

    def __init__(
        self, plan: Plan, data: Dataset, device: torch.device, ranks: Ranks, start: State | None
    ) -> None:
        super().__init__(plan, data, device, ranks, start)
        self.data, self.budget, seed = data, plan.settings.memory_mb * 2**20, plan.settings.seed
        self.solved, self.share, self.is_scout = 0, -1.0, True
        self.unsettled, self.has_local_optima = 0, False
        self.probe: list[Expansions] = []
        self.parts: list[Expansions] = []
        self.held: tuple[Tensor, Tensor] | None = None  # row numbers and cells
        self.batch_rows = sizing.batch_rows(plan.settings, self.task, data, self.like, ranks.size)
        self.cells = partition(data, plan.cell_rows, seed, self.like.cpu())
        self.schedule = schedule(data, self.cells, self.batch_rows, seed, 0, not plan.size)
        self.whole = self._scout() if plan.size else None
        self.trial_rows = SCOUT_ROWS
        self.epoch_steps = math.ceil(self.schedule.batches / ranks.size) + 1
        self.epoch_steps += bool(plan.size) * math.ceil(len(data) / batch_rows(plan, data, device))
        # Machines round differently, and a single cut would magnify that.
        self.load_state_dict(ranks.from_first(self.state_dict()))

    @property
    def outcome(self) -> Plan:
        if self.whole is not None and not self.parts:
            reason = " (local models did no better on held-out rows)" * (self.share == 0)
            return replace(self.whole.plan, reason=reason)
        return replace(self.plan, size=0 if self.whole is None else self.whole.plan.size)

    @property
    def progress(self) -> dict[str, float]:
        return {"solved": 1.0 if self.done else self.solved / self.schedule.batches}

    @property
    def caveat(self) -> str | None:
        if self.share and self._kept_share < 1:
            return (
                f"memory_mb has room for {self._kept_share:.0%} of the local models, so they were "
                "cut to that where possible, which can cost accuracy: raise it"
            )
        if not self.share:
            return None if self.whole is None else self.whole.caveat
        return LOCAL_OPTIMA if self.has_local_optima else self.plan.caveat

    def batches(self) -> Iterator[Any]:
        """The numbers of batches of cells, or the batches of the whole space's solver."""
        rows = None
        while True:
            if self._trains_whole:
                assert self.whole is not None
                yield next(rows := rows or self.whole.batches())
            else:
                end = self.schedule.probes if self.share < 0 else self.schedule.batches
                yield torch.arange(
                    self.solved, max(self.solved, min(self.solved + self.ranks.size, end))
                )

    def step(self, batch: Any) -> None:
        if self.done:
            return
        self.steps += 1
        if self._trains_whole:
            assert self.whole is not None
            self.whole.step(batch)
            if self.whole.steps == EARLY_STEPS and not self.whole.done:
                self._weigh()
        else:
            self._solve(batch.tolist())
        if self.share < 0 and self.solved == self.schedule.probes and not self._trains_whole:
            self._weigh()
        self._note_status()

    def machine(self) -> Machine:
        return Machine(self._blend(self.parts, self.share))

    def held_out(self) -> tuple[SVM, Batch] | None:
        if self.held is None:
            return None
        return self._blend(self.probe if self.parts else [], self.share), self._held_rows()

    def trial(self, data: ArrayDataset) -> SVM:
        """Only asked for before the first step."""
        return self._whole_svm() if self.whole is None else self.whole.trial(data)

    def memory(self) -> State:
        if self.whole is not None and not self.parts:
            return self.whole.memory()
        return {"seen": torch.from_numpy(self.cells.rows * len(self.data) / self.cells.rows.sum())}

    def state_dict(self) -> State:
        state = {name: getattr(self, name) for name in self.COUNTERS}
        router, rows, reach = self.cells
        return state | {
            "router": dict(router.state_dict()),
            "rows": torch.from_numpy(rows),
            "reach": reach,
            "schedule": [torch.from_numpy(values) for values in self.schedule],
            "held": self.held,
            "whole": None if self.whole is None else self.whole.state_dict(),
            "probe": [tuple(part) for part in _as_one(self.probe)],
            "parts": [tuple(part) for part in _as_one(self.parts)],
        }

    def load_state_dict(self, state: State) -> None:
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        router = Router(**state["router"]).to(self.like.device)
        self.cells = Partition(router, state["rows"].numpy(force=True), state["reach"])
        self.schedule = Schedule(*(values.numpy(force=True) for values in state["schedule"]))
        self.held = state["held"]
        self.probe, self.parts = (
            [Expansions(*part).to(self.like.device) for part in state[name]]
            for name in ("probe", "parts")
        )
        if not self.is_scout:
            self.whole = self._full_solver()
        if self.whole is not None:
            self.whole.load_state_dict(state["whole"])
        self._note_status()

    @property
    def _trains_whole(self) -> bool:
        return self.share < 0 and self.whole is not None and not (self.is_scout or self.whole.done)

    @cached_property
    def _dealt(self) -> DealtRows:
        limits = self.plan.cell_rows, self.budget
        return DealtRows(self.data, self.cells, self.schedule, self.ranks, *limits)

    @property
    def _kept_share(self) -> float:
        """Of each cell's size, so that the model is about within its limit."""
        if not self.probe:
            return 1.0
        return min(
            1.0, max(MODEL_SHARE * self.budget, LEAST_MODEL_BYTES) / self._foreseen(self.probe)
        )

    def _foreseen(self, parts: list[Expansions]) -> float:
        """The bytes of all cells, were they like these."""
        rows = sum(self.cells.rows[part.cells.numpy(force=True)].sum() for part in parts)
        return 1 + sum(map(size_in_bytes, parts)) * self.cells.rows.sum() / max(rows, 1)

    def _note_status(self) -> None:
        self.done = self.share == 0 or (self.share > 0 and self.solved == self.schedule.batches)
        # The smaller part's errors hardly show.
        leader = self.whole.converged if self.whole and self.share < 0.5 else not self.unsettled
        self.converged = self.done and leader

    def _solve(self, batches: list[int]) -> None:
        dealt, mine, is_probe = self._dealt, None, self.share < 0
        self.held = torch.from_numpy(dealt.held), torch.from_numpy(dealt.held_cells)
        for batch in batches:
            if batch % self.ranks.size == self.ranks.rank:
                mine = self._solved(dealt, batch, 1.0 if is_probe else self._kept_share)
        for part, unsettled, has_local_optima in filter(None, self.ranks.gathered(mine)):
            (self.probe if is_probe else self.parts).append(part.to(self.like.device))
            self.unsettled += unsettled * (not is_probe)
            self.has_local_optima |= has_local_optima
        self.solved += len(batches)

    def _solved(self, dealt: DealtRows, batch: int, share: float) -> Solved | None:
        if not len((rows := dealt.read(batch)).cells):
            return None
        solved = solve_cells(self.plan, rows, 2 * self.batch_rows, self.stratum_weights)
        part = solved.expansions
        if share < 1 or self._foreseen([part]) > SMALL_MODEL_BYTES:
            part = reduced(part, self.kernel, REDUCTION_ERROR * self.plan.settings.tol, share)
        return solved._replace(expansions=part.to("cpu") if self.ranks.size > 1 else part)

    def _weigh(self) -> None:
        """Settle the cells' share, unless the whole space's model deserves more training."""
        x, y, weight = self._held_rows()
        if self.whole is None or not (self.probe and len(y)):
            self.share = 1.0
            return
        whole, local = (self._blend(parts, 1.0) for parts in ([], self.probe))
        targets = torch.from_numpy(y).to(self.like.device)
        weights = self.stratum_weights[strata_of(targets)] * tensor_like(weight, self.like)
        misfits = self.ranks.from_first(
            weighing.misfits(self.task, whole, local, x, targets, weights)
        )
        if self.is_scout and not weighing.is_far_behind(misfits):
            self.is_scout, self.whole = False, self._full_solver()
        else:
            # At a fixed nu, C falls as the rows grow, which can leave a cell little but its bias.
            must_gain = self.schedule.chance.mean() < 1 / 2 or self.plan.settings.nu is not None
            share = weighing.best_share(misfits, must_gain)
            if not self._trains_whole or share >= DECISIVE_SHARE:
                self.share = share

    def _held_rows(self) -> Batch:
        assert self.held is not None
        return self.schedule.held_rows(
            self.data, *(values.numpy(force=True) for values in self.held)
        )

    def _scout(self) -> Solver:
        rng = np.random.default_rng(self.plan.settings.seed)
        size = min(SCOUT_ROWS, int(self.budget * len(self.data) / (4 * self.data.nbytes + 1)))
        rows = stratified_sample(self.data, max(size, SCOUT_LANDMARKS), rng)
        rows = rows[~is_held_out(self.data, rows)] if len(rows) > SCOUT_LANDMARKS else rows
        data = standing_for(self.data, self.data.take(rows))
        scout = self._whole_solver(data, SCOUT_LANDMARKS, "sgd", Ranks())
        scout._run(SCOUT_STEPS)
        return scout

    def _full_solver(self) -> Solver:
        assert self.held is not None
        data = Without(self.data, self.held[0].numpy(force=True))
        return self._whole_solver(data, self.plan.size, self.plan.method, self.ranks)

    def _whole_solver(self, data: Dataset, size: int, method: str, ranks: Ranks) -> Solver:
        settings = replace(self.plan.settings, max_iter=-1, batch_size=None)
        size = min(size, self.plan.size, len(data))
        plan = replace(self.plan, settings=settings, features="nystrom", size=size, method=method)
        return FIXED_SOLVERS[method](plan, data, self.like.device, ranks, None)

    def _whole_svm(self) -> SVM:
        if self.whole is not None:
            return self.whole.machine().svm
        return blank_svm(self.plan, self.data.num_features, self.like)

    def _blend(self, parts: list[Expansions], share: float) -> SVM:
        whole = self._whole_svm()
        return LocalSVM(whole, self.cells.router, _as_one(parts)[0], share) if parts else whole


def blank_svm(plan: Plan, width: int, like: Tensor) -> SVM:
    """It scores 0 everywhere, for cells that stand alone."""
    zeros, basis = (
        like.new_zeros(1, plan.task.outputs),
        KernelBasis(plan.kernel, like.new_zeros(1, width)),
    )
    return plan.task.machine(width, basis, zeros, zeros[0].clone())


def _as_one(parts: list[Expansions]) -> list[Expansions]:
    """Joins them in place, so that the model and the solver share their vectors."""
    parts[:] = [Expansions.joined(parts)] if parts else []
    return parts
