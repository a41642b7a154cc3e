"""The Newton solver against LIBSVM, LIBLINEAR and a linear program, and what it costs."""

import copy
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from problems import documents, objective, overlapping, summed_loss
from scipy import optimize, sparse
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, recall_score, roc_auc_score

from torchsvm import SVC, LinearSVC, LinearSVR
from torchsvm.data import ArrayDataset
from torchsvm.settings import Settings
from torchsvm.solvers import Ranks, make_solver
from torchsvm.solvers.newton import needs, survey
from torchsvm.solvers.newton.solver import NewtonSolver
from torchsvm.solvers.plan import make_plan
from torchsvm.tasks import Classification

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
LINEAR = {"kernel": "linear", "features": "linear"}


def rare(rows=12_000, shift=1.4, every=600, seed=0):
    y = (np.arange(rows) % every == 0) * 1
    x = np.random.default_rng(seed).normal(size=(rows, 8)) + shift * y[:, None]
    return x.astype(np.float32), y


def heavy_tails(rows=4000):
    rng = np.random.default_rng(0)
    x = rng.standard_cauchy((rows, 5)).astype(np.float32)
    return x, ((x @ np.linspace(-1, 2, 5) > rng.normal(size=rows)) ^ (rng.random(rows) < 0.01)) * 1


