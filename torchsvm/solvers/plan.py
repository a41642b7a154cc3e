"""Settles every "auto" of the settings from the data and the memory budget."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from torchsvm.data import Dataset
from torchsvm.nn.kernel_names import kernel_in_words, named_kernel
from torchsvm.nn.kernels import adapt_gammas, traits_of
from torchsvm.settings import HARD_C, Settings
from torchsvm.solvers.dtype import needs_float64, refuse_overflow
from torchsvm.solvers.exact import needs
from torchsvm.solvers.exact.copies import most_copies
from torchsvm.solvers.fixed_choice import fixed_bytes, fixed_method, prefers_weights
from torchsvm.solvers.local import sizing
from torchsvm.tasks import Task

# The exact solver's time grows about with the square of the rows. With this many cells' rows, it
# takes ten times as long as the cells do.
MAX_EXACT_ROWS, MAX_EXACT_CELLS = 500_000, 128
MAX_COMPONENTS = 2048  # whitening them takes a second, and grows with their cube
LEAST_COMPONENTS = 16  # a budget too small for these is too small to mean
LEAST_LANDMARK_ROWS = 256  # a first chunk with fewer would cap the model for good
# Beside cells, the whole space's model may hold this many weights, and have this many outputs.
MAX_BLENDED_WEIGHTS, MAX_BLENDED_OUTPUTS = 1 << 20, 5000
MEASURED_TARGETS, LEAST_MEASURED_ROWS = 1 << 20, 20_000  # fix a mean within 1% of a deviation
SMALL_MEGABYTES = 64  # the estimates are too rough to refuse a model over less

# Where batches come from: the solver, a user's loader, or the solver for a single pass.
Feed = Literal["solver", "loader", "one pass"]
_STORED = "features", "size", "reason", "method", "cell_rows", "caveat", "merges_copies"


@dataclass(frozen=True, eq=False)
class Plan:
    """What to train.

    Attributes:
        settings: In the units of the task's encoded problem.
        task: With its own choices made.
        weights: The factor on C for each stratum.
        kernel: A copy of its own, with gamma fixed.
        features: As in the settings, but never "auto".
        size: The number of landmarks or Fourier features.
        reason: Why the model is not the exact one, if the default chose so.
        method: Which solver trains a fixed-size model.
        cell_rows: About how many rows a local model's cell has.
        caveat: What the plan has given up for the memory's sake.
        merges_copies: Whether the exact solver takes equal rows as one.
        is_calibrated: Whether the model is to have probabilities.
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
    method: str = "sgd"  # the defaults are those of stored plans that lack the field
    cell_rows: int = 0
    caveat: str | None = None
    merges_copies: bool = False
    is_calibrated: bool = True

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights))

    @property
    def may_centre(self) -> bool:
        """Whether moving the origin leaves a linear model as it is."""
        return self.settings.has_free_bias and self.task.is_balanced

    def choices(self) -> dict[str, Any]:
        """Plain values from which `make_plan` gives this plan again, whatever the defaults."""
        own = {name: getattr(self, name) for name in _STORED}
        task = {key: value for key, value in self.task.fields().items() if key != "classes"}
        return own | {"dtype": str(self.dtype).removeprefix("torch."), "task": task}

    def describe(self) -> str:
        model = {
            "exact": "the exact expansion over support vectors",
            "local": f"local models over cells of about {self.cell_rows:,} rows"
            + f" beside {self.size:,} Nystrom landmarks" * bool(self.size),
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
    if settings.task not in ("auto", task.name):
        raise ValueError(f"the task is {settings.task}, but the targets were read for {task.name}")
    weights = task.stratum_weights(settings, data.stratum_sizes)
    task = _measured(task, settings, data)
    task.check(data.stratum_sizes, data.total_weights * weights, more_may_come=feed == "one pass")
    if choices is not None:
        task = task.from_fields(task.planned(settings, None, False).fields() | choices["task"])
    kernel, settings = make_kernel(settings, data), solver_settings(settings, task)
    if choices is not None:
        own = {name: choices[name] for name in _STORED if name in choices}
        dtype = getattr(torch, choices["dtype"])
        if feed != "one pass":  # any model can learn more rows
            began_as = replace(settings, features=own["features"], n_components=None)
            _check_features(began_as, kernel, feed)
        return Plan(settings, feed, task, weights, kernel.to(dtype), dtype=dtype, **own)

    _check_features(settings, kernel, feed)
    refuse_overflow(data)
    summed_weights = data.num_features if traits_of(kernel).form == "linear" else None
    task = task.planned(settings, summed_weights, shares_rows=True)
    needed_rows = cache(partial(sizing.needed_cell_rows, data))
    features, reason = _features(settings, task, data, kernel, feed != "solver", needed_rows)
    plan = Plan(settings, feed, task, weights, kernel, features, 0, dtype, reason)
    if copies := most_copies(data) if features == "exact" else 0:
        plan = replace(plan, merges_copies=True)
    elif features == "local":
        plan = _with_cells(plan, data, needed_rows())
    elif features != "exact":
        size = 0 if features == "linear" else _components(plan, data)
        task = task.planned(settings, size or data.num_features, False)
        plan = replace(plan, task=task, size=size)
    solved = len(data) if features == "exact" else plan.cell_rows
    if dtype != torch.float64:
        is_wide = needs_float64(settings, task, data, kernel, solved, copies)
        dtype = torch.float64 if is_wide else torch.float32
    method = fixed_method(settings, plan.task, data, plan.size, feed)
    plan = replace(plan, kernel=kernel.to(dtype), dtype=dtype, method=method)
    _check_size(plan, data)
    return plan


def solver_settings(settings: Settings, task: Task) -> Settings:
    return task.for_solvers(replace(settings, C=HARD_C) if math.isinf(settings.C) else settings)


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


def _measured(task: Task, settings: Settings, data: Dataset) -> Task:
    wanted = max(LEAST_MEASURED_ROWS, MEASURED_TARGETS // data.targets_of(np.arange(1)).size)
    rows = sizing.sampled(data, wanted) if wanted < len(data) else np.arange(len(data))
    weight = None if data.weight is None else data.weight[rows]
    return task.measured(settings, data.targets_of(rows), weight, float(data.total_weights.sum()))


def _check_features(settings: Settings, kernel: nn.Module, feed: Feed) -> None:
    features, traits = settings.features, traits_of(kernel)
    if settings.penalty == "l1" and feed != "solver":
        raise ValueError("penalty='l1' takes all rows at once")
    if traits.form == "table" and (features not in ("auto", "exact") or settings.n_components):
        raise ValueError("a precomputed or callable kernel needs features='exact'")
    if features == "linear" and traits.form != "linear":
        raise ValueError("features='linear' needs kernel='linear'")
    if features == "local" and traits.form == "linear":
        raise ValueError("features='local' needs a non-linear kernel")
    if features == "fourier" and traits.spectrum is None:
        raise ValueError("Fourier features need the rbf or laplacian kernel; nystrom takes any")
    has_size = features == "exact" and settings.n_components
    if has_size or (features in ("exact", "local") and feed != "solver"):
        cause = "no n_components" if feed == "solver" else "all rows at once"
        raise ValueError(f"features={features!r} takes {cause}; use 'nystrom' or 'fourier'")


def _features(
    settings: Settings,
    task: Task,
    data: Dataset,
    kernel: nn.Module,
    streamed: bool,
    cell_rows: Callable[[], int],
) -> tuple[str, str]:
    """`streamed` means that the rows come in pieces, so that the model's size must be fixed."""
    if settings.features != "auto":
        return settings.features, ""
    traits = traits_of(kernel)
    is_linear = traits.form == "linear"
    if traits.form == "table" or settings.penalty == "l1":
        return "linear" if is_linear else "exact", ""
    has_few_rows = len(data) < (settings.n_components or LEAST_LANDMARK_ROWS)
    if streamed and traits.form == "gaussian" and has_few_rows:
        return "fourier", " (too few rows to draw landmarks from)"
    if streamed or settings.n_components:
        return "linear" if is_linear else "nystrom", ""
    other, limit, needed = "local", MAX_EXACT_ROWS, needs.usual_bytes(data, task) / 2**20
    if is_linear:
        other, fixed = "linear", task.planned(settings, data.num_features, False)
        if fixed_bytes(fixed, data, other, 0) / 2**20 > max(needed, settings.memory_mb):
            return "exact", ""
        if prefers_weights(settings, fixed, data):
            return other, ""
    if traits.falls_with_distance and len(data) > MAX_EXACT_CELLS * sizing.LEAST_CELL_ROWS:
        limit = min(limit, MAX_EXACT_CELLS * cell_rows())
    if len(data) > limit:
        return other, f" (more than {limit:,} rows)"
    if needed > settings.memory_mb:
        return other, f" (the exact expansion would need {needed:,.0f} MB)"
    return "exact", ""


def _components(plan: Plan, data: Dataset) -> int:
    # Whitening holds about ten float32 matrices of this size.
    affordable = min(MAX_COMPONENTS, math.isqrt(int(plan.settings.memory_mb * 2**20 / 40)))
    size = plan.settings.n_components or max(affordable, LEAST_COMPONENTS)
    return size if plan.features == "fourier" else min(size, len(data))


def _with_cells(plan: Plan, data: Dataset, needed_rows: int) -> Plan:
    settings, task, size = plan.settings, plan.task, _components(plan, data)
    rows = sizing.cell_rows(settings, task, data, needed_rows)
    task = task.planned(settings, math.ceil(len(data) / rows), True)  # each cell has a bias
    if not settings.n_components:
        size = min(size, MAX_BLENDED_WEIGHTS // task.outputs) * (
            task.outputs <= MAX_BLENDED_OUTPUTS
        )
    caveat = None
    if 2 * rows < min(needed_rows, len(data)):
        caveat = (
            f"this data wants cells of {needed_rows:,} rows, but memory_mb holds only {rows:,}, "
            "which can cost accuracy: raise it"
        )
    return replace(plan, task=task, size=size, cell_rows=rows, caveat=caveat)


def _check_size(plan: Plan, data: Dataset) -> None:
    """Refuse, before anything is allocated, a model that the budget cannot hold."""
    task, budget = plan.task, plan.settings.memory_mb
    if plan.features == "exact":
        needed = needs.least_bytes(data, task)
    elif plan.features == "local":
        biases = 8 * task.outputs * len(data) // plan.cell_rows  # the solver's and the model's
        whole = fixed_bytes(task, data, "nystrom", plan.size) * bool(plan.size)
        needed = biases + max(sizing.cell_bytes(task, data, plan.cell_rows), whole)
    else:
        needed = fixed_bytes(task, data, plan.features, plan.size)
    if needed / 2**20 > max(budget, SMALL_MEGABYTES):
        raise ValueError(
            f"{plan.describe()}, with {task.outputs:,} outputs, needs about {needed / 2**20:,.0f} "
            f"MB, but memory_mb is {budget:,.0f}; raise it, or choose a smaller model or another "
            "strategy"
        )
