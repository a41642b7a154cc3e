"""The solvers against LIBSVM, LIBLINEAR, a general optimiser and geometry."""

from itertools import combinations

import numpy as np
import pytest
import torch
from problems import documents, objective, overlapping, rings, summed_loss
from scipy import optimize, sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import torchsvm
from torchsvm import SVC

TIGHT = 1e-3


def libsvm_objective(x, y, C, gamma, weight=None):
    """The optimum, summed over the pairs of classes."""
    result = 0.0
    for pair in combinations(np.unique(y), 2):
        rows = np.isin(y, pair)
        w = np.ones(rows.sum()) if weight is None else weight[rows]
        model = svm.SVC(C=C, gamma=gamma, tol=1e-6).fit(x[rows], y[rows], w)
        coef = model.dual_coef_[0]
        result += (
            np.abs(coef).sum() - coef @ rbf_kernel(model.support_vectors_, gamma=gamma) @ coef / 2
        )
    return result


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("C", [0.05, 1, 100])
def test_objective_is_libsvms(classes, C, device):
    x, y = overlapping(1200, classes)
    svc = SVC(C=C, gamma=0.1, tol=TIGHT, device=device).fit(x.astype(np.float32), y)
    assert objective(svc, x, y, C) == pytest.approx(libsvm_objective(x, y, C, 0.1), rel=0.01)


def test_weights_are_libsvms(device):
    x, y = overlapping()
    weight = np.random.default_rng(0).uniform(0.1, 3, len(y))
    svc = SVC(gamma=0.1, class_weight={1: 5}, tol=TIGHT, device=device).fit(x, y, weight)
    weight *= np.where(y == 1, 5, 1)
    expected = libsvm_objective(x, y, 1, 0.1, weight)
    assert objective(svc, x, y, 1, weight=weight) == pytest.approx(expected, rel=0.01)


def test_a_weight_of_three_is_three_copies():
    x, y = overlapping()
    counts = np.random.default_rng(0).integers(4, size=len(y))
    weighted = SVC(tol=1e-5, decision_function_shape="ovo").fit(x, y, counts)
    copied = SVC(tol=1e-5, decision_function_shape="ovo").fit(x.repeat(counts, 0), y.repeat(counts))
    np.testing.assert_allclose(
        weighted.decision_function(x), copied.decision_function(x), atol=1e-3
    )


@pytest.mark.parametrize("features", ["exact", "linear"])
@pytest.mark.parametrize(("strategy", "power"), [("ova", 1), ("ova", 2), ("crammer_singer", 1)])
def test_objective_is_liblinears(strategy, power, features, device):
    x, y = overlapping(400, 4)
    shared = {"C": 0.1, "loss": ["hinge", "squared_hinge"][power - 1], "fit_intercept": False}
    kind = "ovr" if strategy == "ova" else strategy
    peer = svm.LinearSVC(multi_class=kind, tol=1e-6, max_iter=10**6, **shared).fit(x, y)
    expected = (peer.coef_**2).sum() / 2 + 0.1 * summed_loss(x @ peer.coef_.T, y, strategy, power)
    tol = TIGHT if features == "exact" else 0.03
    svc = SVC(
        kernel="linear", strategy=strategy, features=features, tol=tol, device=device, **shared
    )
    assert objective(svc.fit(x, y), x, y, 0.1, power) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("strategy", ["ovo", "ova", "crammer_singer", "weston_watkins"])
