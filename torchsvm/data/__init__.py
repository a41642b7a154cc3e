"""Files and arrays in, encoded batches out. This package knows no model."""

from torchsvm.data.batches import shuffled_batches
from torchsvm.data.dataset import ArrayDataset, Batch, Dataset
from torchsvm.data.errors import DataError

__all__ = ["ArrayDataset", "Batch", "DataError", "Dataset", "shuffled_batches"]
