"""Outliers and unscaled columns spoil neither the fit nor the saved model's scores."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from problems import overlapping
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

import torchsvm
from torchsvm import SVC, SVMDataModule, SVMModule
from torchsvm.training.quiet import QUIET_TRAINER

KERNELS = {
    "rbf": lambda x, z: np.exp(-0.2 * cdist(x, z, "sqeuclidean")),
    "laplacian": lambda x, z: np.exp(-0.2 * cdist(x, z, "cityblock")),
    "poly": lambda x, z: (0.2 * x @ z.T + 1) ** 2,
}
PLACES = {"cell": (7, 2), "cells": (slice(3, None, 9), 2), "row": (7,), "column": (slice(None), 2)}


def in_float64(svc, x):
    """The model's pair scores and the size of their terms, by the textbook formulas."""
    model, x = svc.module_, x.astype(np.float64)
    coef, bias = (part.detach().double().numpy() for part in (model.full_coef(), model.bias))
    if model.basis is None:
        features = x
    elif svc.features == "fourier":
        weight, phase = (part.double().numpy() for part in model.basis.projection())
        features = np.sqrt(2 / len(phase)) * np.cos(x @ weight.T + phase)
    else:
        features = KERNELS[svc.kernel](x, model.basis.centres.to_dense().double().numpy())
    return features @ coef + bias, np.abs(features) @ np.abs(coef)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@settings(max_examples=60)
@given(
    options=st.sampled_from(
        [
            *({"kernel": name} for name in ("rbf", "rbf", "laplacian", "poly", "linear")),
            {"n_components": 30},
            {"features": "fourier", "n_components": 30},
        ]
    ),
    place=st.sampled_from(list(PLACES)),
    value=st.sampled_from([300, -1e4, 9_999_999, 1e10]),
    dtype=st.sampled_from([np.float32, np.float32, np.float64]),
    is_sparse=st.booleans(),
)
def test_saved_scores_are_those_of_float64(
    options, place, value, dtype, is_sparse, tmp_path_factory
):
    x, y = overlapping(150)
    x = np.c_[x, np.zeros((150, 70))]
    x[PLACES[place]] += value
    x, folder = x.astype(dtype), tmp_path_factory.mktemp("model")
    rows = sparse.csr_array(x) if is_sparse else x
    SVC(gamma=0.2, degree=2, coef0=1, max_iter=8, **options).fit(rows, y).save(folder)
    svc = torchsvm.load(folder).set_params(decision_function_shape="ovo")
    expected, size = in_float64(svc, x)
    allowed = 2e-3 + 1e-5 * np.abs(expected) + 1e-13 * size
    assert (np.abs(svc.decision_function(rows) - expected) <= allowed).all()
    by_module = svc.module_.column_scores(torch.tensor(x)).numpy(force=True)
    assert (np.abs(by_module - expected) <= allowed).all()


@pytest.mark.parametrize("rows", [0, 333, slice(5, None, 20)], ids=str)
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_stray_code_in_training_gives_libsvms_model(rows, kernel):
    x, y = overlapping(900)
    x = x.astype(np.float32)
    x[rows, 1] = 9_999_999 if kernel == "rbf" or isinstance(rows, int) else 999
    options = {"kernel": kernel, "gamma": 0.3, "C": 4 if kernel == "rbf" else 0.1}
    svc = SVC(**options).fit(x[:600], y[:600])
    gram = np.exp(-0.3 * cdist(x, x[:600], "sqeuclidean")) if kernel == "rbf" else None
    if gram is None:
        expected = SVC(tol=1e-3, **options).fit(x[:600].astype(float), y[:600]).predict(x)
    else:
        expected = svm.SVC(C=4, kernel="precomputed").fit(gram[:600], y[:600]).predict(gram)
    assert svc.converged_
    assert np.mean(svc.predict(x) == expected) > 0.97


