"""Tiles between SciPy rows."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from torchsvm.functional.kernels import is_far, rbf_kernel_by_differences
from torchsvm.linalg import Rows, chunks, dense_like, host_rows, sparse_product, tensor_like
from torchsvm.tiles.dense import SMALLEST_EXPONENT, Tiles

SPARSE_TILE = 1 << 23  # values; slicing sparse rows is slow, so it is done seldom
FILLED_ROWS, MAX_FILLED_WIDTH = 256, 1 << 16  # a block of sparse rows, filled in, stays at 64 MB


class SparseTiles(Tiles):
    """Any kernel on SciPy rows. Only `origin`'s device and dtype are used."""

    def __init__(self, kernel: nn.Module, origin: Tensor) -> None:
        super().__init__(kernel, origin)
        self.size = SPARSE_TILE

    def embed(self, x: Any) -> Rows:
        return csr_array(host_rows(x))

    def tile(self, a: Any, b: Any) -> Tensor:
        if self.traits.form in ("linear", "dots"):
            return self.kernel.of_dots_(sparse_product(a, b, self.origin))
        if self.traits.form != "gaussian":
            return self._filled_in_blocks(a, b)
        gamma = self.kernel.gamma
        left, right = (tensor_like(x.astype(float).power(2).sum(1), self.origin) for x in (a, b))
        exponent = sparse_product(a, b, self.origin).mul_(2)
        exponent.sub_(left[:, None]).sub_(right).mul_(gamma * math.log2(math.e))
        # Only overflow gives NaN, and a row that large is far from all that were trained on.
        values = exponent.nan_to_num_(-math.inf).clamp_(SMALLEST_EXPONENT, 0.0).exp2_()
        far_a, far_b = (is_far(gamma * lengths).nonzero() for lengths in (left, right))
        if len(far_a) and len(far_b):
            rows = (x[far[:, 0].cpu().numpy()] for x, far in ((a, far_a), (b, far_b)))
            values[far_a, far_b.T] = self._filled_in_blocks(*rows)
        return values

    def _filled_in_blocks(self, a: Any, b: Any) -> Tensor:
        bands = chunks(a, FILLED_ROWS)
        strips = ([self._filled(band, x) for band in bands] for x in chunks(b, FILLED_ROWS))
        return torch.cat(list(map(torch.cat, strips)), 1)

    def _filled(self, a: Any, b: Any) -> Tensor:
        if self.traits.ignores_empty_columns:
            used = np.union1d(a.indices, b.indices)
            a, b = a[:, used], b[:, used]
        elif b.shape[1] > MAX_FILLED_WIDTH:
            raise ValueError(
                f"a custom kernel is given dense rows, so it takes sparse input of at most "
                f"{MAX_FILLED_WIDTH:,} columns, not {b.shape[1]:,}"
            )
        a, b = dense_like(a, self.origin), dense_like(b, self.origin)
        if self.traits.form == "gaussian":
            return rbf_kernel_by_differences(a, b, self.kernel.gamma)
        return self.kernel(a, b)