def test_no_general_optimiser_finds_a_lower_objective(strategy, power):
    x, y = overlapping(60, 3, features=4)
    loss = ["hinge", "squared_hinge"][power - 1]
    svc = SVC(kernel="linear", strategy=strategy, loss=loss, tol=1e-4).fit(x, y)

    def primal(flat):
        weight = flat[3:].reshape(3, 4)
        return (weight**2).sum() / 2 + summed_loss(x @ weight.T + flat[:3], y, strategy, power)

    found = primal(np.r_[svc.intercept_, svc.coef_.ravel()])
    best = optimize.minimize(primal, np.zeros(15), method="SLSQP", options={"maxiter": 300}).fun
    assert found <= best * 1.001


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_separable_points_give_the_widest_margin(dtype, device):
    rng = np.random.default_rng(0)
    far = rng.uniform([1.3, -3], [4, 3], (400, 2)) * rng.choice([-1, 1], (400, 1))
    x = np.r_[[[1, 1], [1, -1], [-1, 0]], far].astype(dtype) + np.array([2, 0], dtype)
    svc = SVC(kernel="linear", C=1e4, tol=1e-4, device=device).fit(x, x[:, 0] > 2)
    np.testing.assert_allclose(svc.coef_, [[1, 0]], atol=1e-3)
    np.testing.assert_allclose(svc.intercept_, [-2], atol=3e-3)
    assert sorted(svc.support_) == [0, 1, 2]
    np.testing.assert_array_equal(svc.support_vectors_, x[svc.support_])


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "rbf"},
        {"kernel": "linear"},
        {"kernel": "poly", "coef0": 1.0, "degree": 2},
        {"kernel": "sigmoid", "gamma": 0.01},
    ],
    ids=lambda options: options["kernel"],
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_scores_are_libsvms(options, layout, device):
    x, y = overlapping()
    x = np.c_[x, np.zeros((len(x), 100))]  # sparse enough to stay sparse
    options = {"gamma": 0.1, "decision_function_shape": "ovo"} | options
    expected = svm.SVC(tol=1e-6, **options).fit(x, y).decision_function(x)
    svc = SVC(tol=1e-4, device=device, **options).fit(layout(x), y)
    np.testing.assert_allclose(svc.decision_function(layout(x)), expected, atol=0.02)


class OwnKernel(torch.nn.Module):
    def forward(self, x, z):
        return torch.exp(-0.2 * (x[:, None] - z[None]).abs().sum(-1))


@pytest.mark.parametrize("kernel", ["laplacian", OwnKernel(), torchsvm.LaplacianKernel(0.2)])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_other_kernels_match_a_precomputed_gram(kernel, layout):
    x, y = overlapping(150, 2)
    x = np.c_[x, np.zeros((len(x), 70))]
    gram = laplacian_kernel(x, gamma=0.2)
    expected = svm.SVC(kernel="precomputed", tol=1e-6).fit(gram, y).decision_function(gram)
    svc = SVC(kernel=kernel, gamma=0.2, tol=1e-4).fit(layout(x), y)
    np.testing.assert_allclose(svc.decision_function(x), expected, atol=0.01)


def test_a_strongly_indefinite_kernel_trains():
    x, y = overlapping(800, 2)
    options = {"kernel": "sigmoid", "gamma": 0.3, "C": 10}
    with pytest.warns(ConvergenceWarning, match="local optima"):
        svc = SVC(**options).fit(x, y)
    assert svc.score(x, y) > svm.SVC(**options).fit(x, y).score(x, y) - 0.05


def test_pairs_of_unequal_size_keep_their_own_coefficients():
    """Side by side, the smaller pairs are padded. A large C makes any weight on padding show."""
    x, y = overlapping(400, 6)
    rng = np.random.default_rng(0)
    y = np.where(rng.random(400) < 0.7, rng.choice(6, 400, p=np.arange(3, 9) / 33), y)
    options = {"kernel": "linear", "C": 100, "decision_function_shape": "ovo"}
    expected = svm.SVC(**options).fit(x, y).decision_function(x)
    assert np.abs(SVC(**options).fit(x, y).decision_function(x) - expected).mean() < 0.05


@pytest.mark.parametrize("classes", [2, 3])
def test_huge_coefficients_that_cancel_keep_their_scores(classes):
    x, y = overlapping(3000, classes)
    x, options = x.astype(np.float32), {"C": 3000, "gamma": 3e-4, "decision_function_shape": "ovo"}
    expected = SVC(tol=1e-3, **options).fit(x.astype(np.float64), y).decision_function(x)
    assert np.abs(SVC(**options).fit(x, y).decision_function(x) - expected).mean() < 0.04


def test_few_rows_are_solved_closely_by_default():
    x, y = overlapping(60, 2, 12)
    options = {"kernel": "poly", "C": 100, "decision_function_shape": "ovo"}
    expected = svm.SVC(tol=1e-6, **options).fit(x, y).decision_function(x)
    assert np.abs(SVC(**options).fit(x, y).decision_function(x) - expected).mean() < 0.005


