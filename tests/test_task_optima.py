"""Each task's optimum, against LIBSVM's and LIBLINEAR's."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import svm as peer
from sklearn.datasets import make_classification, make_friedman1, make_multilabel_classification
from sklearn.metrics.pairwise import pairwise_kernels

import torchsvm

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning:torchsvm")
KERNELS = [
    {"kernel": "rbf", "gamma": 0.3},
    {"kernel": "linear"},
    {"kernel": "poly", "gamma": 0.3, "degree": 2, "coef0": 1.0},
]
kernels = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel["kernel"])
TIGHT = 1e-4


def numbers(rows=300):
    x, y = make_friedman1(rows, 6, noise=1, random_state=0)
    return 3 * x - 1, y


def classes(rows=300, count=2, features=8):
    options = {"n_informative": 5, "n_classes": count, "flip_y": 0.03, "random_state": 0}
    x, y = make_classification(rows, features, n_clusters_per_class=1, **options)
    return x / 2, y


def weights(rows=300):
    return np.random.default_rng(0).uniform(0.5, 2, rows)


def penalty(model, kernel):
    options = {key: value for key, value in kernel.items() if key != "kernel"}
    gram = pairwise_kernels(model.support_vectors_, metric=kernel["kernel"], **options)
    return (model.dual_coef_ @ gram @ model.dual_coef_.T).item() / 2


def both(name, device, **options):
    ours = getattr(torchsvm, name)(tol=TIGHT, device=device, **options)
    return ours, getattr(peer, name)(tol=1e-7, max_iter=10**7, **options)


def assert_alike(objectives):
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-3)


@kernels
@pytest.mark.parametrize(("C", "epsilon"), [(0.1, 0.0), (3, 0.5), (30, 2.0)])
def test_svr(kernel, C, epsilon, device):
    (x, y), weight = numbers(), weights()
    models = [m.fit(x, y, weight) for m in both("SVR", device, C=C, epsilon=epsilon, **kernel)]
    beyond = [(np.abs(m.predict(x) - y) - epsilon).clip(0) for m in models]
    assert_alike([penalty(m, kernel) + C * weight @ e for m, e in zip(models, beyond, strict=True)])
    assert (np.abs(models[0].dual_coef_) <= C * weight[models[0].support_] * (1 + 1e-6)).all()


@kernels
@pytest.mark.parametrize("nu", [0.1, 0.5, 0.9])
def test_nu_svr(kernel, nu, device):
    x, y = numbers()
    models = [m.fit(x, y) for m in both("NuSVR", device, C=2, nu=nu, **kernel)]

    def objective(model):
        errors = np.abs(model.predict(x) - y)
        tube = np.quantile(errors, 1 - nu, method="inverted_cdf")
        return penalty(model, kernel) + 2 * (nu * len(y) * tube + (errors - tube).clip(0).sum())

    assert_alike(list(map(objective, models)))
    coef = np.abs(models[0].dual_coef_)
    assert (coef > 2 - 1e-6).sum() <= nu * len(y) <= coef.size


@kernels
@pytest.mark.parametrize("nu", [0.35, 0.7])
def test_nu_svc(kernel, nu, device):
    (x, y), weight = classes(), weights()
    ours, theirs = (m.fit(x, y) for m in both("NuSVC", device, nu=nu, **kernel))
    # LIBSVM's objective is of coefficients that sum to nu times the rows.
    assert_alike([penalty(m, kernel) / np.abs(m.dual_coef_).sum() ** 2 for m in (ours, theirs)])
    np.testing.assert_allclose(ours.decision_function(x), theirs.decision_function(x), atol=0.02)
    margins = ours.decision_function(x) * (2 * y - 1)
    assert np.mean(margins < 1 - 1e-3) <= nu <= len(ours.support_) / len(y)
    scores = [m.fit(x, y, weight).decision_function(x) for m in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=0.02)


def test_nu_svc_keeps_to_nu_in_every_pair(device):
    x, y = classes(400, 4)
    ours, theirs = both("NuSVC", device, nu=0.4, decision_function_shape="ovo")
    np.testing.assert_allclose(
        *(m.fit(x, y).decision_function(x) for m in (ours, theirs)), atol=0.01
    )
    assert (ours.predict(x) == theirs.predict(x)).mean() > 0.995


@kernels
@pytest.mark.parametrize("nu", [0.05, 0.5, 1 - 1e-9])
def test_one_class(kernel, nu, device):
    x, weight = classes()[0] + 1, weights()
    models = [m.fit(x, None, weight) for m in both("OneClassSVM", device, nu=nu, **kernel)]
    assert_alike([penalty(m, kernel) for m in models])
    ours, total = models[0], nu * weight.sum()
    assert ours.dual_coef_.sum() == pytest.approx(total, rel=1e-4)
    is_outside = ours.decision_function(x) < -1e-4 * np.abs(ours.offset_)
    assert weight[is_outside].sum() <= total <= weight[ours.support_].sum() * (1 + 1e-9)


def test_one_class_with_many_copies_on_the_threshold(device):
    x = np.abs(np.random.default_rng(0).standard_t(4, (8000, 5))).astype(np.float32)
    x[:2500] = 0
    ours = torchsvm.OneClassSVM(nu=0.1, device=device).fit(x)
    assert 0.07 < np.mean(ours.predict(x) < 0) <= 0.105
    assert ours.offset_ == pytest.approx(peer.OneClassSVM(nu=0.1).fit(x).offset_, rel=0.01)


def linear_objective(model, losses, power=2):
    weights = np.c_[np.atleast_2d(model.coef_), model.intercept_ / model.intercept_scaling]
    return np.abs(weights**power).sum() / power + model.C * losses.sum()


@pytest.mark.parametrize("rows", [300, 25_000], ids=["support vectors", "weights"])
@pytest.mark.parametrize(
    ("norm", "loss"), [("l2", "hinge"), ("l2", "squared_hinge"), ("l1", "squared_hinge")]
)
def test_linear_svc(norm, loss, rows, device):
    x, y = classes(rows, 3)
    x, signs = x + 3, 2 * (y[:, None] == np.arange(3)) - 1  # so that the bias is large
    options = {"penalty": norm, "loss": loss, "C": 30 / rows, "intercept_scaling": 0.5}
    models = [m.fit(x, y) for m in both("LinearSVC", device, **options)]
    losses = [
        (1 - signs * m.decision_function(x)).clip(0) ** (1 + (loss != "hinge")) for m in models
    ]
    pairs = zip(models, losses, strict=True)
    assert_alike([linear_objective(*pair, int(norm[1])) for pair in pairs])


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
def test_l1_drops_the_features_that_liblinear_drops(layout, device):
    x, y = classes(features=200)
    x = layout(x * (np.abs(x) > 0.9))
    ours, theirs = (m.fit(x, y) for m in both("LinearSVC", device, penalty="l1", C=0.1))
    assert 0 < np.count_nonzero(ours.coef_) < 100
    np.testing.assert_array_equal(ours.coef_ != 0, theirs.coef_ != 0)


@pytest.mark.parametrize("count", [2, 3])
def test_crammer_singer(count, device):
    x, y = classes(count=count)
    models = both("LinearSVC", device, multi_class="crammer_singer", C=0.1)
    np.testing.assert_allclose(*(m.fit(x + 1, y).decision_function(x) for m in models), atol=0.02)


@pytest.mark.parametrize("rows", [300, 25_000], ids=["support vectors", "weights"])
@pytest.mark.parametrize("epsilon", [0, 1.5])
@pytest.mark.parametrize("loss", ["epsilon_insensitive", "squared_epsilon_insensitive"])
def test_linear_svr(loss, epsilon, rows, device):
    x, y = numbers(rows)
    options = {"loss": loss, "epsilon": epsilon, "C": 100 / rows}
    models = [m.fit(x, y) for m in both("LinearSVR", device, **options)]
    power = 1 + loss.startswith("squared")
    losses = [(np.abs(m.predict(x) - y) - epsilon).clip(0) ** power for m in models]
    assert_alike([linear_objective(*pair) for pair in zip(models, losses, strict=True)])


@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_each_of_several_targets_gets_its_own_optimum(name, device):
    x, y = numbers()
    targets = np.c_[y, 0.1 * np.sin(3 * x[:, 0]), 50 * x[:, 1] ** 2]
    ours, theirs = both(name, device, C=5)
    predicted = ours.fit(x, targets).predict(x)
    for own, target in zip(predicted.T, targets.T, strict=True):
        np.testing.assert_allclose(own, theirs.fit(x, target).predict(x), atol=0.02 * target.std())


@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 3}])
def test_each_label_gets_its_own_optimum(class_weight, device):
    x, y = make_multilabel_classification(300, random_state=0)
    ours, theirs = both("SVC", device, class_weight=class_weight)
    for scores, label in zip(ours.fit(x, y).decision_function(x).T, y.T, strict=True):
        np.testing.assert_allclose(scores, theirs.fit(x, label).decision_function(x), atol=0.01)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
def test_the_targets_unit_changes_nothing(unit, device):
    x, y = numbers(600)
    options = {"C": 10 * unit, "epsilon": 0.3 * unit, "device": device}
    ours = torchsvm.SVR(**options).fit(x.astype(np.float32), unit * (y + 1e6))
    theirs = peer.SVR(C=10, epsilon=0.3).fit(x, y)
    np.testing.assert_allclose(ours.predict(x) / unit - 1e6, theirs.predict(x), atol=0.2)


@pytest.mark.parametrize("scale_target", [False, True])
def test_one_huge_target_spoils_nothing(scale_target):
    x, y = numbers(1500)
    odd = np.r_[1e9, y[1:1000]]
    model = torchsvm.SVR(C=10, scale_target=scale_target).fit(x[:1000], odd)
    assert model.score(x[1000:], y[1000:]) > 0.88


def test_an_infinite_C_is_a_hard_margin(device):
    x, y = classes(100)
    model = torchsvm.SVC(C=np.inf, gamma=2, tol=TIGHT, device=device).fit(x, y)
    assert (model.decision_function(x) * (2 * y - 1)).min() == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize("nu", [0.05, 0.2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_class_with_a_kernel_near_the_identity(nu, dtype, device):
    x = classes(400)[0].astype(dtype)
    models = [m.fit(x) for m in both("OneClassSVM", device, nu=nu, gamma=100)]
    models.append(torchsvm.OneClassSVM(nu=nu, gamma=100, device=device).fit(x))
    np.testing.assert_allclose(*(model.dual_coef_ for model in models[:2]), rtol=0.01)
    np.testing.assert_allclose(*(model.dual_coef_ for model in models[1:]), rtol=0.01)
