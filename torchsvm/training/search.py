"""Cross-validated search over C and gamma, run as a race."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchsvm.data import Dataset
from torchsvm.settings import Settings
from torchsvm.solvers.plan import make_kernel
from torchsvm.tasks import Task
from torchsvm.training.fitting import Device
from torchsvm.training.folds import Fold, make_folds

DEFAULT_C = (0.1, 1.0, 10.0, 100.0, 1000.0)  # steps of ten lose little, and warm starts suit them
DEFAULT_GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0, 16.0)  # of the data's own scale
STANDARD_ERRORS = 2.0  # behind the leader, at which a candidate is dropped
STEPS = {"C": 10, "gamma": 4}
EDGE_ERRORS = 1.0  # a hint is enough, since looking further costs only three fits a fold
CHEAP_SHARE = 0.25  # of the rows; folds that hold out fewer leave time for half steps of gamma
MOST_VALUES = 9  # on one axis; that is four steps past the default grid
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

    Each fold is fitted for the candidates still in the race. A default grid grows where its leader
    lies at an edge.
    """
    if cv < 2:
        raise ValueError(f"the search needs at least 2 folds, got {cv}")
    costs = sorted(set(DEFAULT_C if C is None else map(float, C)))
    candidates = [Candidate(c, g) for g in _gammas(settings, data, gamma) for c in costs]
    if not candidates:
        raise ValueError("the search needs at least one value of C and of gamma")
    for one in candidates:
        replace(settings, **one.params)  # refuses a bad value before any time is spent
    is_open = {"C": C is None, "gamma": gamma is None and candidates[0].gamma is not None}
    folds, racing = make_folds(settings, data, task, cv, device), candidates
    if not folds:
        raise ValueError("the search needs a class with at least two rows")
    by_stratum = task.stratum_weights(settings, data.stratum_sizes)
    with tqdm(desc="Searching", unit=" fits", delay=1, disable=not progress) as bar:

        def run(some: list[Candidate], fold: Fold) -> None:
            _, y, weight = fold.held
            weight = by_stratum[y] * (1 if weight is None else weight)
            for one in some:
                predicted = fold.model(replace(settings, **one.params)).predict(fold.held.x).cpu()
                one.hits.append(task.row_metric(predicted, torch.from_numpy(y)).numpy() * weight)
                one.weight += float(weight.sum())
                bar.update()

        for done, make_fold in enumerate(folds, 1):
            run(racing, make_fold())
            while further := _beyond_the_edge(_ranked(racing)[0], candidates, is_open):
                for make_earlier in folds[:done]:
                    run(further, make_earlier())
                candidates, racing = candidates + further, racing + further
            racing = _survivors(racing)
        leader = _ranked(racing)[0]
        if is_open["gamma"] and sum(map(len, leader.hits)) < CHEAP_SHARE * len(data):
            between = (leader.params["gamma"] * STEPS["gamma"] ** half for half in (-0.5, 0.5))
            further = [Candidate(leader.C, float(f"{value:.3g}")) for value in between]
            for make_fold in folds:
                run(further, make_fold())
            candidates, racing = candidates + further, racing + further
    return _ranked(racing)[0], candidates


def _beyond_the_edge(
    leader: Candidate, candidates: list[Candidate], is_open: dict[str, bool]
) -> list[Candidate]:
    """New candidates, where the leader lies at an edge and is clearly better than all inside it."""
    for name, step in STEPS.items():
        values = sorted({getattr(one, name) for one in candidates}) if is_open[name] else []
        own = getattr(leader, name)
        if not values or values[0] < own < values[-1] or len(values) >= MOST_VALUES:
            continue
        inside = [one for one in candidates if getattr(one, name) != own]
        if all(_is_behind(one, leader, EDGE_ERRORS) for one in inside):
            value = float(f"{own * step if own == values[-1] else own / step:.3g}")
            # The best C falls as gamma rises, so the leader's neighbours come along.
            near = [
                one for one in candidates if getattr(one, name) == own and _is_near(one, leader)
            ]
            changed: dict[str, Any] = {name: value}
            return [replace(one, hits=[], weight=0.0, **changed) for one in near]
    return []


def _is_near(one: Candidate, other: Candidate) -> bool:
    """Within a step, and some rounding, on both axes."""
    ratios = {name: value / other.params[name] for name, value in one.params.items()}
    return all(abs(math.log(ratio, STEPS[name])) < 1.5 for name, ratio in ratios.items())


def _is_behind(one: Candidate, leader: Candidate, errors: float) -> bool:
    """By McNemar's test, on the rows that both have been scored on."""
    gap = np.concatenate([ahead - own for ahead, own in zip(leader.hits, one.hits, strict=False)])
    return bool(gap.sum() > errors * np.sqrt(np.square(gap).sum()))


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
    """Those not clearly behind the leader, and not too many."""
    ranked = _ranked(racing)
    if sum(map(len, ranked[0].hits)) >= ROWS_TO_RANK:
        ranked = ranked[: max(LEAST_RACING, math.ceil(len(ranked) / 2))]
    return [
        one for one in racing if one in ranked and not _is_behind(one, ranked[0], STANDARD_ERRORS)
    ]