def test_a_tiny_c_puts_the_bias_midway():
    x = np.random.default_rng(0).normal(size=(400, 2)) + np.repeat([[0, 0], [3, 3]], 200, 0)
    y = np.repeat([0, 1], 200)
    np.testing.assert_allclose(
        SVC(C=1e-4).fit(x, y).decision_function(x),
        svm.SVC(C=1e-4).fit(x, y).decision_function(x),
        atol=1e-3,
    )


@pytest.mark.parametrize("features", ["nystrom", "fourier"])
@pytest.mark.parametrize("strategy", ["ovo", "ova", "crammer_singer", "weston_watkins"])
def test_fixed_size_models_learn(features, strategy, device):
    x, y = rings(1500)
    svc = SVC(gamma=1, features=features, n_components=100, strategy=strategy, device=device)
    assert svc.fit(x, y).score(*rings(seed=1)) > 0.98


def test_wide_sparse_rows_of_many_classes_match_liblinear():
    x, y = documents(9000, 8000, 60)
    peer = svm.LinearSVC(loss="hinge").fit(x[:6000], y[:6000])
    svc = SVC(kernel="linear", features="linear").fit(x[:6000], y[:6000])
    assert svc.score(x[6000:], y[6000:]) > peer.score(x[6000:], y[6000:]) - 0.01


def test_wide_linear_models_have_a_column_for_each_class():
    svc = SVC(kernel="linear", features="linear", tol=10).fit(*documents(500, 30_000, 10))
    assert svc.coef_.shape == (10, 30_000)


@pytest.mark.parametrize("memory_mb", [3, 2048], ids=["no Gram matrix", "Gram matrix"])
@pytest.mark.parametrize("classes", [2, 4])
def test_sparse_linear_scores_are_libsvms(classes, memory_mb):
    x, y = documents(800, 3000, classes)
    options = {"kernel": "linear", "decision_function_shape": "ovo"}
    svc = SVC(tol=1e-3, memory_mb=memory_mb, features="exact", **options).fit(x, y)
    expected = svm.SVC(**options).fit(x, y).decision_function(x)
    np.testing.assert_allclose(svc.decision_function(x), expected, atol=0.02)


def test_enough_landmarks_reach_the_exact_objective():
    x, y = rings(1000, 2)
    svc = SVC(C=1, gamma=0.3, features="nystrom", n_components=80, tol=0.02).fit(x, y)
    assert objective(svc, x, y, 1) == pytest.approx(libsvm_objective(x, y, 1, 0.3), rel=0.02)


@pytest.mark.parametrize("options", [{}, {"features": "nystrom", "n_components": 40}])
def test_one_seed_gives_one_model(options):
    x, y = overlapping(1500)
    first, again, other = (
        SVC(random_state=seed, **options).fit(x, y).module_.coef for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("options", [{}, {"features": "nystrom", "n_components": 40}])
def test_stopping_early_says_so(options):
    with pytest.warns(ConvergenceWarning, match="after 2 steps"):
        svc = SVC(max_iter=2, **options).fit(*overlapping(3000))
    assert not svc.converged_


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "linear"}, {"features": "fourier", "n_components": 200}]
)
@pytest.mark.parametrize("offset", [500, 1e9])
def test_data_far_from_the_origin_gives_the_same_labels(options, offset):
    x, y = overlapping(2500, 2)
    near = SVC(gamma=0.1, **options).fit(x, y).predict(x)
    far = SVC(gamma=0.1, **options).fit(x + offset, y).predict(x + offset)
    assert np.mean(near == far) > 0.98


def test_a_fine_tol_ends_although_the_scores_lie_close_together():
    rng = np.random.default_rng(0)
    y = rng.random(2000) < 0.02
    x = (rng.normal(size=(2000, 20)) + 0.2 * y[:, None]).astype(np.float32)
    svc = SVC(gamma=0.002, tol=1e-3, max_iter=400).fit(x, y)
    assert svc.converged_
    peers = (svm.SVC(gamma=0.002, tol=tol).fit(x, y) for tol in (1e-6, 1e-3))
    _, theirs, ours = np.corrcoef([model.decision_function(x) for model in (*peers, svc)])[0]
    assert ours >= theirs
