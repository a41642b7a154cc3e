"""Settles every "auto" of the settings from the data and the memory budget."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from torchsvm.data import Dataset
from torchsvm.nn.kernel_names import kernel_in_words, named_kernel
from torchsvm.nn.kernels import adapt_gammas, traits_of
from torchsvm.settings import Settings
from torchsvm.solvers.dtype import needs_float64
from torchsvm.solvers.exact import needs
from torchsvm.solvers.fixed_choice import fixed_bytes, fixed_method, prefers_weights
from torchsvm.tasks import Task

MAX_EXACT_ROWS = 500_000  # the exact solver's time grows about with their square
MAX_COMPONENTS = 2048  # whitening them takes a second, and grows with their cube
LEAST_COMPONENTS = 16  # a budget too small for these is too small to mean
LEAST_LANDMARK_ROWS = 256  # a first chunk with fewer would cap the model for good
SMALL_MEGABYTES = 64  # the estimates are too rough to refuse a model over less

# Where batches come from: the solver, a user's loader, or the solver for a single pass.
Feed = Literal["solver", "loader", "one pass"]


@dataclass(frozen=True, eq=False)
class Plan:
    """What to train.

    Attributes:
        task: With its own choices made.
        weights: The factor on C for each stratum.
        kernel: A copy of its own, with gamma fixed.
        features: As in the settings, but never "auto".
        size: The number of landmarks or Fourier features.
        reason: Why the model is not the exact one, if the default chose so.
        method: Which solver trains a fixed-size model.
    """

    settings: Settings
    feed: Feed
    task: Task
    weights: np.ndarray
    kernel: nn.Module
    features: str
    size: int
    dtype: torch.dtype
    reason: str
    method: str

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights))

    def choices(self) -> dict[str, Any]:
        """Plain values from which `make_plan` gives this plan again, whatever the defaults."""
        own = {name: getattr(self, name) for name in ("features", "size", "reason", "method")}
        task = {key: value for key, value in self.task.fields().items() if key != "classes"}
        return own | {"dtype": str(self.dtype).removeprefix("torch."), "task": task}

    def describe(self) -> str:
        model = {
            "exact": "the exact expansion over support vectors",
            "linear": "a linear model",
            "nystrom": f"{self.size:,} Nystrom landmarks",
            "fourier": f"{self.size:,} Fourier features",
        }[self.features]
        parts = model + self.reason, kernel_in_words(self.kernel), *self.task.describe()
        return ", ".join([*parts, self.choices()["dtype"]])


def make_plan(
    settings: Settings,
    task: Task,
    data: Dataset,
    dtype: torch.dtype = torch.float32,
    feed: Feed = "solver",
    choices: dict[str, Any] | None = None,
) -> Plan:
    """It refuses what cannot be trained. A run that goes on passes the `choices` it began with."""
    if not len(data) or not data.num_features:
        raise ValueError(f"the input is empty: {len(data)} rows of {data.num_features} features")
    weights = task.stratum_weights(settings, data.stratum_sizes)
    task.check(data.stratum_sizes, data.total_weights * weights, more_may_come=feed == "one pass")
    kernel = make_kernel(settings, data)
    if choices is not None:
        task = task.from_fields(task.planned(settings, None, False).fields() | choices["task"])
        features, size, reason = (choices[name] for name in ("features", "size", "reason"))
        dtype = getattr(torch, choices["dtype"])
        own = features, size, dtype, reason, choices.get("method", "sgd")  # 0.3 had no other
        return Plan(settings, feed, task, weights, kernel.to(dtype), *own)

    summed_weights = data.num_features if traits_of(kernel).form == "linear" else None
    exact_task = task.planned(settings, summed_weights, shares_rows=True)
    features, reason = _features(settings, exact_task, data, kernel, feed != "solver")
    task, size = exact_task, 0
    if features != "exact":
        task = task.planned(settings, data.num_features if features == "linear" else None, False)
    if features in ("nystrom", "fourier"):
        # Whitening holds about ten float32 matrices of this size.
        affordable = min(MAX_COMPONENTS, math.isqrt(int(settings.memory_mb * 2**20 / 40)))
        size = settings.n_components or max(affordable, LEAST_COMPONENTS)
        size = min(size, len(data)) if features == "nystrom" else size
    if dtype != torch.float64:
        is_wide = needs_float64(settings, data, kernel, features == "exact")
        dtype = torch.float64 if is_wide else torch.float32
    own = features, size, dtype, reason, fixed_method(settings, task, data, size, feed)
    plan = Plan(settings, feed, task, weights, kernel.to(dtype), *own)
    _check_size(plan, data)
    return plan


def for_loader(plan: Plan, batch_rows: int) -> Plan:
    """The plan for a loader with batches of this size."""
    return replace(plan, settings=replace(plan.settings, batch_size=batch_rows))


def make_kernel(settings: Settings, data: Dataset) -> nn.Module:
    """A float64 kernel of its own, with gamma fixed."""
    if isinstance(settings.kernel, nn.Module):
        kernel = copy.deepcopy(settings.kernel).cpu().eval().requires_grad_(False)
    else:
        options = {name: getattr(settings, name) for name in ("gamma", "degree", "coef0")}
        kernel = named_kernel(settings.kernel, **options)
    adapt_gammas(kernel, data.num_features, lambda: data.variance)
    return kernel.double()


def _features(
    settings: Settings, task: Task, data: Dataset, kernel: nn.Module, streamed: bool
) -> tuple[str, str]:
    """`streamed` means that the rows come in pieces, so that the model's size must be fixed."""
    traits = traits_of(kernel)
    is_linear = traits.form == "linear"
    if settings.features == "linear" and not is_linear:
        raise ValueError("features='linear' needs kernel='linear'")
    if settings.features == "fourier" and traits.spectrum is None:
        raise ValueError("Fourier features need the rbf or laplacian kernel; nystrom takes any")
    if settings.features == "exact" and (streamed or settings.n_components):
        cause = "all rows at once" if streamed else "no n_components"
        raise ValueError(f"features='exact' takes {cause}; use 'nystrom' or 'fourier'")
    if settings.features != "auto":
        return settings.features, ""
    fixed = "linear" if is_linear else "nystrom"
    has_few_rows = len(data) < (settings.n_components or LEAST_LANDMARK_ROWS)
    if streamed and traits.form == "gaussian" and has_few_rows:
        return "fourier", " (too few rows to draw landmarks from)"
    if streamed or settings.n_components:
        return fixed, ""
    if is_linear and prefers_weights(settings, task, data):
        return fixed, ""
    if len(data) > MAX_EXACT_ROWS:
        return fixed, f" (more than {MAX_EXACT_ROWS:,} rows)"
    needed = needs.usual_bytes(data, task) / 2**20
    if needed > settings.memory_mb:
        return fixed, f" (the exact expansion would need {needed:,.0f} MB)"
    return "exact", ""


def _check_size(plan: Plan, data: Dataset) -> None:
    """Refuse, before anything is allocated, a model that the budget cannot hold."""
    task, budget = plan.task, plan.settings.memory_mb
    if plan.features == "exact":
        needed = needs.least_bytes(data, task)
    else:
        needed = fixed_bytes(task, data, plan.features, plan.size)
    if needed / 2**20 > max(budget, SMALL_MEGABYTES):
        raise ValueError(
            f"{plan.describe()}, with {task.outputs:,} outputs, needs about {needed / 2**20:,.0f} "
            f"MB, but memory_mb is {budget:,.0f}; raise it, or choose a smaller model or another "
            "strategy"
        )
