"""Fits on rows in memory or in a store: once, or across folds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchsvm.classifier import calibration_for
from torchsvm.data import ArrayDataset, Dataset
from torchsvm.nn.calibration import Calibration
from torchsvm.optim.expansion import ExpansionSolver
from torchsvm.settings import Settings
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.quiet import fit_quietly

CALIBRATION_FOLDS = 5
MAX_FOLDED_BYTES = 1 << 29
Device = torch.device | str | None


def fit(
    settings: Settings,
    data: Dataset,
    classes: Sequence[Any],
    device: Device = None,
    *,
    start: ExpansionSolver | None = None,
    progress: bool = False,
) -> SVMModule:
    module = SVMModule(**vars(settings))
    module.start = start
    fit_quietly(module, SVMDataModule(data, classes=classes), device, progress)
    return module


def fit_more(
    settings: Settings, data: Dataset, classes: Sequence[Any], device: Device, solver: Any
) -> SVMModule:
    """One pass over `data`, going on from an earlier pass's `solver` if there is one."""
    module = SVMModule(**vars(settings))
    module.is_partial = True
    if solver is not None:
        module.solver = solver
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
    whole = ArrayDataset(x, y, data.num_classes, weight)
    order = rng.permutation(size)
    fold_of = np.empty(size, int)
    fold_of[order[y[order].argsort(kind="stable")]] = np.arange(size) % count
    fold_of[whole.class_counts[y] < 2] = -1  # a class's only row always trains
    for fold in range(count):
        if (is_held := fold_of == fold).any():
            train, held = (whole.take(np.flatnonzero(mask)) for mask in (~is_held, is_held))
            yield tuple(
                ArrayDataset(*part[:2], data.num_classes, part.weight) for part in (train, held)
            )  # type: ignore[misc]


def cross_validated_calibration(
    settings: Settings, data: Dataset, classes: Sequence[Any], device: Device = None
) -> Calibration:
    """Fitted to the scores of rows that were held out. Large data needs only one fold."""
    settings = replace(settings, probability=False)
    return calibration_for(
        (fit(settings, train, classes, device).classifier, held.load())
        for train, held in folds(data, CALIBRATION_FOLDS, settings.seed)
    )
