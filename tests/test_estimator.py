import logging
import os
import pickle
import random
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from problems import ESTIMATORS, objective, overlapping, rings
from scipy import sparse
from sklearn import svm
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchsvm
from torchsvm import SVC
from torchsvm.data import ArrayDataset, collect
from torchsvm.settings import Settings
from torchsvm.solvers.exact.solver import ExactSolver
from torchsvm.solvers.plan import make_plan
from torchsvm.tasks import Classification, task_of
from torchsvm.training.fitting import fit

NU_FAILURES = {"check_class_weight_classifiers": "no nu of 0.5 fits weights a million apart"}
OTHER_BATCHES = (
    "copies of a row fall into other minibatches than one weighted row, so fits agree only to tol"
)


def assert_same_scores(ours, theirs, x, atol):
    """Tied votes are settled in another way, so those rows are left out."""
    found, expected = ours.decision_function(x), theirs.decision_function(x)
    is_clear = np.ones(len(found), bool)
    if found.ndim == 2 and isinstance(theirs, svm.SVC):
        is_clear = np.diff(np.sort(expected.round()))[:, -1] > 0
    np.testing.assert_allclose(found[is_clear], expected[is_clear], atol=atol)
    if found.ndim == 2:  # Crammer-Singer gives a support vector's rivals equal scores
        is_clear &= np.diff(np.sort(expected))[:, -1] > 1e-12
    np.testing.assert_array_equal(ours.predict(x)[is_clear], theirs.predict(x)[is_clear])


