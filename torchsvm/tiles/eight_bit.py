"""The RBF kernel on rows rounded to 8 bits, whose products run about four times as fast.

Pixels and flags lose nothing by it. For other rows, the solver checks that its scores are unharmed.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.linalg import has_integer_product, integer_product, large_empty, product
from torchsvm.nn.kernels import RBFKernel, traits_of
from torchsvm.tiles.dense import SMALLEST_EXPONENT, Tiles

MIN_WIDTH, MAX_WIDTH = 64, 30_000  # narrower rows gain nothing; wider ones could overflow
LOSSLESS = 1e-4  # of a step; dividing by 255 in float32 leaves less
COARSEST_STEP = 0.15  # in deviations of a typical column; outlying rows can call for more
WIDEST_STEP = 0.1  # in widths of the kernel; beside one huge value, all others would pass for zero
ROTATED = 128  # columns that are mixed together; the rotation costs this much for each value
BLOCK_VALUES = 1 << 18  # converted at once, so that they stay in the cache


class ByteTiles(Tiles):
    """Rows are int8 levels, then two int32 slots. A row keeps its squared norm in the first and a
    centre in the second, so that the slots add nothing to their product.
    """

    def __init__(self, kernel: RBFKernel, step: float, like: Tensor, is_lossless: bool) -> None:
        super().__init__(kernel, like)
        self.scale = float(kernel.gamma) * step**2 * math.log2(math.e)
        self.is_lossless = is_lossless

    def as_centres(self, rows: Tensor) -> Tensor:
        return torch.cat([rows[..., :-8], rows[..., -4:], rows[..., -8:-4]], -1)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        left, right = (x.view(torch.int32)[..., -2:].sum(-1, dtype=torch.int32) for x in (a, b))
        dots = integer_product(a, b)
        torch.sub(left[..., None], dots, alpha=2, out=dots).add_(right[..., None, :])
        return dots.to(self.origin.dtype).mul_(-self.scale).clamp_min_(SMALLEST_EXPONENT).exp2_()


def byte_tiles(
    kernel: Any, x: Any, like: Tensor, may_round: bool
) -> tuple[ByteTiles, Tensor] | None:
    """Tiles and embedded rows, if they would be both fast and close."""
    width = x.shape[1]
    suits = (
        traits_of(kernel).form == "gaussian"
        and isinstance(x, np.ndarray)
        and like.dtype == torch.float32
    )
    if not (suits and MIN_WIDTH <= width <= MAX_WIDTH and has_integer_product(like.device)):
        return None
    blocks = torch.from_numpy(x).split(max(32, BLOCK_VALUES // width // 32 * 32))
    per_width = math.sqrt(float(kernel.gamma))
    low, step = _levels(blocks)
    if step * per_width <= WIDEST_STEP and all(
        _is_on_levels((block - low) / step) for block in blocks
    ):
        embedded = _in_bytes(blocks, len(x), low, step)
        return ByteTiles(kernel, step, like, is_lossless=True), embedded
    if not may_round:
        return None
    turn = _rotation(blocks[0])
    low, step = _levels(map(turn, blocks))
    deviation = float(turn(blocks[0]).var(0, correction=0).mean().sqrt())
    if not (step * per_width <= WIDEST_STEP and step < COARSEST_STEP * deviation):
        return None
    embedded = _in_bytes(map(turn, blocks), len(x), low, step)
    return ByteTiles(kernel, step, like, is_lossless=False), embedded


def _rotation(sample: Tensor) -> Callable[[Tensor], Tensor]:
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


def _is_on_levels(position: Tensor) -> bool:
    return bool((position - position.round()).abs_().max() <= LOSSLESS)


def _in_bytes(blocks: Iterable[Tensor], count: int, low: Tensor, step: float) -> Tensor:
    """All `count` rows as `ByteTiles` takes them."""
    width, first = len(low), 0
    embedded = large_empty(count, -(-width // 4) * 4 + 8, like=low.to(torch.int8))
    for block in blocks:
        rows = embedded[first : (first := first + len(block))].zero_()
        level = (block - low).div_(step).round_().sub_(128)
        rows[:, :width] = level
        rows.view(torch.int32)[:, -2] = level.square_().int().sum(1, dtype=torch.int32)
    return embedded
