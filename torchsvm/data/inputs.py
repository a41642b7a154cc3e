"""What a source turns out to be: data files, or images."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchsvm.data.chunk import Chunk
from torchsvm.data.preprocessing import Kind
from torchsvm.data.progress import row_bar
from torchsvm.data.readers import read_chunks
from torchsvm.data.readers.files import Source, find_files
from torchsvm.data.readers.images import Images, find_images
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.store.cache import Cache
from torchsvm.data.strings.embedder import Embedder

EMBEDDED_ROWS = 2048  # at a time, so that predictions and progress show every few seconds


@dataclass(frozen=True)
class Input:
    files: list[Path]
    images: Images | None
    embedded: Kind | None

    @classmethod
    def of(cls, source: Source, embedder: Embedder | None, allow_pipes: bool = False) -> Input:
        embedded = None if embedder is None else embedder.takes
        images = find_images(source) if embedded == "image" else None
        return cls([] if images else find_files(source, allow_pipes), images, embedded)

    @property
    def name(self) -> Path:
        return (self.images.sources if self.images else self.files)[0]

    @property
    def recipe(self) -> list[Any]:
        """What its store depends on, besides the files and the options."""
        listed = self.images and [self.images.paths, self.images.labels]
        return [self.embedded, listed, os.getcwd() if self.embedded == "image" else None]

    def cache(self, folder: str | os.PathLike[str] | None) -> Cache:
        return Cache(self.files, self.images.sources if self.images else [], folder)

    def chunks(self, request: ReadRequest, labels: bool, progress: bool) -> Generator[Chunk]:
        chunks = (
            self.images.chunks(request, labels) if self.images else read_chunks(self.files, request)
        )
        with row_bar("Reading", progress, len(self.images.paths) if self.images else None) as bar:
            for whole in chunks:
                for chunk in _pieces(whole) if self.embedded and request.schema else [whole]:
                    yield chunk
                    bar.update(chunk.x.shape[0])


def _pieces(chunk: Chunk) -> Iterator[Chunk]:
    if not chunk.is_table or chunk.labels is not None:
        yield chunk
        return
    for start in range(0, chunk.x.shape[0], EMBEDDED_ROWS):
        x = chunk.x.slice(start, EMBEDDED_ROWS)
        yield replace(chunk, x=x, locate=lambda row, start=start: chunk.locate(start + row))  # type: ignore[misc]
