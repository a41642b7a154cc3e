"""The RBF kernel on rows rounded to 8 bits, whose products run about four times as fast.

Pixels and flags lose nothing by it. For other rows, the solver checks that its scores are unharmed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.linalg import (
    PackedIntegers,
    has_integer_product,
    integer_product,
    large_empty,
    product,
)
from torchsvm.nn.kernels import RBFKernel
from torchsvm.tiles.dense import SMALLEST_EXPONENT, RBFTiles, Tiles
from torchsvm.tiles.origin import mean_without_outliers

MIN_WIDTH, MAX_WIDTH = 64, 30_000  # narrower rows gain nothing; wider ones could overflow
LOSSLESS = 1e-4  # of a step; dividing by 255 in float32 leaves less
COARSEST_STEP = 0.15  # in deviations of a typical column; outlying rows can call for more
WIDEST_STEP = 0.1  # in widths of the kernel; beside one huge value, all others would pass for zero
ROTATED = 128  # columns that are mixed together; the rotation costs this much for each value
BLOCK_VALUES = 1 << 18  # converted at once, so that they stay in the cache
SMALL_EXPONENT = 8  # of a norm; float32 then rounds a kernel value by under a millionth
PACKED_ROWS = 4096  # from here, packing the centres repays itself
MIN_FLAGS = 160  # fewer do not repay a second product, for the numbers beside them
FLAG_SHARE = 0.75  # of the columns; with fewer, the numbers' own product takes most of the time

Turn = Callable[[Tensor], Tensor]


class ByteTiles(Tiles):
    """Rows are int8 levels, then two int32 slots. A row keeps its squared norm in the first and a
    centre in the second, so that the slots add nothing to their product.

    Args:
        low, step: Each column's lowest level, and the distance between levels.
        turn: What rows go through before they are rounded. Without it, they are not rounded.
    """

    def __init__(
        self, kernel: RBFKernel, low: Tensor, step: float, turn: Turn | None = None
    ) -> None:
        super().__init__(kernel, low.new_zeros(1, dtype=torch.float32))
        self.low, self.step, self.turn, self.is_lossless = low, step, turn, turn is None
        self.scale = float(kernel.gamma) * step**2 * math.log2(math.e)

    def embed(self, x: Any) -> Tensor | None:
        """None, if they would have to be rounded and may not."""
        width, first = len(self.low), 0
        embedded = large_empty(len(x), -(-width // 4) * 4 + 8, like=self.low.to(torch.int8))
        for block in _blocks(x):
            rows = embedded[first : (first := first + len(block))]
            place = ((self.turn(block) if self.turn else block) - self.low).div_(self.step)
            level = place.round().clamp_(0, 255)
            if self.is_lossless and not place.sub_(level).abs_().max() <= LOSSLESS:
                return None
            rows[:, :width], rows[:, width:] = level.sub_(128), 0
            rows.view(torch.int32)[:, -2] = level.square_().int().sum(1, dtype=torch.int32)
        return embedded

    def as_centres(self, rows: Tensor) -> Tensor:
        return _with_slots_swapped(rows)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        dots = integer_product(a, b)
        torch.sub(_norms(a)[..., None], dots, alpha=2, out=dots).add_(_norms(b)[..., None, :])
        return dots.float().mul_(-self.scale).clamp_min_(SMALLEST_EXPONENT).exp2_()

    def _add_terms(self, sums: Tensor, coef: Tensor, centres: Tensor, rows: Tensor) -> None:
        """Where it can, each side's norm is a factor outside the sum, which halves the passes."""
        if not self._are_norms_small:
            return super()._add_terms(sums, coef, centres, rows)
        left, right = (_norms(x).mul(-self.scale).exp2_().unsqueeze(-2) for x in (centres, rows))
        super()._add_terms(sums, coef * left, centres, rows)
        sums *= right

    def _as_band(self, centres: Tensor, rows: Tensor) -> Any:
        is_packed = self._are_norms_small and _repays_packing(rows)
        return PackedIntegers(centres.flatten(0, -2)) if is_packed else centres

    def _summed_tile(self, a: Tensor, b: Any) -> Tensor:
        if isinstance(b, PackedIntegers):
            return b.product(a, 2 * self.scale).exp2_()
        if not self._are_norms_small:
            return self.tile(a, b)
        return integer_product(a, b).float().mul_(2 * self.scale).exp2_()

    @property
    def _are_norms_small(self) -> bool:
        return self.scale * 128**2 * len(self.low) <= SMALL_EXPONENT


