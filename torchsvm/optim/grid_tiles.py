"""The RBF kernel in 8-bit integers, for rows that lose nothing by it: pixels, flags, small counts.

Squared distances come out exact, and their products run about four times as fast as in float32.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.functional.products import has_integer_product, integer_product, large_empty
from torchsvm.nn.kernels import RBFKernel
from torchsvm.nn.tiles import SMALLEST_EXPONENT, Tiles

MIN_WIDTH, MAX_WIDTH = 64, 1 << 15  # narrower rows gain nothing; wider ones could overflow
MAX_STEPS = 255
ROUNDING = 1e-4  # of a step; dividing by 255 in float32 leaves less
BLOCK_VALUES = 1 << 18


class GridTiles(Tiles):
    """Rows are int8 levels, then two int32 slots. A row keeps its squared norm in the first and a
    centre in the second, so that the slots add nothing to their product.
    """

    def __init__(self, kernel: RBFKernel, step: float, like: Tensor) -> None:
        super().__init__(kernel, like)
        self.scale = float(kernel.gamma) * step**2 * math.log2(math.e)

    def as_centres(self, rows: Tensor) -> Tensor:
        return torch.cat([rows[..., :-8], rows[..., -4:], rows[..., -8:-4]], -1)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        left, right = (x.view(torch.int32)[..., -2:].sum(-1, dtype=torch.int32) for x in (a, b))
        dots = integer_product(a, b)
        torch.sub(left[..., None], dots, alpha=2, out=dots).add_(right[..., None, :])
        return dots.to(self.origin.dtype).mul_(-self.scale).clamp_min_(SMALLEST_EXPONENT).exp2_()


def grid_tiles(kernel: Any, x: np.ndarray, like: Tensor) -> tuple[GridTiles, Tensor] | None:
    """Tiles and embedded rows, if all values are among 256 evenly spaced ones."""
    width = x.shape[1]
    if not (type(kernel) is RBFKernel and MIN_WIDTH <= width <= MAX_WIDTH):
        return None
    if not (like.dtype == torch.float32 and has_integer_product(like.device)):
        return None
    levels = np.unique(x[:: 1 + x.size // BLOCK_VALUES]).astype(np.float64)
    if not 1 < len(levels) <= MAX_STEPS + 1:
        return None
    values = torch.from_numpy(x)
    low, high = map(float, values.aminmax())
    steps = round((high - low) / np.diff(levels).min())
    if steps > MAX_STEPS:
        return None
    step = (high - low) / steps
    embedded = large_empty(len(x), -(-width // 4) * 4 + 8, like=like.to(torch.int8)).zero_()
    size = max(1, BLOCK_VALUES // width)
    for block, rows in zip(values.split(size), embedded.split(size), strict=True):
        position = (block - low).div_(step)
        level = position.round()
        if position.sub_(level).abs_().max() > ROUNDING:
            return None
        rows[:, :width] = level.sub_(128)
        rows.view(torch.int32)[:, -2] = level.square_().int().sum(1, dtype=torch.int32)
    return GridTiles(kernel, step, like), embedded
