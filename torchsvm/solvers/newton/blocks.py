"""Rows in blocks that share their outputs, so that each is scored only on its own slots.

A point is ``(outputs, size + 1)``, with the bias last. Its penalty is half the weights' squares.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.devices import tile_values
from torchsvm.linalg import SparseMatrix, keep_tiles_in_the_heap, product, tensor_like
from torchsvm.solvers.newton import needs
from torchsvm.solvers.sgd.features import Features
from torchsvm.solvers.sgd.limits import within
from torchsvm.tasks.task import SlotTerms

CPU_BLOCK, GPU_BLOCK = 1 << 22, 1 << 27  # what the last cache holds, or half a gigabyte
SPARSE_FACTOR = 8  # each sparse block touches all the weights, so they are this much larger
RESOLVED = 1e9  # times SGD's limits on values; float64 then has four digits left for a score
LEAST_BLOCK_ROWS = 64  # a block's calls would outweigh fewer


class Block:
    """Values are ``(rows, slots)``, for a cost of 1. Sums over them apply the rows' `cost`.

    Attributes:
        places: Of its rows, among those that the blocks were made from.
        outputs: Those of its slots, or None for all in order.
    """

    cost: Tensor

    def __init__(
        self, read: Callable[[], Any], places: Tensor, terms: SlotTerms, outputs: Tensor | None
    ) -> None:
        self.read, self.places, self.terms, self.outputs = read, places, terms, outputs

    def own(self, values: Tensor) -> Tensor:
        """Of values for each output, those of its slots."""
        return values if self.outputs is None else values.index_select(-1, self.outputs)

    def add(self, total: Tensor, values: Tensor, dim: int = -1) -> None:
        """Add values for each slot to those for each output."""
        if self.outputs is None:
            total += values
        else:
            total.index_add_(dim, self.outputs, values)

    def scores(self, point: Tensor) -> Tensor:
        x, own = self.read(), point if self.outputs is None else point[self.outputs]
        dots = product(x, own[:, :-1]) if isinstance(x, Tensor) else x.times(own[:, :-1].T)
        return dots.add_(own[:, -1].contiguous())

    def add_pull(self, total: Tensor, coef: Tensor) -> None:
        """Add the rows times their coefficients to a point: the loss's negated gradient."""
        x, pull = self.read(), self.costed(coef)
        dots = product(pull.T, x.T) if isinstance(x, Tensor) else x.transposed.times(pull).T
        self.add(total[:, :-1], dots, 0)
        self.add(total[:, -1], self.total(coef))

    def costed(self, values: Tensor) -> Tensor:
        return self.terms.weighted(values * self.cost[:, None])

    def total(self, values: Tensor) -> Tensor:
        """For each slot, the sum of its `costed` values."""
        return self.cost @ self.terms.weighted(values)

    def column_squares(self) -> Tensor:
        """Each feature's squares, and then the bias's ones, summed with the rows' costs."""
        if isinstance(x := self.read(), Tensor):
            squares = self.cost @ x.square()
        else:
            squares = x.transposed.times(self.cost[:, None], x.transposed.values.square())[:, 0]
        return torch.cat([squares, self.cost.sum()[None]])

    def bounded(self, coef: Tensor) -> Tensor:
        return coef.clamp(self.terms.lower, self.terms.upper)

    def losses(self, residual: Tensor) -> Tensor:
        """For each slot, where `residual` is the target less the score."""
        _, lower, upper, ridge, _ = self.terms
        if not ridge:
            return self.total(torch.maximum(residual * lower, residual * upper))
        coef = self.bounded(residual / ridge)
        return self.total(torch.add(residual, coef, alpha=-ridge / 2).mul_(coef))


