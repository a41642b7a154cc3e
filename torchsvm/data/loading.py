"""From files to datasets and batches: the entry points."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from torchsvm.data.dataset import Batch, Dataset
from torchsvm.data.errors import DataError
from torchsvm.data.inputs import Input
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.files import Source
from torchsvm.data.readers.images import refuse_splits
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.sampling import group_places, holdout_masks, holdout_sizes, spans
from torchsvm.data.schema import Schema
from torchsvm.data.store.dataset import StoredDataset
from torchsvm.data.store.files import Store, StoreWriter
from torchsvm.data.store.holdout import split_rows
from torchsvm.data.strings.embedder import Embedder
from torchsvm.data.strings.stored import StoredStrings
from torchsvm.data.table.encoder import ChunkEncoder
from torchsvm.data.table.ingest import write_store
from torchsvm.data.table.schema_fitting import Scale, fit_schema
from torchsvm.data.table.target import OtherTaskError
from torchsvm.data.table.targets import TASK_NAMES, StoredTarget


def read_training_data(
    source: Source,
    *,
    task: str = "auto",
    scale: Scale = "auto",
    holdout: float = 0.0,
    max_holdout_rows: int | None = None,
    seed: int = 0,
    fold: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
    embedder: Embedder | None = None,
    **options: Any,
) -> tuple[Dataset, Dataset | None, Schema]:
    """The training rows, the hold-out (`None` if it has no rows), and the schema learned.

    Args:
        source: A file, a folder, a glob, or a list of these.
        task: What the labels are for, by its name in `Settings`. "auto" works it out.
        scale: Whether to standardise; "auto" does so if the columns are on different scales.
        holdout: The share of each class, or of the groups, to keep from training and the schema.
        max_holdout_rows: Lowers that share, so that about this many rows at most are held out.
        seed: Picks the held-out rows.
        fold: Each fold of a seed holds out the next share of the rows.
        cache_dir: Where parsed files are kept.
        progress: Whether a long read shows its progress on stderr.
        embedder: A pretrained network, for the table's text or images.
        options: The fields of `ReadOptions`, `target` among them.
    """
    if not (isinstance(scale, bool) or scale == "auto"):
        raise DataError(f"`scale` must be true, false or 'auto', not {scale!r}.")
    if not 0 <= holdout < 1:
        raise DataError(f"`holdout` must be at least 0 and less than 1, not {holdout}.")
    if task not in TASK_NAMES:
        raise DataError(f"`task` is one of {TASK_NAMES}, not {task!r}.")
    found, reading = Input.of(source, embedder), ReadOptions(**options)
    if found.images is not None:
        refuse_splits(found.images)
        task = "classification" if task == "auto" else task

    def build(writer: StoreWriter, task: str = task) -> None:
        chunks = found.chunks(ReadRequest.for_training(reading, task), True, progress)
        try:
            with closing(chunks):
                write_store(chunks, reading, task, found.embedded, writer)
        except OtherTaskError as other:
            writer.start_again()
            build(writer, other.task)

    cache = found.cache(cache_dir)
    store = cache.store([asdict(reading), task, found.recipe], build)
    strings = StoredStrings(store, cache, embedder, True, progress)
    target = StoredTarget(store.notes["target"], len(store))
    if max_holdout_rows is not None:
        holdout = min(holdout, max_holdout_rows / len(store))
    rows, held_rows = _split(store, target, holdout, seed, fold)
    schema, encode, variance = fit_schema(strings, rows, scale, reading)
    train = StoredDataset(strings, schema, rows, encode, target.decode)
    if variance is not None and (train.weight is None or schema.has_extremes or schema.strings):
        train.variance = variance
    if held_rows is None:
        train.stratum_sizes = target.stratum_sizes
        return train, None, schema
    held = StoredDataset(strings, schema, held_rows, encode, target.decode)
    train.stratum_sizes = target.stratum_sizes - held.stratum_sizes
    return train, held, schema


def _split(
    store: Store, target: StoredTarget, share: float, seed: int, fold: int
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """The training rows and the held-out ones, if there are some of each."""
    if store.groups is not None and share:
        is_held = np.floor(group_places(store.groups, seed) / share) == fold
        is_split = is_held.any() and not is_held.all()
        return split_rows(store, [is_held]) if is_split else (None, None)
    if not (held := holdout_sizes(target.stratum_sizes, share, fold)).any():
        return None, None
    blocks = (target.stratum_of_code[store.labels[span]] for span in spans(len(store)))
    return split_rows(store, holdout_masks(blocks, target.stratum_sizes, held, seed, fold * share))


def read_data(
    source: Source,
    schema: Schema,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
    embedder: Embedder | None = None,
    **options: Any,
) -> Dataset:
    """Labelled rows encoded by `schema`, in a store. A label that training never saw is -1."""
    found, reading = Input.of(source, embedder), ReadOptions(**options)
    request = ReadRequest.after_training(reading, schema)

    def build(writer: StoreWriter) -> None:
        encoder = ChunkEncoder(schema, request.target)
        for (x, y, _), strings in encoder.with_strings(found.chunks(request, True, progress), True):
            writer.append_strings(strings)
            writer.append(x, y)
        if not writer.rows:
            raise DataError(f"{found.name}: every label is missing.")
        writer.finish(columns=[{"name": c.name, "kind": c.kind} for c in schema.strings])

    # Strings are stored as they are, so what the schema has learned of them makes no difference.
    columns = tuple(replace(column, terms="", idf="") for column in schema.columns)
    learned = (
        replace(schema, columns=columns, num_features=0, embedding_scale=())
        if schema.strings
        else schema
    )
    cache = found.cache(cache_dir)
    store = cache.store([asdict(reading), learned.to_dict(), found.recipe], build)
    return StoredDataset(StoredStrings(store, cache, embedder, False, progress), schema)


def stream(
    source: Source,
    schema: Schema,
    labels: bool,
    *,
    progress: bool = False,
    embedder: Embedder | None = None,
    **options: Any,
) -> Iterator[Batch]:
    """Rows encoded by `schema`, in file order, without a store. The source "-" is standard input.

    With `labels`, `y` has the encoded targets, and -1 for a class that training never saw. Without,
    it is `None`, or has the cells of the column that the option `id` names.
    """
    request = ReadRequest.after_training(ReadOptions(**options), schema)
    chunks = Input.of(source, embedder, allow_pipes=True).chunks(request, labels, progress)
    encoder = ChunkEncoder(schema, request.target, None if labels else request.id, embedder)
    yield from encoder.batches(chunks, labels)
