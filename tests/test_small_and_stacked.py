"""Tiny fits, tiny searches, and large pairs that share their steps, each beside scikit-learn."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from problems import objective, overlapping, waves
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold

import torchsvm
from torchsvm import SVC, SVR
from torchsvm.settings import Settings
from torchsvm.solvers import make_solver
from torchsvm.solvers.exact import descent, interior_point, solver
from torchsvm.solvers.plan import make_plan
from torchsvm.training import deferred, folds

KERNELS = [{}, {"C": 30}, {"C": 0.01}, {"kernel": "linear"}, {"kernel": "poly", "coef0": 1}]


@pytest.mark.parametrize("options", KERNELS, ids=str)
@pytest.mark.parametrize("rows", [30, 320, 321])  # the limit of a tiny problem lies between
def test_small_fits_reach_libsvms_objective(options, rows):
    (x, y), C = overlapping(rows, 2), options.get("C", 1)
    x[:5], y[:5] = x[5], [0, 1, 0, 1, 1]
    peer = SVC.from_sklearn(svm.SVC(**options, tol=1e-6).fit(x, y))
    found = objective(SVC(**options).fit(x, y), x, y, C)
    assert found == pytest.approx(objective(peer, x, y, C), rel=0.01)


def test_an_easy_tiny_problem_is_solved_exactly_in_a_step_or_two():
    x, y = overlapping(150)
    weight, options = np.arange(150) % 3 + 0.5, {"decision_function_shape": "ovo", "gamma": 0.1}
    ours, peer = (
        kind(**options, tol=t).fit(x, y, weight) for kind, t in ((SVC, 0.1), (svm.SVC, 1e-8))
    )
    assert ours.n_iter_.max() <= 2
    np.testing.assert_allclose(ours.decision_function(x), peer.decision_function(x), atol=1e-4)


@pytest.mark.parametrize("C", [0.01, 1, 30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tiny_linear_problem_is_solved_in_one_step(C, dtype):
    x, y = overlapping(170)
    weight, options = np.arange(170) % 3 + 0.5, {"kernel": "linear", "C": C}
    ours = SVC(**options).fit(x.astype(dtype), y, weight)
    peer = svm.SVC(**options, tol=1e-7).fit(x, y, weight)
    assert ours.n_iter_.max() == 1
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=5e-3)
    assert len(np.setxor1d(ours.support_, peer.support_)) <= 2


@pytest.mark.parametrize("trouble", ["an empty class", "equal rows", "a failure"])
def test_a_tiny_linear_fit_survives_a_useless_interior_point(trouble, monkeypatch):
    x, y = overlapping(120)
    weight = (y != 1) * 1.0 if trouble == "an empty class" else np.ones(120)
    if trouble == "equal rows":
        x[y != 0] = x[0]
    if trouble == "a failure":
        monkeypatch.setattr(interior_point, "REACH", np.nan)
    ours = SVC(kernel="linear").fit(x, y, weight)
    peer = svm.SVC(kernel="linear", tol=1e-6).fit(x[weight > 0], y[weight > 0])
    assert ours.converged_
    assert ours.score(x, y, weight) == pytest.approx(peer.score(x, y, weight), abs=0.02)


def test_a_tiny_regression_is_exact():
    x, y, _ = waves(200)
    y = y / y.std()
    expected = svm.SVR(tol=1e-7).fit(x, y).predict(x)
    np.testing.assert_allclose(SVR().fit(x, y).predict(x), expected, atol=1e-3)


USES = {
    "directly": lambda svc, folder: svc,
    "pickled": lambda svc, folder: pickle.loads(pickle.dumps(svc)),
    "saved": lambda svc, folder: svc.save(folder) or torchsvm.load(folder),
    "as a model": lambda svc, folder: SVC.from_model(svc.model_),
    "learning more": lambda svc, folder: svc.partial_fit(*overlapping(40, seed=1)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_deferred_probabilities_are_those_of_a_full_fit(use, tmp_path, monkeypatch):
    x, y = overlapping(120)
    own, weights = x.copy(), {0: 2.0}
    late = SVC(class_weight=weights).fit(own, y)
    assert late._model.calibration is None
    own[:], weights[0] = 0, 9.0  # the caller's to change
    late.class_weight = {0: 2.0}
    monkeypatch.setattr(deferred, "MOST_ROWS", 0)
    prompt = SVC(class_weight={0: 2.0}).fit(x, y)
    found, expected = (use(svc, tmp_path).predict_proba(x) for svc in (late, prompt))
    np.testing.assert_array_equal(found, expected)


def test_a_pickle_holds_no_rows_but_the_support_vectors():
    x, y = overlapping(120)
    svc = SVC().fit(x, y)
    stored = pickle.dumps(svc)
    kept = [number for number, row in enumerate(x) if row.tobytes() in stored]
    assert kept == sorted(svc.support_)


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "linear"}, {"kernel": "poly"}, {"class_weight": "balanced"}], ids=str
)
@pytest.mark.parametrize("classes", [2, 4])
def test_folds_side_by_side_score_as_a_grid_search(options, classes, monkeypatch):
    x, y = overlapping(200, classes)
    kept = (y > 0) | (np.arange(200) % 3 == 0)
    x, y, cv = x[kept], y[kept], StratifiedKFold(3)
    grid = {"C": [0.1, 3]} | ({} if options.get("kernel") == "linear" else {"gamma": [0.02, 0.1]})
    monkeypatch.setattr("torchsvm.training.search.STANDARD_ERRORS", np.inf)
    with mock.patch.object(folds, "fit", wraps=folds.fit) as single:
        found = torchsvm.tune(x, y, cv=cv, **grid, **options).candidates_
    assert single.call_count <= 3  # a linear kernel's large C may need too many rounds
    monkeypatch.setattr(folds, "fold_models", lambda *_: [])
    alone = torchsvm.tune(x, y, cv=cv, **grid, **options).candidates_
    scores = [[one["accuracy"] for one in each] for each in (found, alone)]
    np.testing.assert_allclose(*scores, atol=0.015)
    if "class_weight" not in options:  # ours would count in the score too
        best = GridSearchCV(svm.SVC(**options), grid, cv=cv).fit(x, y).best_score_
        assert max(scores[0]) == pytest.approx(best, abs=0.025)


@pytest.fixture
def large_pairs(monkeypatch):
    """Pairs that count as large, of which some need far more rows in a pass than others."""
    for module in (descent, solver):
        monkeypatch.setattr(module, "LARGE_ROWS", 500)
    x, y = overlapping(4000, 4)
    return (x + 6 * (y == 3)[:, None]).astype(np.float32), y


@pytest.mark.parametrize("options", [{"C": 5}, {"kernel": "linear"}, {"C": 300}], ids=str)
def test_large_pairs_share_steps_and_reach_the_optimum(large_pairs, options):
    (x, y), C = large_pairs, options.get("C", 1)
    ours, peer = SVC(**options, tol=0.01).fit(x, y), svm.SVC(**options).fit(x, y)
    expected = objective(SVC.from_sklearn(peer), x, y, C)
    assert objective(ours, x, y, C) == pytest.approx(expected, rel=0.01)


def test_large_pairs_resume_exactly(large_pairs):
    data, task = SVC().training_rows(*large_pairs, None)
    plan, was_padded = make_plan(Settings(C=5), task, data), False
    whole, cut = (make_solver(plan, data, torch.device("cpu")) for _ in range(2))
    while not whole.done:
        was_padded |= bool(whole.open.descent.is_padding.any())
        state, cut = cut.state_dict(), make_solver(plan, data, torch.device("cpu"))
        cut.load_state_dict(state)
        for one in (whole, cut):
            one.step(next(one.batches()))
    assert was_padded
    torch.testing.assert_close(cut.coef, whole.coef, rtol=0, atol=0)


def test_a_first_sample_of_one_class_leaves_no_coefficients():
    x, y = overlapping(8000, 2)
    y[:] = np.arange(8000) < 8
    with mock.patch.object(descent, "batch_step", wraps=descent.batch_step) as step:
        SVC().fit(x.astype(np.float32), y)
    rhos = [call.args[3].max() for call in step.call_args_list if call.args[0].target.std() > 0]
    assert max(rhos) < 1000  # two over the typical coefficient


def test_a_nu_that_the_overlap_forbids_ends_soon_with_a_warning():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 1))
    y = x[:, 0] + rng.normal(size=150) > 0
    with pytest.warns(ConvergenceWarning, match="raise nu"):
        svc = torchsvm.NuSVC(nu=0.2).fit(x, y)
    assert svc.n_iter_.max() < 200
    assert svc.score(x, y) > 0.7


def test_a_nu_that_needs_a_huge_cost_is_still_met():
    x, y = overlapping(150, 2)
    ours = torchsvm.NuSVC(nu=0.8, gamma=1e-7).fit(x, y)  # so wide a kernel is a linear one
    expected = svm.NuSVC(nu=0.8, kernel="linear").fit(x, y).decision_function(x)
    np.testing.assert_allclose(ours.decision_function(x), expected, atol=0.15)
    assert ours.converged_


def test_a_fold_of_one_class_is_named():
    x, y = overlapping(90, 2)[0], np.arange(90) < 30
    with pytest.raises(ValueError, match="a fold trains on only one class"):
        torchsvm.tune(x, y, cv=KFold(3))


@pytest.mark.filterwarnings("error")
def test_a_hard_margin_that_does_not_exist_is_warned_of():
    x, hard = [[0.0, 0], [1, 1], [0, 1], [1, 0]] * 3, SVC(kernel="linear", C=np.inf)
    assert hard.fit(x, [0, 1, 0, 1] * 3).converged_
    with pytest.warns(ConvergenceWarning, match="no hard margin"):
        hard.fit(x, [0, 0, 1, 1] * 3)
