"""Minibatch SGD for a fixed-size model: linear, Nystrom or Fourier. Memory is flat in the rows."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.data import ArrayDataset, Batch, Dataset, shuffled_batches
from torchsvm.devices import tile_values
from torchsvm.linalg import Rows, chunks, product, times
from torchsvm.nn.svm import SVM
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd import setup
from torchsvm.solvers.sgd.features import Features
from torchsvm.solvers.sgd.transfer import resident_if_it_fits, to_device
from torchsvm.solvers.solver import Machine, Ranks, Solver, State
from torchsvm.strata import strata_of

STEP = 0.7  # of DoWG's own step, which overshoots on a loss with a kink
FIRST_DISTANCE = 0.3  # in margins; the optimum is rarely nearer than that
AVERAGING = 4  # step t counts as t to this power in the average, so the start is soon forgotten
LOSS_MEMORY = 20  # steps that the running loss looks back over
FIRST_CHECK = 32  # steps; the step size is still growing before
MAX_STEPS, MAX_EPOCHS = 20_000, 30  # by then SGD gains little more, so it gives up and warns
ROWS_PER_WEIGHT, FEW_ROWS_EPOCHS = 2, 5  # with fewer rows, each must be seen several times
CHECKED_STEPS = 4  # whose batches a check looks at; one may hold too few violators
CPU_TILE, GPU_TILE = 1 << 21, 1 << 28  # values: what the cache holds, or 1 GB
TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE = 20_000, 32  # with as many, a model hardly overfits
RARE_SHARE = 0.005  # of the heaviest stratum; the others then stop SGD before it has learned this
TRIAL_EPOCHS = 3  # over a sample, in place of one over far more rows


class SGDSolver(Solver):
    """SGD in whitened coordinates, with averaged iterates. The processes share each batch.

    The step size is the distance travelled over the root of the summed squared gradients (DoWG,
    Khaled et al. 2023), for each output on its own. Training ends when the average stops moving
    the scores of rows that violate the margin.
    """

    SAVED = ("point", "average", "checked", "distance", "gradients", "loss", "moved")
    COUNTERS = ("steps", "next_check", "movement", "done", "converged", "total_weight")

    point: Tensor  # the iterate, in whitened coordinates
    average: Tensor
    distance: Tensor
    gradients: Tensor
    loss: Tensor
    total_weight: float
    batch_weight: float
    next_check: int

    def __init__(
        self, plan: Plan, data: Dataset, device: torch.device, ranks: Ranks, start: State | None
    ) -> None:
        super().__init__(plan, data, device, ranks, start)
        self.features = Features(plan, self.kernel, data.num_features, self.like)
        self.size = self.features.size
        self.least_epochs = FEW_ROWS_EPOCHS if len(data) < self.size * ROWS_PER_WEIGHT else 1
        self.trial_rows = max(TRIAL_ROWS, TRIAL_ROWS_PER_FEATURE * self.size)
        self._start(data)
        if start is not None:
            new_weight, self.batch_weight = (
                self.total_weight,
                max(self.batch_weight, start["batch"]),
            )
            self.load_state_dict(start if "average" in start else self._taken_over(start))
            self.total_weight, self.first_step = self.total_weight + new_weight, self.steps
            return
        self.features.fit(setup.draw_sample(plan, data), self._strength())
        if ranks.size > 1:  # machines round differently, and eigenvectors magnify that
            self.load_state_dict(ranks.from_first(self.state_dict()))

    @property
    def should_stop(self) -> bool:
        if self.plan.feed == "one pass":
            return self.steps - self.first_step >= self.epoch_steps
        return super().should_stop

    @property
    def progress(self) -> dict[str, float]:
        return {"loss": float(self.loss.sum()), "movement": self.movement}

    @property
    def caveat(self) -> str | None:
        if not self.has_rare_stratum or self.plan.feed == "one pass":
            return None
        return (
            "minibatch SGD has settled, but on a class this rare it may be far from the optimum: "
            "set class_weight; or use ovo or ova, no batch_size or loader, and more memory_mb"
        )

    def batches(self) -> Iterator[Batch]:
        seed, step = self.plan.settings.seed + self.first_step, self.steps - self.first_step
        share = self.ranks.rank, self.ranks.size
        return shuffled_batches(self.rows, self.batch_rows, seed, step, *share)

    def step(self, batch: Batch) -> None:
        """One step on this process's share of a batch."""
        if self.done and self.plan.feed != "one pass":
            return
        x, y, weight = (to_device(part, self.like.device) for part in batch)
        factors = self.stratum_weights[strata_of(y)]
        weight = factors if weight is None else factors * weight
        x, weight = self.features.tamed(x, weight.to(self.like))
        gradient, loss, mass = self._gradient(x, y, weight)
        # A short batch counts for what it holds, and no more.
        gradient, fullness = gradient / self.batch_weight, mass / self.batch_weight
        shrink = nn.functional.pad(self.features.whitening.penalty, (0, 1)) * (
            fullness * self._strength()
        )
        self.steps += 1
        self.gradients += self._norm(gradient - shrink * self.point).mul_(self.distance).square_()
        size = STEP * self.distance.square() * self.gradients.rsqrt()
        self.point.addcmul_(gradient, size).div_(shrink.mul(size).add_(1))
        self.average.lerp_(self.point, (AVERAGING + 1) / (self.steps + AVERAGING))
        self.distance = torch.maximum(self.distance, self._norm(self.average))
        self.loss.lerp_(loss / mass.clamp_min(1e-30), 1 / min(self.steps, LOSS_MEMORY))
        if self.steps > self.next_check - CHECKED_STEPS:
            self._measure_movement(x, y, weight)
        if self.steps >= self.next_check:
            self._check()

    def machine(self) -> Machine:
        return Machine(self.features.machine(*self.features.weights(self.average)))

    def trial(self, data: ArrayDataset) -> SVM:
        """It shares the features and whitening, and takes at most as many steps for each row."""
        other = copy.copy(self)
        other.ranks, other.plan = Ranks(), replace(self.plan, feed="solver")
        other._start(data)
        epochs = max(self.steps / self.epoch_steps, TRIAL_EPOCHS)
        other._run(min(self.steps, epochs * other.epoch_steps))
        return other.machine().svm

    def memory(self) -> State:
        return self.state_dict() | {"batch": self.batch_weight, "spread": _spread(self.average)}

    def state_dict(self) -> State:
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        return state | self.features.state_dict()

    def load_state_dict(self, state: State) -> None:
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.like, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self.features.load_state_dict(state)

    def _start(self, data: Dataset) -> None:
        """Set out from zero on these rows."""
        self.rows = resident_if_it_fits(data, self.like.device)
        self.batch_rows = setup.batch_rows(self.plan, data, self.like.device)
        self.epoch_steps = -(-len(data) // self.batch_rows)
        shards = self.ranks.size if self.plan.feed == "loader" else 1  # each has read its own
        self.total_weight = float((data.total_weights * self.plan.weights).sum()) * shards
        self.batch_weight = self.total_weight / self.epoch_steps
        weights = data.total_weights * self.plan.weights
        self.has_rare_stratum = weights[weights > 0].min() / weights.max() < RARE_SHARE
        self.point = self.like.new_zeros(self.task.outputs, self.size + 1)  # the bias comes last
        self.average, self.checked = self.point.clone(), self.point.clone()
        self.distance = self._norm(self.point) + FIRST_DISTANCE
        self.gradients = torch.full_like(self.distance, 1e-30)
        self.loss = torch.zeros_like(self.distance[:, 0])
        self.moved = self.like.new_zeros(2)  # the violators' summed movement, and their weight
        self.steps = self.first_step = 0
        self.next_check, self.movement = FIRST_CHECK, 1.0
        self.done = self.converged = False

    def _taken_over(self, start: State) -> State:
        """The state after an epoch that ended at the `point` of another solver."""
        point, steps = start["point"].to(self.like), start["steps"]
        distance = self._norm(point).clamp_min(FIRST_DISTANCE)
        # Whitened features are of unit size, which gives the noise in a batch's gradient.
        gradients = distance.square() * (steps * steps * self.size / start["rows"])
        own = {"average": point, "checked": point, "distance": distance, "gradients": gradients}
        fresh = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        return fresh | start | own | {"next_check": steps + FIRST_CHECK}

    def _gradient(self, x: Any, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The negated gradient, the loss and the weight of the batch, summed over all processes."""
        weights, bias = self.features.weights(self.point)
        # The last two places of each line take the bias's gradient and the loss.
        sums = weights.new_zeros(len(weights) + 1, self.size + 2)
        gradient = sums[:-1, :-2]
        for tile, targets, row_weight in self._tiles(x, y, weight):
            loss, slope = self.task.loss_and_slope(_scores(tile, weights, bias), targets)
            slope *= row_weight
            if isinstance(tile, Tensor):
                gradient += product(slope, tile.T)
            else:
                gradient += times(tile.T.tocsr(), slope.T).T
            sums[:-1, -2] += slope.sum(1)
            sums[: len(loss), -1] += loss @ row_weight
        sums[-1, 0] = weight.sum()
        sums = self.ranks.summed(sums)
        pull = sums[:-1, -2:-1]
        if penalty := self.plan.settings.bias_penalty:
            pull = pull - bias * (penalty * self._strength() * sums[-1, 0])
        gradient = self.features.whitening.to_coordinates(
            sums[:-1, :-2] - pull * self.features.whitening.mean
        )
        gradient = torch.cat([gradient, pull * self.plan.settings.fit_intercept], 1)
        return gradient, sums[: len(self.loss), -1], sums[-1, 0]

    def _check(self) -> None:
        """The only place where the host waits for the device."""
        moved, count = self.moved
        self.movement = float(moved / count.clamp_min(1e-30) / self.task.score_unit(self.loss))
        self.moved.zero_()
        self.checked.copy_(self.average)
        self.next_check = self.steps + self.steps // 2
        if self.steps < self.epoch_steps:
            # So that the check at the end of the first epoch looks back as far as any other.
            self.next_check = min(self.next_check, self.epoch_steps)
            if self.next_check < self.epoch_steps < 1.5 * self.next_check:
                self.next_check = self.epoch_steps
            return
        is_early = self.steps < self.least_epochs * self.epoch_steps
        self.converged = self.movement <= self.plan.settings.tol and not is_early
        self.done = self.converged or self.steps >= max(MAX_STEPS, MAX_EPOCHS * self.epoch_steps)

    def _measure_movement(self, x: Any, y: Tensor, weight: Tensor) -> None:
        """How far the average has moved this batch's violators' scores since the last check."""
        sums = weight.new_zeros(2)
        points = [self.features.weights(point) for point in (self.average, self.checked)]
        for tile, targets, row_weight in self._tiles(x, y, weight):
            now, then = (_scores(tile, *point) for point in points)
            pulls = [self.task.loss_and_slope(scores, targets)[1].abs() for scores in (now, then)]
            counts = torch.sign(pulls[0] + pulls[1]) * row_weight
            sums += torch.stack([((now - then).abs() * counts).sum(), counts.sum()])
        self.moved += self.ranks.summed(sums)

    @cached_property
    def _tile_values(self) -> int:
        return tile_values(self.like, CPU_TILE, GPU_TILE)

    def _tiles(self, x: Any, y: Tensor, weight: Tensor) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """A batch's features, targets and weights, in pieces that stay in the cache."""
        rows = self.features.embed(x)
        size = max(setup.LEAST_BATCH, self._tile_values // self.size)
        size = size if isinstance(rows, Tensor) or self.features.basis else len(y) + 1
        if len(y):
            tiles = map(self.features.tile, chunks(rows, size))
            yield from zip(tiles, y.split(size), weight.split(size), strict=True)

    def _norm(self, values: Tensor) -> Tensor:
        """One for each output, or one for all if the loss ties them together."""
        if self.task.is_joint:
            return torch.linalg.vector_norm(values, keepdim=True) / len(values) ** 0.5
        return torch.linalg.vector_norm(values, dim=1, keepdim=True)

    def _strength(self) -> float:
        return 1 / (self.plan.settings.C * self.total_weight)


def memory_at(point: Tensor, features: Features, data: Dataset) -> State:
    """The `memory` from which SGD goes on, where another solver has reached this whitened point."""
    steps = -(-len(data) // setup.batch_rows(features.plan, data, point.device))
    weight = float((data.total_weights * features.plan.weights).sum())
    sizes = {"steps": steps, "rows": len(data), "total_weight": weight, "batch": weight / steps}
    return features.state_dict() | sizes | {"point": point, "spread": _spread(point)}


def _spread(point: Tensor) -> float:
    """In whitened coordinates, a model's length is how widely its scores spread."""
    return float(point[:, :-1].norm())


def _scores(tile: Rows, weights: Tensor, bias: Tensor) -> Tensor:
    """``(outputs, rows)``"""
    return (product(weights, tile) if isinstance(tile, Tensor) else times(tile, weights.T).T) + bias