@pytest.mark.filterwarnings("ignore:.* encountered in")
@pytest.mark.parametrize("largest", [1e160, np.finfo(float).max])
@pytest.mark.parametrize("options", [{}, {"gamma": 1}, {"kernel": "linear"}], ids=str)
def test_features_whose_squares_overflow_are_refused(largest, options):
    x = largest * np.random.default_rng(0).random((10, 2))
    with pytest.raises(ValueError, match="squares overflow"):
        SVC(**options).fit(x, np.arange(10) % 2)


@pytest.mark.filterwarnings("ignore:.* encountered in")
def test_they_are_refused_at_a_trainers_double_precision_too():
    x = 1e160 * np.random.default_rng(0).random((10, 2))
    trainer = Trainer(precision="64-true", accelerator="cpu", **QUIET_TRAINER)
    with pytest.raises(ValueError, match="squares overflow"):
        trainer.fit(SVMModule(gamma=1), SVMDataModule((x, np.arange(10) % 2)))


def test_a_stray_code_in_onnx(tmp_path):
    x, y = overlapping(300)
    x = x.astype(np.float32)
    x[::20, 1] = 9_999_999
    svc = SVC(gamma=0.3).fit(x, y)
    svc.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (scores,) = session.run(["scores"], {"input": x})
    np.testing.assert_allclose(scores, svc.decision_function(x), atol=1e-4)


@pytest.mark.parametrize("value", [1e20, 3e38, -1e300])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_a_row_far_from_everything_scores_the_bias(value, layout):
    x, y = overlapping(100, 2)
    x = np.c_[x, np.zeros((100, 70))]
    svc = SVC(gamma=2).fit(layout(x.astype(np.float32)), y)
    x[:10, :2] = value
    np.testing.assert_allclose(svc.decision_function(layout(x))[:10], svc.intercept_[0], atol=1e-6)


def test_unscaled_columns_end_inside_the_bounds():
    x, y = load_breast_cancer(return_X_y=True)
    svc = SVC(kernel="linear").fit(x, y)
    assert 54 <= len(svc.support_) <= 61  # LIBSVM has 57
    sizes = svc.dual_coef_[0] * (2 * y[svc.support_] - 1)
    assert 0 < sizes.min() <= sizes.max() <= 1


def test_nearly_constant_scores_are_ranked_right():
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(6, 1.3, 5000), rng.lognormal(5, 0.8, 5000), rng.normal(size=(5000, 6))]
    y = rng.random(5000) < 0.03 + (x[:, 1] / 900) ** 1.5
    peer = svm.SVC(tol=1e-5).fit(x[:2500], y[:2500]).decision_function(x[2500:])
    assert np.subtract(*np.quantile(peer, [0.75, 0.25])) < 0.06
    for seed in range(2):
        ours = SVC(random_state=seed).fit(x[:2500], y[:2500]).decision_function(x[2500:])
        assert roc_auc_score(y[2500:], ours) > roc_auc_score(y[2500:], peer) - 0.01


@pytest.mark.parametrize("value", [1e5, -1e12, 9.96921e36])
@pytest.mark.parametrize("row", [3, 4, 5])
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"kernel": "linear", "features": "linear"}, np.asarray),
        ({"kernel": "linear", "features": "linear", "batch_size": 256}, np.asarray),
        ({"kernel": "linear", "features": "linear"}, sparse.csr_array),
        ({"kernel": "poly", "degree": 2, "gamma": 0.1, "coef0": 1, "n_components": 30}, np.asarray),
    ],
    ids=["dense", "sgd", "sparse", "poly"],
)
def test_one_huge_cell_does_not_spoil_a_fixed_size_model(options, layout, row, value):
    x, y = overlapping(9000)
    x = x if layout is np.asarray else np.c_[x, np.zeros((9000, 70))]
    clean = SVC(**options).fit(layout(x[:8000]), y[:8000]).score(x[8000:], y[8000:])
    x[row, 2] = value
    svc = SVC(**options).fit(layout(x[:8000]), y[:8000])
    assert svc.converged_
    assert svc.score(x[8000:], y[8000:]) > clean - 0.03
