"""What the targets mean. Solvers, models and searches ask a task, and know nothing else of them."""

from typing import Any

from torchsvm.tasks.classification import Classification
from torchsvm.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification,)}

__all__ = ["Classification", "Task", "restore_task"]


def restore_task(saved: dict[str, Any]) -> Task:
    """The task of a model file. Version 1 names none, as it knew only classification."""
    return TASKS[saved.get("task", Classification.name)].from_fields(saved)
