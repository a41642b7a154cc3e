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
from torchsvm.tasks import Classification, Task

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
        task: What a `Dataset`'s targets mean. By default they are class indices.
        schema: How a `Dataset` was encoded.
        read_options: For files, the options of `torchsvm.data.read_training_data`.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        *,
        task: Task | None = None,
        schema: Schema | None = None,
        **read_options: Any,
    ) -> None:
        super().__init__()
        self.sources = {"train": train, "val": val, "test": test}
        self.schema, self.read_options = schema, read_options
        self._task = Classification(schema.classes) if schema else task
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

    def test_dataloader(self) -> "Blocks":
        return self._blocks("test")

    predict_dataloader = test_dataloader

    def _blocks(self, split: str) -> "Blocks":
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
        if not _is_files(source):
            rows, labels = _gather(source)
            task = self._task or Classification(labels.tolist())
            return _encoded(rows, labels, task, self.schema), task
        train, held_out, self.schema = data.read_training_data(source, **self.read_options)
        if held_out is not None:
            self.sets["val"] = held_out
        return train, Classification(self.schema.classes)

    def _open(self, source: Any, task: Task, schema: Schema | None, width: int) -> Dataset:
        if isinstance(source, Dataset):
            return source
        if not _is_files(source):
            return _encoded(*_gather(source), task, schema)
        shared = {"cache_dir", "progress", *vars(data.ReadOptions())}
        options = {key: value for key, value in self.read_options.items() if key in shared}
        return data.read_data(source, schema or Schema(task.labels, width), **options)


def _is_files(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike)


def _gather(source: Any) -> tuple[ArrayDataset, np.ndarray]:
    """Arrays or batches as `collect` gives them."""
    if not isinstance(source, tuple):
        return collect(source)
    x, y, *weight = source
    labels, codes = np.unique(y, return_inverse=True)
    rows = ArrayDataset(x, codes, len(labels), *weight)
    rows.check()
    return rows, labels


def _encoded(rows: ArrayDataset, labels: np.ndarray, task: Task, schema: Schema | None) -> Dataset:
    x = rows.x if schema is None else schema.encode(rows.x)
    encoded = ArrayDataset(x, task.encode(labels)[rows.y], task.strata, rows.weight)
    encoded.on_disk = rows.on_disk and schema is None
    return encoded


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
