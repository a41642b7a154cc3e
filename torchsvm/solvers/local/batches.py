"""Deals the rows into batches of cells, in one pass over the data.

A few cells are also trained once without some of their rows, as a probe. Those held-out rows tell
how much the cells help, and they calibrate.
"""

import pickle
import tempfile
from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from torchsvm.data import Batch, Dataset
from torchsvm.data.sampling import stratified_sample
from torchsvm.data.store.cache import writing_to
from torchsvm.solvers.local.partition import Partition
from torchsvm.solvers.solver import Ranks

HELD_SHARE = 1 / 6  # of a probed cell; more would make it a poorer model than the final one
HELD_ROWS = 10_000, 40_000  # they show a gain of 0.2 and 0.1 point
HELD_PART = 0.05 * HELD_SHARE  # of all rows, within those limits
CALIBRATING_ROWS = 2000  # fix a shared slope within a few percent
STRATA_SAMPLE_ROWS = 4096  # enough to find the cells that rare strata lie in
CROWDED = 10  # times the planned rows. Only repeated rows fill a cell so, and a sample will do
BLOCK_SHARE, MOST_BLOCK_BYTES = 1 / 16, 1 << 25  # of the memory; routing makes several copies
ROW_BYTES = 64  # that routing takes for a row, however narrow


class CellRows(NamedTuple):
    """A batch's rows and their cells."""

    batch: Batch
    cells: np.ndarray


class Schedule(NamedTuple):
    """For each cell: its batch, its batch as a probe or -1, and its chance to be probed."""

    batch: np.ndarray
    probe: np.ndarray
    chance: np.ndarray

    @property
    def probes(self) -> int:
        """The probes' batches come first."""
        return int(self.batch[0])

    @property
    def batches(self) -> int:
        return int(self.batch[-1]) + 1

    def held_rows(self, data: Dataset, rows: np.ndarray, cells: np.ndarray) -> Batch:
        """Each weighs as much as the rows that it stands for."""
        x, y, weight = data.take(rows)
        return Batch(x, y, (1 if weight is None else weight) / self.chance[cells])


