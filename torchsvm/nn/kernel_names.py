"""Kernels by the names that configs and model files use."""

import copy
from typing import Any

import torch
from torch import nn

from torchsvm.nn.kernels import (
    GammaKernel,
    LaplacianKernel,
    LinearKernel,
    PolynomialKernel,
    RBFKernel,
    SigmoidKernel,
)

_KERNELS: dict[str, tuple[type[nn.Module], tuple[str, ...]]] = {
    "linear": (LinearKernel, ()),
    "rbf": (RBFKernel, ("gamma", "learn_gamma")),
    "laplacian": (LaplacianKernel, ("gamma", "learn_gamma")),
    "sigmoid": (SigmoidKernel, ("gamma", "learn_gamma", "coef0")),
    "poly": (PolynomialKernel, ("gamma", "learn_gamma", "degree", "coef0")),
}


def named_kernel(name: str, dtype: torch.dtype = torch.float64, **options: Any) -> nn.Module:
    """The kernel of this name, given those of the options that it takes."""
    kind, takes = _KERNELS[name]
    chosen = {key: value for key, value in options.items() if key in takes}
    return kind(**chosen, dtype=dtype) if takes else kind()


def describe_kernel(kernel: nn.Module) -> dict[str, Any]:
    """What a kernel's state dict leaves unsaid."""
    for name, (kind, takes) in _KERNELS.items():
        if type(kernel) is kind:
            return {"name": name} | {
                key: getattr(kernel, key) for key in takes if "gamma" not in key
            }
    return {"custom": f"{type(kernel).__module__}.{type(kernel).__qualname__}"}


def kernel_in_words(kernel: nn.Module) -> str:
    name = type(kernel).__name__
    return (
        f"{name} with gamma {float(kernel.gamma):.4g}" if isinstance(kernel, GammaKernel) else name
    )


def restore_kernel(description: dict[str, Any], custom: nn.Module | None) -> nn.Module:
    """A kernel that is ready for the state dict. Code is never imported on a file's say-so."""
    if "custom" not in description:
        return named_kernel(**description, gamma=1.0)
    if custom is None:
        raise ValueError(
            f"this model uses the custom kernel {description['custom']}; "
            "pass an instance of it as kernel="
        )
    return copy.deepcopy(custom)