class Source:
    """Makes blocks of a dataset's rows.

    A basis's features are rotated to be uncorrelated, with a plain penalty. That costs far more
    than the features do, so blocks that are used once stay raw, and the point is rotated instead.
    """

    def __init__(self, data: Dataset, features: Features, stratum_weights: Tensor) -> None:
        keep_tiles_in_the_heap()
        self.data, self.features, self.like = data, features, features.like
        self.task, settings = features.plan.task, features.plan.settings
        self.stratum_costs = settings.C * stratum_weights
        self.slot_outputs = self.task.slot_outputs(self.like.device)
        self.is_sparse = data.is_sparse and not features.plan.size
        values = tile_values(self.like, CPU_BLOCK, GPU_BLOCK)
        affordable = needs.BLOCK_SHARE * settings.memory_mb * 2**20 / self.like.element_size()
        width = needs.row_values(data, features.plan.size)
        width = max(width / SPARSE_FACTOR if self.is_sparse else width, 4 * self.task.terms)
        width = max(width, data.nbytes / len(data) / 4 * bool(features.plan.size))
        self.block_rows = max(LEAST_BLOCK_ROWS, int(min(values, affordable) / width))

    def blocks(self, rows: np.ndarray, is_kept: bool, is_raw: bool = False) -> Iterator[Block]:
        """Of rows in rising order. Unless `is_kept`, they read their features for each use."""
        for places, outputs in self._groups(rows):
            x, y, weight = self._take(rows[places])
            targets = torch.tensor(y, device=self.like.device)
            cost = self.stratum_costs[self._tensor(self.data.strata_of(rows[places]))]
            cost = cost if weight is None else cost * tensor_like(weight, cost)
            if self.features.basis is not None:
                x, cost = self.features.tamed(x, cost)
            read: Any = partial(self._read, rows[places])
            read = partial(_itself, self._features(x, is_raw)) if is_kept else read
            terms = self.task.slot_terms(targets, self.like)
            block = Block(read, self._tensor(places), terms, outputs)
            block.cost = cost
            yield block

    def raw_point(self, point: Tensor) -> Tensor:
        """The same model, on raw features."""
        if self.features.basis is None:
            return point.clone()
        weight = point[:, :-1] @ self.rotation.T
        return torch.cat(
            [weight, point[:, -1:] - weight @ self.features.whitening.mean[:, None]], 1
        )

    def rotated_pull(self, pull: Tensor) -> Tensor:
        """A pull of raw blocks, as rotated ones would give it."""
        if self.features.basis is None:
            return pull
        centred = pull[:, :-1] - pull[:, -1:] * self.features.whitening.mean
        return torch.cat([centred @ self.rotation, pull[:, -1:]], 1)

    @cached_property
    def rotation(self) -> Tensor:
        whitening = self.features.whitening
        return whitening.matrix * whitening.penalty.rsqrt()

    def _groups(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor | None]]:
        groups: Any = [(np.arange(len(rows)), None)]
        if self.slot_outputs is not None:
            strata = self.data.strata_of(rows)
            ends = np.bincount(strata, minlength=self.task.strata).cumsum()
            by_stratum = np.split(strata.argsort(kind="stable"), ends[:-1])
            groups = zip(by_stratum, self.slot_outputs, strict=True)
        for places, outputs in groups:
            for first in range(0, len(places), self.block_rows):
                yield places[first : first + self.block_rows], outputs

    def _take(self, rows: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray | None]:
        """Consecutive rows in memory are not copied."""
        data, span = self.data, slice(rows[0], rows[-1] + 1)
        if not isinstance(data, ArrayDataset) or span.stop - span.start != len(rows):
            return data.take(rows)
        x = data.x if len(rows) == len(data) else data.x[span]
        return x, data.y[span], None if data.weight is None else data.weight[span]

    def _read(self, rows: np.ndarray) -> Any:
        return self._features(self._take(rows)[0], is_raw=True)

    def _features(self, x: Any, is_raw: bool) -> Any:
        tile = self.features.tile(self.features.embed(x))
        if self.features.basis is None and self.like.dtype == torch.float64:  # as far rows make it
            tile = self._resolvable(tile)
        if self.is_sparse:
            return SparseMatrix(tile, self.like)
        if is_raw or self.features.basis is None:
            return tile
        return product(tile.sub_(self.features.whitening.mean), self.rotation.T)

    def _resolvable(self, x: Any) -> Any:
        """Cut only values so large that no weight could be fine enough to tell the difference."""
        assert self.features.limits is not None
        most = RESOLVED * self.features.limits.abs().max()
        is_beyond = isinstance(x, Tensor) and max(x.max(), -x.min()) > most
        return within(x, torch.stack([-most, most])) if is_beyond or self.is_sparse else x

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.like.device)


def _itself(value: Any) -> Any:
    return value
