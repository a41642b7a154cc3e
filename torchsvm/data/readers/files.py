"""Finding the files of a source, and opening them whatever their compression."""

import glob
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO

import pyarrow as pa

from torchsvm.data.errors import DataError, listing

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

STDIN = Path("-")
_CODECS = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_NOT_DATA = re.compile(r"^[._]|^(readme|licen[cs]e)|\.(md|json|ya?ml|names|crc|log|py)$", re.I)
_LABEL_WORDS = {"x": "y", "X": "y Y", "features": "labels", "images": "labels", "data": "labels"}


def words_for_labels(name: str) -> list[str]:
    """What the labels that go with the features called `name` may be called.

    >>> words_for_labels("train_x.npy")
    ['train_y.npy']
    """
    return [
        name[: word.start()] + other + name[word.end() :]
        for word in re.finditer("[A-Za-z]+", name)
        for other in _LABEL_WORDS.get(word[0], "").split()
    ]


def labels_file(path: Path) -> Path | None:
    """The file beside an array file that holds its labels."""
    name, changed = re.subn(r"idx\d", "idx1", re.sub(r"\.np[yz]\b", ".npy", path.name))
    if not (changed or ".npy" in name):
        return None
    candidates = words_for_labels(name)
    candidates += [name.replace(".npy", f"{end}.npy") for end in ("_labels", "_y") if not changed]
    return next((path.with_name(c) for c in candidates if path.with_name(c).is_file()), None)


def find_files(source: Source, allow_pipes: bool = False) -> list[Path]:
    """The data files of a file, folder, glob or list of these, with part 2 before part 10."""
    if not isinstance(source, str | os.PathLike):
        if not source:
            raise DataError("The input is empty: no files were named.")
        return [path for part in source for path in find_files(part, allow_pipes)]
    given = Path(source).expanduser()
    if os.fspath(source) in ("-", "/dev/stdin") and allow_pipes:
        return [STDIN]
    if os.path.isfile(given):
        return [given.absolute() if given == STDIN else given]
    if is_folder := os.path.isdir(given):
        names = glob.glob("**", root_dir=given, recursive=True)
        found = [given / n for n in names if not any(map(_NOT_DATA.search, Path(n).parts))]
    elif given == STDIN or os.path.exists(given):
        if allow_pipes and given.is_fifo():
            return [given]
        raise DataError(
            f"{source} is a pipe or a device, and cannot be read twice. Save it to a file."
        )
    else:
        found = list(map(Path, glob.glob(str(given), recursive=True)))
    labels = set(map(labels_file, found))
    files = sorted((path for path in found if path.is_file() and path not in labels), key=natural)
    if not files:
        cause = "the folder holds no data files" if is_folder else "no such file, folder or match"
        raise DataError(f"{source}: {cause}.")
    names = [str(path.relative_to(given)) for path in files] if is_folder else []
    if has_both_splits(re.findall(r"t10k|[a-z]+", " ".join(names).lower())):
        raise DataError(
            f"{source} holds both training and test files: {listing(names, 6)}. "
            "Name one file, or use a glob."
        )
    return files


def has_both_splits(words: Sequence[str]) -> bool:
    tests = {"test", "t10k", "val", "valid", "validation"}
    return "train" in words and not tests.isdisjoint(words)


def natural(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


@contextmanager
def as_file(path: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy of a pipe, which could be read only once."""
    if path != STDIN and not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)
        source = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
        with source as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, decompressed."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        magic = stream.read(10)
        stream.seek(0)
        if codec := _CODECS.get(magic[:2]) or _CODECS.get(magic[:4]) or _CODECS.get(magic):
            stream = stack.enter_context(io.BufferedReader(pa.input_stream(str(path), codec)))
        elif magic.startswith(b"\xfd7zXZ\0"):
            stream = stack.enter_context(lzma.open(stream))
        elif magic.startswith(b"PK\x03\x04"):
            archive = stack.enter_context(zipfile.ZipFile(stream))
            members = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
            if len(members) == 1 and path.suffix.lower() != ".npz":
                stream = stack.enter_context(archive.open(members[0]))
            else:
                stream.seek(0)
        yield stream


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """Like `open_bytes`, for formats that keep their index at the end."""
    with open_bytes(path) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy
