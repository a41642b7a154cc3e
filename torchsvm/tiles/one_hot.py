"""The RBF kernel on rows with few terms: values other than their column's usual one.

A row's products with some centres are the sum of a line of the transposed centres for each term.
So a one-hot row costs what its categories cost, however many columns they take.
"""

from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from torchsvm.functional.kernels import without_overflow
from torchsvm.linalg import canonical, chunks, product, tensor_like
from torchsvm.tiles.dense import SMALLEST_EXPONENT, RBFTiles

TERM_COST, TILE_COST = 3, 14  # of a term, and of the norms and the clamp, in columns of floats
FINDING_COST = 2500  # of a term, once for each row; likewise
MOST_COLUMNS = 1 << 14  # the transposed centres are filled in
MOST_SPARSE_TERMS = 128  # longer sparse rows are faster with their common columns filled in
SAMPLE_ROWS = 256  # they tell a flag from a number
FARTHEST_OFF = 4  # widths of the kernel; measured from further away, rows would lose digits
BLOCK_VALUES = 1 << 18  # of dense rows, searched at once
BAND = 64  # centres; their sums stay in the registers

type Bags = tuple[Tensor, Tensor, Tensor]  # the terms' lines, each row's first term, their values


class OneHotTiles(RBFTiles):
    """A row is the columns of its terms, and then their values as `RBFTiles` embeds them.

    Shorter rows are filled up with zeros. The two sides of a tile may differ in length.

    Attributes:
        terms: Of the longest row in the sample that it was made for.
    """

    is_lossless = True

    def __init__(self, kernel: nn.Module, origin: Tensor, terms: int) -> None:
        super().__init__(kernel, origin)
        self.width, self.terms = len(origin) + 2, terms

    def embed(self, x: Any) -> Tensor | None:
        """None, if a row has too many terms."""
        offsets = self._sparse_offsets(x) if hasattr(x, "indptr") else self._dense_offsets(x)
        if offsets is None:
            return None
        lengths = np.diff(offsets.indptr)
        if not _suits(x, terms := lengths.max(initial=0)):
            return None
        columns, values = both = self.origin.new_zeros(2, len(lengths), terms + 2)
        is_used = np.arange(terms + 2) < lengths[:, None]
        columns.numpy()[is_used] = offsets.indices
        values.numpy()[is_used] = tensor_like(offsets.data, values).numpy()
        without_overflow(values.mul_(self.scale), in_place=True)
        columns[:, -2], values[:, -2] = self.width - 2, values.square().sum(1) / -2
        columns[:, -1], values[:, -1] = self.width - 1, 1
        return both.transpose(0, 1).flatten(1)

    def value_cost(self, rows: Tensor) -> float:
        return TERM_COST * rows.shape[-1] / 2

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        if a.shape[-2] < b.shape[-2]:
            return self.tile(b, a).mT
        if not b.shape[-2]:
            return a.new_empty(*a.shape[:-1], 0)
        return _values(self._bags(a), self._lines(b)).view(*a.shape[:-1], b.shape[-2])

    def _add_terms(self, sums: Tensor, coef: Tensor, centres: Tensor, rows: Tensor) -> None:
        if rows.shape[:-2].numel() > 1:
            return super()._add_terms(sums, coef, centres, rows)
        length = min(rows.shape[-2], self.size // BAND)
        height = max(1, self.size // max(length, self.width) // BAND) * BAND
        parts = list(
            zip(sums.split(length, -1), map(self._bags, chunks(rows, length)), strict=True)
        )
        for weights, band in zip(coef.split(height, -1), chunks(centres, height), strict=True):
            lines = self._lines(band)
            for total, bags in parts:
                total += product(weights, _values(bags, lines))

    def _sparse_offsets(self, x: Any) -> csr_array | None:
        return None if self.origin.any() else canonical(x)

    def _dense_offsets(self, x: np.ndarray) -> csr_array | None:
        origin, size = self.origin.numpy(), max(1, BLOCK_VALUES // self.width)
        places, values = [], []
        for first in range(0, len(x), size):
            block = tensor_like(x[first : first + size], self.origin).numpy()
            found = np.flatnonzero(block != origin)
            if not _suits(x, len(found) // len(block)):
                return None
            places.append(found + first * len(origin))
            values.append(block.take(found))
        rows, columns = np.divmod(np.concatenate(places), len(origin))
        starts = rows.searchsorted(np.arange(len(x) + 1))
        return csr_array((np.concatenate(values) - origin[columns], columns, starts), x.shape)

    def _bags(self, rows: Tensor) -> Bags:
        columns, values = rows.chunk(2, -1)
        lines = columns.int()
        if rows.ndim == 3 and len(rows) > 1:
            lines += torch.arange(len(rows), device="cpu")[:, None, None] * self.width
        starts = torch.arange(0, lines.numel(), lines.shape[-1], dtype=torch.int32, device="cpu")
        return lines.flatten(), starts, values.flatten()

    def _lines(self, rows: Tensor) -> Tensor:
        """Filled in and transposed, with a stack's problems one below the other."""
        columns, values = rows.mT.chunk(2, -2)
        lines = rows.new_zeros(*rows.shape[:-2], self.width, rows.shape[-2])
        return lines.scatter_add_(-2, columns.long(), values).flatten(0, -2)


def one_hot_tiles(kernel: Any, x: Any, like: Tensor, partners: float) -> OneHotTiles | None:
    """If a sample of the rows has few enough terms. Each row is to meet so many `partners`."""
    if not _suits(x, 0):
        return None
    if hasattr(x, "indptr"):
        origin, terms = np.zeros(x.shape[1]), np.diff(x.indptr).max()
    else:
        sample = x[:: 1 + len(x) // SAMPLE_ROWS]
        origin = _usual_values(sample, float(kernel.gamma) ** -0.5)
        terms = (sample != origin).sum(1).max()
    repays = partners * (x.shape[1] - TERM_COST * terms) >= FINDING_COST * terms
    if not (repays and _suits(x, terms)):
        return None
    return OneHotTiles(kernel, tensor_like(origin, like), int(terms))


def _suits(x: Any, terms: int) -> bool:
    is_short = terms <= MOST_SPARSE_TERMS or not hasattr(x, "indptr")
    return is_short and TERM_COST * terms + TILE_COST <= x.shape[1] <= MOST_COLUMNS


def _usual_values(sample: np.ndarray, kernel_width: float) -> np.ndarray:
    """Each column's median. A flag's is "off", so that a category is one term even if rare."""
    ranked = np.sort(sample, 0)
    low, median = ranked[0], ranked[len(ranked) // 2]
    is_flag = ((ranked == low) | (ranked == ranked[-1])).all(0)
    return np.where(is_flag & (median <= low + FARTHEST_OFF * kernel_width), low, median)


def _values(bags: Bags, lines: Tensor) -> Tensor:
    places, starts, values = bags
    exponents = nn.functional.embedding_bag(
        places, lines, starts, mode="sum", per_sample_weights=values
    )
    return exponents.clamp_(SMALLEST_EXPONENT, 0.0).exp2_()
