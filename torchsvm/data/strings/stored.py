"""A store's string columns: what is derived from them once, and what the schema learns of them."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from torchsvm.data.preprocessing import Column
from torchsvm.data.progress import row_bar
from torchsvm.data.schema import Schema
from torchsvm.data.store.cache import Cache
from torchsvm.data.store.embeddings import Embeddings
from torchsvm.data.store.files import Store, StoreWriter
from torchsvm.data.strings.embedder import Embedder
from torchsvm.data.strings.features import as_one
from torchsvm.data.strings.terms import choose_terms, count_terms, terms_by_hash
from torchsvm.data.table.statistics import row_blocks

BLOCK_BYTES = 1 << 20  # of text; its terms take twenty times as much while they are counted
# A linear model has a weight for each term and output, and training holds several copies of them.
MOST_WEIGHTS, MOST_TERMS, LEAST_TERMS = 1 << 23, 1 << 20, 1 << 16
VARIANCE_ROWS = 4096


@dataclass
class StoredStrings:
    """`are_training_rows` allows the network short cuts, which predictions never take."""

    store: Store
    cache: Cache
    embedder: Embedder | None
    are_training_rows: bool
    progress: bool

    def __post_init__(self) -> None:
        self._counts: dict[str, Store] = {}

    def counts(self, column: Column) -> Store:
        def build(writer: StoreWriter) -> None:
            with row_bar("Counting words", self.progress, len(self.store)) as bar:
                for rows in self._spans(column.name):
                    texts = self.store.strings[column.name].take(rows)
                    writer.append(count_terms(column, texts), np.zeros(len(rows)))
                    bar.update(len(rows))
            writer.finish()

        if column.name not in self._counts:
            self._counts[column.name] = self.cache.store(
                [self.store.folder.name, column.name], build
            )
        return self._counts[column.name]

    def cells(self, rows: np.ndarray) -> list[str]:
        """What the network takes."""
        return as_one([self.store.strings[name].take(rows) for name in self._embedded])

    @cached_property
    def embedding(self) -> Callable[[np.ndarray], np.ndarray]:
        """Of rows by their numbers."""
        embedder = self.embedder
        assert embedder is not None
        if embedder.fingerprint is None:
            return lambda rows: embedder.embed(self.cells(rows))
        roughly = self.are_training_rows
        folder = self.cache.growing_folder([embedder.fingerprint, roughly])
        return Embeddings(folder, embedder, self.cells, len(self.store), roughly, self.progress)

    def checksums(self, rows: np.ndarray) -> np.ndarray:
        """A column that stands for the embedding, and is the same on every machine."""
        cells = self.cells(rows)
        if self.embedder and self.embedder.takes == "image":
            cells = [f"{path.name} {path.stat().st_size}" for path in map(Path, cells)]
        return np.array([zlib.crc32(cell.encode()) >> 8 for cell in cells], np.float32)[:, None]

    def terms(self, column: Column, hashes: Sequence[int]) -> dict[int, str]:
        """What was hashed to these numbers, from the first row that has each."""
        found: dict[int, str] = {}
        wanted, first = np.array(hashes), 0
        for block in row_blocks(self.counts(column), None):
            entries = np.flatnonzero(np.isin(block.indices, wanted))
            seen, firsts = np.unique(block.indices[entries], return_index=True)
            rows = first + np.unique(block.indptr.searchsorted(entries[firsts], "right") - 1)
            terms = terms_by_hash(column, self.store.strings[column.name].take(rows))
            found |= {number: terms[number] for number in seen.tolist()}
            wanted, first = np.setdiff1d(wanted, seen), first + block.shape[0]
            if not len(wanted):
                break
        return found

    def fitted(
        self, schema: Schema, rows: np.ndarray | None, variance: float
    ) -> tuple[Schema, float]:
        """The schema with all its features, and their variance, given that of the others."""
        texts = [c for c in schema.strings if c.name not in self._embedded]
        outputs = len(schema.classes) if len(schema.classes) > 2 else 1
        most = min(max(MOST_WEIGHTS // outputs, LEAST_TERMS), MOST_TERMS) // max(len(texts), 1)
        fit = partial(
            self._with_terms, rows=rows, most=most, finds_outliers=schema.task == "one_class"
        )
        columns = tuple(fit(column) if column in texts else column for column in schema.columns)
        schema, total = replace(schema, columns=columns), variance * schema.num_features
        total += len(schema.counted)  # each has length 1, and rows hardly overlap
        if self.embedder is not None:
            schema = replace(schema, embedding_width=self.embedder.width)
        if self.embedder is not None and self.embedder.fingerprint is not None:
            every = np.arange(len(self.store)) if rows is None else rows
            sample = self.embedding(every[:: 1 + len(every) // VARIANCE_ROWS])
            divisors, own = _evened(sample.std(0, dtype=np.float64), total)
            schema, total = replace(schema, embedding_scale=tuple(divisors.tolist())), total + own
        width = sum(column.width for column in columns) + schema.embedding_width
        schema = replace(schema, num_features=width, is_sparse=bool(schema.counted))
        return schema, total / max(width, 1)

    @cached_property
    def _embedded(self) -> list[str]:
        takes = self.embedder and self.embedder.takes
        return [c["name"] for c in self.store.notes["columns"] if c["kind"] == takes]

    def _with_terms(
        self, column: Column, rows: np.ndarray | None, most: int, finds_outliers: bool
    ) -> Column:
        chosen = choose_terms(row_blocks(self.counts(column), rows), most, finds_outliers)
        if not chosen["terms"]:
            return Column(column.name, "ignored", note="no words")
        return replace(column, terms=chosen["terms"], idf=chosen["idf"])

    def _spans(self, name: str) -> Iterator[np.ndarray]:
        ends, start = self.store.strings[name].ends, 0
        while start < len(self.store):
            stop = max(int(ends.searchsorted(ends[start] + BLOCK_BYTES)) - 1, start + 1)
            yield np.arange(start, start := min(stop, len(self.store)))


def _evened(deviations: np.ndarray, others: float) -> tuple[np.ndarray, float]:
    """Divisors for an embedding's features, and their summed variance after that.

    None keeps more than the median spread: a few of GPT-2's would drown the rest. Together they
    get as much say in a distance as the `others`, if there are any.
    """
    if not deviations.any():
        return np.ones(len(deviations)), 0.0
    divisors = np.maximum(deviations / np.median(deviations[deviations > 0]), 1)
    own = float(np.square(deviations / divisors).sum())
    return (divisors * (own / others) ** 0.5, others) if others else (divisors, own)
