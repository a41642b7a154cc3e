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
from torchsvm.tasks import Classification, Task

BLOCK_BYTES = 1 << 24  # of the rows in a validation batch: enough to outweigh Lightning's overhead


class SVMDataModule(LightningDataModule):
    """Training, validation and test rows.

    Each may be a path, folder or glob, an ``(x, y)`` or ``(x, y, weight)`` tuple of arrays, a
    DataLoader or other iterable of such tuples, or a `torchsvm.data.Dataset`.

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
        train: Any,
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
        self.steps: Any = None  # the solver's batches, which the module puts here
        self.sets: dict[str, Dataset] = {}

    @property
    def task(self) -> Task:
        """Known once the training rows are open."""
        self.setup()
        assert self._task is not None
        return self._task

    def setup(self, stage: str | None = None) -> None:
        for split, source in self.sources.items():
            if source is not None and split not in self.sets:
                self.sets[split] = self._open(source, is_training=split == "train")

    def train_dataloader(self) -> Any:
        return self.steps

    def val_dataloader(self) -> Any:
        return self._blocks("val") if "val" in self.sets else []

    def test_dataloader(self) -> "Blocks":
        return self._blocks("test")

    predict_dataloader = test_dataloader

    def _blocks(self, split: str) -> "Blocks":
        if split not in self.sets:
            raise ValueError(f"this SVMDataModule was given no {split} rows")
        assert self.trainer is not None
        return Blocks(self.sets[split], self.trainer.global_rank, self.trainer.world_size)

    def _open(self, source: Any, is_training: bool) -> Dataset:
        if isinstance(source, Dataset):
            self._task = self._task or Classification(list(range(source.num_strata)))
            return source
        first = source[0] if isinstance(source, list | tuple) and source else source
        if isinstance(first, str | os.PathLike):
            return self._read(source, is_training)
        if isinstance(source, tuple):
            x, y, *weight = source
            labels, codes = np.unique(y, return_inverse=True)
            dataset = ArrayDataset(x, codes, len(labels), *weight)
            dataset.check()
        else:
            dataset, labels = collect(source)
        task = self._task = self._task or Classification(labels.tolist())
        dataset.y, dataset.num_strata = task.encode(labels)[dataset.y], task.strata
        if self.schema is not None:
            dataset = ArrayDataset(self.schema.encode(dataset.x), dataset.y, task.strata)
        return dataset

    def _read(self, source: Any, is_training: bool) -> Dataset:
        if is_training:
            train, held_out, self.schema = data.read_training_data(source, **self.read_options)
            self._task = Classification(self.schema.classes)
            if held_out is not None and self.sources["val"] is None:
                self.sets["val"] = held_out
            return train
        shared = {"cache_dir", "progress", *vars(data.ReadOptions())}
        options = {key: value for key, value in self.read_options.items() if key in shared}
        assert self._task is not None
        schema = self.schema or Schema(self._task.labels, self.sets["train"].num_features)
        return data.read_data(source, schema, **options)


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
