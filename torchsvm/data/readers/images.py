"""Folders of images, as a table of their paths and their folders' names."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import Notation
from torchsvm.data.preprocessing import IMAGE_NAME
from torchsvm.data.readers.files import Source, has_both_splits, natural
from torchsvm.data.readers.request import ReadRequest

_log = logging.getLogger(__name__)
_CLUTTER = re.compile(r"^\.|^(__MACOSX|@eaDir|__pycache__|thumbs\.db|desktop\.ini)$", re.IGNORECASE)
_CHUNK_ROWS = 512


@dataclass
class Images:
    """`labels` has None for an image that lies beside the classes' folders."""

    sources: list[Path]
    paths: list[str] = field(default_factory=list)
    labels: list[str | None] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)

    def chunks(self, request: ReadRequest, labels: bool) -> Iterator[Chunk]:
        rows = list(zip(self.paths, self.labels, strict=True))
        if strays := self.strays:
            _log.warning("Passed over %s: %s.", _counted(strays, "other file"), listing(strays, 3))
        if labels and (loose := [path for path, label in rows if label is None]):
            message = "Left out %s outside the classes' folders: %s."
            _log.warning(message, _counted(loose, "image"), listing(loose, 3))
            rows = [row for row in rows if row[1] is not None]
        schema, name, target = request.schema, "file", "label"
        if schema is not None:
            name, target = schema.embedded[0].name, [*schema.target_columns, target][0]
        for start in range(0, len(rows), _CHUNK_ROWS):
            paths, folders = zip(*rows[start : start + _CHUNK_ROWS], strict=True)
            table = {name: pa.array(paths)} | {str(request.id or name): pa.array(paths)}
            table |= {target: pa.array(folders).dictionary_encode()} if labels else {}
            yield Chunk(
                pa.table(table),
                ", ".join(map(str, self.sources[:3])),
                paths.__getitem__,
                named=True,
                notation=Notation(request),
                folder=Path(),
            )


def find_images(source: Source) -> Images | None:
    """Those of folders, files and globs, or None if `source` is a table."""
    parts = [source] if isinstance(source, str | os.PathLike) else source
    images, others = Images([Path(part).expanduser() for part in parts]), []
    for given in images.sources:
        matches = [given] if given.exists() else map(Path, glob.glob(str(given), recursive=True))
        found = [row for match in sorted(matches, key=natural) for row in _files(match)]
        if own := [row for row in found if IMAGE_NAME.search(row[0])]:
            images.paths += [path for path, _ in own]
            images.labels += [label for _, label in own]
        else:
            others.append(str(given))
        images.strays += [path for path, _ in found if not IMAGE_NAME.search(path)]
    if not images.paths:
        return None
    if others:
        raise DataError(f"{others[0]} holds no images, unlike {images.paths[0]}.")
    # A glob may match both a folder and the files in it.
    first_labels = dict(reversed(list(zip(images.paths, images.labels, strict=True))))
    images.paths = list(dict.fromkeys(images.paths))
    images.labels = [first_labels[path] for path in images.paths]
    return images


def refuse_splits(images: Images) -> None:
    if has_both_splits(names := sorted({label.lower() for label in images.labels if label})):
        raise DataError(
            f"{images.sources[0]} holds both training and test folders: {listing(names, 6)}. "
            "Name the one whose folders are the classes."
        )


def _files(given: Path) -> list[tuple[str, str | None]]:
    """Each with the name of the folder below `given` that it is in; or, if none is, of its own."""
    if not given.is_dir():
        return [(str(given), given.absolute().parent.name)]
    found: list[Path] = []
    for folder, folders, names in os.walk(given, onerror=_refuse, followlinks=True):
        above = {place.resolve() for place in (Path(folder), *Path(folder).parents)}
        is_loop = (Path(folder, name).resolve() in above for name in folders)
        folders[:] = [
            n
            for n, loops in zip(folders, is_loop, strict=True)
            if not (loops or _CLUTTER.search(n))
        ]
        found += [Path(folder, name) for name in names if not _CLUTTER.search(name)]
    rows = [(str(path), path.relative_to(given).parts) for path in sorted(found, key=natural)]
    is_nested = any(len(parts) > 1 and IMAGE_NAME.search(path) for path, parts in rows)
    own = None if is_nested else given.resolve().name
    for path, _ in rows:
        if IMAGE_NAME.search(path) and re.search("[\ud800-\udfff]", path):
            raise DataError(f"The name of {path!a} is not valid Unicode. Rename it.")
    return [(path, parts[0] if len(parts) > 1 else own) for path, parts in rows]


def _refuse(error: OSError) -> None:
    raise DataError(f"{error.filename} cannot be read: {error.strerror}")


def _counted(items: list[str], noun: str) -> str:
    return f"{len(items):,} {noun}{'s' * (len(items) > 1)}"