class FlagTiles(RBFTiles):
    """For columns of 0 and 1 beside a few numbers. Rows are the flags as int8, and then the bytes
    of the numbers as `RBFTiles` embeds them, with the flags counted into their norm.
    """

    is_lossless = True

    def __init__(self, kernel: RBFKernel, is_flag: Tensor, origin: Tensor) -> None:
        self.flags, self.numbers = is_flag.nonzero()[:, 0], (~is_flag).nonzero()[:, 0]
        super().__init__(kernel, origin[self.numbers])
        self.width, self.weight = -(-len(self.flags) // 4) * 4, float(self.scale) ** 2

    def embed(self, x: Any) -> Tensor | None:
        """None, if a flag has another value."""
        size, first = self.width + 4 * (len(self.numbers) + 2), 0
        embedded = large_empty(len(x), size, like=self.flags.to(torch.int8))
        for block in _blocks(x):
            rows = embedded[first : (first := first + len(block))]
            columns = self.flags.expand(len(block), -1)
            flags = block.gather(1, columns)
            numbers = super().embed(block[:, self.numbers])
            numbers[:, -2] -= flags.sum(1) * (self.weight / 2)
            rows[:, : flags.shape[1]], rows[:, flags.shape[1] : self.width] = flags, 0
            rows[:, self.width :] = numbers.view(torch.int8)
            if _off_flags(flags).max() != 0:
                return None
        return embedded

    def as_centres(self, rows: Tensor) -> Tensor:
        return _with_slots_swapped(rows)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        dots = integer_product(*(x[..., : self.width].contiguous() for x in (a, b)))
        exponents = product(self._numbers(a), self._numbers(b)).add_(dots, alpha=self.weight)
        return exponents.clamp_(SMALLEST_EXPONENT, 0.0).exp2_()

    def _as_band(self, centres: Tensor, rows: Tensor) -> Any:
        if not _repays_packing(rows):
            return centres
        centres = centres.flatten(0, -2)
        return PackedIntegers(centres[:, : self.width]), self._numbers(centres)

    def _summed_tile(self, a: Tensor, b: Any) -> Tensor:
        if isinstance(b, Tensor):
            return self.tile(a, b)
        flags, numbers = b
        exponents = flags.product(a[..., : self.width], self.weight)
        exponents.flatten(0, -2).addmm_(self._numbers(a).flatten(0, -2), numbers.T)
        return exponents.clamp_(SMALLEST_EXPONENT, 0.0).exp2_()

    def _numbers(self, embedded: Tensor) -> Tensor:
        return embedded[..., self.width :].contiguous().view(torch.float32)


def byte_tiles(kernel: RBFKernel, x: Any, may_round: bool) -> Iterator[ByteTiles | FlagTiles]:
    """Those that may suit these rows, the best first. Only `embed` can tell."""
    suits = isinstance(x, np.ndarray) and MIN_WIDTH <= x.shape[1] <= MAX_WIDTH
    if not (suits and has_integer_product(torch.device("cpu"))):
        return
    blocks, per_width = _blocks(x), math.sqrt(float(kernel.gamma))
    low, step = _levels(blocks)
    if step * per_width <= WIDEST_STEP:
        yield ByteTiles(kernel, low, step)
    if (_off_flags(blocks[0]) == 0).sum() >= MIN_FLAGS:
        is_flag = torch.stack(list(map(_off_flags, blocks))).amax(0) == 0
        origin = torch.from_numpy(mean_without_outliers(x)).float()
        if is_flag.sum() >= max(MIN_FLAGS, FLAG_SHARE * len(is_flag)) and not is_flag.all():
            yield FlagTiles(kernel, is_flag, origin)
    if may_round:
        turn = _rotation(blocks[0])
        low, step = _levels(map(turn, blocks))
        deviation = float(turn(blocks[0]).var(0, correction=0).mean().sqrt())
        if step * per_width <= WIDEST_STEP and step < COARSEST_STEP * deviation:
            yield ByteTiles(kernel, low, step, turn)


def _repays_packing(rows: Tensor) -> bool:
    return rows.shape[:-2].numel() == 1 and rows.shape[-2] >= PACKED_ROWS


def _blocks(x: np.ndarray) -> tuple[Tensor, ...]:
    rows = torch.from_numpy(np.require(x, requirements=["C", "W"]))
    return rows.split(max(32, BLOCK_VALUES // x.shape[1] // 32 * 32))


def _off_flags(block: Tensor) -> Tensor:
    """For each column, a number that is 0 only if all its values are 0 or 1."""
    return (block - 1).mul_(block).abs_().amax(0)


def _norms(embedded: Tensor) -> Tensor:
    return embedded.view(torch.int32)[..., -2:].sum(-1, dtype=torch.int32)


def _with_slots_swapped(rows: Tensor) -> Tensor:
    return torch.cat([rows[..., :-8], rows[..., -4:], rows[..., -8:-4]], -1)


def _rotation(sample: Tensor) -> Turn:
    """Keeps distances, and spreads large columns and outliers over many, so one step suits all."""
    origin, width = sample.mean(0).float(), sample.shape[1]
    groups = -(-width // ROTATED)
    size = -(-width // groups)
    draws = np.random.default_rng(0).normal(size=(size, size))
    matrix = torch.linalg.qr(torch.from_numpy(draws)).Q.float()

    def turn(block: Tensor) -> Tensor:
        padded = nn.functional.pad(block.float() - origin, (0, groups * size - width))
        # Neighbouring columns are often alike in size, so they go to different groups.
        grouped = padded.unflatten(1, (size, groups)).mT.flatten(0, 1)
        return product(grouped, matrix).view(len(block), -1)

    return turn


def _levels(blocks: Iterable[Tensor]) -> tuple[Tensor, float]:
    """Each column's lowest value, and the step at which 256 levels span the widest column."""
    ends = [(block.amin(0), block.amax(0)) for block in blocks]
    lows, highs = map(torch.stack, zip(*ends, strict=True))
    low = lows.amin(0)
    return low, float((highs.amax(0) - low).max()) / 255 or 1.0
