"""The exact SVM: a kernel expansion over the support vectors, solved in the dual."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.functional.strategies import class_pairs
from torchsvm.linalg import rows_like
from torchsvm.nn.kernels import LinearKernel
from torchsvm.nn.svm import SVM, KernelBasis, as_centres
from torchsvm.solvers.exact.descent import Controls, DualDescent
from torchsvm.solvers.exact.problems import Duals, positions, take
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.tasks.objective import Objective

STACK_VALUES = {"cpu": 1 << 23, "gpu": 1 << 28}  # row values in one stack of class pairs
MAX_STACKED_ROWS = 4096  # on a CPU, a larger pair fills the cores by itself
LEAVE_ONE_OUT_WORK = 1 << 31  # multiply-adds, about 20 ms; enough for 900 rows on the margin
CHECKED_ROWS = 64
SPARE_WORK = 2e8  # kernel values; too short a time to notice


class ExpansionSolver:
    """Splits the objective into stacks of dual problems, and solves one stack after another.

    Args:
        x: All training rows. They are moved to the device and dtype of `like`.
        y: Their class indices.
        weight: Their weights, class weights included.
        start: A converged solver of the same rows and kernel and a smaller C. Its coefficients
            are still feasible and its scores still hold, so going on costs no kernel values.
    """

    descent: DualDescent
    is_rounded: bool  # whether the open stack computes with rounded rows

    SAVED = ("coef", "bias", "unseen")
    COUNTERS = ("steps", "finished", "unsettled", "has_local_optima")
    epoch_steps = 1 << 30  # minibatches are not drawn in epochs, so the run is a single one

    def __init__(
        self,
        objective: Objective,
        kernel: nn.Module,
        x: Any,
        y: Tensor,
        weight: Tensor,
        like: Tensor,
        *,
        tolerance: float,
        batch_size: int | None,
        memory: float,
        seed: int,
        start: "ExpansionSolver | None" = None,
    ) -> None:
        self.objective, self.kernel, self.x, self.y = objective, kernel, x, y
        self.cost = objective.C * weight
        self.rows = TrainingRows(objective, kernel, x, like, memory, tolerance)
        shuffled = torch.from_numpy(np.random.default_rng(seed).permutation(len(y))).to(y.device)
        self.order = shuffled[weight[shuffled] > 0]
        self.is_paired = objective.strategy == "ovo"
        self.coef = like.new_zeros(len(y), objective.num_classes - self.is_paired)
        self.scores, self.bias = torch.zeros_like(self.coef), like.new_zeros(objective.columns)
        if start is not None and start.coef.dtype == like.dtype:
            for name in ("coef", "scores", "bias"):
                getattr(self, name).copy_(getattr(start, name))
        self.stacks = self._stack_pairs() if self.is_paired else [self.order.new_zeros(1)]
        spare_work = SPARE_WORK / len(self.stacks)
        self.controls = Controls(objective.bias, tolerance, batch_size, seed, spare_work)
        self.steps = self.finished = self.unsettled = 0
        self.has_local_optima = False
        self.unseen = torch.full_like(self.coef, torch.nan)  # see `unseen_scores`
        self._open_stack()

    @property
    def done(self) -> bool:
        return self.finished == len(self.stacks)

    @property
    def converged(self) -> bool:
        return self.done and not self.unsettled

    @property
    def progress(self) -> dict[str, float]:
        violation = 0.0 if self.done or self.descent.done else float(self.descent.error.max())
        return {"solved": self.finished / len(self.stacks), "violation": violation}

    def choose_batch(self) -> Tensor:
        """The next minibatch. It depends on the present scores, so it cannot be drawn ahead."""
        return self.order[:0] if self.done or self.descent.done else self.descent.choose_batch()

    def step(self, batch: Tensor) -> None:
        descent = self.descent
        if not descent.done:
            descent.step(batch)
        self.steps += 1
        if descent.done and self.is_rounded and self._rounding_shows():
            self.is_rounded = False
            descent.go_on_with(*self.rows.exact)
        if descent.done or descent.is_exhausted:
            self.unsettled += len(descent.unfinished)
            self.has_local_optima |= descent.has_local_optima
            self._collect()
            self._collect_unseen()
            self.finished += 1
            self._open_stack()

    def expansion(self) -> SVM:
        """The model as a sum over its support vectors."""
        if not self.done:
            self._collect()
        support, classes = self.support(), self.objective.num_classes
        sizes = None
        if self.is_paired and classes > 2:
            sizes = self.y[support].bincount(minlength=classes).tolist()
        coef = self.coef[support].to(self._summing_dtype(support))
        vectors = rows_like(self.x[support.cpu().numpy()], coef)
        kernel = self.kernel if coef.dtype == self.coef.dtype else deepcopy(self.kernel).double()
        basis = KernelBasis(kernel, as_centres(vectors, coef))
        shape = (self.x.shape[1], classes, self.objective.strategy)
        return SVM(*shape, basis, coef, self.bias.to(coef, copy=True), sizes)

    def model(self) -> SVM:
        """The expansion; for the linear kernel, summed into a weight vector for each column."""
        model = self.expansion()
        if type(self.kernel) is LinearKernel:
            return model.collapsed(self.rows.exact[0].origin.to(model.coef))
        return model

    def unseen_scores(self) -> Tensor:
        """Each row's class scores or leads in its own pairs, as if it had not been trained on."""
        if not self.done:
            self._collect_unseen()
        return self.unseen

    def support(self) -> Tensor:
        """Indices of the support vectors, sorted by class."""
        rows = self.coef.any(1).nonzero()[:, 0]
        return rows[self.y[rows].argsort(stable=True)]

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        descent = None if self.done else self.descent.state_dict()
        return state | {"descent": descent, "is_rounded": self.is_rounded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {"unseen": self.unseen} | state  # version 1 has none
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.coef, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self._open_stack(state["descent"], state.get("is_rounded", False))

    def _summing_dtype(self, support: Tensor) -> torch.dtype:
        """A model sums class after class, so its sums grow far larger than training's before they
        cancel. With a large C, float32 would leave little of the result.
        """
        if not len(support):
            return self.coef.dtype
        tiles, embedded = self.rows.fastest
        some = embedded[support[:: 1 + len(support) // CHECKED_ROWS]][None]
        typical = tiles.tile(tiles.as_centres(some), some).abs().mean()
        sums = self.coef.new_zeros(self.objective.num_classes, self.coef.shape[1])
        largest = sums.index_add_(0, self.y[support], self.coef[support].abs()).max()
        rounding = torch.finfo(self.coef.dtype).eps * typical * largest
        return torch.float64 if rounding > self.controls.tolerance / 4 else self.coef.dtype

    def _rounding_shows(self) -> bool:
        """Whether the scores of some rows differ much from those that the unrounded rows give."""
        duals, rows, is_current = self.descent.duals, self.descent.rows, self.descent.in_pass
        support, some = positions(duals.coef.any(1)), positions(is_current)[:, :CHECKED_ROWS]
        numbers = (rows.gather(1, part) for part in (support, some))
        exact = self.rows.exact_scores(take(duals.coef, support), *numbers)
        error = (exact - take(duals.scores, some)) * take(is_current[:, None], some)
        return bool(error.square().mean((1, 2)).max().sqrt() > self.controls.tolerance / 2)

    def _stack_pairs(self) -> list[Tensor]:
        """Pairs of like size are solved side by side, so that they share a step's overhead."""
        classes = self.objective.num_classes
        self.pairs = class_pairs(classes, self.y.device)
        labels = self.y[self.order]
        self.counts = labels.bincount(minlength=classes)
        self.by_class = labels.argsort(stable=True)  # positions in `order`
        ranked, columns = self.counts[self.pairs].sum(0).sort(descending=True, stable=True)
        sizes, negated = ranked.tolist(), (-ranked).cpu().numpy()
        budget = STACK_VALUES["cpu" if self.y.is_cpu else "gpu"] // max(self.rows.width, 32)
        stacks, first = [], 0
        while first < len(sizes):
            alike = int(negated.searchsorted(-0.6 * sizes[first], side="right"))
            stop = min(alike, first + max(1, budget // max(1, sizes[first])))
            if self.y.is_cpu and sizes[first] > MAX_STACKED_ROWS:
                stop = first + 1
            stacks.append(columns[first:stop])
            first = stop
        return stacks

    def _pair_rows(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each pair's rows in random order, their signs (0 for padding) and slots in `coef`."""
        first, second = self.pairs[:, columns, None]
        counts, starts = self.counts, self.counts.cumsum(0) - self.counts
        size = counts[first] + counts[second]
        slot = torch.arange(max(1, int(size.max())), device=columns.device)
        sorted_at = slot + starts[first].where(slot < counts[first], starts[second] - counts[first])
        last = len(self.order) - 1
        position = self.by_class[sorted_at.clamp_max(last)].where(slot < size, last + 1)
        position = position.sort(dim=1).values
        rows = self.order[position.clamp_max(last)]
        is_first = self.y[rows] == first
        signs = torch.where(is_first, 1, -1) * (position <= last)
        return rows, signs.to(self.coef), torch.where(is_first, second - 1, first)

    def _open_stack(self, state: dict[str, Any] | None = None, was_rounded: bool = False) -> None:
        self.is_rounded = self.rows.is_rounded if state is None else was_rounded
        if self.done:
            return
        if self.is_paired:
            rows, signs, slots = self._pair_rows(self.stacks[self.finished])
            signs, slots = signs[:, None], slots[:, None]
        else:
            rows = self.order[None]
            signs = self.objective.signs(self.coef)[None, :, self.y[self.order]]
            slots = torch.arange(self.objective.columns, device=rows.device)[None, :, None]
        self.places = rows[:, None] * self.coef.shape[1] + slots
        self.is_real = signs != 0
        duals = Duals.at_zero(self.objective, signs, self.cost[rows][:, None] * self.is_real[:, :1])
        duals.coef = self.coef.take(self.places) * self.is_real
        duals.scores = self.scores.take(self.places)
        gave_up_rounding = self.rows.is_rounded and not self.is_rounded
        self.descent = DualDescent(
            duals,
            self.bias[self._columns()].view(len(rows), -1, 1).clone(),
            *(self.rows.exact if gave_up_rounding else self.rows.fastest),
            rows,
            self.controls,
            state,
        )

    def _collect(self) -> None:
        duals, bias = self.descent.result()
        places = self.places[self.is_real]
        self.coef.view(-1)[places] = duals.coef[self.is_real]
        self.scores.view(-1)[places] = duals.scores[self.is_real]
        self.bias[self._columns()] = bias.flatten()

    def _collect_unseen(self) -> None:
        share = self.descent.bias.numel() / len(self.bias)
        scores = self.descent.unseen_scores(LEAVE_ONE_OUT_WORK * share)
        leads = scores * self.descent.duals.target if self.is_paired else scores
        self.unseen.view(-1)[self.places[self.is_real]] = leads[self.is_real]

    def _columns(self) -> Tensor | slice:
        return self.stacks[self.finished] if self.is_paired else slice(None)
