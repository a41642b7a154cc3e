"""What the targets mean. Solvers, models and searches ask a task, and know nothing else of them."""

from typing import Any

import numpy as np

from torchsvm.tasks.classification import Classification
from torchsvm.tasks.multilabel import Multilabel
from torchsvm.tasks.one_class import OneClass
from torchsvm.tasks.regression import Regression
from torchsvm.tasks.task import Task

TASKS: dict[str, Any] = {
    task.name: task for task in (Classification, Regression, Multilabel, OneClass)
}

__all__ = [
    "TASKS",
    "Classification",
    "Multilabel",
    "OneClass",
    "Regression",
    "Task",
    "restore_task",
    "task_of",
]


def restore_task(saved: dict[str, Any]) -> Task:
    """The task of a model file. Version 1 names none, as it knew only classification."""
    return TASKS[saved.get("task", Classification.name)].from_fields(saved)


def task_of(targets: np.ndarray, name: str = "auto") -> Task:
    """The task of this name for an array of targets.

    With "auto", a 0/1 matrix is multilabel, another matrix or fractions are for regression, and
    anything else is classes.

    >>> task_of(np.array([0.5, 2.0])).name, task_of(np.array([0.0, 2.0])).name
    ('regression', 'classification')
    """
    if name == "auto" and targets.ndim == 2:
        name = Multilabel.name if np.isin(targets, (0, 1)).all() else Regression.name
    elif name == "auto":
        has_fractions = targets.dtype.kind == "f" and (targets % 1).any()
        name = Regression.name if has_fractions else Classification.name
    return TASKS[name].of_targets(targets)
