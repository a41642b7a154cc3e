"""One module a format, each with `read(path, request)`, which yields chunks of rows."""

import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pyarrow as pa

from torchsvm.data.chunk import Chunk
from torchsvm.data.errors import DataError, listing
from torchsvm.data.notation import Notation
from torchsvm.data.preprocessing import IMAGE_NAME
from torchsvm.data.readers.files import STDIN, as_file, open_bytes
from torchsvm.data.readers.partitions import partitions
from torchsvm.data.readers.request import ReadRequest
from torchsvm.data.readers.text import encoding_of

_BY_MAGIC = {
    rb"PAR1\x15": "parquet",  # with the byte that opens a page, since text can start with PAR1
    rb"\x93NUMPY|PK\x03\x04.*\.npy": "npy",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "workbook",
    rb"\0\0\x08": "idx",
}
_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv"), "delimited"),
    **dict.fromkeys((".svm", ".libsvm", ".svmlight"), "libsvm"),
    **dict.fromkeys((".npy", ".npz"), "npy"),
    ".parquet": "parquet",
    ".arff": "arff",
}
_LIBSVM_LINE = re.compile(
    r"^[ \t]*([^\s#]+[ \t]+)?(qid|\d+):[^\s:,;]+([ \t]+(\d+:|#)|\s*$)", re.MULTILINE
)
_DAMAGE = (
    *(OSError, EOFError, ValueError, tokenize.TokenError),
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def read_chunks(files: Sequence[Path], request: ReadRequest) -> Iterator[Chunk]:
    """The rows of all files, in order."""
    if image := next((path for path in files if IMAGE_NAME.search(path.name)), None):
        advice = "To train on images, add --network.pretrained timm/resnet18.a1_in1k"
        advice = "This model was not trained on images" if request.schema else advice
        raise DataError(f"{image} is an image. {advice}.")
    is_empty = True
    for path, partition in zip(files, partitions(files, request), strict=True):
        for chunk in _read(path, replace(request, partition=partition)):
            if chunk.x.shape[0]:
                if is_empty and chunk.named:
                    request = replace(request, names=[*chunk.names, *request.names])
                is_empty = False
                yield chunk
    if is_empty:
        raise DataError(f"The input is empty: no rows in {listing(list(map(_name, files)), 3)}.")


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _read(path: Path, request: ReadRequest) -> Iterator[Chunk]:
    file, name = path, _name(path)
    try:
        with as_file(path) as file:
            request = replace(request, encoding=(encoding := encoding_of(file, request)))
            reader = import_module(f"{__name__}.{_format(file, encoding, request)}")
            notation = Notation(request)
            for chunk in reader.read(file, request):
                yield replace(
                    chunk, file=name, notation=chunk.notation if chunk.is_table else notation
                )
    except DataError as error:
        raise DataError(str(error).replace(str(file), name)) from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{name} cannot be read: {cause}") from error


def _format(path: Path, encoding: str, request: ReadRequest) -> str:
    with open_bytes(path) as stream:
        head = stream.read(1 << 14)  # enough to get past the comments that may open LIBSVM text
    known = [name for magic, name in _BY_MAGIC.items() if re.match(magic, head, re.DOTALL)]
    known += [_BY_SUFFIX[s] for s in reversed(Path(path.name.lower()).suffixes) if s in _BY_SUFFIX]
    if known:
        return known[0]
    if request.schema and request.schema.strings:  # a text may look like "due 10:30"
        return "delimited"
    return "libsvm" if _LIBSVM_LINE.search(head.decode(encoding, "replace")) else "delimited"