@parametrize_with_checks(
    [getattr(torchsvm, name)() for name in ESTIMATORS],
    expected_failed_checks=lambda estimator: (
        {
            "check_sample_weight_equivalence_on_dense_data": OTHER_BATCHES,
            "check_sample_weight_equivalence_on_sparse_data": OTHER_BATCHES,
        }
        | (NU_FAILURES if type(estimator).__name__ == "NuSVC" else {})
    ),
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_pipeline_grid_search_and_pickle():
    x, y = rings(200)
    pipeline = make_pipeline(StandardScaler(), SVC())
    search = GridSearchCV(pipeline, {"svc__kernel": ["linear", "rbf"]}, cv=2).fit(x, y)
    assert search.best_params_ == {"svc__kernel": "rbf"}
    assert pickle.loads(pickle.dumps(search)).score(x, y) > 0.95


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        np.asfortranarray,
        np.ndarray.tolist,
        torch.tensor,
        sparse.coo_matrix,
        lambda x: torch.tensor(x).to_sparse(),
    ],
)
def test_kinds_of_input(convert):
    x, y = rings(200)
    labels = np.array(["b", "a", "c"])[y]
    assert SVC(C=10).fit(convert(x), labels).score(convert(x), labels) > 0.98


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ([[np.nan], [1]], [0, 1], "NaN"),
        ([[np.inf], [1]], [0, 1], "infinity"),
        ([[0], [1]], [1, 1], "one class"),
        (np.zeros((0, 2)), [], "0 sample"),
        ([[0], [1]], [0.5, 1.7], "continuous"),
    ],
)
def test_bad_rows_name_their_cause(x, y, cause):
    with pytest.raises(ValueError, match=cause):
        SVC().fit(x, y)


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0},
        {"gamma": "big"},
        {"kernel": "rfb"},
        {"strategy": "ovr"},
        {"loss": "log"},
        {"class_weight": {9: 2}},
        {"features": "linear"},
        {"n_components": 0},
    ],
    ids=str,
)
def test_bad_options_name_themselves(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SVC(**options).fit(*rings(50))


def test_wrong_width_and_nan_at_predict():
    svc = SVC().fit(*rings(50))
    with pytest.raises(ValueError, match=r"3 features.*expecting 2"):
        svc.predict(np.zeros((1, 3)))
    with pytest.raises(ValueError, match="NaN"):
        svc.predict(np.full((1, 2), np.nan))


@pytest.mark.parametrize(
    "options",
    [{"probability": True}, {"features": "fourier", "n_components": 20}, {"n_components": 20}],
)
def test_fit_leaves_no_trace(options, tmp_path, monkeypatch, capfd, recwarn):
    def state():
        rngs = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        flags = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return rngs, flags, handlers, dict(os.environ), logging.getLogger("lightning.pytorch").level

    monkeypatch.chdir(tmp_path)
    x, y = rings(200)
    before, rows = state(), x.copy()
    SVC(**options).fit(x, y).predict_proba(x)
    assert state() == before
    assert (x == rows).all()
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert not recwarn.list


def test_ctrl_c_is_a_keyboard_interrupt(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ExactSolver, "step", interrupt)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        SVC().fit(*rings(50))
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_fit_inside_torch_contexts(context):
    x, y = rings(300)
    expected = SVC().fit(x, y).decision_function(x)
    with context():
        np.testing.assert_array_equal(SVC().fit(x, y).decision_function(x), expected)


@pytest.mark.parametrize("classes", [2, 4])
def test_attributes_mean_what_they_do_in_scikit_learn(classes):
    x, y = overlapping(120, classes)
    ours, theirs = (
        kind(gamma=0.2, tol=1e-6, class_weight="balanced").fit(x, y) for kind in (SVC, svm.SVC)
    )
    np.testing.assert_array_equal(ours.support_, theirs.support_)
    for name in ("support_vectors_", "dual_coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-3)
    assert_same_scores(ours, theirs, x, atol=1e-3)
    assert not hasattr(ours, "coef_")


def test_training_the_module_further_changes_predictions():
    x, y = rings(200, 2)
    svc = SVC().fit(x, y)
    before = svc.predict(x)
    with torch.no_grad():
        for parameter in svc.module_.parameters():
            parameter.neg_()
    assert (svc.predict(x) != before).all()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "peer",
    [
        *(
            svm.SVC(kernel=k, coef0=0.5, break_ties=True)
            for k in ("rbf", "linear", "poly", "sigmoid")
        ),
        svm.LinearSVC(),
        svm.LinearSVC(multi_class="crammer_singer", fit_intercept=False, C=0.01),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_from_sklearn(peer, classes, layout):
    x, y = overlapping(150, classes)
    peer.fit(layout(x), y + 3)
    assert_same_scores(SVC.from_sklearn(peer), peer, layout(x), atol=1e-8)


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"strategy": "ova"}, {"strategy": "weston_watkins"}, {"n_components": 8}]
)
def test_the_most_probable_class_is_the_predicted_one(options, probability):
    svc = SVC(probability=probability, **options).fit(*overlapping(30, 4))
    x = np.random.default_rng(0).normal(size=(3000, 6))
    shares = svc.predict_proba(x)
    np.testing.assert_allclose(shares.sum(1), 1)
    np.testing.assert_array_equal(shares.argmax(1), svc.predict(x))


@pytest.mark.parametrize("probability", [False, True])
def test_probabilities_are_near_the_true_ones(probability):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3))
    truth = torch.tensor(2 * x).softmax(1).numpy()
    y = (truth.cumsum(1) < rng.random((6000, 1))).sum(1)
    shares = SVC(probability=probability).fit(x[:2000], y[:2000]).predict_proba(x[2000:])
    assert log_loss(y[2000:], shares) < 1.1 * log_loss(y[2000:], truth[2000:])


def test_calibration_finds_a_deep_heads_temperature():
    scores = torch.randn(5000, 4) * 10
    labels = (scores / 5).softmax(1).multinomial(1)[:, 0]
    found = torchsvm.Calibration().fit(scores, labels)(scores)
    torch.testing.assert_close(found, (scores / 5).softmax(1), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "options", [{"kernel": "linear"}, {"n_components": 64}, {"n_components": 300}]
)
def test_partial_fit_keeps_learning(options):
    x, y = overlapping(6000, 2) if "kernel" in options else rings(6000)
    svc = SVC(**options)
    for rows in np.split(np.arange(6000), 30):
        svc = pickle.loads(pickle.dumps(svc.partial_fit(x[rows], y[rows], classes=np.unique(y))))
    assert svc.score(x, y) > SVC(**options).fit(x, y).score(x, y) - 0.02


