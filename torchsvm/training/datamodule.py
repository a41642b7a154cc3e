"""The data of a fit, as Lightning wants it."""

import os
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from torchsvm import data
from torchsvm.data import ArrayDataset, Batch, Dataset, Schema
from torchsvm.data.collect import collect
from torchsvm.model.fitted import Model
from torchsvm.settings import Settings
from torchsvm.tasks import TASKS, Classification, OneClass, Task, task_of

BLOCK_BYTES = 1 << 24  # of the rows in a validation batch: enough to outweigh Lightning's overhead


class SVMDataModule(LightningDataModule):
    """Training, validation and test rows.

    Each may be a path, folder or glob, an ``(x, y)`` or ``(x, y, weight)`` tuple of arrays, a
    DataLoader or other iterable of such tuples, or a `torchsvm.data.Dataset`. Rows that a fitted
    model is tested on are encoded as its own training rows were.

    Args:
        train: The training rows.
        val: Rows to score after each epoch.
        test: Rows for `Trainer.test`.
        task: What the targets mean, by its name in `Settings`. The default is that of the module
            that is being fitted, and a `Dataset`'s targets are then class indices.
        schema: How a `Dataset` was encoded.
        read_options: For files, the options of `torchsvm.data.read_training_data`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        *,
        task: Task | str | None = None,
        schema: Schema | None = None,
        **read_options: Any,
    ) -> None:
        super().__init__()
        self.sources = {"train": train, "val": val, "test": test}
        self.schema, self.read_options = schema, read_options
        self._task_name = task if isinstance(task, str) else "auto"
        self._task = task_of_schema(schema) if schema else task if isinstance(task, Task) else None
        self.sets: dict[str, Dataset] = {}  # encoded as the training rows are
        # `SVMModule` fills these in: its solver's batches, and the model that is to be scored.
        self.solver_batches: Any = None
        self.scored_model: Model | None = None

    @property
    def task(self) -> Task:
        """Known once the training rows are open."""
        self.setup()
        assert self._task is not None
        return self._task

    def setup(self, stage: str | None = None) -> None:
        """Other stages open their rows later, since a checkpoint's model may encode them."""
        if stage not in (None, "fit") or "train" in self.sets:
            return
        if self.sources["train"] is None:
            raise ValueError("this SVMDataModule was given no train rows")
        train, task = self._open_training(self.sources["train"])
        self._task = task
        for split in ("val", "test"):
            if (source := self.sources[split]) is not None:
                self.sets[split] = self._open(source, task, self.schema, train.num_features)
        self.sets["train"] = train

    def train_dataloader(self) -> Any:
        return self.solver_batches

    def val_dataloader(self) -> Any:
        is_fitting = self.scored_model is None
        return [] if is_fitting and "val" not in self.sets else self._blocks("val")

    def test_dataloader(self) -> Blocks:
        return self._blocks("test")

    predict_dataloader = test_dataloader

    def _blocks(self, split: str) -> Blocks:
        model, source = self.scored_model, self.sources[split]
        if model is not None and source is None and self.read_options.get("holdout"):
            self.setup()
        own = self._task and (self._task.labels, self.schema)
        if split in self.sets and (model is None or (model.task.labels, model.schema) == own):
            rows = self.sets[split]
        elif model is None or source is None:
            raise ValueError(f"this SVMDataModule was given no {split} rows for this model")
        else:
            rows = self._open(source, model.task, model.schema, model.svm.in_features)
        assert self.trainer is not None
        return Blocks(rows, self.trainer.global_rank, self.trainer.world_size)

    def _open_training(self, source: Any) -> tuple[Dataset, Task]:
        if isinstance(source, Dataset):
            return source, self._task or Classification(list(range(source.num_strata)))
        settings = getattr(self.trainer and self.trainer.lightning_module, "settings", Settings)
        name = settings.task if self._task_name == "auto" else self._task_name
        if not _is_files(source):
            return _gather(source, self._task or name, self.schema)
        train, held_out, self.schema = data.read_training_data(
            source, task=name, **self.read_options
        )
        if held_out is not None:
            self.sets["val"] = held_out
        return train, task_of_schema(self.schema)

    def _open(self, source: Any, task: Task, schema: Schema | None, width: int) -> Dataset:
        if isinstance(source, Dataset):
            return source
        if not _is_files(source):
            return _gather(source, task, schema)[0]
        shared = {"cache_dir", "progress", *vars(data.ReadOptions())}
        options = {key: value for key, value in self.read_options.items() if key in shared}
        schema = schema or Schema(task.labels, width, task=task.name)
        return data.read_data(source, schema, **options)


def task_of_schema(schema: Schema) -> Task:
    return TASKS[schema.task](schema.classes)


def _is_files(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike)


def _gather(source: Any, task: Task | str, schema: Schema | None) -> tuple[Dataset, Task]:
    """Arrays or batches, encoded for a task or for the one of this name."""

    def find_task(targets: np.ndarray) -> Task:
        return task if isinstance(task, Task) else task_of(targets, task)

    has_targets = getattr(task, "name", task) != OneClass.name
    if not has_targets and hasattr(source, "shape"):
        source = source, np.zeros(source.shape[0])
    if isinstance(source, tuple):
        x, y, *weight = source
        found = find_task(y := np.asarray(y))
        rows = ArrayDataset(x, found.encode(y), found.strata, *weight)
        rows.check()
    else:
        rows, found = collect(source, find_task, has_targets)
    if schema is not None:
        rows = ArrayDataset(schema.encode(rows.x), rows.y, found.strata, rows.weight)
    return rows, found


class Blocks:
    """One process's share of the rows. Empty batches even out the counts, so no process waits."""

    def __init__(self, dataset: Dataset, rank: int = 0, world_size: int = 1) -> None:
        self.dataset, self.rank, self.world_size = dataset, rank, world_size
        self.size = max(256, BLOCK_BYTES * len(dataset) // max(dataset.nbytes, 1))

    def __len__(self) -> int:
        return -(-len(self.dataset) // (self.size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        blocks = self.dataset.blocks(self.size, self.rank, self.world_size)
        return islice(chain(blocks, repeat(self.dataset.take(np.arange(0)))), len(self))
