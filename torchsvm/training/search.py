"""Cross-validated search over C and gamma, run as a race."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.sampling import fold_numbers
from torchsvm.settings import Settings
from torchsvm.solvers.plan import make_kernel
from torchsvm.tasks import Task
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import Device, fit

DEFAULT_C = (0.1, 1.0, 10.0, 100.0, 1000.0)  # steps of ten lose little, and warm starts suit them
DEFAULT_GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0, 16.0)  # of the data's own scale
STANDARD_ERRORS = 2.0  # behind the leader, at which a candidate is dropped
MAX_FOLDED_BYTES = 1 << 29  # every fold copies its rows
LEAST_RACING = 3  # rank alone never drops these
ROWS_TO_RANK = 1000  # held out, before mere rank may drop a candidate


@dataclass(eq=False)
class Candidate:
    C: float
    gamma: float | None
    hits: list[np.ndarray] = field(default_factory=list)  # each fold's weights of the right rows
    weight: float = 0.0

    @property
    def accuracy(self) -> float:
        return sum(float(fold.sum()) for fold in self.hits) / self.weight

    @property
    def params(self) -> dict[str, Any]:
        return {"C": self.C} if self.gamma is None else {"C": self.C, "gamma": self.gamma}

    def summary(self) -> dict[str, Any]:
        return {
            "C": self.C,
            "gamma": self.gamma,
            "accuracy": self.accuracy,
            "folds": len(self.hits),
        }


def search(
    settings: Settings,
    data: Dataset,
    task: Task,
    *,
    C: Sequence[float] | None = None,
    gamma: Sequence[float] | None = None,
    cv: int = 5,
    device: Device = None,
    progress: bool = False,
) -> tuple[Candidate, list[Candidate]]:
    """The best candidate, and all of them.

    Each fold is fitted for the candidates still in the race. Along C, a fit starts from the last
    one's coefficients and scores, so it computes only the kernel values of what changes.
    """
    if cv < 2:
        raise ValueError(f"the search needs at least 2 folds, got {cv}")
    costs = sorted(set(DEFAULT_C if C is None else map(float, C)))
    candidates = [Candidate(c, g) for g in _gammas(settings, data, gamma) for c in costs]
    if not candidates:
        raise ValueError("the search needs at least one value of C and of gamma")
    trials = {one: replace(settings, **one.params) for one in candidates}
    racing, by_stratum = candidates, task.stratum_weights(settings, data.stratum_sizes)
    with tqdm(desc="Searching", unit=" fits", delay=1, disable=not progress) as bar:
        for train, held in _folds(data, cv, settings.seed):
            weight = by_stratum[held.y] * (1 if held.weight is None else held.weight)
            start, last = None, None
            for one in racing:
                start = start if last and last.gamma == one.gamma else None
                rows = SVMDataModule(train, task=task)
                module = fit(trials[one], rows, device, start=start, is_trial=True)
                predicted = module.model.predict(held.x).cpu()
                one.hits.append(
                    task.row_metric(predicted, torch.from_numpy(held.y)).numpy() * weight
                )
                one.weight += float(weight.sum())
                start, last = module.solver.warm_start(), one
                bar.update()
            racing = _survivors(racing)
    if not racing[0].hits:
        raise ValueError("the search needs a class with at least two rows")
    return _ranked(racing)[0], candidates


def _folds(data: Dataset, count: int, seed: int) -> Iterator[list[ArrayDataset]]:
    """Stratified training and held-out rows. Of more than fits in memory, a sample is used."""
    rng = np.random.default_rng(seed)
    size = MAX_FOLDED_BYTES * len(data) // max(1, data.nbytes)
    is_sampled = size < len(data)
    x, y, weight = (
        data.take(np.sort(rng.choice(len(data), size, False))) if is_sampled else data.load()
    )
    whole, fold_of = ArrayDataset(x, y, data.num_strata, weight), fold_numbers(y, count, rng)
    for fold in np.unique(fold_of[fold_of >= 0]):
        parts = (whole.take(np.flatnonzero(rows)) for rows in (fold_of != fold, fold_of == fold))
        yield [ArrayDataset(part.x, part.y, data.num_strata, part.weight) for part in parts]


def _gammas(settings: Settings, data: Dataset, given: Sequence[float] | None) -> list[Any]:
    if settings.kernel == "linear" or not isinstance(settings.kernel, str):
        if given is not None:
            raise ValueError("gamma can be searched only for a named kernel that has one")
        return [None]
    if given is not None:
        return sorted(set(map(float, given)))
    scale = float(make_kernel(settings, data).gamma)  # type: ignore[arg-type]
    return [float(f"{scale * factor:.3g}") for factor in DEFAULT_GAMMA_FACTORS]


def _ranked(candidates: list[Candidate]) -> list[Candidate]:
    """Ties go to the smoother model."""
    return sorted(candidates, key=lambda one: (-one.accuracy, one.C, one.gamma or 0))


def _survivors(racing: list[Candidate]) -> list[Candidate]:
    """Those not clearly behind the leader on the same rows (McNemar's test), and not too many."""
    ranked = _ranked(racing)
    leader = np.concatenate(ranked[0].hits)
    if len(leader) >= ROWS_TO_RANK:
        ranked = ranked[: max(LEAST_RACING, math.ceil(len(ranked) / 2))]
    gaps = {one: leader - np.concatenate(one.hits) for one in ranked}
    close = {
        one
        for one, gap in gaps.items()
        if gap.sum() <= STANDARD_ERRORS * np.sqrt(np.square(gap).sum())
    }
    return [one for one in racing if one in close]
