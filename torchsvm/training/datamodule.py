"""The data of a fit, as Lightning wants it."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule

from torchsvm import data
from torchsvm.data import ArrayDataset, Batch, Dataset, Schema
from torchsvm.data.collect import class_indices, collect

BLOCK_BYTES = 1 << 24


class SVMDataModule(LightningDataModule):
    """Training, validation and test rows.

    Each may be a path, folder or glob, an ``(x, y)`` or ``(x, y, weight)`` tuple of arrays, a
    DataLoader or other iterable of such tuples, or a `torchsvm.data.Dataset`.

    Args:
        train: The training rows.
        val: Rows to score after each epoch.
        test: Rows for `Trainer.test`.
        classes: The labels of a `Dataset`'s class indices.
        schema: How a `Dataset` was encoded.
        read_options: For files, the options of `torchsvm.data.read_training_data`.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        *,
        classes: Sequence[Any] | None = None,
        schema: Schema | None = None,
        **read_options: Any,
    ) -> None:
        super().__init__()
        self.sources = {"train": train, "val": val, "test": test}
        self.schema, self.read_options = schema, read_options
        self.classes = list(schema.classes if schema else () if classes is None else classes)
        self.sets: dict[str, Dataset] = {}

    def setup(self, stage: str | None = None) -> None:
        for split, source in self.sources.items():
            if source is not None and split not in self.sets:
                self.sets[split] = self._open(source, is_training=split == "train")

    def train_dataloader(self) -> "SolverBatches":
        return SolverBatches(self.trainer.lightning_module)  # type: ignore[union-attr]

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
            self.classes = self.classes or list(range(source.num_classes))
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
        self.classes = self.classes or labels.tolist()
        dataset.y = class_indices(labels, self.classes)[dataset.y]
        dataset.num_classes = len(self.classes)
        if self.schema is not None:
            dataset = ArrayDataset(self.schema.encode(dataset.x), dataset.y, len(self.classes))
        return dataset

    def _read(self, source: Any, is_training: bool) -> Dataset:
        if is_training:
            train, held_out, self.schema = data.read_training_data(source, **self.read_options)
            self.classes = self.schema.classes
            if held_out is not None and self.sources["val"] is None:
                self.sets["val"] = held_out
            return train
        shared = {"cache_dir", "progress", *vars(data.ReadOptions())}
        options = {key: value for key, value in self.read_options.items() if key in shared}
        schema = self.schema or Schema(self.classes, self.sets["train"].num_features)
        return data.read_data(source, schema, **options)


class SolverBatches:
    """The module's own minibatches. It has a length, so Lightning never draws one ahead."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __len__(self) -> int:
        return self.module.solver.epoch_steps

    def __iter__(self) -> Iterator[Any]:
        return self.module.batches()

    def state_dict(self) -> dict[str, Any]:
        """Empty: the next batch follows from the solver's state, so resuming is exact."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """There is nothing to restore; see `state_dict`."""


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
