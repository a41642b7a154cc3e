"""The folder of stores: one for each source, built by one process, dropped when stale or old."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchsvm.data.errors import DataError
from torchsvm.data.readers.files import labels_file
from torchsvm.data.store.files import Store, StoreWriter

REVISION = 8  # goes up whenever the same file would give a different store
DEFAULT_GIGABYTES = 20  # room for a few large data sets on a laptop's disk
IN_USE_SECONDS = 3600  # a store opened this recently may belong to a running job
_EDGE_BYTES = 1 << 16  # hashed at each end of a file; hashing all of it would take a whole read
_SOURCES = "sources.json"


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"The data cache {folder} cannot be written: {error.strerror or error}. "
            "Free some space, or set `cache_dir` to another folder."
        ) from error


@dataclass(frozen=True)
class Cache:
    """What is kept of one input.

    Attributes:
        files: A store is of these as they are now.
        places: Or, for folders of images, what must exist for anything to be kept.
        folder: The user's `cache_dir`.
    """

    files: Sequence[Path]
    places: Sequence[Path]
    folder: str | os.PathLike[str] | None

    def store(self, recipe: Any, build: Callable[[StoreWriter], None]) -> Store:
        """The store that `build` makes. `recipe` is all that it depends on but the files."""
        paths = _absolute(path for file in self.files for path in (file, labels_file(file)))
        try:
            sources = {"paths": paths, "stamps": _stamps(paths), "edges": list(map(_edges, paths))}
        except OSError as error:
            raise DataError(f"{error.filename} cannot be read: {error.strerror}") from error
        sources["places"] = _present(self.places)
        # Changed files get a new folder, since Windows cannot remove one that is still mapped.
        with self._locked([sources, recipe]) as folder:
            with suppress(OSError, ValueError):
                if _sources(folder) == sources:
                    os.utime(folder)
                    return Store(folder)
            with _made(folder, sources), StoreWriter(folder) as writer:
                build(writer)
                if not _is_unchanged(sources):
                    raise DataError(
                        f"{[*paths, *self.places][0]}: the input changed while it was being read."
                    )
            return Store(folder)

    def growing_folder(self, recipe: Any) -> Path:
        """A folder that outlasts changes to the input, though not its removal."""
        places = [*self.files, *self.places]
        sources = {"paths": [], "stamps": [], "places": _present(places)}
        with self._locked([_absolute(places), recipe]) as folder:
            if _sources(folder) != sources:
                with _made(folder, sources):
                    pass
            os.utime(folder)
            return folder

    @contextmanager
    def _locked(self, recipe: Any) -> Iterator[Path]:
        root = _root(self.folder)
        folder = root / _digest(json.dumps([REVISION, recipe]).encode())
        with writing_to(root):
            _make_private(root)
            with _lock(folder):
                yield folder


@contextmanager
def _made(folder: Path, sources: dict[str, Any]) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    _evict(folder.parent, keep=folder)
    folder.mkdir(mode=0o700)
    try:
        yield
        # Written last: a folder without it is never opened, and is cleared away.
        (folder / _SOURCES).write_text(json.dumps(sources))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _absolute(paths: Iterable[Path | None]) -> list[str]:
    return [str(path.absolute()) for path in paths if path]


def _present(paths: Iterable[Path]) -> list[str]:
    """A glob is not."""
    return _absolute(path for path in paths if path.exists())


def _root(cache_dir: str | os.PathLike[str] | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchsvm")
    base = Path(os.path.expanduser(cache_dir or os.environ.get("TORCHSVM_CACHE") or usual))
    return base / (f"stores-{os.getuid()}" if hasattr(os, "getuid") else "stores")


def _make_private(root: Path) -> None:
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and os.getuid() not in (0, root.lstat().st_uid):
        raise PermissionError("it belongs to another user")
    (root / "locks").mkdir(mode=0o700, exist_ok=True)


def _lock(folder: Path, timeout: float = -1) -> FileLock:
    # Deleting a lock file is a race, so stores share a fixed set of 256.
    return FileLock(folder.parent / "locks" / folder.name[:2], timeout=timeout)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _stamps(paths: Sequence[str]) -> list[list[int]]:
    return [[s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino] for s in map(os.stat, paths)]


def _edges(path: str) -> str:
    """Catches a rewrite within one tick of a coarse file-system clock."""
    with open(path, "rb") as file:
        head = file.read(_EDGE_BYTES)
        file.seek(max(os.fstat(file.fileno()).st_size - _EDGE_BYTES, 0))
        return _digest(head + file.read(_EDGE_BYTES))


def _sources(folder: Path) -> dict[str, Any]:
    """What the store was built from; nothing if it is unfinished."""
    with suppress(OSError, ValueError):
        return json.loads((folder / _SOURCES).read_text())
    return {}


def _is_unchanged(sources: dict[str, Any]) -> bool:
    with suppress(OSError, KeyError, UnicodeError):  # a path may come from another locale
        is_there = all(map(os.path.exists, sources.get("places", ())))
        return is_there and _stamps(sources["paths"]) == sources["stamps"]
    return False


def _evict(root: Path, keep: Path) -> None:
    """Remove the unfinished and stale stores, then the least recently used beyond the limit."""
    limit = os.environ.get("TORCHSVM_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        room = float(limit) * 1e9
    except ValueError:
        raise DataError(f"TORCHSVM_CACHE_GB must be a number, not {limit!r}.") from None
    last_used = {}
    for folder in root.glob("[0-9a-f]" * 32):
        with suppress(OSError):
            last_used[folder] = folder.stat().st_mtime
    for folder in sorted(last_used, key=last_used.__getitem__, reverse=True):
        is_locked = folder.name[:2] == keep.name[:2]  # by this very process
        with suppress(OSError, Timeout), nullcontext() if is_locked else _lock(folder, timeout=0):
            if is_current := _is_unchanged(_sources(folder)):
                room -= sum(file.stat().st_size for file in folder.iterdir())
            if not is_current or (room < 0 and time.time() - last_used[folder] > IN_USE_SECONDS):
                shutil.rmtree(folder)
