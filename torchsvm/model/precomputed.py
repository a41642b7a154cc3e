"""Training on a Gram matrix. The model is then linear in a new row's kernel values."""

from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.model.fitted import Model
from torchsvm.nn.kernels import LinearKernel, TableKernel
from torchsvm.nn.svm import KernelBasis, as_centres

PRECOMPUTED = "precomputed"
CHECKED_ROWS, ASYMMETRY = 256, 1e-3  # the latter of the largest value; rounding leaves far less


def table_kernel(data: Dataset) -> tuple[TableKernel, ArrayDataset]:
    """The rows of `data` as a kernel, and their numbers as the rows to train on."""
    gram, y, weight = data.load()
    if gram.shape[0] != gram.shape[1]:
        raise ValueError(
            f"a precomputed kernel must be a square matrix, got the shape {gram.shape}"
        )
    some = gram[:: 1 + len(y) // CHECKED_ROWS, :: 1 + len(y) // CHECKED_ROWS]
    if np.abs(some - some.T).max() > ASYMMETRY * np.abs(some).max():  # steps would never settle
        gram = (gram + gram.T) / 2
    numbers = np.arange(len(y), dtype=gram.dtype)[:, None]
    return TableKernel(gram), ArrayDataset(numbers, y, data.num_strata, weight)


def over_columns(model: Model, rows: int) -> Model:
    """A model of row numbers as one of the kernel's values with all `rows` training rows."""
    svm, support = model.svm, model.support
    assert support is not None
    picks = sparse.eye_array(rows, format="csr")[support.cpu().numpy()]
    basis = KernelBasis(LinearKernel(), as_centres(picks, svm.coef))
    expansion = model.task.machine(
        rows, basis, svm.coef.detach(), svm.bias.detach(), svm.class_sizes
    )
    about = model.about.copy()
    about["settings"] = about["settings"] | {"kernel": PRECOMPUTED}
    return replace(model, svm=expansion.collapsed(torch.zeros(0)), expansion=expansion, about=about)
