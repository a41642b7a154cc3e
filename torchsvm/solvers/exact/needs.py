"""The memory that the exact solver needs."""

from torchsvm.data import Dataset
from torchsvm.tasks import Task
from torchsvm.tasks.strategy_choice import PAIR_BYTES


def usual_bytes(data: Dataset, task: Task, share: float = 1.0, slot_bytes: int = 18) -> int:
    """For a `share` of the rows: their copies (embedded, in a pass, in the model) and state."""
    rows = data.nbytes if data.is_sparse else 4 * len(data) * data.num_features
    # Some 20 working tensors span all slots at once only where the outputs form one problem.
    # Otherwise a slot has its coefficient, its score, its unseen score, and its place in the model.
    state = slot_bytes * task.slots + 140 if task.problems == task.outputs else 80 * task.slots
    return int(share * ((3 + data.on_disk) * rows + len(data) * state)) + PAIR_BYTES * task.problems


def least_bytes(data: Dataset, task: Task) -> int:
    return 4 * len(data) * task.slots + PAIR_BYTES * task.problems


def spare_bytes(data: Dataset, task: Task, memory_mb: float) -> float:
    """What is left for working on many problems side by side, and for large tiles."""
    return max(memory_mb * 2**20 - usual_bytes(data, task), memory_mb * 2**20 / 4)


def stacked_row_bytes(width: int, value_bytes: int) -> int:
    """Four copies of the row, and its share of the working tensors and Gram matrices; measured."""
    return value_bytes * (4 * width + 150)
