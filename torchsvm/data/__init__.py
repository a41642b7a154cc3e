"""Files and arrays in, encoded batches out. This package knows no model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchsvm.data.batches import shuffled_batches
from torchsvm.data.dataset import ArrayDataset, Batch, Dataset
from torchsvm.data.errors import DataError
from torchsvm.data.options import ReadOptions
from torchsvm.data.schema import Column, Schema

if TYPE_CHECKING:
    from torchsvm.data.loading import read_data, read_training_data, stream

__all__ = [
    "ArrayDataset",
    "Batch",
    "Column",
    "DataError",
    "Dataset",
    "ReadOptions",
    "Schema",
    "read_data",
    "read_training_data",
    "shuffled_batches",
    "stream",
]


def __getattr__(name: str) -> Any:
    """Only the users of files pay for importing pyarrow."""
    if name in __all__:
        return getattr(import_module("torchsvm.data.loading"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
