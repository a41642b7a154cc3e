"""How many rows a cell and a batch of cells take, and which features tell cells apart."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.devices import tile_values
from torchsvm.linalg import product
from torchsvm.settings import Settings
from torchsvm.solvers.exact.needs import usual_bytes
from torchsvm.tasks import Task
from torchsvm.tiles.origin import mean_without_outliers

# The more directions the rows spread in, the more of a cell lies near its border. These sizes kept
# cells within 0.2 point of the exact SVM on public sets of 4 to 14 dimensions.
LEAST_CELL_ROWS, LOW_DIMENSION, DOUBLING_DIMENSIONS = 1000, 4.0, 2.7
MOST_CELL_ROWS = 16_000  # a cell's time for each row grows with its rows
FREE_WORK = 4e8  # rows times cell rows that take a second or two, so few rows get larger cells
LEAST_PROBLEM_ROWS = 300  # of a pair of classes; with fewer, nearly all are support vectors
SLOT_BYTES = 6  # pairs are solved a stack at a time, and only their support vectors' terms stay
PROBLEM_BYTES = 100  # its fewest terms, and their copies while they are sorted
MOST_CELLS = 1 << 16  # beyond, routing and each cell's fixed costs would outgrow the solving
LARGEST_CELL = 3  # times the usual one's own rows, copies included
MOST_COLUMNS = 1024  # that routing looks at; sparse rows are filled in for it
SAMPLE_ROWS, QUERIES, NEIGHBOURS = 8192, 256, 16  # give the dimension within about 5%
SAMPLE_VALUES = 1 << 21
BATCH_VALUES, LEAST_ROW_VALUES = 1 << 23, 64  # larger batches run no faster on a CPU
GPU_BATCH_VALUES = 1 << 26  # a step's calls take the same time for few cells as for many
SPARSE_BATCH_ROWS = 6000  # sparse rows get a Gram matrix across all of a batch's cells
BATCH_SHARE = 0.5  # of the memory; the model and the dealt rows need the rest


def sampled(data: Dataset, count: int, seed: int = 0) -> np.ndarray:
    """Up to `count` row numbers, in order."""
    rng = np.random.default_rng(seed)
    return np.sort(rng.choice(len(data), min(count, len(data)), replace=False, shuffle=False))


def routing_columns(data: Dataset) -> np.ndarray:
    """All features, or of very many those that vary the most."""
    if data.num_features <= MOST_COLUMNS:
        return np.arange(data.num_features)
    x: Any = data.take(sampled(data, 1 + 4 * SAMPLE_VALUES * len(data) // (data.nbytes + 1))).x
    x = x.astype(float)
    return np.sort(np.argsort(x.mean(0) ** 2 - (x * x).mean(0), kind="stable")[:MOST_COLUMNS])


def dense_sample(data: Dataset, count: int, columns: np.ndarray, seed: int = 0) -> np.ndarray:
    """Some rows' `columns`. Wide rows are read a few at a time."""
    rows = sampled(data, count, seed)
    size = 1 + 4 * SAMPLE_VALUES * len(data) // (data.nbytes + 1)
    parts: Any = (
        data.take(some).x[:, columns] for some in np.split(rows, range(size, count, size))
    )
    return np.concatenate([x.toarray() if data.is_sparse else x for x in parts])


def needed_cell_rows(data: Dataset) -> int:
    doublings = np.clip((_dimension(data) - LOW_DIMENSION) / DOUBLING_DIMENSIONS, 0, 16)
    return int(min(round(LEAST_CELL_ROWS * 2**doublings, -2), MOST_CELL_ROWS))


def cell_rows(settings: Settings, task: Task, data: Dataset, needed: int) -> int:
    for_problems = LEAST_PROBLEM_ROWS * task.outputs / task.slots
    ample = max(needed, for_problems, FREE_WORK / len(data), len(data) / MOST_CELLS)
    affordable = _affordable_rows(settings, task, data) / LARGEST_CELL
    return int(min(max(min(ample, affordable), LEAST_CELL_ROWS), len(data)))


def cell_bytes(task: Task, data: Dataset, rows: int) -> int:
    """To solve the largest cell, where the usual one has this many rows."""
    share = min(1, LARGEST_CELL * rows / len(data))
    return usual_bytes(data, task, share, SLOT_BYTES) + PROBLEM_BYTES * task.problems


def batch_rows(settings: Settings, task: Task, data: Dataset, like: Tensor, processes: int) -> int:
    """Of the cells that are solved side by side. A GPU takes more, if that leaves none idle."""
    affordable = BATCH_SHARE * _affordable_rows(settings, task, data)
    width = max(data.num_features, LEAST_ROW_VALUES)
    share = max(BATCH_VALUES, width * len(data) // processes)
    most = min(tile_values(like, BATCH_VALUES, GPU_BATCH_VALUES), share) // width
    most = SPARSE_BATCH_ROWS if data.is_sparse else most
    return settings.batch_size or max(1, int(min(affordable, most)))


def _affordable_rows(settings: Settings, task: Task, data: Dataset) -> float:
    return settings.memory_mb * 2**20 * len(data) / usual_bytes(data, task, 1, SLOT_BYTES)


def _dimension(data: Dataset) -> float:
    """Levina and Bickel's estimate (2004), from how fast distances to the nearest rows grow."""
    columns = routing_columns(data)
    sample = dense_sample(data, min(SAMPLE_ROWS, SAMPLE_VALUES // len(columns)), columns)
    x = torch.from_numpy(sample - mean_without_outliers(sample)).double()
    lengths = x.square().sum(1)
    some = slice(None, None, 1 + len(x) // QUERIES)
    sums = lengths[some, None] + lengths
    squares = sums - 2 * product(x[some], x)
    squares[squares <= 1e-12 * sums] = torch.inf  # the row itself, and its copies
    near = squares.topk(min(NEIGHBOURS, len(x)), largest=False).values
    growth = (near[:, -1:] / near[:, :-1]).log().mean(1).nanmedian() / 2
    return float((1 / growth).nan_to_num(0))
