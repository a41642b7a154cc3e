"""Fast scoring with an `SVM`, without autograd and in bounded memory."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.functional.kernels import typical_row
from torchsvm.linalg import host_rows, product, rows_like, times
from torchsvm.nn.features import RandomFourierFeatures
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.tiles.compact import compact_tiles
from torchsvm.tiles.dense import BAND, Tiles, dense_tiles
from torchsvm.tiles.one_hot import OneHotTiles
from torchsvm.tiles.sparse import SparseTiles
from torchsvm.tiles.winners import UNPROVEN, Winners

CHUNK_VALUES = 1 << 22  # of the rows or their scores: 16 MB, whatever the input's size
LEAST_ROWS, MOST_SCORES = 256, 1 << 24  # fewer rows make slow products, but 64 MB is the limit
SHORT_LINES = 128  # `index_add_` makes a call for each line, which many shorter ones do not repay
SHARING_CLASSES, SHARING_WIDTH = 4, 64
COMPACT_ROWS = 256  # fewer rows, or centres, do not repay converting the others
WINNER_ROWS = 1 << 14  # in a chunk; more would repay the gathering no better
STEADY_ROWS = 64  # such a block costs twice as much for each row as a large one
CLASS_COST = 1 << 13  # a turn of the loop over the classes, in kernel values


class FourierTiles(Tiles):
    """Fourier features as a tile: a column of ones carries the phase."""

    def __init__(self, features: RandomFourierFeatures) -> None:
        super().__init__(features, features.phase)
        self.scale = math.sqrt(2 / features.out_features)

    def embed(self, x: Any) -> Any:
        x = rows_like(x, self.origin)
        return nn.functional.pad(x, (0, 1), value=1.0) if isinstance(x, Tensor) else x

    def tile(self, a: Any, b: Tensor) -> Tensor:
        """Rows come first here."""
        angles = product(a, b) if isinstance(a, Tensor) else times(a, b[:, :-1].T).add_(b[:, -1])
        return angles.cos_().mul_(self.scale)


@torch.no_grad()
def basis_tiles(basis: nn.Module, like: Tensor) -> tuple[Tiles, Any]:
    """Tiles and centres such that ``tiles.tile(tiles.embed(x), centres)`` is ``basis(x)``."""
    if isinstance(basis, RandomFourierFeatures):
        weight, phase = basis.projection()
        return FourierTiles(basis), torch.cat([weight, phase[:, None]], 1)
    assert isinstance(basis, KernelBasis)
    centres = basis.rows()
    if isinstance(centres, Tensor):
        tiles = dense_tiles(basis.kernel, typical_row(centres)[0])
    else:
        tiles = SparseTiles(basis.kernel, like)
    return tiles, tiles.as_centres(tiles.embed(centres))


class Scorer:
    """``scorer(x)`` is ``model.column_scores(x)``, for arrays, tensors or SciPy rows.

    It prepares the model's basis once, so make a new one when `is_current` says so.
    """

    @torch.no_grad()
    def __init__(self, model: SVM) -> None:
        self.model = model
        self.stamps = [(x, _stamp(x)) for x in (model.coef, model.bias)]
        self.bias = model.bias.detach()[:, None]
        self.coef = model.coef.detach()
        if model.basis is None:
            return
        self.blocks: list[tuple[Tensor, Tensor, slice]] = []  # a class's outputs, coef and centres
        if model.class_sizes is None:
            self.coef_by_output = self.coef.T.contiguous()
            return
        self.numbers = torch.arange(len(self.coef), device=self.coef.device)
        sizes = self.numbers.new_tensor(model.class_sizes)
        self.class_starts = sizes.cumsum(0) - sizes
        first, self.bands = 0, [[0, 0, 0, 0]]  # their classes and their centres, from and to
        for size, columns in zip(model.class_sizes, model.pair_columns, strict=True):
            rows = slice(first, first := first + size)
            if first - self.bands[-1][2] > BAND and self.blocks:
                self.bands.append([len(self.blocks), 0, rows.start, 0])
            self.blocks.append((columns, self.coef[rows].T.contiguous(), rows))
            self.bands[-1][1::2] = len(self.blocks), first

    @cached_property
    def in_floats(self) -> tuple[Tiles, Any]:
        assert self.model.basis is not None
        return basis_tiles(self.model.basis, self.coef)

    @cached_property
    def compact(self) -> tuple[Tiles, Tensor] | None:
        """Tiles and centres in a faster form, if one loses nothing."""
        basis = self.model.basis
        if not (isinstance(basis, KernelBasis) and self.coef.is_cpu):
            return None
        found = compact_tiles(
            basis.kernel, host_rows(basis.rows()), self.coef, len(self.coef), False
        )
        return found and (found[0], found[0].as_centres(found[1]))

    def is_current(self, model: SVM) -> bool:
        """False once the model has been trained further, moved or replaced."""
        unchanged = all(_stamp(x) == stamp for x, stamp in self.stamps)
        return model is self.model and unchanged

    @property
    def chunk_rows(self) -> int:
        least = min(LEAST_ROWS, max(1, MOST_SCORES // len(self.bias)))
        if self._winners:  # each class's vectors are gathered once a chunk; rows take no more room
            least = max(least, min(len(self.coef), CHUNK_VALUES // len(self.bias), WINNER_ROWS))
        widest = max(len(self.bias), min(self.model.in_features, 2048), 64)
        return max(least, CHUNK_VALUES // widest)

    @torch.no_grad()
    def __call__(self, x: Any) -> Tensor:
        if self.model.basis is None:
            return times(rows_like(x, self.coef), self.coef) + self.bias.T
        tiles, centres, rows = self._embedded(x)
        scores = self._scores(tiles, centres, rows)
        if not (self._winners and self._winners.repays(tiles, rows)):
            return scores
        if (is_close := self._winners.are_close(scores)).any():
            scores[is_close] = self._steady_scores(tiles, centres, rows[is_close])
        return scores

    @torch.no_grad()
    def decided(self, x: Any, decide: Callable[[Tensor], Tensor]) -> Tensor:
        """``decide(self(x))``. With pairs, it must choose any class that beats all its rivals."""
        if self._winners is None:
            return decide(self(x))
        tiles, centres, rows = self._embedded(x)
        if not self._winners.repays(tiles, rows):
            return decide(self._scores(tiles, centres, rows))
        classes = self._winners(tiles, centres, rows)
        if (is_open := classes == UNPROVEN).any():
            classes[is_open] = decide(self._steady_scores(tiles, centres, rows[is_open]))
        return classes

    @cached_property
    def _winners(self) -> Winners | None:
        model, basis = self.model, self.model.basis
        is_dense = isinstance(basis, KernelBasis) and not basis.centres.is_sparse
        return Winners(model) if model.class_sizes and is_dense and self.coef.is_cpu else None

    def _steady_scores(self, tiles: Tiles, centres: Tensor, rows: Tensor) -> Tensor:
        """Rounding depends on a product's shape. In blocks of one shape, a close vote ends alike
        whether all scores were asked for or only the classes.
        """
        padded = torch.cat([rows, rows[:1].repeat(-len(rows) % STEADY_ROWS, 1)])
        blocks = (self._scores(tiles, centres, block) for block in padded.split(STEADY_ROWS))
        return torch.cat(list(blocks))[: len(rows)]

    def _scores(self, tiles: Tiles, centres: Any, rows: Any) -> Tensor:
        if not self.blocks:
            return tiles.expand(self.coef_by_output, centres, rows).add_(self.bias).T
        count = rows.shape[0]
        values, sums = count * len(self.coef), 2 * count * len(self.bias)
        is_few = values <= CLASS_COST * len(self.blocks) and sums <= CHUNK_VALUES
        if values and (is_few or count == 1):
            return self._few_rows(tiles.tile(rows, centres))
        scores = self.bias.repeat(1, count)
        for columns, terms in self._terms(tiles, centres, rows):
            if count < SHORT_LINES < len(columns):
                scores.index_copy_(0, columns, terms.add_(scores.index_select(0, columns)))
            else:
                scores.index_add_(0, columns, terms)
        return scores.T

    def _embedded(self, x: Any) -> tuple[Tiles, Any, Any]:
        """The fastest tiles that take these rows as they are, their centres, and the rows."""
        if min(x.shape[0], len(self.coef)) >= COMPACT_ROWS and self.compact is not None:
            (tiles, centres), own = self.compact, host_rows(rows_like(x, self.coef))
            takes_them = isinstance(tiles, OneHotTiles) or not hasattr(x, "indptr")
            if takes_them and (rows := tiles.embed(own)) is not None:
                return tiles, centres, rows
        tiles, centres = self.in_floats
        return tiles, centres, tiles.embed(x)

    def _terms(self, tiles: Tiles, centres: Any, rows: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Each class's outputs, and its part of them. Small classes of wide rows share a tile,
        since their own products would be too thin to run at full speed.
        """
        for first, stop, start, end in self.bands:
            blocks = self.blocks[first:stop]
            is_shared = len(blocks) >= SHARING_CLASSES and self.model.in_features >= SHARING_WIDTH
            if not is_shared or (end - start) * rows.shape[0] > CHUNK_VALUES:
                yield from ((own, tiles.expand(c, centres[z], rows)) for own, c, z in blocks)
                continue
            tile = tiles.tile(centres[start:end], rows)
            parts = tile.split([coef.shape[1] for _, coef, _ in blocks])
            for (columns, coef, _), values in zip(blocks, parts, strict=True):
                yield columns, coef @ values

    def _few_rows(self, tile: Tensor) -> Tensor:
        """Sums every class's support vectors in one call, where a loop would cost far more."""
        count, size = tile.shape
        numbers, starts = self.numbers, self.class_starts
        if count > 1:
            lines = torch.arange(0, count * size, size, device=tile.device)
            numbers, starts = numbers.repeat(count), (lines[:, None] + starts).flatten()
        sums = nn.functional.embedding_bag(
            numbers, self.coef, starts, mode="sum", per_sample_weights=tile.flatten()
        )
        columns = self.model.pair_columns.flatten()
        return self.bias.T.expand(count, -1).index_add(1, columns, sums.view(count, -1))


def _stamp(tensor: Tensor) -> tuple[int, int]:
    """Tensors made in inference mode count no versions, and cannot be trained either."""
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()
