"""How a search scores a model on the rows that were held out from it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchsvm.data import Batch
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, Regression, Task


class Score(NamedTuple):
    """The sum of the `parts` over the `weight`. Parts for single rows let a race end sooner."""

    parts: np.ndarray
    weight: float


class Scoring(NamedTuple):
    """More is better. `score` takes rows whose weights are never None."""

    name: str
    score: Callable[[Model, Batch], Score]
    needs_probabilities: bool = False


def usual_scoring(task: Task, stratum_weights: np.ndarray) -> Scoring:
    """The task's own metric. Classes count with the weights that they have in training."""

    def accuracy(model: Model, held: Batch) -> Score:
        weight = stratum_weights[held.y] * held.weight
        return Score((model.predict(held.x).cpu().numpy() == held.y) * weight, float(weight.sum()))

    scores = {Classification.name: accuracy, Regression.name: _r2}
    return Scoring(task.metric, scores.get(task.name, _reported))


def _r2(model: Model, held: Batch) -> Score:
    """A fold whose targets are all the same takes the variance of the training rows."""
    assert isinstance(model.task, Regression)
    assert held.weight is not None
    mean = np.average(held.y, 0, held.weight) if held.weight.any() else 0
    variance = held.weight @ np.square(held.y - mean) / max(held.weight.sum(), 1e-300)
    variance = np.where(variance > 0, variance, np.square(model.task.deviation or 1))
    errors = np.square(model.predict(held.x).cpu().numpy() - held.y) / variance
    return Score((1 - errors.mean(1)) * held.weight, float(held.weight.sum()))


def _reported(model: Model, held: Batch) -> Score:
    value = model.tally([held]).report()[model.task.metric]
    return Score(np.array([value or 0.0]), float(value is not None))
