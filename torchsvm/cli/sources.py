"""The training, validation and test rows that a config names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from torchsvm.cli.config import DataSettings
from torchsvm.data import Batch, Dataset, ReadOptions, Schema, read_data, read_training_data, stream
from torchsvm.data.strings.embedder import Embedder
from torchsvm.nn.backbones import extract
from torchsvm.runs import BACKBONE_ROWS, through
from torchsvm.solvers import Ranks
from torchsvm.training.datamodule import Blocks

FOLDS = 5  # each trains on four fifths, so it scores nearly as the whole does
MAX_FOLDED_ROWS = 20_000  # fewer rows are scored by folds, which leaves all of them to train on
HELD_OUT_SHARE, MAX_HELD_OUT_ROWS = 0.1, 20_000  # as many fix an accuracy within 0.3 point


@dataclass
class Sources:
    """Each split is a `Dataset`, or one of the user's loaders."""

    train: Any
    scored: dict[str, Any] = field(default_factory=dict)  # "val", "test" and "holdout"
    schema: Schema | None = None
    is_folded: bool = False
    embedder: Embedder | None = None

    @property
    def validation(self) -> Any:
        return self.scored.get("val", self.scored.get("holdout"))


def from_files(
    data: DataSettings,
    task: str,
    seed: int,
    may_fold: bool,
    progress: bool,
    embedder: Embedder | None,
) -> Sources:
    if data.train is None:
        raise ValueError(
            "there is nothing to train on: give --data.train, --datamodule or --config"
        )
    read = partial(_read, data, task, embedder=embedder)
    train, held_out, schema = read(progress=progress)
    is_auto = data.holdout == "auto" and data.val is None and data.test is None
    is_folded = is_auto and may_fold and len(train) <= MAX_FOLDED_ROWS
    if is_auto and not is_folded:
        limit = {"holdout": HELD_OUT_SHARE, "max_holdout_rows": MAX_HELD_OUT_ROWS}
        train, held_out, schema = read(seed=seed, **limit)
    elif data.holdout not in ("auto", 0):
        train, held_out, schema = read(seed=seed, holdout=data.holdout)
    scored: dict[str, Any] = {} if held_out is None else {"holdout": held_out}
    for split in ("val", "test"):
        if (files := getattr(data, split)) is not None:
            scored[split] = read_data(
                files, schema, progress=progress, embedder=embedder, **_options(data)
            )
    return Sources(train, scored, schema, is_folded, embedder)


def file_folds(
    data: DataSettings, task: str, seed: int, embedder: Embedder | None
) -> Iterator[tuple[Dataset, Dataset]]:
    """Stratified folds, each encoded by what its own training rows teach."""
    for fold in range(FOLDS):
        train, held_out, _ = _read(
            data, task, holdout=1 / FOLDS, seed=seed, fold=fold, embedder=embedder
        )
        if held_out is not None:
            yield train, held_out


def as_streamed(data: DataSettings, split: str, schema: Schema) -> Iterator[Batch]:
    """A split's files in the batches that ``test`` and ``predict`` use.

    Rounding depends on a batch's shape, so other batches could turn a very close call.
    """
    options = {name: value for name, value in _options(data).items() if name != "cache_dir"}
    return stream(getattr(data, split), schema, labels=True, **options)


def from_datamodule(datamodule: LightningDataModule) -> Sources:
    datamodule.prepare_data()
    datamodule.setup("fit")
    sources = Sources(datamodule.train_dataloader())
    if is_overridden("val_dataloader", datamodule):
        sources.scored["val"] = datamodule.val_dataloader()
    if is_overridden("test_dataloader", datamodule):
        datamodule.setup("test")
        sources.scored["test"] = datamodule.test_dataloader()
    return sources


def features(backbone: nn.Module | None, rows: Any) -> Iterable[Any]:
    """A split's batches as the SVM takes them."""
    if isinstance(rows, Dataset):
        return through(backbone, Blocks(rows))
    return extract(nn.Identity() if backbone is None else backbone, rows)


def shared_features(backbone: nn.Module, rows: Dataset, ranks: Ranks) -> Iterator[Any]:
    """`features`, of which each process extracts a share and gets all."""
    for first in range(0, len(rows), BACKBONE_ROWS * ranks.size):
        start = first + BACKBONE_ROWS * ranks.rank
        own = rows.take(np.arange(start, min(start + BACKBONE_ROWS, len(rows))))
        yield from chain.from_iterable(ranks.gathered(list(through(backbone, [own]))))


def input_shapes(loader: Any) -> dict[str, Any]:
    """`About.inputs`, for export."""
    x = next(iter(loader))
    x = x[0] if isinstance(x, tuple | list) else x
    named = x if isinstance(x, Mapping) else {"input": torch.as_tensor(x)}
    return {
        name: [
            list(value.shape[1:]),
            "float32" if value.is_floating_point() else str(value.dtype).removeprefix("torch."),
        ]
        for name, value in named.items()
    }


def _read(data: DataSettings, task: str, **choices: Any) -> tuple[Dataset, Dataset | None, Schema]:
    assert data.train is not None
    return read_training_data(data.train, task=task, scale=data.scale, **choices, **_options(data))


def _options(data: DataSettings) -> dict[str, Any]:
    names = ["cache_dir", *(option.name for option in fields(ReadOptions))]
    return {name: getattr(data, name) for name in names}