def word_counts(rows=1000, words=300):
    rng = np.random.default_rng(0)
    y, row = rng.integers(2, size=rows), np.arange(rows).repeat(rng.geometric(1 / 25, rows))
    used = (words ** rng.random(len(row))).astype(int)
    used = np.where(rng.random(len(row)) < 0.2, used // 2 * 2 + y[row], used)
    return sparse.csr_array((np.ones(len(row), np.float32), (row, used)), (rows, words)), y


def least_objective(svc, x, y):
    """A bound from below: a linear program, with the penalty replaced by tangents near the fit."""
    (rows, width), signs = x.shape, sparse.diags(2.0 * y - 1)
    points = (sparse.csr_array(svc.coef_).toarray() * np.linspace(0, 2, 21)[:, None]).ravel()
    each = sparse.vstack([sparse.eye(width)] * 21)
    margins = [-signs @ sparse.csr_array(x), -signs @ np.ones((rows, 1)), None, -sparse.eye(rows)]
    limits = sparse.bmat([margins, [sparse.diags(points) @ each, None, -each, None]])
    costs = np.r_[np.zeros(width + 1), np.ones(width + rows)]
    bounds = [(None, None)] * (width + 1) + [(0, None)] * (width + rows)
    return optimize.linprog(costs, limits, np.r_[-np.ones(rows), points**2 / 2], bounds=bounds).fun


def solver_of(x, y, ranks=None, **options):
    data, task = ArrayDataset(x, y, y.max() + 1), Classification(list(range(y.max() + 1)))
    plan = make_plan(Settings(**options), task, data)
    return make_solver(plan, data, torch.device("cpu"), ranks)


def finished(solver, steps=None):
    for batch in islice(solver.batches(), steps):
        solver.step(batch)
        if solver.done:
            break
    return solver


@pytest.fixture
def few_kept(monkeypatch):
    """So that a few thousand rows take surveys, of several steps each."""
    monkeypatch.setattr(needs, "LEAST_ROWS", 800)
    monkeypatch.setattr(survey, "STEP_ROWS", 1500)


@pytest.mark.parametrize("is_surveyed", [False, True])
@pytest.mark.parametrize("problem", [rare, heavy_tails, word_counts])
def test_hard_rows_reach_the_optimum(problem, is_surveyed, request, device):
    if is_surveyed:
        request.getfixturevalue("few_kept")
    x, y = problem()
    svc = SVC(device=device, **LINEAR).fit(x, y)
    assert objective(svc, x, y, 1) < 1.02 * least_objective(svc, x, y)


@pytest.mark.usefixtures("few_kept")
def test_a_rare_class_has_libsvms_recall():
    (x, y), (x_new, y_new) = rare(), rare(2000, every=2, seed=1)
    expected = recall_score(y_new, svm.SVC(kernel="linear").fit(x, y).predict(x_new))
    found = recall_score(y_new, SVC(**LINEAR).fit(x, y).predict(x_new))
    assert 0.3 < found == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("is_surveyed", [False, True])
def test_scores_rank_rows_where_the_optimum_has_no_weights(is_surveyed, request):
    if is_surveyed:
        request.getfixturevalue("few_kept")
    (x, y), (x_new, y_new) = (rare(shift=0.5, every=60, seed=seed) for seed in (0, 1))
    svc = SVC(**LINEAR).fit(x, y)
    assert objective(svc, x, y, 1) < 1.02 * 2 * y.sum()
    assert roc_auc_score(y_new, svc.decision_function(x_new)) > 0.8
    assert log_loss(y_new, svc.predict_proba(x_new)) < 0.9 * log_loss(y_new, 0 * y + y.mean())


@pytest.mark.usefixtures("few_kept")
def test_landmarks_reach_libsvms_objective_on_a_rare_class():
    x, y = rare()
    svc = SVC(gamma=0.02, C=10, n_components=150, memory_mb=2).fit(x, y)
    features = svc.module_.basis(torch.tensor(x)).double()
    values, vectors = torch.linalg.eigh(svc.module_.basis(svc.module_.basis.centres).double())
    features = (features @ vectors / values.clamp_min(1e-6).sqrt()).numpy()
    peer = svm.SVC(kernel="linear", C=10).fit(features, y)
    best = (peer.coef_**2).sum() / 2 + 10 * summed_loss(
        -peer.decision_function(features)[:, None], y, "ovo"
    )
    assert objective(svc, x, y, 10) == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_many_weighted_pairs_are_libsvms(layout, device):
    x, y = make_blobs(1500, 4, centers=35, cluster_std=2, random_state=0)
    x, weight = np.c_[x, np.zeros((1500, 40))], np.random.default_rng(0).uniform(0, 2, 1500)
    options = {"class_weight": {3: 4}, "decision_function_shape": "ovo"}
    peer = svm.SVC(kernel="linear", **options).fit(x, y, weight)
    svc = SVC(strategy="ovo", device=device, **LINEAR, **options).fit(layout(x), y, weight)
    weight = weight * np.where(y == 3, 4, 1)
    best = (peer.coef_**2).sum() / 2 + summed_loss(peer.decision_function(x), y, "ovo", 1, weight)
    assert objective(svc, x, y, 1, weight=weight) == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize("classes", [2, 5])
def test_sparse_text_is_liblinears_and_calibrates_without_a_second_fit(classes, monkeypatch):
    monkeypatch.setattr(NewtonSolver, "trial", None)
    x, y = documents(8000, 5000, classes)
    options = {"loss": "squared_hinge", "fit_intercept": False}
    x_new, y_new, x, y = x[5000:], y[5000:], x[:5000], y[:5000]
    svc = SVC(kernel="linear", strategy="ova", **options).fit(x, y)
    coef = svm.LinearSVC(**options).fit(x, y).coef_ * (-1 if classes == 2 else 1)
    best = (coef**2).sum() / 2 + summed_loss(x @ coef.T, y, svc.module_.strategy, 2)
    assert objective(svc, x, y, 1, 2) == pytest.approx(best, rel=0.02)
    peer = CalibratedClassifierCV(svm.LinearSVC(**options)).fit(x, y).predict_proba(x_new)
    assert log_loss(y_new, svc.predict_proba(x_new)) < 1.03 * log_loss(y_new, peer)


@pytest.mark.parametrize("rows", [300, 2500], ids=["exact", "weights"])
def test_unsorted_and_repeated_sparse_entries_count_as_their_sums(rows):
    x, y = documents(rows, 2000, 2)
    order = np.concatenate(
        [np.r_[a:b, a:b][::-1] for a, b in zip(x.indptr, x.indptr[1:], strict=False)]
    )
    halves = sparse.csr_array((x.data[order] / 2, x.indices[order], 2 * x.indptr), x.shape)
    expected, found = (
        SVC(kernel="linear", tol=0.003).fit(m, y).coef_.toarray() for m in (x, halves)
    )
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    np.testing.assert_array_equal(halves.indices, x.indices[order])


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_tiny_c_still_learns(loss):
    x, y = documents(8000, 5000, 2)
    rows = np.r_[np.flatnonzero(y == 0)[:2500], np.flatnonzero(y)[:2500]]
    svc = SVC(kernel="linear", C=1e-3, loss=loss).fit(x[rows], y[rows])
    expected = (2 * y[rows] - 1) @ x[rows]  # every row is far inside the margin
    assert np.corrcoef(svc.coef_.toarray()[0], expected)[0, 1] > 0.99
    assert log_loss(y[6000:], svc.predict_proba(x[6000:])) < 0.6


def test_unscaled_columns_converge():
    x, y = overlapping(5000, 2)
    x = (x * [1e5, 1, 1e-2, 30, 1e3, 1] + [1e6, 0, 0, 0, 0, 50]).astype(np.float32)
    svc = SVC(**LINEAR).fit(x, y)
    assert objective(svc, x, y, 1) < 1.02 * least_objective(svc, x, y)


@pytest.mark.usefixtures("few_kept")
@pytest.mark.parametrize("options", [LINEAR, {"features": "fourier", "n_components": 8}], ids=str)
def test_it_resumes_bit_for_bit_from_any_step(options):
    x, y = overlapping(7000, 3)
    whole = finished(solver_of(x, y, **options))
    for stop in range(1, whole.steps, 3):
        state = copy.deepcopy(finished(solver_of(x, y, **options), stop).state_dict())
        resumed = solver_of(x, y, **options)
        resumed.load_state_dict(state)
        assert torch.equal(finished(resumed).machine().svm.coef, whole.machine().svm.coef)


@pytest.mark.usefixtures("few_kept")
def test_two_ranks_match_one():
    (x, y), barrier, posted = heavy_tails(), threading.Barrier(2, timeout=20), [None, None]

    def run(rank):
        def gathered(value):
            posted[rank] = copy.deepcopy(value)
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        ranks = Ranks(rank, 2, lambda v: sum(gathered(v)), lambda v: gathered(v)[0], gathered)
        return finished(solver_of(x, y, ranks, **LINEAR))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first.converged
    assert torch.equal(first.point, second.point)
    torch.testing.assert_close(
        first.point, finished(solver_of(x, y, **LINEAR)).point, atol=1e-3, rtol=0
    )


def test_rows_beyond_the_budget_are_not_copied():
    x = np.random.default_rng(0).standard_normal((8000, 500), np.float32)
    y = (x[:, :5].sum(1) > np.arange(8000) % 5 - 2) * 1
    tracemalloc.start()
    solver = finished(solver_of(x, y, kernel="linear", memory_mb=8, loss="squared_hinge"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert solver.converged
    assert peak < 8 * 2**20


@pytest.mark.parametrize("options", [LINEAR, {"n_components": 40}], ids=str)
def test_partial_fit_goes_on_from_the_optimum(options):
    x, y = overlapping(6000, 3)
    svc = SVC(decision_function_shape="ovo", **options).fit(x[:5000] + 3, y[:5000])
    before = svc.decision_function(x + 3)
    svc.partial_fit(x[5000:] + 3, y[5000:])
    assert 0 < np.abs(svc.decision_function(x + 3) - before).mean() < 0.15


def test_sgd_says_when_a_class_is_too_rare_for_it():
    with pytest.warns(ConvergenceWarning, match="rare"):
        SVC(batch_size=256, **LINEAR).fit(*rare())


@pytest.mark.parametrize("case", ["tiny C", "timestamps"])
def test_the_gap_closes_where_the_bias_starts_far_off(case):
    x, y = rare(6000, every=6)
    C = 1e-5 if case == "tiny C" else 1
    if case == "timestamps":
        x = np.c_[x, 1.7e9 + np.random.default_rng(1).uniform(0, 3e7, len(x))]
    svc = SVC(C=C, max_iter=100, **LINEAR).fit(x, y)
    peer = svm.SVC(kernel="linear", C=C).fit(x[:, :8], y)
    scores = -peer.decision_function(x[:, :8])[:, None]
    best = (peer.coef_**2).sum() / 2 + C * summed_loss(scores, y, "ovo")
    assert objective(svc, x, y, C) == pytest.approx(best, rel=0.025)


def test_rows_that_a_plane_nearly_separates_keep_their_support_vectors():
    x = np.random.default_rng(0).standard_normal((3000, 1000), np.float32)
    svc = SVC(kernel="linear").fit(x, x[:, :10].sum(1) > 0)
    assert 500 < len(svc.support_) < 1500


@pytest.mark.parametrize("rows", [24, 25, 3000])  # four rows for each feature lie between
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_liblinears_problems_are_solved_on_both_sides_of_the_switch(rows, fit_intercept):
    x, y = overlapping(rows)
    ours = LinearSVC(fit_intercept=fit_intercept).fit(x, y)
    peer = svm.LinearSVC(fit_intercept=fit_intercept, tol=1e-8).fit(x, y)
    assert ("a linear model" in ours.model_.about["model"]) == (rows > 24)
    np.testing.assert_allclose(ours.decision_function(x), peer.decision_function(x), atol=0.02)


def test_a_linear_regression_of_thousands_of_rows_takes_few_steps():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 8))
    y = x @ np.arange(8) + rng.standard_t(2, 5000)
    ours, peer = LinearSVR().fit(x, y), svm.LinearSVR(max_iter=100_000).fit(x, y)
    assert ours.n_iter_ < 50
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=0.01)


def test_a_plane_that_fits_exactly_converges_under_a_large_c():
    x = np.random.default_rng(0).normal(size=(2000, 10)).astype(np.float32)
    model = LinearSVR(C=1e4).fit(x, x.astype(float) @ np.arange(10))
    np.testing.assert_allclose(model.coef_, np.arange(10), atol=1e-5)
