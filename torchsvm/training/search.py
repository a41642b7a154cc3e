"""Cross-validated search over C and gamma, run as a race."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from torchsvm.data import Dataset
from torchsvm.devices import Device
from torchsvm.settings import Settings
from torchsvm.solvers.plan import make_kernel
from torchsvm.tasks import Task
from torchsvm.training.folds import Fold, Splits, make_folds, row_folds, split_rows
from torchsvm.training.scoring import Scoring, usual_scoring

DEFAULT_C = (0.1, 1.0, 10.0, 100.0, 1000.0)  # steps of ten lose little, and warm starts suit them
DEFAULT_GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0, 16.0)  # of the data's own scale
STANDARD_ERRORS = 2.0  # behind the leader, at which a candidate is dropped
STEPS = {"C": 10, "gamma": 4}
EDGE_ERRORS = 1.0  # a hint is enough, since looking further costs only three fits a fold
CHEAP_SHARE = 0.25  # of the rows; folds that hold out fewer leave time for half steps of gamma
MOST_VALUES = 9  # on one axis; that is four steps past the default grid
LEAST_RACING = 3  # rank alone never drops these
NOTHING_TO_HOLD_OUT = (
    "the search can hold nothing out: it needs two groups, if there are any, and a class with at "
    "least two rows. Whole numbers are taken for classes unless the task is regression"
)
COMPARED_ROWS, COMPARED_FOLDS = 3000, 3  # an exact fit of so many takes a second or less
ROWS_TO_RANK = 1000  # held out, before mere rank may drop a candidate


@dataclass(eq=False)
class Candidate:
    """C and gamma are None where the model has no such setting.

    Attributes:
        parts: Of each fold's score.
        rows: How many it has been scored on.
    """

    C: float | None
    gamma: float | None
    metric: str
    parts: list[np.ndarray] = field(default_factory=list)
    weight: float = 0.0
    rows: int = 0

    @property
    def score(self) -> float:
        return sum(float(fold.sum()) for fold in self.parts) / (self.weight or 1)

    @property
    def params(self) -> dict[str, Any]:
        return {name: value for name in STEPS if (value := getattr(self, name)) is not None}

    def add(self, scoring: Scoring, fold: Fold, settings: Settings) -> None:
        """Train and score it on one more fold."""
        held = fold.held
        held = held._replace(weight=np.ones(len(held.y))) if held.weight is None else held
        parts, weight = scoring.score(fold.model(replace(settings, **self.params)), held)
        self.parts.append(parts)
        self.weight, self.rows = self.weight + weight, self.rows + len(held.y)

    def summary(self) -> dict[str, Any]:
        return {"C": self.C, "gamma": self.gamma, self.metric: self.score, "folds": len(self.parts)}


def search(
    settings: Settings,
    data: Dataset,
    task: Task,
    *,
    C: Sequence[float] | None = None,
    gamma: Sequence[float] | None = None,
    cv: Splits = 5,
    scoring: Scoring | None = None,
    device: Device = None,
    progress: bool = False,
) -> tuple[Candidate, list[Candidate]]:
    """The best candidate, and all of them.

    Each fold is fitted for the candidates still in the race. A default grid grows where its leader
    lies at an edge.
    """
    if not isinstance(cv, Sequence) and cv < 2:
        raise ValueError(f"the search needs at least 2 folds, got {cv}")
    scoring = scoring or usual_scoring(task, task.stratum_weights(settings, data.stratum_sizes))
    costs, gammas = _costs(settings, task, C), _gammas(settings, data, gamma)
    candidates = [Candidate(c, g, scoring.name) for g in gammas for c in costs]
    if not candidates:
        raise ValueError("the search needs at least one value of C and of gamma")
    grid = [replace(settings, **one.params) for one in candidates]  # this refuses a bad value
    grids, racing = {"C": C, "gamma": gamma}, candidates
    is_open = {name: grids[name] is None and name in candidates[0].params for name in STEPS}
    folds = make_folds(settings, grid, data, task, cv, device, scoring.needs_probabilities)
    if not folds:
        raise ValueError(NOTHING_TO_HOLD_OUT)
    with tqdm(desc="Searching", unit=" fits", delay=1, disable=not progress) as bar:

        def run(some: list[Candidate], fold: Fold) -> None:
            for one in some:
                one.add(scoring, fold, settings)
                bar.update()

        for done, make_fold in enumerate(folds, 1):
            run(racing, make_fold())
            while further := _beyond_the_edge(_ranked(racing)[0], candidates, is_open):
                for make_earlier in folds[:done]:
                    run(further, make_earlier())
                candidates, racing = candidates + further, racing + further
            racing = _survivors(racing)
        if not (leader := _ranked(racing)[0]).weight:
            raise ValueError(f"no fold gave a {scoring.name}: it needs rows of more than one label")
        if is_open["gamma"] and leader.rows < CHEAP_SHARE * len(data):
            between = (leader.params["gamma"] * STEPS["gamma"] ** half for half in (-0.5, 0.5))
            further = [
                Candidate(leader.C, float(f"{value:.3g}"), scoring.name) for value in between
            ]
            for make_fold in folds:
                run(further, make_fold())
            candidates, racing = candidates + further, racing + further
    return _ranked(racing)[0], candidates


def is_clearly_better(
    one: Settings, other: Settings, data: Dataset, task: Task, device: Device
) -> bool:
    """Whether `one` beats `other` by more than luck, across the folds of a sample of the rows."""
    rng = np.random.default_rng(one.seed)
    rows = np.sort(rng.choice(len(data), min(len(data), COMPARED_ROWS), replace=False))
    scoring = usual_scoring(task, task.stratum_weights(one, data.stratum_sizes))
    candidates = [Candidate(None, None, scoring.name) for _ in range(2)]
    splits = split_rows(data, rows, COMPARED_FOLDS, rng, one.seed)
    for make_fold in row_folds(data, splits, task, device):
        for candidate, settings in zip(candidates, (one, other), strict=True):
            candidate.add(scoring, make_fold(), settings)
    return bool(candidates[0].parts) and _is_behind(candidates[1], candidates[0], EDGE_ERRORS)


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
            return [replace(one, parts=[], weight=0.0, rows=0, **changed) for one in near]
    return []


def _is_near(one: Candidate, other: Candidate) -> bool:
    """Within a step, and some rounding, on both axes."""
    ratios = {name: value / other.params[name] for name, value in one.params.items()}
    return all(abs(math.log(ratio, STEPS[name])) < 1.5 for name, ratio in ratios.items())


def _is_behind(one: Candidate, leader: Candidate, errors: float) -> bool:
    """By McNemar's test, on the rows or the folds that both have been scored on."""
    gap = np.concatenate([ahead - own for ahead, own in zip(leader.parts, one.parts, strict=False)])
    return bool(gap.any() and gap.sum() > errors * np.sqrt(np.square(gap).sum()))


def _costs(settings: Settings, task: Task, given: Sequence[float] | None) -> list[Any]:
    if task.name == "one_class" or (settings.nu is not None and task.name != "regression"):
        if given is not None:
            raise ValueError("C cannot be searched where nu takes its place")
        return [None]
    return sorted(set(DEFAULT_C if given is None else map(float, given)))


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
    return sorted(candidates, key=lambda one: (-one.score, one.C or 0, one.gamma or 0))


def _survivors(racing: list[Candidate]) -> list[Candidate]:
    """Those not clearly behind the leader, and not too many."""
    ranked = _ranked(racing)
    if ranked[0].rows >= ROWS_TO_RANK and ranked[0].weight:
        ranked = ranked[: max(LEAST_RACING, math.ceil(len(ranked) / 2))]
    return [
        one for one in racing if one in ranked and not _is_behind(one, ranked[0], STANDARD_ERRORS)
    ]
