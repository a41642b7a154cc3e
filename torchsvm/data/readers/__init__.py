"""One module a format, each with `read(path, options, names)`, which yields chunks of rows."""

import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.options import ReadOptions
from torchsvm.data.readers.files import open_bytes

_BY_MAGIC = {b"PAR1": "parquet", b"\x93NUMPY": "npy", b"PK\x03\x04": "npy", b"\0\0\x08": "idx"}
_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".svm", ".libsvm", ".svmlight"), "libsvm"),
    **dict.fromkeys((".npy", ".npz"), "npy"),
    ".parquet": "parquet",
}
_LIBSVM_LINE = re.compile(
    r"^[ \t]*([^\s#]+[ \t]+)?(qid|\d+):[^\s:,;]+([ \t]+(\d+:|#)|\s*$)", re.MULTILINE
)
_DAMAGE = (
    *(OSError, EOFError, ValueError, tokenize.TokenError),
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def read_chunks(
    files: Sequence[Path], options: ReadOptions, names: Sequence[str] = ()
) -> Iterator[Chunk]:
    """The rows of all files, in order. `names` are columns that a table is expected to have."""
    is_empty = True
    for path in files:
        try:
            reader = import_module(f"{__name__}.{_format(path, options.encoding)}")
            for chunk in reader.read(path, options, names):
                if chunk.x.shape[0]:
                    names = chunk.names if is_empty and chunk.named else names
                    is_empty = False
                    yield chunk
        except DataError:
            raise
        except _DAMAGE as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"{path} cannot be read: {cause}") from error
    if is_empty:
        raise DataError(f"The input is empty: no rows in {listing(list(map(str, files)), 3)}.")


def _format(path: Path, encoding: str) -> str:
    with open_bytes(path) as stream:
        head = stream.read(1 << 14)
    known = [name for magic, name in _BY_MAGIC.items() if head.startswith(magic)]
    known += [_BY_SUFFIX[s] for s in reversed(Path(path.name.lower()).suffixes) if s in _BY_SUFFIX]
    if known:
        return known[0]
    return "libsvm" if _LIBSVM_LINE.search(head.decode(encoding, "replace")) else "delimited"
