"""Code written for scikit-learn's SVMs, and models that it or LIBSVM has fitted."""

import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from problems import ESTIMATORS, overlapping, waves
from scipy import sparse
from sklearn import svm
from sklearn.base import is_regressor
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import make_scorer, recall_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score

import torchsvm
from torchsvm import SVC, SVR, LinearSVC, NuSVC, OneClassSVM

X, CLASSES = overlapping(240)
NUMBERS = X[:, 0] * X[:, 1] + 30
needs_libsvm = pytest.mark.skipif(not shutil.which("svm-predict"), reason="needs libsvm-tools")


def targets_for(name):
    return NUMBERS if name.endswith("SVR") else CLASSES


def values_of(model, x):
    return model.predict(x) if is_regressor(model) else model.decision_function(x)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_arguments_and_attributes_are_scikit_learns(name):
    ours, theirs = getattr(torchsvm, name)(), getattr(svm, name)()
    own = {"tol", "max_iter", "probability", *["break_ties"] * (name == "SVC")}
    assert all(ours.get_params()[k] == v for k, v in theirs.get_params().items() if k not in own)
    for x in (X, sparse.csr_matrix(X)):
        ours.set_params(tol=1e-4).fit(x, y := targets_for(name))
        theirs.set_params(tol=1e-6, max_iter=10**7).fit(x, y)
        for attribute in (a for a in vars(theirs) if a.endswith("_") and a[0] != "_"):
            found, expected = getattr(ours, attribute), getattr(theirs, attribute)
            assert sparse.issparse(found) == sparse.issparse(expected), attribute
            assert np.shape(found) == np.shape(expected), attribute
        np.testing.assert_allclose(values_of(ours, x), values_of(theirs, x), atol=0.02)
    assert name.startswith("Linear") or (ours.n_support_ == theirs.n_support_).all()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_conversion_and_saving_keep_the_model(name, layout, tmp_path):
    theirs = getattr(svm, name)(max_iter=10**6).fit(layout(X), targets_for(name))
    ours = getattr(torchsvm, name).from_sklearn(theirs)
    ours.save(tmp_path)
    for model in (ours, torchsvm.load(tmp_path)):
        assert type(model).__name__ == name
        np.testing.assert_allclose(values_of(model, X), values_of(theirs, X), atol=1e-5)
        np.testing.assert_allclose(model.intercept_, theirs.intercept_)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_precomputed_and_callable_kernels(name, tmp_path, device):
    kind, y, train, new = getattr(torchsvm, name), targets_for(name)[:200], X[:200], X[200:]
    gram, values = rbf_kernel(train, gamma=0.1), rbf_kernel(new, train, gamma=0.1)
    theirs = getattr(svm, name)(kernel="precomputed", tol=1e-6).fit(gram, y)
    table = kind(kernel="precomputed", tol=1e-4, device=device).fit(gram, y)
    function = kind(kernel=lambda a, b: rbf_kernel(a, b, gamma=0.1), tol=1e-4).fit(train, y)
    table.save(tmp_path)
    others = torchsvm.load(tmp_path), pickle.loads(pickle.dumps(table)), kind.from_sklearn(theirs)
    for found in (values_of(function, new), *(values_of(m, values) for m in (table, *others))):
        np.testing.assert_allclose(found, values_of(theirs, values), atol=0.02)
    assert table.dual_coef_.shape[1] == len(table.support_) == table.n_support_.sum()


def shared_letters(left, right):
    return np.array([[len(set(a) & set(b)) for b in right] for a in left])


def test_a_kernel_function_takes_any_rows(tmp_path):
    words, y = ["cat", "cart", "act", "tact", "dog", "good", "god", "do"], [0] * 4 + [1] * 4
    model = SVC(kernel=shared_letters, probability=True).fit(words, y)
    assert pickle.loads(pickle.dumps(model)).predict(["at", "go"]).tolist() == [0, 1]
    assert model.predict_proba(["at"]).argmax() == 0
    with pytest.raises(ValueError, match="only be pickled"):
        model.save(tmp_path)


def test_a_precomputed_kernel_is_cut_by_searches():
    gram = rbf_kernel(X, gamma=0.1)
    assert cross_val_score(SVC(kernel="precomputed"), gram, CLASSES).mean() > 0.7
    assert (
        torchsvm.tune(gram, CLASSES, kernel="precomputed").best_estimator_.score(gram, CLASSES)
        > 0.8
    )
    with pytest.raises(ValueError, match="square"):
        SVC(kernel="precomputed").fit(X, CLASSES)


@pytest.mark.parametrize("break_ties", [False, True])
def test_tied_votes_go_as_in_scikit_learn(break_ties):
    x, y = overlapping(300, 6)
    new = np.random.default_rng(0).normal(0, 2, (2000, 6))
    ours, theirs = (k(break_ties=break_ties, tol=1e-5).fit(x, y) for k in (SVC, svm.SVC))
    assert np.mean(ours.predict(new) == theirs.predict(new)) > 0.998
    assert np.mean(ours.predict(new) != ours.decision_function(new).argmax(1)) > 0.005 - break_ties


