"""The maths as pure functions."""

from torchsvm.functional.batch_loss import hinge_loss
from torchsvm.functional.kernels import (
    laplacian_kernel,
    linear_kernel,
    polynomial_kernel,
    rbf_kernel,
    sigmoid_kernel,
)
from torchsvm.functional.row_losses import hinge_losses
from torchsvm.functional.smooth_hinge import smooth_hinge_losses
from torchsvm.functional.strategies import class_pairs, vote

__all__ = [
    "class_pairs",
    "hinge_loss",
    "hinge_losses",
    "laplacian_kernel",
    "linear_kernel",
    "polynomial_kernel",
    "rbf_kernel",
    "sigmoid_kernel",
    "smooth_hinge_losses",
    "vote",
]
