"""The columns that a partitioned Parquet table keeps in its folders' names, as in `city=Rome`."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from torchsvm.data.readers.request import ReadRequest

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(files: Sequence[Path], request: ReadRequest) -> list[dict[str, str | None]]:
    """Each file's columns. A folder that holds all the files gives one only if it is expected."""
    pairs = (
        [map(unquote, folder.split("=", 1)) for folder in path.parent.parts if "=" in folder]
        for path in files
    )
    found = [{key: None if value == _NULL else value for key, value in path} for path in pairs]
    keys = [
        key
        for key in found[0]
        if all(key in columns for columns in found)
        and (len({columns[key] for columns in found}) > 1 or request.mentions(key))
    ]
    return [{key: columns[key] for key in keys} for columns in found]