def test_weights_can_be_set():
    model = LinearSVC().fit(X, CLASSES > 0)
    model.coef_, model.intercept_ = np.eye(6)[:1], np.array([2.0])
    np.testing.assert_allclose(model.decision_function(X), X[:, 0] + 2)


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (NuSVC(nu=0.9), X[:, 0] > 1, "allow at most"),
        (NuSVC(nu=1.5), CLASSES, "nu must be"),
        (SVR(epsilon=-1), NUMBERS, "epsilon must be"),
        (SVR(), np.where(CLASSES, NUMBERS, np.nan), "NaN"),
        (SVC(), np.c_[CLASSES, CLASSES], "0 or 1, but one is 2"),
        (SVC(), NUMBERS, "continuous"),
        (LinearSVC("l1", "hinge"), CLASSES, "squared_hinge for penalty l1"),
    ],
)
def test_mistakes_are_named(model, y, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(X, y)


@pytest.mark.parametrize(
    "scoring", ["balanced_accuracy", "roc_auc", "neg_log_loss", make_scorer(recall_score)], ids=str
)
def test_tune_scores_as_a_grid_search_does(scoring):
    options, grid = {"scoring": scoring, "cv": KFold(3)}, {"C": [0.3, 30], "gamma": [0.1]}
    ours = torchsvm.tune(X, CLASSES > 0, **options, **grid)
    theirs = GridSearchCV(SVC(), grid, **options).fit(X, CLASSES > 0)
    assert ours.best_params_ == theirs.best_params_
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=0.02)


def test_tune_for_each_task():
    x, numbers, labels = waves(400)
    found = torchsvm.tune(x, numbers)
    assert (type(found.best_estimator_), found.best_score_ > 0.95) == (SVR, True)
    assert torchsvm.tune(x, labels, C=[1, 10]).candidates_[0]["f1_micro"] > 0.5
    assert set(torchsvm.tune(x, labels[:, 0], estimator=NuSVC(nu=0.3)).best_params_) == {"gamma"}
    x[:20] *= 5
    assert torchsvm.tune(x, np.arange(400) < 20, estimator=OneClassSVM(nu=0.2)).best_score_ > 0.9


@pytest.mark.parametrize("cv", [5, GroupKFold(4)], ids=["number", "splitter"])
def test_groups_keep_tune_honest(cv):
    rng, groups = np.random.default_rng(0), np.arange(600) // 6
    x, y = rng.normal(size=(100, 8))[groups] + rng.normal(0, 0.01, (600, 8)), groups % 2
    grid = {"C": [10], "gamma": [0.5, 1]}
    assert torchsvm.tune(x, y, **grid).best_score_ > 0.99
    assert torchsvm.tune(x, y, cv=cv, groups=groups, **grid).best_score_ < 0.65


def libsvm_predicts(*options):
    subprocess.run(["svm-predict", "-q", *options, "rows.svm", "a.model", "out"], check=True)
    return np.loadtxt("out", skiprows=int(bool(options)))


@needs_libsvm
@pytest.mark.parametrize(
    "options", ["-s 0 -b 1", "-s 1 -t 1", "-s 2", "-s 3 -t 0", "-s 4 -t 3 -g 0.01"]
)
@pytest.mark.parametrize(
    "y", [7 - 2 * CLASSES, np.where(CLASSES[0] == CLASSES, 1, -1)], ids=["3", "2"]
)
def test_libsvms_models_come_in(options, y, command):
    dump_svmlight_file(X[:, :5], y, "train.svm", zero_based=False)
    dump_svmlight_file(X[::-1] * 0.9, y, "rows.svm", zero_based=False)  # one more feature
    subprocess.run(["svm-train", "-q", *options.split(), "train.svm", "a.model"], check=True)
    expected = libsvm_predicts()
    np.testing.assert_allclose(
        np.loadtxt(command("predict a.model rows.svm").split()[1:]), expected, atol=1e-4
    )
    model = torchsvm.load("a.model", n_features=6)
    np.testing.assert_allclose(model.predict(X[::-1] * 0.9), expected, atol=1e-4)
    if "-b 1" in options:
        shares = libsvm_predicts("-b", "1")[:, 1:]
        order = list(map(int, Path("out").read_text().splitlines()[0].split()[1:]))
        found = model.predict_proba(X[::-1] * 0.9)[
            :, [list(model.classes_).index(c) for c in order]
        ]
        np.testing.assert_allclose(found, shares, atol=0.01)
    model.export("a.model")
    np.testing.assert_allclose(libsvm_predicts(), expected, atol=1e-4)


@needs_libsvm
@pytest.mark.parametrize(
    "model",
    [
        *(getattr(torchsvm, name)() for name in ESTIMATORS[1:]),
        SVC(break_ties=False, kernel="poly", coef0=1),
        SVC(break_ties=False, kernel="linear"),
        SVC(strategy="ova"),
        SVC(break_ties=False, n_components=30),
        SVR(scale_target=True, n_components=30),
    ],
    ids=repr,
)
def test_models_go_out_to_libsvm(model, command):
    model.fit(X, targets_for(type(model).__name__)).export("a.model")
    dump_svmlight_file(X * 0.9, CLASSES, "rows.svm", zero_based=False)
    np.testing.assert_allclose(libsvm_predicts(), model.predict(X * 0.9), atol=1e-3)


def test_libsvms_format_without_its_tools(tmp_path):
    path, model = tmp_path / "a.model", NuSVC().fit(X, CLASSES)
    model.export(path)
    np.testing.assert_array_equal(torchsvm.load(path).predict(X), model.predict(X))
    path.write_text(path.read_text()[:3000])
    with pytest.raises(ValueError, match=r"a\.model"):
        torchsvm.load(path)
    with pytest.raises(ValueError, match="whole numbers"):
        SVC().fit(X, np.array(list("abc"))[CLASSES]).export(path)
