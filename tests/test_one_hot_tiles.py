"""Kernel values summed over each row's few terms."""

import numpy as np
import pytest
import torch
from problems import one_hot_table
from scipy import sparse
from sklearn import svm as libsvm
from sklearn.preprocessing import scale

import torchsvm
from torchsvm.tiles import eight_bit, one_hot
from torchsvm.tiles.compact import compact_tiles
from torchsvm.tiles.scorer import Scorer

LIKE, MANY = torch.zeros(1), 10_000
FORMS = {
    "dense": lambda x: x,
    "standardised in float64": lambda x: scale(x.astype(float)),
    "shifted": lambda x: x + 30,
    "sparse": sparse.csr_array,
}


@pytest.fixture(autouse=True)
def _without_integer_products(monkeypatch):
    monkeypatch.setattr(eight_bit, "has_integer_product", lambda _: False)


def in_float64(x):
    return torch.from_numpy(x.toarray() if sparse.issparse(x) else x).double()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gamma", [0.005, 0.6])
def test_tiles_and_sums_match_the_kernel(form, gamma):
    x, _ = one_hot_table(600, 3)
    x[5], x[6, 20:30] = 0, 1  # the shortest row and the longest
    x, kernel = FORMS[form](x), torchsvm.RBFKernel(gamma / (1 + 19 * ("standard" in form)))
    tiles, rows = compact_tiles(kernel, x, LIKE, MANY, may_round=True)
    assert rows.shape[1] <= 2 * 25
    tiles.size, coef = 1 << 14, torch.randn(2, 600)
    expected, centres = kernel.double()(in_float64(x), in_float64(x)), tiles.as_centres(rows)
    close = {"atol": 1e-3, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(tiles.tile(centres[:7], rows), expected[:7], **close)
    torch.testing.assert_close(tiles.expand(coef, centres, rows), coef.double() @ expected, **close)
    stacks = (part.unflatten(0, (30, 20)) for part in (coef[0], centres, rows))
    found = tiles.expand(next(stacks)[:, None], *stacks)[-1, 0]
    torch.testing.assert_close(found, coef[0, -20:].double() @ expected[-20:, -20:], **close)


def test_repeated_entries_are_summed_and_left_as_they_were():
    x = sparse.csr_array(([1.0, 2.0, 1.0], [4, 4, 9], [0, 2, 3]), (2, 50))
    tiles, rows = compact_tiles(torchsvm.RBFKernel(0.1), x, LIKE, MANY, may_round=False)
    assert float(tiles.tile(tiles.as_centres(rows), rows)[0, 1]) == pytest.approx(np.exp(-1))
    assert x.nnz == 3


def test_a_full_row_outside_the_sample_leaves_the_rows_dense():
    (x, _), kernel = one_hot_table(600, 3), torchsvm.RBFKernel(0.1)
    x[1] = 0.5
    assert one_hot.one_hot_tiles(kernel, x, LIKE, MANY) is not None
    assert compact_tiles(kernel, x, LIKE, MANY, may_round=False) is None


def test_finding_the_terms_must_repay_itself():
    assert (
        one_hot.one_hot_tiles(torchsvm.RBFKernel(0.1), one_hot_table(600, 3)[0], LIKE, 50) is None
    )


def test_a_far_code_for_missing_values_does_not_become_the_origin():
    x, _ = one_hot_table(600, 0)
    x[:, 3] = np.where(np.arange(600) % 30, 0, -99)
    assert one_hot.one_hot_tiles(torchsvm.RBFKernel(0.1), x, LIKE, MANY).origin[3] == 0


@pytest.fixture(scope="module", params=["dense", "sparse"])
def fitted(request):
    x, y = one_hot_table(1500, 3)
    x, y = sparse.csr_matrix(x) if request.param == "sparse" else x, y > 0
    return torchsvm.SVC(tol=0.01).fit(x, y), libsvm.SVC().fit(x, y)


def test_a_fit_is_libsvms(fitted):
    x, _ = one_hot_table(400, 3, seed=1)
    ours, theirs = (model.decision_function(x) for model in fitted)
    assert np.abs(ours - theirs).max() < 0.03


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("stray", [0.37, 1e30, "full"])
def test_new_rows_of_any_kind_get_their_scores(fitted, form, stray):
    (x, _), model = one_hot_table(400, 3, seed=1), fitted[0].module_
    x[399, slice(None) if stray == "full" else 50] = 0.1 if stray == "full" else stray
    basis, scorer = model.basis, Scorer(model)
    found = scorer(FORMS[form](x))
    takes_sparse = basis.centres.is_sparse or form == "dense"
    assert ("in_floats" in vars(scorer)) == (stray == "full" or not takes_sparse)
    distances = torch.cdist(in_float64(x), basis.centres.to_dense().double())
    values = torch.exp(-basis.kernel.gamma * distances.square()).float()
    torch.testing.assert_close(found, values @ model.coef + model.bias, atol=1e-4, rtol=0)
