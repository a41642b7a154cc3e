"""What errors count against in the tasks that have no margin."""

import torch
from torch import Tensor

from torchsvm.solvers.exact.problems import Duals, total

ROWS, QUANTILE = 1024, 0.75  # of the residuals
RESIDUALS, MOST_UNIT = 2, 0.4  # the default tol then costs at most about 0.002 of R2
LEAST_UNIT = 0.01  # of the scores' size; there the default tol has become LIBSVM's
ONE_CLASS_UNIT = 0.15  # its scores are nearly level among the rows, yet must rank them
LEAST_REACH = 0.03  # of the scores' size; far less stalls a narrow kernel, and more adds rounding
FINEST_ERROR = 3e-5  # of the scores' size; below, float32 rounds it away and float64 crawls
ON_THRESHOLD = 256  # roundings of a one-class score; its sums in training err by fewer


def typical_residual(duals: Duals, first: int, bias: Tensor) -> Tensor:
    """For each output, among the rows from `first` on."""
    some = duals.map(lambda values: values[..., first : first + ROWS])
    residuals = (some.target - some.scores - bias).abs_()
    residuals.masked_fill_(some.upper == some.lower, torch.nan)
    return residuals.nanquantile(QUANTILE, 2, keepdim=True).nan_to_num_(1)


def of_regression(typical: Tensor) -> Tensor:
    """In deviations of the target. The best-fitted of several targets decides."""
    return (RESIDUALS * typical).clamp_(LEAST_UNIT, MOST_UNIT).amin(1, keepdim=True)


def of_one_class(
    typical: Tensor, duals: Duals, kernel_size: float, tolerance: float
) -> tuple[Tensor, Tensor]:
    """The unit and the reach of `DualDescent`."""
    mass = total(duals.coef).clamp_min(1e-30)
    rounding = torch.finfo(mass.dtype).eps ** 0.5 * kernel_size * mass  # where the terms cancel
    size = (total(duals.coef * duals.scores) / mass).abs().maximum(rounding)
    unit = typical.maximum(LEAST_UNIT * size) * ONE_CLASS_UNIT
    return unit.maximum(FINEST_ERROR * size / tolerance), typical.maximum(LEAST_REACH * size)
