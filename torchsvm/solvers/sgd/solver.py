"""Minibatch SGD for a fixed-size model: linear, Nystrom or Fourier. Memory is flat in the rows."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.linalg import Rows, chunks, product, rows_like, times
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.solvers.sgd.whitening import (
    MAX_FULL_WIDTH,
    Whitening,
    diagonal_whitening,
    full_whitening,
    inverse_factor,
)
from torchsvm.tasks.objective import Objective
from torchsvm.tiles.scorer import basis_tiles

STEP, FIRST_DISTANCE = 0.7, 0.3
AVERAGING = 4  # step t counts as t to this power in the average
FIRST_CHECK, MAX_STEPS, MAX_EPOCHS = 32, 20_000, 30
SMALL_LOSS = 0.2  # below it, so few rows are near the margin that movement counts for less
CHECKED_STEPS = 4  # whose batches a check looks at
CPU_TILE, GPU_TILE = 1 << 21, 1 << 28


class PrimalSolver:
    """SGD in whitened coordinates, with averaged iterates.

    The step size is the distance travelled over the root of the summed squared gradients (DoWG,
    Khaled et al. 2023), for each column on its own. Training ends when the average stops moving
    the scores of rows that violate the margin.

    Args:
        basis: The features, or None for the inputs themselves.
        sample: Rows that the whitening is estimated from.
        total_weight: The summed weight of all training rows.
        epoch_steps: Steps in which every row is seen once.
        least_epochs: Before these, no lull in the movement counts as convergence.
        share: Sums a tensor over all processes.
    """

    SAVED = ("point", "average", "checked", "distance", "gradients", "loss", "moved")
    COUNTERS = ("steps", "next_check", "movement", "done", "converged", "total_weight")

    def __init__(
        self,
        objective: Objective,
        basis: nn.Module | None,
        sample: Any,
        like: Tensor,
        *,
        total_weight: float,
        epoch_steps: int,
        least_epochs: int,
        tolerance: float,
        share: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.objective, self.basis, self.in_features = objective, basis, sample.shape[1]
        self.least_epochs, self.tolerance, self.share = least_epochs, tolerance, share
        self.signs, self.total_weight = objective.signs(like), total_weight
        self.size = self.in_features
        self._prepare_basis()
        self.whitening = self._whiten(rows_like(sample, like))
        self._start(total_weight, epoch_steps)

    def afresh(self, total_weight: float, epoch_steps: int) -> "PrimalSolver":
        """An untrained solver for other rows, in this process alone, that shares the set-up."""
        other = copy.copy(self)
        other.share = None
        other._start(total_weight, epoch_steps)
        return other

    def _start(self, total_weight: float, epoch_steps: int) -> None:
        self.total_weight, self.epoch_steps = total_weight, epoch_steps
        self.batch_weight = total_weight / epoch_steps
        self.point = self.signs.new_zeros(len(self.signs), self.size + 1)  # the bias comes last
        self.average, self.checked = self.point.clone(), self.point.clone()
        self.distance = self._norm(self.point) + FIRST_DISTANCE
        self.gradients = torch.full_like(self.distance, 1e-30)
        self.loss = torch.zeros_like(self.distance[:, 0])
        self.moved = self.signs.new_zeros(2)  # the violators' summed movement, and their weight
        self.steps, self.next_check, self.movement = 0, FIRST_CHECK, 1.0
        self.done = self.converged = False

    @property
    def progress(self) -> dict[str, float]:
        return {"loss": float(self.loss.sum()), "movement": self.movement}

    @property
    def score_size(self) -> float:
        """How widely the model's scores spread, which in whitened coordinates is its length."""
        return float(self.average[:, :-1].norm())

    def step(self, x: Any, y: Tensor, weight: Tensor) -> None:
        """One step on this process's share of a batch."""
        gradient, loss, mass = self._gradient(x, y, weight)
        # A short batch counts for what it holds, and no more.
        gradient, fullness = gradient / self.batch_weight, mass / self.batch_weight
        shrink = nn.functional.pad(self.whitening.penalty, (0, 1)) * (fullness * self._strength())
        self.steps += 1
        self.gradients += self._norm(gradient - shrink * self.point).mul_(self.distance).square_()
        size = STEP * self.distance.square() * self.gradients.rsqrt()
        self.point.addcmul_(gradient, size).div_(shrink.mul(size).add_(1))
        self.average.lerp_(self.point, (AVERAGING + 1) / (self.steps + AVERAGING))
        self.distance = torch.maximum(self.distance, self._norm(self.average))
        self.loss.lerp_(loss / mass.clamp_min(1e-30), max(0.05, 1 / self.steps))
        if self.steps > self.next_check - CHECKED_STEPS:
            self._measure_movement(x, y, weight)
        if self.steps >= self.next_check:
            self._check()

    def add_rows(self, weight: float, steps: int) -> None:
        """Go on with more rows, which weigh this much and take this many steps."""
        for name in self.SAVED:  # unpickled in inference mode, they could not be changed in place
            setattr(self, name, getattr(self, name).clone())
        self.total_weight += weight
        self.batch_weight, self.epoch_steps = max(self.batch_weight, weight / steps), steps

    def model(self) -> SVM:
        weight, bias = self._weights(self.average)
        shape = (self.in_features, self.objective.num_classes, self.objective.strategy)
        return SVM(*shape, self.basis, weight.T, bias.flatten())

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in (*self.SAVED, *self.COUNTERS)}
        basis = {} if self.basis is None else dict(self.basis.state_dict())
        return state | {"whitening": dict(vars(self.whitening)), "basis": basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.SAVED:
            setattr(self, name, state[name].to(self.signs, copy=True))
        for name in self.COUNTERS:
            setattr(self, name, state[name])
        self.whitening = Whitening(**{k: v.to(self.signs) for k, v in state["whitening"].items()})
        if self.basis is not None:
            self.basis.load_state_dict(state["basis"])
            self._prepare_basis()

    def _gradient(self, x: Any, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The negated gradient, the loss and the weight of the batch, summed over all processes."""
        weights, bias = self._weights(self.point)
        # The last two columns take the bias's gradient and the loss.
        sums = weights.new_zeros(len(weights) + 1, self.size + 2)
        gradient = sums[:-1, :-2]
        for tile, signs, row_weight in self._tiles(x, y, weight):
            loss, slope = self.objective.loss_and_slope(_scores(tile, weights, bias), signs)
            slope *= row_weight
            gradient += (
                product(slope, tile.T)
                if isinstance(tile, Tensor)
                else times(tile.T.tocsr(), slope.T).T
            )
            sums[:-1, -2] += slope.sum(1)
            sums[: len(loss), -1] += loss @ row_weight
        sums[-1, 0] = weight.sum()
        if self.share is not None:
            sums = self.share(sums)
        pull = sums[:-1, -2:-1]
        gradient = self.whitening.to_coordinates(sums[:-1, :-2] - pull * self.whitening.mean)
        return (
            torch.cat([gradient, pull * self.objective.bias], 1),
            sums[: len(self.loss), -1],
            sums[-1, 0],
        )

    def _check(self) -> None:
        """The only place where the host waits for the device."""
        moved, count = self.moved
        few_violators = (self.loss.sum() / SMALL_LOSS).clamp_max(1).sqrt()
        self.movement = float(moved / count.clamp_min(1e-30) * few_violators)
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
        self.converged = self.movement <= self.tolerance and not is_early
        self.done = self.converged or self.steps >= max(MAX_STEPS, MAX_EPOCHS * self.epoch_steps)

    def _measure_movement(self, x: Any, y: Tensor, weight: Tensor) -> None:
        """How far the average has moved this batch's violators' scores since the last check."""
        sums = weight.new_zeros(2)
        points = [self._weights(point) for point in (self.average, self.checked)]
        for tile, signs, row_weight in self._tiles(x, y, weight):
            now, then = (_scores(tile, *point) for point in points)
            counts = sum(self.objective.loss_and_slope(s, signs)[1].abs() for s in (now, then))
            counts = torch.sign(counts) * row_weight  # type: ignore[arg-type]
            sums += torch.stack([((now - then).abs() * counts).sum(), counts.sum()])
        self.moved += sums if self.share is None else self.share(sums)

    def _tiles(self, x: Any, y: Tensor, weight: Tensor) -> Iterator[tuple[Rows, Tensor, Tensor]]:
        """A batch's features, signs and weights, in pieces that stay in the cache."""
        rows = self._embed(x)
        size = self.chunk_rows if isinstance(rows, Tensor) or self.basis else len(y) + 1
        if len(y):
            tiles = map(self._tile, chunks(rows, size))
            yield from zip(tiles, self.signs[:, y].split(size, 1), weight.split(size), strict=True)

    def _weights(self, point: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.whitening.to_weight(point[:, :-1].contiguous())
        return weight, point[:, -1:] - weight @ self.whitening.mean[:, None]

    def _norm(self, values: Tensor) -> Tensor:
        """One for each column, or one for all if the loss ties them together."""
        if self.objective.is_joint:
            return torch.linalg.vector_norm(values, keepdim=True) / len(values) ** 0.5
        return torch.linalg.vector_norm(values, dim=1, keepdim=True)

    def _strength(self) -> float:
        return 1 / (self.objective.C * self.total_weight)

    def _prepare_basis(self) -> None:
        if self.basis is not None:
            self.tiles, self.centres = basis_tiles(self.basis, self.signs)
            self.size = self.centres.shape[0]
        self.chunk_rows = max(256, (CPU_TILE if self.signs.is_cpu else GPU_TILE) // self.size)

    def _embed(self, x: Any) -> Rows:
        return rows_like(x, self.signs) if self.basis is None else self.tiles.embed(x)

    def _tile(self, rows: Rows) -> Any:
        """``(rows, size)`` features."""
        return rows if self.basis is None else self.tiles.tile(rows, self.centres)

    def _whiten(self, sample: Rows) -> Whitening:
        if self.basis is None and (not isinstance(sample, Tensor) or self.size > MAX_FULL_WIDTH):
            return diagonal_whitening(sample, self.signs, self._strength(), self.objective.bias)
        root = None
        if isinstance(self.basis, KernelBasis):
            gram = self.tiles.tile(self.centres, self.tiles.embed(self.basis.rows()))
            root = inverse_factor(gram, self.tiles.is_definite)
        tiles = (self._tile(chunk) for chunk in chunks(self._embed(sample), 2048))
        return full_whitening(tiles, root, self._strength(), centre=self.objective.bias)


def _scores(tile: Rows, weights: Tensor, bias: Tensor) -> Tensor:
    """``(columns, rows)``"""
    return (product(weights, tile) if isinstance(tile, Tensor) else times(tile, weights.T).T) + bias
