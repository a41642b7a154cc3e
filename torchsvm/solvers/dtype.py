"""Whether float32's rounding would show in a model's scores."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from torchsvm.data import Dataset
from torchsvm.data.dataset import OVERFLOW
from torchsvm.data.errors import DataError
from torchsvm.nn.kernels import traits_of
from torchsvm.settings import Settings
from torchsvm.solvers.newton.needs import GAP_PER_TOL
from torchsvm.tasks import Task
from torchsvm.tiles.origin import mean_without_outliers

EPS = torch.finfo(torch.float32).eps
TINY_WORK = 1 << 24  # multiply-adds in a Gram matrix for which float64 costs nothing
SMALL_VALUES = 1 << 20  # of all rows, for which it costs a linear model little
SAMPLE_ROWS = 256  # the usual row's size is needed only to within a factor of two
SEARCHED_ROWS = 500_000  # for outliers; a fixed-size model's landmarks come from far fewer
ROUNDING = 1e-4  # a relative error in rows or kernel values that no score will show
FAR_ROUNDING = 1e-2  # the same for one row's own kernel values, which only its score rests on
COPIES_REACH = 1000  # merged coefficients of opposite sign cancel, and each step rounds them again
WHITENED_REACH = 100  # stands in for a fixed-size model's summed coefficients, which C hardly moves


def refuse_overflow(data: Dataset) -> None:
    """A stray value is cut to size, but most rows cannot be."""
    sample = _sample(data)
    with np.errstate(over="ignore"):
        if sample.dtype == np.float64 and np.isinf((sample * sample).sum(1)).mean() > 1 / 2:
            raise DataError(OVERFLOW)


def needs_float64(
    settings: Settings, task: Task, data: Dataset, kernel: Any, solved: int, copies: int = 0
) -> bool:
    """`solved` rows share a dual problem, or 0 in a fixed-size model. Up to `copies` are merged."""
    exact, form = solved > 0, traits_of(kernel).form
    if form == "table":
        return bool(kernel.values.dtype == np.float64)
    sample = _sample(data)
    if sample.dtype == np.float64 and len(data) ** 2 * data.num_features <= TINY_WORK:
        return True
    # Where a plane fits all rows, their rounding times C is most of the objective.
    is_small = len(data) * data.num_features <= SMALL_VALUES
    is_plane = form == "linear" and not exact
    if is_plane and is_small and EPS * settings.C * len(data) > settings.tol * GAP_PER_TOL:
        return True
    sample = sample.astype(np.float64)
    length = float((sample * sample).sum()) / sample.shape[0]
    spread = length if data.is_sparse else float(sample.var(0).sum())
    if EPS * math.sqrt(length) > ROUNDING * math.sqrt(spread) > 0:  # far from the origin
        return True
    size = 1.0  # of the numbers that a kernel value is rounded against
    if form == "gaussian":
        size += float(kernel.gamma) * spread
    elif form == "dots":
        ends = torch.tensor([length, -length], dtype=torch.float64, device="cpu")
        size = float(kernel.of_dots_(ends).abs().max())
    elif form == "linear":
        size = (spread if settings.has_free_bias and task.is_balanced else length) * exact
    reach = settings.C * math.sqrt(solved) if exact else WHITENED_REACH
    reach = max(reach, COPIES_REACH * settings.C * copies)
    if EPS * size * reach > 2 * settings.tol * task.finest_unit:
        return True
    # Under a Gaussian, a far row's coefficient is at most about its target.
    allowed = min(max(ROUNDING, settings.tol * FAR_ROUNDING), FAR_ROUNDING) if exact else ROUNDING
    return _has_far_rows(data, sample, kernel, settings.C if exact else None, allowed)


def _sample(data: Dataset) -> Any:
    return data.take(np.linspace(0, len(data) - 1, min(len(data), SAMPLE_ROWS), dtype=int)).x


def _has_far_rows(
    data: Dataset, sample: Any, kernel: nn.Module, exact_C: float | None, allowed: float
) -> bool:
    """Whether float32 would lose some row's kernel values, however well it holds the usual ones."""
    origin, traits = None if data.is_sparse else mean_without_outliers(sample), traits_of(kernel)
    farthest = data.largest_square_distance(origin, len(data) if exact_C else SEARCHED_ROWS)
    if traits.form == "gaussian":
        return EPS * float(kernel.gamma) * farthest > allowed  # type: ignore[arg-type]
    if exact_C and traits.form == "linear" and EPS * farthest * exact_C > FAR_ROUNDING:
        return True
    offsets = sample if origin is None else sample - origin
    usual = float(np.quantile((offsets * offsets).sum(1), 0.9))
    return farthest > usual * (FAR_ROUNDING / EPS) ** (1 / max(traits.degree, 1)) > 0
