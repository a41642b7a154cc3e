"""Kernel values without autograd, a cache-sized tile at a time.

Rows are embedded once, so that a tile is one product and one function applied in place. The kernel
modules are the plain reference for everything here.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.devices import tile_values
from torchsvm.functional.kernels import is_far, rbf_kernel_by_differences, without_overflow
from torchsvm.linalg import (
    chunks,
    dense_like,
    keep_tiles_in_the_heap,
    large_empty,
    product,
)
from torchsvm.nn.kernels import traits_of

SMALLEST_EXPONENT = -60.0  # keeps kernel values, and products of them, clear of subnormals
CPU_TILE, GPU_TILE = 1 << 20, 1 << 27  # values: what the cache holds, or half a gigabyte
LONE_WORK = 1 << 23  # multiply-adds, from which a product is faster alone than in a stack
CUSTOM_COST = 8  # times a product's, for a kernel that is none, such as the Laplacian
BAND = 1024  # centres in a tile; a round number lets oneDNN reuse its routines


class Tiles:
    """Any kernel module. `origin` is a typical row; it also gives the device and dtype."""

    def __init__(self, kernel: Any, origin: Tensor) -> None:
        keep_tiles_in_the_heap()
        self.kernel, self.origin = kernel, origin
        self.size = tile_values(origin, CPU_TILE, GPU_TILE)
        self.traits = traits_of(kernel)

    def embed(self, x: Any) -> Any:
        """Rows in the form that `tile` takes them."""
        return dense_like(x, self.origin)

    def as_centres(self, rows: Any) -> Any:
        """Embedded rows in the form that `tile` takes on its other side."""
        return rows

    def value_cost(self, rows: Tensor) -> float:
        """Of a kernel value among embedded rows in `expand`, in columns of a float32 product."""
        is_product = self.traits.form in ("gaussian", "dots")
        return rows.shape[-1] * rows.element_size() / 4 * (1 if is_product else CUSTOM_COST)

    def tile(self, a: Any, b: Any) -> Tensor:
        """A new ``(..., len(a), len(b))`` tensor of kernel values; one side is `as_centres`."""
        if a.ndim == 3:  # a user's kernel need not take stacks
            return torch.stack([self.kernel(*pair) for pair in zip(a, b, strict=True)])
        return self.kernel(a, b)

    def expand(self, coef: Tensor, centres: Any, rows: Any) -> Tensor:
        """``coef @ tile(centres, rows)``, without ever holding the whole tile."""
        count, length = centres.shape[-2], rows.shape[-2]
        # Partial results kept between the tiles would fragment the heap, so they go straight here.
        sums = coef.new_zeros(*coef.shape[:-1], length)
        if not count or not length:
            return sums
        if coef.ndim == 2:
            self._add_terms(sums, coef, centres, rows)
            return sums
        # Only a single matrix gets the fastest product, which large ones repay.
        is_large = count * length * rows.shape[-1] >= LONE_WORK and coef.is_cpu
        depth = 1 if is_large else max(1, self.size // (count * length))
        for stack in zip(*(part.split(depth) for part in (sums, coef, centres, rows)), strict=True):
            self._add_terms(*stack)
        return sums

    def _add_terms(self, sums: Tensor, coef: Tensor, centres: Any, rows: Any) -> None:
        height = min(centres.shape[-2], max(BAND, self.size // rows.shape[-2] // BAND * BAND))
        width = 1 << (self.size // height).bit_length() - 1
        parts = (self._as_band(part, rows) for part in chunks(centres, height))
        bands = list(zip(coef.split(height, -1), parts, strict=True))
        for total, chunk in zip(sums.split(width, -1), chunks(rows, width), strict=True):
            for weights, band in bands:
                total += self._weighted_sum(weights, band, chunk)

    def _as_band(self, centres: Any, rows: Any) -> Any:
        """Centres in the form that `_summed_tile` takes them, for all these rows."""
        return centres

    def _weighted_sum(self, coef: Tensor, centres: Any, rows: Any) -> Tensor:
        if coef.ndim == 3 and len(coef) > 1:
            return coef @ self._summed_tile(centres, rows)
        # This way round, each thread keeps to its own rows from the first product to the last.
        return product(coef, self._summed_tile(rows, centres))

    def _summed_tile(self, a: Any, b: Any) -> Tensor:
        """`tile`, without any factors that `_add_terms` applies by itself."""
        return self.tile(a, b)


class DotTiles(Tiles):
    """Kernels that are a function of ``x.z``."""

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        return self.kernel.of_dots_(product(a, b))


class LinearTiles(DotTiles):
    """``(x - origin).(z - origin)``: with a bias, the same SVM as ``x.z``, better conditioned."""

    def embed(self, x: Any) -> Tensor:
        return dense_like(x, self.origin) - self.origin

    def value_cost(self, rows: Tensor) -> float:
        return 0

    def expand(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        return product(coef @ centres, rows)


class RBFTiles(Tiles):
    """``2^(u.v - |u|^2 / 2 - |v|^2 / 2)`` for scaled rows; two extra columns carry the norms."""

    def __init__(self, kernel: Any, origin: Tensor) -> None:
        super().__init__(kernel, origin)
        self.scale = (2 * math.log2(math.e) * kernel.gamma.detach().to(origin)).sqrt()

    def embed(self, x: Any) -> Any:
        x = dense_like(x, self.origin)
        embedded = large_empty(len(x), x.shape[1] + 2, like=x)
        scaled = torch.sub(x, self.origin, out=embedded[:, :-2]).mul_(self.scale)
        without_overflow(scaled, in_place=True)
        embedded[:, -2] = torch.linalg.vector_norm(scaled, dim=1).square_().mul_(-0.5)
        embedded[:, -1] = 1
        return embedded

    def as_centres(self, rows: Tensor) -> Tensor:
        return torch.cat([rows[..., :-2], rows[..., -2:].flip(-1)], -1)

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        values = product(a, b, clamp=(SMALLEST_EXPONENT, 0.0)).exp2_()
        if a.dtype == torch.float64 and (far_b := self._is_far(b)).any():
            stacks = (x if a.ndim == 3 else x[None] for x in (values, a, self._is_far(a), b, far_b))
            for tile, left, far_left, right, far_right in zip(*stacks, strict=True):
                tile[far_left.nonzero(), far_right.nonzero().T] = rbf_kernel_by_differences(
                    left[far_left, :-2], right[far_right, :-2], math.log(2) / 2
                )
        return values

    def _is_far(self, embedded: Tensor) -> Tensor:
        return is_far(-embedded[..., -2:].amin(-1))


def dense_tiles(kernel: nn.Module, origin: Tensor) -> Tiles:
    """The fastest tiles that the kernel's traits allow."""
    kinds = {"gaussian": RBFTiles, "dots": DotTiles, "linear": DotTiles}
    return kinds.get(traits_of(kernel).form, Tiles)(kernel, origin)
