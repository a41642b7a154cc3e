"""From files to datasets and batches: the entry points."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchsvm.data.chunk import Chunk
from torchsvm.data.dataset import Batch, Dataset
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers import read_chunks
from torchsvm.data.readers.files import Source, find_files
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.sampling import holdout_masks, holdout_sizes, spans
from torchsvm.data.schema import Schema
from torchsvm.data.store.cache import cached_store
from torchsvm.data.store.dataset import StoredDataset
from torchsvm.data.store.files import StoreWriter
from torchsvm.data.store.holdout import split_rows
from torchsvm.data.table.class_target import StoredTarget
from torchsvm.data.table.encoder import ChunkEncoder
from torchsvm.data.table.ingest import write_store
from torchsvm.data.table.schema_fitting import Scale, fit_schema


def read_training_data(
    source: Source,
    *,
    scale: Scale = "auto",
    holdout: float = 0.0,
    max_holdout_rows: int | None = None,
    seed: int = 0,
    fold: int = 0,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> tuple[Dataset, Dataset | None, Schema]:
    """The training rows, the hold-out (`None` if it has no rows), and the schema learned.

    Args:
        source: A file, a folder, a glob, or a list of these.
        scale: Whether to standardise; "auto" does so if the columns are on different scales.
        holdout: The share of each class to keep from training, and from the schema.
        max_holdout_rows: Lowers that share, so that about this many rows at most are held out.
        seed: Picks the held-out rows.
        fold: Each fold of a seed holds out the next share of the rows.
        cache_dir: Where parsed files are kept.
        progress: Whether a long read shows its progress on stderr.
        options: The fields of `ReadOptions`, `target` among them.
    """
    if not (isinstance(scale, bool) or scale == "auto"):
        raise DataError(f"`scale` must be true, false or 'auto', not {scale!r}.")
    if not 0 <= holdout < 1:
        raise DataError(f"`holdout` must be at least 0 and less than 1, not {holdout}.")
    files, reading = find_files(source), ReadOptions(**options)

    def build(writer: StoreWriter) -> None:
        write_store(_chunks(files, ReadRequest.for_training(reading), progress), reading, writer)

    store = cached_store(files, asdict(reading), build, cache_dir)
    target = StoredTarget(store.notes["target"])
    if max_holdout_rows is not None:
        holdout = min(holdout, max_holdout_rows / len(store))
    strata, sizes = target.stratum_of_code, target.stratum_sizes
    held = holdout_sizes(sizes, holdout, fold)
    rows = held_rows = None
    if held.any():
        blocks = (strata[store.labels[span]] for span in spans(len(store)))
        rows, held_rows = split_rows(
            store, holdout_masks(blocks, sizes, held, seed, fold * holdout)
        )
    schema, encode, variance = fit_schema(store, rows, target.classes, scale, reading)
    train = StoredDataset(store, schema, rows, encode, strata)
    train.stratum_sizes = sizes - held
    if variance is not None:
        train.variance = variance
    if held_rows is None:
        return train, None, schema
    return train, StoredDataset(store, schema, held_rows, encode, strata), schema


def read_data(
    source: Source,
    schema: Schema,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **options: Any,
) -> Dataset:
    """Labelled rows encoded by `schema`, in a store. A label that training never saw is -1."""
    files = find_files(source)

    def build(writer: StoreWriter) -> None:
        for x, y, _ in stream(files, schema, labels=True, progress=progress, **options):
            writer.append(x, y)
        if not writer.rows:
            raise DataError(f"{files[0]}: every label is missing.")
        writer.finish()

    recipe = [asdict(ReadOptions(**options)), schema.to_dict()]
    return StoredDataset(cached_store(files, recipe, build, cache_dir), schema)


def stream(
    source: Source, schema: Schema, labels: bool, *, progress: bool = False, **options: Any
) -> Iterator[Batch]:
    """Rows encoded by `schema`, in file order, without a store. The source "-" is standard input.

    `y` is `None` unless `labels` is set, and -1 for a label that training never saw.
    """
    request = ReadRequest.after_training(ReadOptions(**options), schema)
    chunks = _chunks(find_files(source, allow_pipes=True), request, progress)
    yield from ChunkEncoder(schema, request.target).batches(chunks, labels)


def _chunks(files: Sequence[Path], request: ReadRequest, progress: bool) -> Iterator[Chunk]:
    with tqdm(desc="Reading", unit=" rows", unit_scale=True, delay=1, disable=not progress) as bar:
        for chunk in read_chunks(files, request):
            yield chunk
            bar.update(chunk.x.shape[0])
