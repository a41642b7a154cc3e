"""The maths as pure functions."""

from torchsvm.functional.criterion import hinge_loss
from torchsvm.functional.kernels import (
    laplacian_kernel,
    linear_kernel,
    polynomial_kernel,
    rbf_kernel,
    sigmoid_kernel,
)
from torchsvm.functional.losses import damped_hinge_losses, hinge_losses
from torchsvm.functional.strategies import class_pairs, vote

__all__ = [
    "class_pairs",
    "damped_hinge_losses",
    "hinge_loss",
    "hinge_losses",
    "laplacian_kernel",
    "linear_kernel",
    "polynomial_kernel",
    "rbf_kernel",
    "sigmoid_kernel",
    "vote",
]
