"""Files that are either whole or not there, with one writer at a time, and named if damaged."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"
LOCK = ".torchsvm.lock"
# What code raises when it trips over a value of the wrong type, shape or count.
CONTENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


class FolderInUseError(OSError):
    """Another process or thread holds the folder."""


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` in one step. If that fails, whatever was there stays."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes | memoryview]) -> None:
    """Write all files aside, then move each into place in turn. A full disk replaces none."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}") for path in contents}
    try:
        for path, partial in partials.items():
            with partial.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Be the only writer in `folder`, which is made if need be. A killed holder holds nothing."""
    from filelock import FileLock, Timeout

    path = folder / LOCK
    lock = FileLock(path, timeout=0)
    try:
        while not lock.is_locked:
            folder.mkdir(parents=True, exist_ok=True)
            # Holders delete the file as they leave, and a lock on a deleted file excludes nobody.
            is_current = False
            with suppress(FileNotFoundError), path.open("ab") as opened:
                lock.acquire()
                is_current = os.path.samestat(os.fstat(opened.fileno()), path.stat())
            if not is_current:
                lock.release()
    except Timeout:
        raise FolderInUseError(f"{folder} is in use by another run or save") from None
    except OSError as error:
        raise OSError(error.errno, f"cannot write in {folder}: {error.strerror}") from None
    try:
        for partial in folder.glob(f".*.[0-9]*{PARTIAL}"):  # of a writer that was killed
            partial.unlink(missing_ok=True)
        yield
    finally:
        with suppress(OSError):  # Windows deletes no open file
            path.unlink()
        lock.release()


def folder_checksum(folder: Path) -> str:
    """Of its files' names and contents, but for hidden ones, which file managers add."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*")):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Whatever trips over the content of `path` is reported as damage to that file."""
    try:
        yield
    except CONTENT_ERRORS as error:
        raise ValueError(f"{path} is truncated or damaged: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    """An error over some content, in one line."""
    return (
        f"{error} is missing or unknown"
        if isinstance(error, KeyError)
        else " ".join(str(error).split())
    )
