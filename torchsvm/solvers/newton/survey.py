"""A pass over all rows: it sums their loss and pull, and draws those to keep next.

Rows are drawn by priority sampling (Duffield, Lund and Thorup 2007), in flat memory. Those that a
small change of the model would take across the margin are kept for certain. Of the others, each
one drawn stands for several, so that the kept rows curve the objective about as all rows do.
"""

import numpy as np
import torch
from torch import Tensor

from torchsvm.solvers.newton.blocks import Block, Source
from torchsvm.solvers.newton.curvature import Geometry
from torchsvm.solvers.solver import Ranks, State

SHARP_RATE = 100.0  # all but the hinge itself, yet rounding a score cannot flip a coefficient
USUAL_MOVE = 0.05  # of a score from one round to the next; nearer rows are all as likely to cross
STEP_BLOCKS, STEP_ROWS = 64, 1 << 18  # the most in a step: a fraction of a second, and a few MB


def present_coef(block: Block, residual: Tensor) -> Tensor:
    return block.bounded(residual * (1 / block.terms.ridge if block.terms.ridge else SHARP_RATE))


def step_rows(source: Source) -> int:
    return min(STEP_ROWS, STEP_BLOCKS * source.block_rows)


class Survey:
    """Of a fixed point. The processes share each batch.

    Attributes:
        seen: How many rows it has been through.
        sums: Their pull, and in the last column their loss.
        drawn: Row numbers, importances and priorities, one row more than is to be kept.
    """

    def __init__(
        self, source: Source, point: Tensor, geometry: Geometry, count: int, ranks: Ranks
    ) -> None:
        self.source, self.geometry, self.count, self.ranks = source, geometry, count, ranks
        self.point, self.seen = source.raw_point(point), 0
        self.sums = point.new_zeros(len(point), point.shape[1] + 1)
        self.drawn = torch.zeros(3, 0, dtype=torch.float64, device="cpu")

    def next_rows(self) -> np.ndarray:
        """This process's share of the next batch."""
        size, (rank, ranks) = self._batch_rows(), (self.ranks.rank, self.ranks.size)
        return self.seen + np.arange(size * rank // ranks, size * (rank + 1) // ranks)

    def step(self, rows: np.ndarray) -> None:
        sums, importance = torch.zeros_like(self.sums), self.sums.new_zeros(len(rows))
        for block in self.source.blocks(rows, is_kept=True, is_raw=True):
            residual = block.terms.target - block.scores(self.point)
            coef = present_coef(block, residual)
            block.add_pull(sums[:, :-1], coef)
            block.add(sums[:, -1], block.losses(residual))
            # With a ridge, a row inside the margin curves the objective however far inside it is.
            distance = residual.sub_(coef, alpha=block.terms.ridge).abs_()
            size = self._sizes(block)
            nearness = distance.div_(size[:, None]).add_(USUAL_MOVE).pow_(-2).sum(1)
            importance[block.places] = nearness * size * block.cost
        self.sums += self.ranks.summed(sums)
        self._draw(rows, importance.numpy(force=True))
        self.seen += self._batch_rows()

    def kept(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows drawn, in order, and how many each stands for."""
        drawn, least = self.drawn.numpy(), self._least_priority()
        drawn = drawn[:, drawn[2] > least]
        rows, importance, _ = drawn[:, drawn[0].argsort()]
        return rows.astype(np.int64), np.maximum(least / importance, 1)

    def state_dict(self) -> State:
        return {"seen": self.seen, "sums": self.sums, "drawn": self.drawn}

    def load_state_dict(self, state: State) -> None:
        self.seen, self.drawn = state["seen"], state["drawn"].cpu()
        self.sums = state["sums"].to(self.sums, copy=True)

    def _batch_rows(self) -> int:
        return min(step_rows(self.source), len(self.source.data) - self.seen)

    def _sizes(self, block: Block) -> Tensor:
        """How far each row's scores move with the weights, beside a usual row's."""
        if self.source.features.basis is not None:
            return torch.ones_like(block.cost)
        x, (mean, variance) = block.read(), self.geometry
        inverse = variance.reciprocal().nan_to_num(0, 0)[:, None]
        if isinstance(x, Tensor):
            squares = (x - mean).square_() @ inverse / len(mean)
        else:  # most of its features are rare, and count for less than one each
            squares = x.times(inverse, x.values.square())
            squares /= squares.median().clamp_min(1e-30)
        return squares[:, 0].clamp(1, 1e30).sqrt()

    def _draw(self, rows: np.ndarray, importance: np.ndarray) -> None:
        data, seed = self.source.data, self.source.features.plan.settings.seed
        # A rare stratum is as important as a common one.
        importance = importance / data.stratum_sizes[data.strata_of(rows)]
        luck = 1 - np.random.default_rng([seed, self.seen]).random(self._batch_rows())
        priority = importance / luck[rows - self.seen]
        high = np.flatnonzero(priority > self._least_priority())
        new = torch.from_numpy(np.stack([rows[high], importance[high], priority[high]]))
        drawn = np.concatenate([self.drawn, *self.ranks.gathered(new)], 1)
        if drawn.shape[1] > self.count:
            drawn = drawn[:, np.argpartition(-drawn[2], self.count)[: self.count + 1]]
        self.drawn = torch.from_numpy(drawn)

    def _least_priority(self) -> float:
        return float(self.drawn[2].min()) if self.drawn.shape[1] > self.count else 0.0
