"""Fits on rows in memory or in a store: once, or across folds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.sampling import fold_numbers
from torchsvm.settings import Settings
from torchsvm.solvers.exact.solver import ExpansionSolver
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.quiet import fit_quietly

MAX_FOLDED_BYTES = 1 << 29
Device = torch.device | str | None


@torch.inference_mode(False)
def fit(
    settings: Settings,
    data: Dataset,
    classes: Sequence[Any],
    device: Device = None,
    *,
    start: ExpansionSolver | None = None,
    progress: bool = False,
    calibrate: bool = True,
    warn: bool = True,
) -> SVMModule:
    module = SVMModule(**vars(settings))
    module.start, module.calibrates, module.warns = start, calibrate, warn
    fit_quietly(module, SVMDataModule(data, classes=classes), device, progress)
    return module


@torch.inference_mode(False)
def fit_more(
    settings: Settings, data: Dataset, classes: Sequence[Any], device: Device, solver: Any
) -> SVMModule:
    """One pass over `data`, going on from an earlier pass's `solver` if there is one."""
    module = SVMModule(**vars(settings))
    module.is_partial = True
    if solver is not None:
        module.solver, module.calibrates = solver, False
    fit_quietly(module, SVMDataModule(data, classes=classes), device)
    return module


def folds(data: Dataset, count: int, seed: int) -> Iterator[tuple[ArrayDataset, ArrayDataset]]:
    """Stratified training and held-out rows. Of more than fits in memory, a sample is used."""
    rng = np.random.default_rng(seed)
    size = min(len(data), MAX_FOLDED_BYTES * len(data) // max(1, data.nbytes))
    x, y, weight = (
        data.take(np.sort(rng.choice(len(data), size, replace=False)))
        if size < len(data)
        else data.load()
    )
    whole, fold_of = ArrayDataset(x, y, data.num_classes, weight), fold_numbers(y, count, rng)
    for fold in range(count):
        if (is_held := fold_of == fold).any():
            train, held = (whole.take(np.flatnonzero(mask)) for mask in (~is_held, is_held))
            yield tuple(
                ArrayDataset(*part[:2], data.num_classes, part.weight) for part in (train, held)
            )  # type: ignore[misc]
