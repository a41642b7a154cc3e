"""The inverse Cholesky factor, which both solvers precondition with."""

import torch
from torch import Tensor

from torchsvm.functional.products import product

LEAF = 64


def invert_factor(matrix: Tensor, root: Tensor) -> Tensor:
    """Fill `root` so that ``root @ root.mT`` inverts `matrix`. Tells which have no such root.

    This is Cholesky by halves, in matrix products. At these sizes LAPACK's own inverse is slower,
    and its threads stall a hundredfold when another program wants a core.
    """
    size = matrix.shape[1]
    if size <= LEAF or not matrix.is_cpu:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
        root.copy_(torch.linalg.solve_triangular(factor, identity, upper=False).mT)
        return failed > 0
    a, b = slice(size // 2), slice(size // 2, size)
    failed = invert_factor(matrix[:, a, a], root[:, a, a])
    below = product(matrix[:, b, a], root[:, a, a].mT)
    failed |= invert_factor(matrix[:, b, b] - product(below, below), root[:, b, b])
    root[:, a, b] = product(product(root[:, a, a], below), root[:, b, b].mT).neg_()
    return failed
