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
from torchsvm.functional.task_losses import epsilon_insensitive_losses, multilabel_hinge_losses

__all__ = [
    "class_pairs",
    "epsilon_insensitive_losses",
    "hinge_loss",
    "hinge_losses",
    "laplacian_kernel",
    "linear_kernel",
    "multilabel_hinge_losses",
    "polynomial_kernel",
    "rbf_kernel",
    "sigmoid_kernel",
    "smooth_hinge_losses",
    "vote",
]
