"""Differentiable Gram matrices: ``(..., n, d)`` and ``(..., m, d)`` give ``(..., n, m)``."""

import math

import torch
from torch import Tensor

TYPICAL_OF = 15  # rows; their median holds against seven outliers, and is quick to sort
# A million such squares sum to under float32's limit of 3e38. The float64 value must itself stay
# under that limit, because ONNX writes constants in float32.
LARGEST = {torch.float32: 1e16, torch.float64: 1e38}
# A rounding error in the RBF kernel's exponent is a relative error in its value. Past this one,
# float64 would keep fewer digits than float32 usually does.
FAR = 1e-6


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
    centre = typical_row(z.detach())
    x, z = without_overflow(x - centre), without_overflow(z - centre)
    norms = x.square().sum(-1, keepdim=True) + z.square().sum(-1).unsqueeze(-2)
    return torch.exp(-gamma * (norms - 2 * linear_kernel(x, z)).clamp_min(0))


def rbf_kernel_by_differences(x: Tensor, z: Tensor, gamma: Tensor | float) -> Tensor:
    """`rbf_kernel`, many times slower, but right even between rows that are far from all others."""
    if torch.compiler.is_compiling():
        return torch.exp(-gamma * (x.unsqueeze(-2) - z.unsqueeze(-3)).square().sum(-1))
    return torch.exp(-gamma * torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist") ** 2)


def is_far(exponents: Tensor) -> Tensor:
    """Which rows need `rbf_kernel_by_differences`, from ``gamma |row - typical row|^2``.

    Only float64 is judged, because training takes float64 wherever a row is far for float32.
    """
    return exponents.double() * torch.finfo(torch.float64).eps > FAR


def typical_row(x: Tensor) -> Tensor:
    """``(..., 1, d)``: a point among the rows. Unlike their mean, an outlier cannot move it."""
    ranked = x[..., :: 1 + x.shape[-2] // TYPICAL_OF, :].sort(-2).values
    middle = ranked.shape[-2] // 2
    return ranked[..., middle : middle + 1, :].sum(-2, keepdim=True)  # of no rows, the origin


def without_overflow(x: Tensor, in_place: bool = False) -> Tensor:
    """Values cut to where their squares can be summed. There, an RBF kernel has long been 0."""
    limit = LARGEST.get(x.dtype, math.inf)
    return x.clamp_(-limit, limit) if in_place else x.clamp(-limit, limit)


def laplacian_kernel(x: Tensor, z: Tensor, gamma: Tensor | float) -> Tensor:
    """``exp(-gamma |x - z|_1)``, with the L1 distance as in scikit-learn."""
    if torch.compiler.is_compiling():  # ONNX has no L1 cdist, and compilers fuse this form
        return torch.exp(-gamma * (x.unsqueeze(-2) - z.unsqueeze(-3)).abs().sum(-1))
    return torch.exp(-gamma * torch.cdist(x, z, p=1))
