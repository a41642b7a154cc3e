"""Passes of the exact solver that read their kernel values from a table."""

import copy

import numpy as np
import pytest
import torch
from problems import overlapping
from scipy import sparse
from sklearn import svm as libsvm

import torchsvm
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.tiles import eight_bit
from torchsvm.tiles.dense import dense_tiles
from torchsvm.tiles.indexed import GramTiles, SparseRowTiles
from torchsvm.tiles.scorer import Scorer
from torchsvm.training.fitting import Fitting


@pytest.mark.parametrize("rows", [600, 601])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_table_gives_the_kernels_values(rows, outputs, is_sparse):
    x, kernel = torch.randn(rows, 5), torchsvm.RBFKernel(0.2)
    if is_sparse:
        tiles = SparseRowTiles(kernel, sparse.csr_array(x.numpy()), x[0])
        embedded = torch.arange(rows)[:, None]
    else:
        tiles = dense_tiles(kernel, x[0])
        embedded = tiles.embed(x)
    table, expected = PassKernel(tiles, embedded[None]).tabulated(), kernel(x, x)
    batch, change = torch.randperm(rows)[None, :50], torch.randn(1, outputs, 50)
    torch.testing.assert_close(table.against_all(batch), expected[batch])
    torch.testing.assert_close(table.gram(batch), expected[batch][..., batch[0]])
    found = table.effect(change, batch)
    torch.testing.assert_close(found, change @ expected[batch], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("memory_mb", "is_tabled"), [(2048, True), (1, False)])
def test_wide_rows_are_tabled_where_there_is_room_and_resume_exactly(
    memory_mb, is_tabled, monkeypatch
):
    monkeypatch.setattr(eight_bit, "has_integer_product", lambda _: False)
    x, y = overlapping(1200, 2, 320)
    svc = torchsvm.SVC(features="exact", memory_mb=memory_mb, tol=0.02, random_state=0)
    data, task = svc.training_rows(x.astype(np.float32), y, None)
    solver, resumed = (
        Fitting(svc.settings(), data, task, torch.device("cpu")).solver for _ in range(2)
    )
    states = {}
    while not solver.done:
        reads_table = isinstance(solver.open.descent.kernel.tiles, GramTiles)
        states[reads_table] = copy.deepcopy(solver.state_dict())
        solver.step(next(solver.batches()))
    assert (True in states) == is_tabled
    expected = libsvm.SVC().fit(x, y).decision_function(x)
    assert np.abs(Scorer(solver.machine().svm)(x)[:, 0].numpy() + expected).max() < 0.05
    resumed.load_state_dict(states[is_tabled])
    assert torch.equal(resumed.solved().svm.coef, solver.machine().svm.coef)
