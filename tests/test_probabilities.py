"""Default probabilities describe the data as it is, whichever solver ran."""

import pickle

import numpy as np
import pytest
import torch
from problems import documents, overlapping
from scipy import sparse
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, make_classification
from sklearn.metrics import log_loss, recall_score
from torch import nn

import torchsvm
from torchsvm import SVC
from torchsvm.nn import logistic
from torchsvm.settings import Settings
from torchsvm.solvers import fixed_choice
from torchsvm.training.fitting import fit

MODELS = [
    {},
    {"kernel": "linear"},
    {"n_components": 64},
    {"kernel": "linear", "features": "linear"},
]


def rare(rows=5050, seed=0):
    """One row in 101 is positive. The true log odds are known."""
    y = (np.arange(rows) % 101 == 0) * 1
    x = np.random.default_rng(seed).normal(size=(rows, 6)) + y[:, None]
    return x, y, 1 / (1 + 100 * np.exp(3 - x.sum(1)))


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_class_weights_move_the_labels_and_not_the_probabilities(options):
    (x, y, _), (x_new, y_new, truth) = rare(), rare(20_200, 1)
    svc = SVC(class_weight="balanced", gamma=0.02, **options).fit(x, y)
    shares = svc.predict_proba(x_new)[:, 1]
    assert log_loss(y_new, shares) < 1.2 * log_loss(y_new, truth)
    assert shares.mean() == pytest.approx(y_new.mean(), rel=0.35)
    assert recall_score(y_new, svc.predict(x_new)) > 0.75


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_a_rare_class_without_weights_beats_its_frequency(options):
    (x, y, _), (x_new, y_new, _) = rare(), rare(20_200, 1)
    shares = SVC(**options).fit(x, y).predict_proba(x_new)
    assert log_loss(y_new, shares) < log_loss(y_new, np.full(len(y_new), y.mean())) + 1e-4


@pytest.mark.parametrize(
    "options",
    [{}, {"C": 0.01}, {"strategy": "ova"}, {"strategy": "crammer_singer"}, {"n_components": 50}],
    ids=str,
)
def test_five_rows_a_class_are_as_sure_as_they_are_right(options):
    x, y = load_digits(return_X_y=True)
    few = np.concatenate([np.flatnonzero(y == label)[::30][:5] for label in range(10)])
    svc = SVC(**options).fit(x[few], y[few])
    assert svc.predict_proba(x).max(1).mean() == pytest.approx(svc.score(x, y), abs=0.13)


@pytest.mark.parametrize("options", [{}, *MODELS[1::2]], ids=str)
@pytest.mark.parametrize(("signal", "most"), [(0.0, np.log(2) + 0.01), (0.22, 0.2)])
def test_far_more_features_than_rows(options, signal, most):
    rng, y, losses = np.random.default_rng(0), np.arange(400) % 2, []
    # Now and then, pure noise passes for a signal in any test. Newton steps are slow here.
    for _ in range(2 if "features" in options else 5):
        x = rng.normal(size=(400, 600)) + signal * rng.normal(size=(2, 600))[y]
        losses.append(
            log_loss(y[100:], SVC(**options).fit(x[:100], y[:100]).predict_proba(x[100:]))
        )
    assert np.mean(losses) < most


def test_sparse_text_either_side_of_the_switch(monkeypatch):
    x, y = documents(5000, 20_000, 4, length=40)
    peer = CalibratedClassifierCV(svm.LinearSVC(loss="hinge")).fit(x[:3000], y[:3000])
    most = 1.05 * log_loss(y[3000:], peer.predict_proba(x[3000:]))
    for limit, is_exact in ((3000, True), (2999, False)):
        monkeypatch.setattr(fixed_choice, "GRAM_WORK", limit**2 * fixed_choice.SPARSE_ENTRY_WORK)
        svc = SVC(kernel="linear").fit(x[:3000], y[:3000])
        assert hasattr(svc, "support_") == is_exact
        assert log_loss(y[3000:], svc.predict_proba(x[3000:])) < most


@pytest.mark.parametrize("options", [{"C": 10}, {"loss": "squared_hinge"}], ids=str)
def test_left_out_scores_are_those_of_real_refits(options):
    x, y = overlapping(60, 2)
    options |= {"gamma": 0.2}
    found = fit(Settings(**options), *SVC().training_rows(x, y, None)).unseen.values[:, 0]
    refits = (SVC(**options).fit(np.delete(x, i, 0), np.delete(y, i)) for i in range(0, 60, 3))
    scores = [svc.decision_function(x[[3 * i]])[0] for i, svc in enumerate(refits)]
    assert np.abs(found[::3] + scores).mean() < 0.06


@pytest.mark.parametrize("options", [{"n_components": 30}, {"kernel": "linear"}], ids=str)
@pytest.mark.parametrize("starts_with_fit", [False, True])
def test_partial_fit_stays_calibrated(options, starts_with_fit):
    x, y = overlapping(6000, 3)
    svc = SVC(**options).fit(x[:500], y[:500]) if starts_with_fit else SVC(**options)
    for rows in np.split(np.arange(4000), 4):
        svc.partial_fit(x[rows], y[rows], classes=[0, 1, 2])
    sureness = svc.predict_proba(x[4000:]).max(1).mean()
    assert sureness == pytest.approx(svc.score(x[4000:], y[4000:]), abs=0.05)


