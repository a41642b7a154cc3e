"""Kernel values without autograd, a cache-sized tile at a time.

Rows are embedded once, so that a tile is one product and one function applied in place. The kernel
modules are the plain reference for everything here.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.functional.kernels import is_far, rbf_kernel_by_differences, without_overflow
from torchsvm.linalg import (
    Rows,
    chunks,
    dense_like,
    keep_tiles_in_the_heap,
    large_empty,
    product,
    sparse_product,
    tensor_like,
)
from torchsvm.nn.kernels import (
    LaplacianKernel,
    LinearKernel,
    PolynomialKernel,
    RBFKernel,
    SigmoidKernel,
)

DOT_KERNELS = (LinearKernel, PolynomialKernel, SigmoidKernel)
SMALLEST_EXPONENT = -60.0  # keeps kernel values, and products of them, clear of subnormals
CPU_TILE, GPU_TILE = 1 << 20, 1 << 27  # values
LONE_WORK = 1 << 23  # multiply-adds
BAND = 1024  # centres in a tile
FILLED_ROWS, MAX_FILLED_WIDTH = 256, 1 << 16  # a block of sparse rows, filled in, stays at 64 MB


class Tiles:
    """Any kernel module. `origin` is a typical row; it also gives the device and dtype."""

    def __init__(self, kernel: nn.Module, origin: Tensor) -> None:
        keep_tiles_in_the_heap()
        self.kernel, self.origin = kernel, origin
        self.size = CPU_TILE if origin.is_cpu else GPU_TILE
        is_polynomial = type(kernel) is PolynomialKernel and kernel.coef0 >= 0
        self.is_definite = is_polynomial or type(kernel) in (
            LinearKernel,
            RBFKernel,
            LaplacianKernel,
        )
        self.falls_with_distance = isinstance(kernel, RBFKernel | LaplacianKernel)

    def embed(self, x: Any) -> Any:
        """Rows in the form that `tile` takes them."""
        return dense_like(x, self.origin)

    def as_centres(self, rows: Any) -> Any:
        """Embedded rows in the form that `tile` takes on its other side."""
        return rows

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
        bands = list(zip(coef.split(height, -1), chunks(centres, height), strict=True))
        for total, chunk in zip(sums.split(width, -1), chunks(rows, width), strict=True):
            for weights, band in bands:
                total += self._weighted_sum(weights, band, chunk)

    def _weighted_sum(self, coef: Tensor, centres: Any, rows: Any) -> Tensor:
        if coef.ndim == 3 and len(coef) > 1:
            return coef @ self.tile(centres, rows)
        # This way round, each thread keeps to its own rows from the first product to the last.
        return product(coef, self.tile(rows, centres))


class DotTiles(Tiles):
    """Kernels that are a function of ``x.z``."""

    def tile(self, a: Tensor, b: Tensor) -> Tensor:
        return _of_dots(self.kernel, product(a, b))


class LinearTiles(DotTiles):
    """``(x - origin).(z - origin)``: with a bias, the same SVM as ``x.z``, better conditioned."""

    def embed(self, x: Any) -> Tensor:
        return dense_like(x, self.origin) - self.origin

    def expand(self, coef: Tensor, centres: Tensor, rows: Tensor) -> Tensor:
        return product(coef @ centres, rows)


class RBFTiles(Tiles):
    """``2^(u.v - |u|^2 / 2 - |v|^2 / 2)`` for scaled rows; two extra columns carry the norms."""

    def __init__(self, kernel: RBFKernel, origin: Tensor) -> None:
        super().__init__(kernel, origin)
        self.scale = (2 * math.log2(math.e) * kernel.gamma.detach().to(origin)).sqrt()

    def embed(self, x: Any) -> Tensor:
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


class SparseTiles(Tiles):
    """Any kernel on SciPy rows. Only `origin`'s device and dtype are used."""

    def __init__(self, kernel: nn.Module, origin: Tensor) -> None:
        super().__init__(kernel, origin)
        self.size = 1 << 23  # slicing sparse rows is slow, so it is done seldom

    def embed(self, x: Any) -> Rows:
        from scipy.sparse import csr_array

        return csr_array(x.numpy(force=True) if isinstance(x, Tensor) else x)

    def tile(self, a: Any, b: Any) -> Tensor:
        if type(self.kernel) in DOT_KERNELS:
            return _of_dots(self.kernel, sparse_product(a, b, self.origin))
        if type(self.kernel) is not RBFKernel:
            return self._filled_in_blocks(a, b)
        gamma = self.kernel.gamma
        left, right = (tensor_like(x.astype(float).power(2).sum(1), self.origin) for x in (a, b))
        exponent = sparse_product(a, b, self.origin).mul_(2)
        exponent.sub_(left[:, None]).sub_(right).mul_(gamma * math.log2(math.e))
        # Only overflow gives NaN, and a row that large is far from all that were trained on.
        values = exponent.nan_to_num_(-math.inf).clamp_(SMALLEST_EXPONENT, 0.0).exp2_()
        if len(far_b := is_far(gamma * right).nonzero()) and len(
            far_a := is_far(gamma * left).nonzero()
        ):
            rows = (x[far[:, 0].cpu().numpy()] for x, far in ((a, far_a), (b, far_b)))
            values[far_a, far_b.T] = self._filled_in_blocks(*rows)
        return values

    def _filled_in_blocks(self, a: Any, b: Any) -> Tensor:
        bands = chunks(a, FILLED_ROWS)
        strips = ([self._filled(band, x) for band in bands] for x in chunks(b, FILLED_ROWS))
        return torch.cat(list(map(torch.cat, strips)), 1)

    def _filled(self, a: Any, b: Any) -> Tensor:
        if type(self.kernel) in (LaplacianKernel, RBFKernel):  # columns of zeros add no distance
            used = np.union1d(a.indices, b.indices)
            a, b = a[:, used], b[:, used]
        elif b.shape[1] > MAX_FILLED_WIDTH:
            raise ValueError(
                f"a custom kernel is given dense rows, so it takes sparse input of at most "
                f"{MAX_FILLED_WIDTH:,} columns, not {b.shape[1]:,}"
            )
        a, b = dense_like(a, self.origin), dense_like(b, self.origin)
        if type(self.kernel) is RBFKernel:
            return rbf_kernel_by_differences(a, b, self.kernel.gamma)
        return self.kernel(a, b)


def kernel_tiles(kernel: nn.Module, origin: Tensor, sparse: bool = False) -> Tiles:
    """The fastest tiles for a kernel. A subclass may change the formula, so it gets plain ones."""
    if sparse:
        return SparseTiles(kernel, origin)
    if type(kernel) is RBFKernel:
        return RBFTiles(kernel, origin)
    return (DotTiles if type(kernel) in DOT_KERNELS else Tiles)(kernel, origin)


def _of_dots(kernel: nn.Module, dots: Tensor) -> Tensor:
    if isinstance(kernel, PolynomialKernel):
        return dots.mul_(kernel.gamma).add_(kernel.coef0).pow_(kernel.degree)
    if isinstance(kernel, SigmoidKernel):
        return dots.mul_(kernel.gamma).add_(kernel.coef0).tanh_()
    return dots
