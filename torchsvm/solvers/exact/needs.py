"""The memory that the exact solver needs."""

from torchsvm.data import Dataset
from torchsvm.tasks import Task


def usual_bytes(data: Dataset, task: Task) -> int:
    """Copies of the rows (embedded, in a pass, as support vectors), and each row's solver state."""
    rows = data.nbytes if data.is_sparse else 4 * len(data) * data.num_features
    # Some 20 working tensors span all slots at once only where the outputs form one problem.
    state = 4 * task.slots + 154 if task.problems == task.outputs else 80 * task.slots
    return (3 + data.on_disk) * rows + len(data) * state


def least_bytes(data: Dataset, task: Task) -> int:
    """Sorting, scoring and voting all keep a few hundred values for each problem."""
    return 4 * len(data) * task.slots + 2048 * task.problems
