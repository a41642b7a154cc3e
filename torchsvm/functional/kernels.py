"""Differentiable Gram matrices: ``(..., n, d)`` and ``(..., m, d)`` give ``(..., n, m)``."""

import torch
from torch import Tensor


def linear_kernel(x: Tensor, z: Tensor) -> Tensor:
    """``x.z``

    >>> linear_kernel(torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, 4.0]]))
    tensor([[11.]])
    """
    return x @ z.transpose(-1, -2)


def polynomial_kernel(
    x: Tensor, z: Tensor, gamma: Tensor | float, degree: int = 3, coef0: Tensor | float = 0.0
) -> Tensor:
    """``(gamma x.z + coef0)^degree``"""
    return (gamma * linear_kernel(x, z) + coef0) ** degree


def sigmoid_kernel(
    x: Tensor, z: Tensor, gamma: Tensor | float, coef0: Tensor | float = 0.0
) -> Tensor:
    """``tanh(gamma x.z + coef0)``"""
    return torch.tanh(gamma * linear_kernel(x, z) + coef0)


def rbf_kernel(x: Tensor, z: Tensor, gamma: Tensor | float) -> Tensor:
    """``exp(-gamma |x - z|^2)``"""
    # Far from the origin, the expanded square would cancel away every digit.
    centre = z.detach().mean(-2, keepdim=True)
    x, z = x - centre, z - centre
    norms = x.square().sum(-1, keepdim=True) + z.square().sum(-1).unsqueeze(-2)
    return torch.exp(-gamma * (norms - 2 * linear_kernel(x, z)).clamp_min(0))


def laplacian_kernel(x: Tensor, z: Tensor, gamma: Tensor | float) -> Tensor:
    """``exp(-gamma |x - z|_1)``, with the L1 distance as in scikit-learn."""
    if torch.compiler.is_compiling():  # ONNX has no L1 cdist, and compilers fuse this form
        return torch.exp(-gamma * (x.unsqueeze(-2) - z.unsqueeze(-3)).abs().sum(-1))
    return torch.exp(-gamma * torch.cdist(x, z, p=1))
