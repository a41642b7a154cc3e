"""What a search trains and scores on: folds of all rows or, of huge data, a few cells each."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchsvm.data import ArrayDataset, Batch, Dataset
from torchsvm.data.dataset import Memo
from torchsvm.data.sampling import fold_numbers, group_folds
from torchsvm.devices import Device, solver_device
from torchsvm.linalg import full_precision
from torchsvm.model.fitted import Model
from torchsvm.nn.local import LocalSVM
from torchsvm.settings import Settings
from torchsvm.solvers import Ranks
from torchsvm.solvers.dtype import needs_float64
from torchsvm.solvers.local.batches import DealtRows, schedule
from torchsvm.solvers.local.cell_problems import solve_cells
from torchsvm.solvers.local.partition import partition
from torchsvm.solvers.local.solver import blank_svm
from torchsvm.solvers.plan import Plan, make_kernel, make_plan, solver_settings
from torchsvm.tasks import Task
from torchsvm.training.fitting import fit
from torchsvm.training.side_by_side import Ready, fold_models

MAX_FOLDED_BYTES = 1 << 29  # every fold copies its rows
MAX_NU_ROWS = (
    50_000  # at one nu, more rows change a model little, and cells would each need a pilot
)
Splits = int | Sequence[tuple[np.ndarray, np.ndarray]]  # a number of folds, or each one's rows


class Fold(NamedTuple):
    """`model` trains one with these settings, without the `held` rows."""

    model: Callable[[Settings], Model]
    held: Batch


def make_folds(
    settings: Settings,
    grid: Sequence[Settings],
    data: Dataset,
    task: Task,
    cv: Splits,
    device: Device,
    calibrates: bool,
) -> list[Callable[[], Fold]]:
    """Makers of the folds, since each holds a copy of its rows. `grid` is what they will train."""
    plan, rng = make_plan(settings, task, data), np.random.default_rng(settings.seed)
    if isinstance(cv, Sequence):
        splits = [(np.asarray(kept), np.asarray(held)) for kept, held in cv]
    elif plan.features == "local" and plan.task.nu is None:
        return _cell_folds(plan, data, cv, solver_device(device), calibrates)
    else:
        size = MAX_FOLDED_BYTES * len(data) // max(1, data.nbytes)
        size = min(size, MAX_NU_ROWS) if plan.features == "local" else size
        rows = rng.choice(len(data), size, False) if size < len(data) else np.arange(len(data))
        splits = split_rows(data, np.sort(rows), cv, rng, settings.seed)
    with full_precision(torch.device("cpu")):
        ready = [] if calibrates else fold_models(plan, data, splits, grid)
    return row_folds(data, splits, task, device, calibrates, ready)


def split_rows(
    data: Dataset, rows: np.ndarray, count: int, rng: np.random.Generator, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each fold's kept and held rows, among these alone."""
    if data.groups is None:
        fold_of = fold_numbers(data.strata_of(rows), count, rng)
    else:
        fold_of = group_folds(data.groups[rows], count, seed)
    return [(rows[fold_of != k], rows[fold_of == k]) for k in np.unique(fold_of[fold_of >= 0])]


def row_folds(
    data: Dataset,
    splits: Sequence[tuple[np.ndarray, np.ndarray]],
    task: Task,
    device: Device,
    calibrates: bool = False,
    ready: Sequence[Ready] = (),
) -> list[Callable[[], Fold]]:
    """`ready` has each fold's models that need no further training."""
    fold = partial(_row_fold, task=task, device=device, calibrates=calibrates, memo=Memo())
    pairs = zip(splits, ready or [{}] * len(splits), strict=True)
    return [partial(fold, data, *split, ready=own) for split, own in pairs]


def _row_fold(
    data: Dataset,
    kept: np.ndarray,
    held: np.ndarray,
    task: Task,
    device: Device,
    calibrates: bool,
    memo: Memo,
    ready: Ready,
) -> Fold:
    """Along C, a fit starts from the last one's coefficients and scores."""
    x, y, weight = data.take(kept)
    train, last, start = ArrayDataset(x, y, data.num_strata, weight), Settings(), None
    if np.count_nonzero(train.stratum_sizes) == 1 < data.num_strata:
        raise ValueError("a fold trains on only one class: use a shuffled or stratified splitter")
    train.groups = None if data.groups is None else data.groups[kept]
    train.memo, memo.gram = weakref.ref(memo), None

    def model(settings: Settings) -> Model:
        nonlocal last, start
        if (key := (settings.C, settings.gamma)) in ready:
            return ready[key]
        if (last.kernel, last.gamma) != (settings.kernel, settings.gamma):
            start = memo.gram = None
        start = start if last.C < settings.C else None
        how: dict[str, Any] = {"start": start, "is_trial": True, "calibrates": calibrates}
        fitting = fit(settings, train, task, device, **how)
        last, start = settings, fitting.solver.warm_start()
        return fitting.model

    return Fold(model, data.take(held))


def _cell_folds(
    plan: Plan, data: Dataset, count: int, device: torch.device, calibrates: bool
) -> list[Callable[[], Fold]]:
    """Thinning the rows would favour a smoother model than all of them can bear."""
    seed, like = plan.settings.seed, torch.zeros(0, dtype=plan.dtype)
    with full_precision(like.device):
        cells = partition(data, plan.cell_rows, seed, like)
        probes = schedule(data, cells, len(data), seed, count)
        memory = plan.settings.memory_mb * 2**20
        dealt = DealtRows(data, cells, probes, Ranks(), plan.cell_rows, memory)
    fold_of, router = probes.probe[dealt.held_cells], cells.router.to(device)

    def fold(number: int) -> Fold:
        rows, is_own = dealt.read(number), fold_of == number
        train = ArrayDataset(rows.batch.x, rows.batch.y, data.num_strata)
        held = probes.held_rows(data, dealt.held[is_own], dealt.held_cells[is_own])

        def model(settings: Settings) -> Model:
            kernel, settings = make_kernel(settings, data), solver_settings(settings, plan.task)
            is_wide = needs_float64(settings, plan.task, train, kernel, plan.cell_rows)
            dtype = torch.float64 if is_wide else torch.float32
            own = replace(plan, settings=settings, kernel=kernel.to(device, dtype), dtype=dtype)
            weights = torch.as_tensor(plan.weights, dtype=dtype, device=device)
            with full_precision(device):
                parts = solve_cells(own, rows, 2 * len(train), weights).expansions
            blank = blank_svm(own, data.num_features, weights)
            fitted = Model(plan.task, LocalSVM(blank, router, parts, 1.0))
            if calibrates and plan.task.is_calibrated:  # so many rows cannot be overfitted by it
                fitted.calibrate([held], plan.is_weighted)
            return fitted

        return Fold(model, held)

    return [partial(fold, number) for number in np.unique(fold_of)]
