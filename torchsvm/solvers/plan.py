"""Settles every "auto" of the settings from the data and the memory budget."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from torchsvm.data import Dataset
from torchsvm.functional.strategies import Strategy
from torchsvm.nn.kernel_names import named_kernel
from torchsvm.nn.kernels import (
    GammaKernel,
    LaplacianKernel,
    LinearKernel,
    PolynomialKernel,
    RBFKernel,
)
from torchsvm.settings import Settings
from torchsvm.tasks.objective import Objective
from torchsvm.tiles.origin import mean_without_outliers

MAX_EXACT_ROWS = 500_000  # the exact solver's time grows about with their square
MAX_EXACT_LINEAR_ROWS = 20_000  # beyond, a weight vector gets there sooner
MAX_PAIRED_CLASSES, MAX_PAIRED_KERNEL_CLASSES = 32, 128  # the latter share support vectors
MAX_PAIRED_WEIGHTS = 1 << 20  # every step touches them all
MAX_COMPONENTS = 2048
TINY_WORK = 1 << 24  # multiply-adds in a Gram matrix for which float64 costs nothing
EPS = torch.finfo(torch.float32).eps
ROUNDING = 1e-4  # a relative error in rows or kernel values that no score will show
FAR_ROUNDING = 1e-2  # the same for one row's own kernel values, which only its score rests on


@dataclass(frozen=True)
class Plan:
    """`features` is never "auto" here, and `size` counts landmarks or Fourier features."""

    objective: Objective
    kernel: nn.Module
    features: str
    size: int
    dtype: torch.dtype
    reason: str

    def describe(self) -> str:
        model = {
            "exact": "the exact expansion over support vectors",
            "linear": "a linear model",
            "nystrom": f"{self.size:,} Nystrom landmarks",
            "fourier": f"{self.size:,} Fourier features",
        }[self.features]
        parts = [model + self.reason, type(self.kernel).__name__]
        if isinstance(self.kernel, GammaKernel):
            parts[-1] += f" with gamma {float(self.kernel.gamma):.4g}"
        if self.objective.num_classes > 2:
            parts.append(self.objective.strategy)
        return ", ".join([*parts, str(self.dtype).removeprefix("torch.")])


def make_plan(
    settings: Settings, data: Dataset, dtype: torch.dtype, streamed: bool = False
) -> Plan:
    """`streamed` means that rows come in batches of the user's choosing, so the size is fixed."""
    if not len(data) or not data.num_features:
        raise ValueError(f"the input is empty: {len(data)} rows of {data.num_features} features")
    if (data.num_classes if streamed else np.count_nonzero(data.class_counts)) < 2:
        raise ValueError("the labels hold only one class; an SVM needs at least two")
    kernel = make_kernel(settings, data)
    features, reason = _features(settings, data, kernel, streamed)
    strategy = _strategy(settings, data, features)
    squared = settings.loss == "squared_hinge"
    objective = Objective(strategy, data.num_classes, settings.C, squared, settings.fit_intercept)
    size = 0
    if features in ("nystrom", "fourier"):
        # Whitening holds about ten float32 matrices of this size.
        affordable = min(MAX_COMPONENTS, math.isqrt(int(settings.memory_mb * 2**20 / 40)))
        size = settings.n_components or max(affordable, 16)
        size = min(size, len(data)) if features == "nystrom" else size
    dtype = _dtype(settings, data, kernel, features == "exact", dtype)
    plan = Plan(objective, kernel.to(dtype), features, size, dtype, reason)
    _check_size(plan, settings, data)
    return plan


def make_kernel(settings: Settings, data: Dataset) -> nn.Module:
    """A float64 kernel of its own, with gamma fixed."""
    if isinstance(settings.kernel, nn.Module):
        kernel = copy.deepcopy(settings.kernel).cpu().eval().requires_grad_(False)
    else:
        options = {name: getattr(settings, name) for name in ("gamma", "degree", "coef0")}
        kernel = named_kernel(settings.kernel, **options)
    for part in kernel.modules():
        if isinstance(part, GammaKernel) and not part.is_set:
            part.double().adapt(data.num_features, torch.tensor(data.variance, dtype=torch.float64))
    return kernel.double()


def _features(
    settings: Settings, data: Dataset, kernel: nn.Module, streamed: bool
) -> tuple[str, str]:
    is_linear = type(kernel) is LinearKernel
    if settings.features == "linear" and not is_linear:
        raise ValueError("features='linear' needs kernel='linear'")
    if settings.features == "fourier" and not isinstance(kernel, RBFKernel | LaplacianKernel):
        raise ValueError("Fourier features need the rbf or laplacian kernel; nystrom takes any")
    if settings.features == "exact" and (streamed or settings.n_components):
        cause = "all rows at once" if streamed else "no n_components"
        raise ValueError(f"features='exact' takes {cause}; use 'nystrom' or 'fourier'")
    if settings.features != "auto":
        return settings.features, ""
    fixed = "linear" if is_linear else "nystrom"
    if streamed and type(kernel) is RBFKernel and len(data) < (settings.n_components or 256):
        return "fourier", " (too few rows to draw landmarks from)"
    if streamed or settings.n_components:
        return fixed, ""
    limit = MAX_EXACT_LINEAR_ROWS if is_linear else MAX_EXACT_ROWS
    if len(data) > limit:
        return fixed, "" if is_linear else f" (more than {limit:,} rows)"
    needed = _exact_megabytes(data, _strategy(settings, data, "exact"))
    if needed > settings.memory_mb:
        return fixed, f" (the exact expansion would need {needed:,.0f} MB)"
    return "exact", ""


