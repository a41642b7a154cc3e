"""Large predictions prove a guessed class against its rivals, and skip the other pairs."""

import numpy as np
import pytest
import torch
from sklearn import datasets, svm

from torchsvm import SVC
from torchsvm.tiles import winners
from torchsvm.tiles.winners import UNPROVEN, Winners


@pytest.fixture
def proofs(monkeypatch):
    """What each use of the shortcut gave. Small models take it too."""
    for name, value in {"LEAST_CLASS_ROWS": 8, "LEAST_CLASS_WORK": 0, "MOST_SHARE": 1}.items():
        monkeypatch.setattr(winners, name, value)
    found, prove = [], Winners.__call__

    def noted(*arguments):
        found.append(prove(*arguments))
        return found[-1].clone()

    monkeypatch.setattr(Winners, "__call__", noted)
    return found


@pytest.fixture(scope="module")
def digits():
    x, y = datasets.load_digits(return_X_y=True)
    x = (x / 16).astype(np.float32)
    blends = (x[:800] + x[::-1][:800]) / 2  # many of these are close calls
    return x[:700], y[:700], np.r_[x[700:], blends]


def voted(model, x):
    return model.classes_[model.decision_function(x).argmax(1)]


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("break_ties", [None, True])
def test_the_class_is_that_of_the_full_vote(digits, proofs, kernel, break_ties):
    x, y, new = digits
    model = SVC(kernel=kernel, break_ties=break_ties).fit(x, y)
    proofs.clear()
    predicted = model.predict(new)
    assert 0.6 < (proofs[0] != UNPROVEN).float().mean() < 1
    np.testing.assert_array_equal(predicted, voted(model, new))
    np.testing.assert_array_equal(predicted, model.predict_proba(new).argmax(1))


def test_a_converted_model_predicts_as_libsvm(digits, proofs):
    x, y, new = digits
    peer = svm.SVC(C=3).fit(x, y)
    np.testing.assert_array_equal(SVC.from_sklearn(peer).predict(new), peer.predict(new))
    assert (proofs[0] != UNPROVEN).any()


def test_scores_are_those_of_the_module(digits, proofs):
    x, y, new = digits
    model = SVC().fit(x, y).model_
    expected = model.svm.column_scores(torch.from_numpy(new)).detach()
    torch.testing.assert_close(model.scores(new), expected, atol=1e-3, rtol=0)


def test_a_close_vote_gets_the_same_scores_wherever_its_row_stands(digits, proofs):
    x, y, new = digits
    model = SVC().fit(x, y).model_
    scores = model.scores(new)
    is_close = Winners(model.svm).are_close(scores)
    assert is_close.any()
    assert torch.equal(
        model.scores(new[:1000:-1]).flip(0)[is_close[1001:]], scores[1001:][is_close[1001:]]
    )


@pytest.mark.parametrize("rows", ["far", "all alike"])
def test_rows_that_no_guess_suits(digits, proofs, rows):
    x, y, new = digits
    model, new = SVC().fit(x, y), new + 1e4 if rows == "far" else new[:1].repeat(500, 0)
    np.testing.assert_array_equal(model.predict(new), voted(model, new))


def test_a_class_without_support_vectors(digits, proofs):
    x, y, new = digits
    model = SVC().fit(x, y, sample_weight=(y != 4) * 1.0)
    np.testing.assert_array_equal(model.predict(new), voted(model, new))


def test_one_hot_rows(proofs):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 30, (1800, 4))
    x, y = np.eye(30, dtype=np.float32)[codes].reshape(1800, -1), codes[:, 0] % 5
    model = SVC().fit(x[:1000], y[:1000])
    np.testing.assert_array_equal(model.predict(x), voted(model, x))
    assert (proofs[-1] != UNPROVEN).any()


def test_small_predictions_take_the_full_vote(digits, monkeypatch):
    x, y, new = digits
    monkeypatch.setattr(Winners, "__call__", None)
    assert SVC().fit(x, y).score(new[:1000], datasets.load_digits().target[700:1700]) > 0.9