def is_held_out(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """Should their cell be probed. Multiples of the golden ratio follow no period of the data."""
    keys = rows if data.groups is None else data.groups[rows]
    return keys * 0.6180339887498949 % 1 < HELD_SHARE


def schedule(
    data: Dataset,
    cells: Partition,
    batch_rows: int,
    seed: int,
    probes: int = 0,
    only_calibrates: bool = False,
) -> Schedule:
    """Half of the probes are drawn by their rows, and half so that every stratum counts alike.

    They are dealt into `probes` batches, by default as few as will do.
    """
    rng, count = np.random.default_rng(seed), len(cells.rows)
    rows = stratified_sample(data, max(STRATA_SAMPLE_ROWS, data.num_strata), rng)
    parts = np.array_split(rows, 1 + len(rows) * data.nbytes // len(data) // MOST_BLOCK_BYTES)
    found = np.concatenate([cells.router(data.take(some).x).numpy(force=True) for some in parts])
    interest = np.bincount(found, minlength=count) / len(found) + cells.rows / cells.rows.sum()
    held = CALIBRATING_ROWS if only_calibrates else np.clip(HELD_PART * len(data), *HELD_ROWS)
    wanted = held / HELD_SHARE / len(data)
    chance = (interest / 2 * max(1, count * wanted)).clip(1 if wanted >= 1 else 1e-9, 1)
    is_probed = np.diff(np.floor(np.r_[0, chance.cumsum()] + rng.random())) > 0
    is_probed[chance.argmax()] |= not is_probed.any()
    probe = np.full(count, -1)
    probes = probes or _runs(cells.rows[is_probed], batch_rows)[-1] + 1
    probe[is_probed] = np.arange(is_probed.sum()) % probes
    return Schedule(probe.max() + 1 + _runs(cells.rows, batch_rows), probe, chance)


def _runs(rows: np.ndarray, most: int) -> np.ndarray:
    """Numbers an even count of runs of about equal rows, so that two processes share them well."""
    count = 2 * np.ceil(rows.sum() / (2 * most)).clip(1)
    places = (rows.cumsum() - rows / 2) * count // (rows.sum() + 1)
    return np.unique(places, return_inverse=True)[1]


class DealtRows:
    """This process's batches. Rows that exceed `memory` are copied, to be read back in runs.

    Attributes:
        held: The held-out rows' numbers, in order.
        held_cells: Their cells.
    """

    def __init__(
        self,
        data: Dataset,
        cells: Partition,
        plan: Schedule,
        ranks: Ranks,
        cell_rows: int,
        memory: float,
    ) -> None:
        self.data, self.cells, self.plan, self.cell_rows = data, cells, plan, cell_rows
        self.folder = data.scratch or Path(tempfile.gettempdir())
        self.copies = data.on_disk and data.nbytes > memory
        self.places: list[array[int]] = [array("q") for _ in range(plan.batches)]
        block_bytes = min(BLOCK_SHARE * memory, MOST_BLOCK_BYTES)
        size = max(1024, int(block_bytes / (4 * len(cells.router.columns) + ROW_BYTES)))
        size = max(1, min(size, int(MOST_BLOCK_BYTES * len(data) / (data.nbytes + 1))))
        held = []
        with writing_to(self.folder):
            self.file = tempfile.SpooledTemporaryFile(int(block_bytes), dir=str(self.folder))  # noqa: SIM115
            for first in range(0, len(data), size * ranks.size):
                mine = self._numbers(first + size * ranks.rank, size)
                for rank, members in enumerate(ranks.gathered(cells.members(data.take(mine).x))):
                    numbers = self._numbers(first + size * rank, size)
                    held.append(self._deal(numbers, members[0], members[1], ranks))
            self.file.flush()
        self.held, self.held_cells = map(np.concatenate, zip(*held, strict=True))

    def read(self, batch: int) -> CellRows:
        """In the order of the data."""
        none = np.zeros(0, int)
        pieces = [(none, none, np.zeros(0), self.data.take(none)[:2])]
        for place in self.places[batch]:
            self.file.seek(place)
            pieces.append(pickle.load(self.file))
        *parts, copies = zip(*pieces, strict=True)
        rows, cells, weight = map(np.concatenate, parts)
        if self.data.weight is not None:
            weight = weight * self.data.weight[rows]
        if not self.copies:
            x, y, _ = self.data.take(rows)
            return CellRows(Batch(x, y, weight), cells)
        xs, ys = zip(*copies, strict=True)
        x = sparse.vstack(xs, "csr") if self.data.is_sparse else np.concatenate(xs)
        return CellRows(Batch(x, np.concatenate(ys), weight), cells)

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    def _numbers(self, first: int, size: int) -> np.ndarray:
        return np.arange(first, min(first + size, len(self.data)))

    def _deal(
        self, numbers: np.ndarray, rows: np.ndarray, cells: np.ndarray, ranks: Ranks
    ) -> tuple[np.ndarray, np.ndarray]:
        """Note a block's `members` for their batches. Gives its held-out rows and their cells."""
        own, probe = cells[: len(numbers)], self.plan.probe
        is_held = (probe[own] >= 0) & is_held_out(self.data, numbers)
        chance = self._chance_to_stay(numbers, rows, cells)
        stays = np.random.default_rng(numbers[:1]).random(len(rows)) < chance
        is_held &= stays[: len(numbers)]
        rows, cells, weight = rows[stays], cells[stays], 1 / chance[stays]
        again = np.flatnonzero((probe[cells] >= 0) & ~is_held[rows])
        probed = cells[again]
        batches = np.r_[self.plan.batch[cells], probe[probed]]
        entries = np.r_[np.arange(len(rows)), again]
        order = batches.astype(np.min_scalar_type(self.plan.batches)).argsort(kind="stable")
        block = self.data.take(numbers)[:2] if self.copies else ()
        ends = np.bincount(batches, minlength=self.plan.batches).cumsum()
        for batch, some in enumerate(np.split(entries[order], ends[:-1])):
            if len(some) and batch % ranks.size == ranks.rank:
                self.places[batch].append(self.file.tell())
                copies = [values[rows[some]] for values in block]
                pickle.dump((numbers[rows[some]], cells[some], weight[some], copies), self.file)
        return numbers[is_held], own[is_held]

    def _chance_to_stay(
        self, numbers: np.ndarray, rows: np.ndarray, cells: np.ndarray
    ) -> np.ndarray:
        """A stratum that would fit the cell whole is never thinned."""
        limit = CROWDED * self.cell_rows
        if self.cells.rows.max() <= limit:
            return np.ones(len(rows))
        alike = self.data.stratum_sizes[self.data.strata_of(numbers)][rows]
        return (limit / np.minimum(self.cells.rows[cells], alike).clip(1)).clip(None, 1)