def _exact_megabytes(data: Dataset, strategy: Strategy) -> float:
    """Copies of the rows (embedded, in a pass, as support vectors), and each row's solver state."""
    rows = data.nbytes if data.is_sparse else 4 * len(data) * data.num_features
    state = 4 * data.num_classes + 150 if strategy == "ovo" else 80 * data.num_classes
    return ((3 + data.on_disk) * rows + len(data) * state) / 2**20


def _strategy(settings: Settings, data: Dataset, features: str) -> Strategy:
    classes = data.num_classes
    if classes == 2:
        return "ovo"
    if settings.strategy != "auto":
        return settings.strategy
    if features == "linear" and data.num_features * math.comb(classes, 2) > MAX_PAIRED_WEIGHTS:
        return "ova"
    is_expansion = features == "exact" and settings.kernel != "linear"
    limit = MAX_PAIRED_KERNEL_CLASSES if is_expansion else MAX_PAIRED_CLASSES
    return "ovo" if classes <= limit else "ova"


def _check_size(plan: Plan, settings: Settings, data: Dataset) -> None:
    """Refuse, before anything is allocated, a model that the budget cannot hold."""
    columns, what = plan.objective.columns, plan.describe()
    if plan.features == "exact":
        paired = plan.objective.strategy == "ovo"
        # Sorting, scoring and voting all keep a few hundred values for each pair.
        needed = (4 * len(data) * data.num_classes + 2048 * columns * paired) / 2**20
    else:
        width = plan.size or data.num_features
        frequencies = 2 * data.num_features * (plan.features == "fourier")
        needed = (
            4 * (columns * (6 * width + 1024) + plan.size * (6 * plan.size + frequencies)) / 2**20
        )
    if needed > settings.memory_mb and needed > 64:
        raise ValueError(
            f"{what}, with {columns:,} score columns, needs about {needed:,.0f} MB, but memory_mb "
            f"is {settings.memory_mb:,.0f}; raise it, or choose a smaller model or another strategy"
        )


def _dtype(
    settings: Settings, data: Dataset, kernel: nn.Module, exact: bool, dtype: torch.dtype
) -> torch.dtype:
    """float32, unless its rounding would show in the scores."""
    sample: Any = data.take(np.linspace(0, len(data) - 1, min(len(data), 256), dtype=int)).x
    is_tiny = len(data) ** 2 * data.num_features <= TINY_WORK
    if dtype == torch.float64 or (sample.dtype == np.float64 and is_tiny):
        return torch.float64
    sample = sample.astype(np.float64)
    length = float((sample * sample).sum()) / sample.shape[0]
    spread = length if data.is_sparse else float(sample.var(0).sum())
    if EPS * math.sqrt(length) > ROUNDING * math.sqrt(spread) > 0:  # far from the origin
        return torch.float64
    size = 1.0  # of the numbers that a kernel value is rounded against
    if type(kernel) is RBFKernel:
        size += float(kernel.gamma) * spread
    elif isinstance(kernel, PolynomialKernel):
        size = (float(kernel.gamma) * length + abs(kernel.coef0)) ** kernel.degree
    elif type(kernel) is LinearKernel:
        size = (spread if settings.fit_intercept else length) * exact
    reach = settings.C * math.sqrt(len(data)) if exact else 100
    if EPS * size * reach > 2 * settings.tol or _has_far_rows(
        data, sample, kernel, exact, settings.C
    ):
        return torch.float64
    return torch.float32


def _has_far_rows(data: Dataset, sample: Any, kernel: nn.Module, exact: bool, C: float) -> bool:
    """Whether float32 would lose some row's kernel values, however well it holds the usual ones."""
    origin = None if data.is_sparse else mean_without_outliers(sample)
    farthest = data.largest_square_distance(origin, len(data) if exact else MAX_EXACT_ROWS)
    if type(kernel) is RBFKernel:
        return EPS * float(kernel.gamma) * farthest > ROUNDING
    offsets = sample if origin is None else sample - origin
    usual = float(np.quantile((offsets * offsets).sum(1), 0.9))
    growth = max(kernel.degree if isinstance(kernel, PolynomialKernel) else 1, 1)
    if exact and type(kernel) is LinearKernel and EPS * farthest * C > FAR_ROUNDING:
        return True
    return farthest > usual * (FAR_ROUNDING / EPS) ** (1 / growth) > 0