def test_partial_fit_refuses_unknown_labels():
    svc = SVC().partial_fit(*rings(50, 2), classes=[0, 1])
    with pytest.raises(ValueError, match=r"not in classes: \[2\]"):
        svc.partial_fit(*rings(50, 3))


@pytest.mark.parametrize("options", [{}, {"n_components": 50}])
def test_partial_fit_goes_on_from_fit(options):
    x, y = rings(900)
    svc = SVC(**options).fit(x, y)
    before = svc.decision_function(x)
    svc.partial_fit(x[y == 0][:5], np.ones(5, int))
    assert not np.allclose(svc.decision_function(x), before)
    assert svc.score(x, y) > 0.95


class Rows(IterableDataset):
    def __iter__(self):
        return zip(*rings(), strict=True)


@pytest.mark.parametrize("spill", [False, True])
def test_loaders_give_the_arrays_model(spill, monkeypatch):
    monkeypatch.setattr(collect, "IN_MEMORY_BYTES", 100 if spill else 1 << 20)
    x, y = rings()
    expected = SVC().fit(x, y).decision_function(x)
    for source in (Rows(), DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 64)):
        np.testing.assert_allclose(SVC().fit(source).decision_function(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "linear"},
        {"kernel": "linear", "features": "linear", "loss": "squared_hinge", "C": 0.1},
        {"gamma": 0.05},
        {"gamma": 0.05, "memory_mb": 1, "features": "exact"},
        {"gamma": 0.05, "n_components": 100},
    ],
)
def test_two_million_sparse_columns(options, tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    columns = np.c_[
        rng.integers(2_000_000, size=(600, 5)), 8 * y[:, None] + rng.integers(8, size=(600, 5))
    ]
    x = sparse.csr_array(
        (np.ones(6000, np.float32), columns.ravel(), np.arange(0, 6001, 10)), (600, 2_000_000)
    )
    SVC(**options).fit(x[:500], y[:500]).save(tmp_path)
    assert torchsvm.load(tmp_path).score(x[500:], y[500:]) > 0.95


def test_a_small_budget_picks_a_fixed_size():
    svc = SVC(memory_mb=0.3).fit(*rings(3000))
    assert "Nystrom landmarks (the exact expansion would need" in svc.classifier_.about["model"]
    assert svc.score(*rings(seed=1)) > 0.97


def test_four_thousand_classes():
    x, y = np.random.default_rng(0).normal(size=(4000, 16)).astype(np.float32), np.arange(4000)
    with pytest.raises(ValueError, match=r"7,998,000 outputs, needs about [\d,]+ MB"):
        SVC(strategy="ovo").fit(x.repeat(3, 0), y.repeat(3))
    assert (
        make_plan(Settings(), Classification(y.tolist()), ArrayDataset(x, y, 4000)).task.outputs
        == 4000
    )
    assert SVC(gamma=1).fit(x[:200].repeat(3, 0), y[:200].repeat(3)).score(x[:200], y[:200]) == 1


def test_tune_agrees_with_a_full_search():
    x, y = overlapping(900)
    grid = {"C": [0.01, 1, 1000], "gamma": [0.001, 0.2, 10]}
    result = torchsvm.tune(x, y, cv=3, **grid)
    full = GridSearchCV(svm.SVC(), grid, cv=3).fit(x, y)
    assert result.best_params_ == full.best_params_
    assert result.best_score_ == pytest.approx(full.best_score_, abs=0.02)
    assert {one["folds"] for one in result.candidates_ if one["gamma"] == 10} == {1}


def test_a_warm_start_ends_at_the_same_optimum():
    x, y = overlapping(900)
    data, start = ArrayDataset(x, y, 3), None
    for C in (0.1, 1, 10):
        module = fit(Settings(C=C, tol=1e-3), data, task_of(y), start=start)
        start = module.solver.warm_start()
    expected = objective(SVC(C=10, tol=1e-3).fit(x, y), x, y, 10)
    assert objective(SVC.from_model(module.model), x, y, 10) == pytest.approx(expected, rel=0.005)