def test_a_weight_of_three_is_three_copies():
    x, y = overlapping(1500, 2)
    shares = SVC().fit(x, y, np.where(y, 3, 1)).predict_proba(x)[:, 1]
    assert np.average(shares, weights=np.where(y, 3, 1)) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("options", [{}, {"n_components": 3}], ids=str)
@pytest.mark.parametrize("probability", [False, True])
def test_one_row_a_class(options, probability):
    svc = SVC(probability=probability, **options).fit(np.eye(3), [0, 1, 2])
    assert svc.predict_proba(np.eye(3)).argmax(1).tolist() == [0, 1, 2]


def test_probability_is_honoured_by_every_way_to_fit():
    x, y = overlapping()
    x = x.astype(np.float32)
    default, thorough = (SVC(probability=on).fit(x, y).predict_proba(x) for on in (False, True))
    assert np.abs(default - thorough).max() > 0.01
    module = fit(Settings(probability=True), *SVC().training_rows(x, y, None))
    np.testing.assert_allclose(module.model.probabilities(x), thorough, atol=1e-5)
    head = torchsvm.fit_head(nn.Identity(), [(x, y)], probability=True)
    shares = head.calibration(head(torch.tensor(x)))
    np.testing.assert_allclose(shares.detach(), thorough, atol=1e-4)


def test_a_fitted_calibration_loads_into_a_new_one():
    scores, labels = torch.randn(500, 3) + torch.tensor([1.0, 0, 0]), torch.arange(500) % 3
    scores[range(500), labels] += 2
    fitted, new = torchsvm.Calibration().fit(scores, labels), torchsvm.Calibration()
    new.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(new(scores), fitted(scores))
    new.load_state_dict({"slope": torch.tensor(2.0), "power": torch.tensor(1.0)})  # of 0.2.0
    torch.testing.assert_close(new(scores), (2 * scores).softmax(1))


def noisy_classes():
    return make_classification(900, 12, n_informative=8, n_classes=10, flip_y=0.3, random_state=0)


@pytest.mark.parametrize("break_ties", [False, True])
def test_a_converted_model_keeps_its_tied_votes(break_ties, tmp_path):
    x, y = noisy_classes()
    peer = svm.SVC(break_ties=break_ties).fit(x[:400], y[:400])
    SVC.from_sklearn(peer).save(tmp_path)
    ours = pickle.loads(pickle.dumps(torchsvm.load(tmp_path)))
    np.testing.assert_array_equal(ours.predict(x), peer.predict(x))
    np.testing.assert_array_equal(ours.module_(torch.tensor(x)).argmax(1), peer.predict(x))
    with pytest.raises(ValueError, match="converted from one that had none"):
        ours.predict_proba(x)
    ours.classifier_.calibrate([(x[400:], y[400:])])
    assert log_loss(y[400:], ours.predict_proba(x[400:])) < np.log(10)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("classes", "atol"), [(2, 0.006), (10, 0.003)])
def test_a_converted_model_keeps_its_probabilities(classes, atol):
    x, y = noisy_classes()
    peer = svm.SVC(probability=True, random_state=0).fit(x[:400], y[:400] % classes)
    ours, theirs = (model.predict_proba(x[400:]) for model in (SVC.from_sklearn(peer), peer))
    np.testing.assert_allclose(ours, theirs, atol=atol)
    expected = log_loss(y[400:] % classes, theirs)
    assert log_loss(y[400:] % classes, ours) == pytest.approx(expected, rel=0.02)


def test_tune_scores_rows_with_the_weights_that_training_uses():
    (x, y, _), (x_new, y_new, _) = rare(2020), rare(10_100, 1)
    result = torchsvm.tune(x, y, C=[0.1, 100], gamma=[0.05, 2], cv=3, class_weight="balanced")
    assert recall_score(y_new, result.best_estimator_.predict(x_new)) > 0.6
    assert result.best_score_ < 0.96


def test_class_weight_may_name_a_label_that_the_rows_lack():
    x, y = overlapping(100, 2)
    with_more, plain = (SVC(class_weight={0: 1, 1: 4} | more).fit(x, y) for more in ({2: 9}, {}))
    np.testing.assert_array_equal(with_more.decision_function(x), plain.decision_function(x))


@pytest.mark.parametrize("options", [{}, {"n_components": 200}], ids=str)
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_epochs_of_partial_fit_do_not_make_it_too_sure(options, layout):
    x, y = make_classification(1300, 8, n_informative=5, n_classes=3, flip_y=0.2, random_state=0)
    x = layout(np.c_[x, np.zeros((1300, 80))])
    svc = SVC(C=10, gamma=0.3, **options).fit(x[:300], y[:300])
    first = log_loss(y[300:], svc.predict_proba(x[300:]))
    for _ in range(5):
        svc.partial_fit(x[:300], y[:300])
    assert log_loss(y[300:], svc.predict_proba(x[300:])) < 1.1 * first


def test_a_pair_with_a_single_kept_lead_takes_the_shared_slope():
    rng, labels = np.random.default_rng(0), np.arange(2600) % 26
    leads = rng.normal(4, 1.5, (2600, 25)) + 3 * (labels[:, None] > 20)
    leads[:1300] -= 3.5
    for seed in range(5):
        rows = np.random.default_rng(seed).permutation(2600)
        slopes, _ = logistic.fit_pairs(leads[rows], labels[rows], np.ones(2600), np.ones(26))
        assert slopes.max() < 10 * np.median(slopes)
