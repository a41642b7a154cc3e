"""How close the Newton solver must get, how many rows it keeps, and the memory that they take."""

from typing import NamedTuple

from torchsvm.data import Dataset
from torchsvm.settings import Settings
from torchsvm.tasks import Task

GAP_PER_TOL = 0.2  # the default tol then promises an objective within 2% of the optimum
LEAST_ROWS = 1 << 16  # a step on fewer is hardly quicker, and more rounds would follow
ROWS_PER_WEIGHT = 32  # a model of as many rows hardly overfits them
AMPLE = 4  # times as many, and a round rarely overshoots
ROUNDS = 4  # keeping only some rows takes about as many solves, so it must save that much
BASIS_VALUES = 1 << 26  # of landmark or Fourier features; with more, SGD is many times sooner
ROW_SHARE, CURVATURE_SHARE, BLOCK_SHARE = 0.5, 0.25, 1 / 16  # of memory_mb
SLOT_TENSORS, ROW_BYTES = 6, 48  # kept for each slot; and a row's number, cost and the like


class Room(NamedTuple):
    """Counts of rows.

    Attributes:
        wanted: Enough to settle a model, or all if they are not many more.
        with_features: Those that the budget holds together with their features.
        without_features: Those that it holds if features are read again for each product.
    """

    wanted: int
    with_features: int
    without_features: int


def room(settings: Settings, task: Task, data: Dataset, size: int, item_bytes: int = 4) -> Room:
    """For `size` landmarks or Fourier features, or with 0 for the inputs themselves."""
    wanted = max(LEAST_ROWS, AMPLE * settling_rows(task, size or data.num_features))
    budget = ROW_SHARE * settings.memory_mb * 2**20
    state = ROW_BYTES + SLOT_TENSORS * task.terms * item_bytes
    with_features = int(budget / (state + row_values(data, size) * item_bytes))
    if size:
        with_features = min(with_features, BASIS_VALUES // size)
    if len(data) <= max(wanted, min(ROUNDS * wanted, with_features)):
        wanted = len(data)
    return Room(wanted, with_features, int(budget / state))


def settling_rows(task: Task, size: int) -> int:
    """The fewest rows from which a model can tell which others lie near its margin."""
    return ROWS_PER_WEIGHT * (size + 1) * task.outputs // task.slots


def row_values(data: Dataset, size: int) -> float:
    """Sparse rows are held twice, by rows and by columns, and each entry has an index."""
    if size or not data.is_sparse:
        return size or data.num_features
    return 1 + data.nbytes / len(data) / 2
