"""Fitted scikit-learn SVMs as torchsvm models."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn import svm
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from torchsvm.model.fitted import Model
from torchsvm.model.libsvm_form import LibsvmForm, to_model
from torchsvm.model.precomputed import PRECOMPUTED
from torchsvm.settings import Settings

LIBSVMS = svm.SVC, svm.NuSVC, svm.SVR, svm.NuSVR, svm.OneClassSVM
LIBLINEARS = svm.LinearSVC, svm.LinearSVR
OTHER_MEANING = ("tol", "max_iter", "probability", "random_state", "class_weight")


def convert(fitted: Any) -> Model:
    """A model with the same decision values and labels."""
    if not isinstance(fitted, (*LIBSVMS, *LIBLINEARS)):
        raise TypeError(f"expected one of scikit-learn's SVMs, got {type(fitted).__name__}")
    check_is_fitted(fitted)
    task = "regression" if is_regressor(fitted) else "one_class"
    task = "classification" if is_classifier(fitted) else task
    is_linear = isinstance(fitted, LIBLINEARS)
    form = _of_liblinear(fitted, task) if is_linear else _of_libsvm(fitted, task)
    form.labels = fitted.classes_.tolist() if is_classifier(fitted) else []
    if len(form.labels) == 2:  # scikit-learn's single score favours the second class
        form.coef, form.bias, form.strategy = -form.coef, -form.bias, "ovo"
    model = to_model(form)
    names = {field.name for field in fields(Settings)}.difference(OTHER_MEANING)
    settings = {name: value for name, value in fitted.get_params().items() if name in names}
    if is_linear:
        settings["loss"] = "squared_hinge" if fitted.loss.startswith("squared") else "hinge"
        settings |= {"strategy": form.strategy} if len(form.labels) > 2 else {}
        model.about["is_liblinears"] = True
    else:
        model.support = torch.tensor(fitted.support_).long()
    model.about["settings"] = settings | {"kernel": form.kernel, "scale_target": False}
    if hasattr(fitted, "feature_names_in_"):
        model.feature_names = fitted.feature_names_in_.tolist()
    return model


def _of_liblinear(fitted: Any, task: str) -> LibsvmForm:
    weights = np.atleast_2d(_dense(fitted.coef_))
    form = LibsvmForm(
        task, "linear", {}, None, weights.T, fitted.intercept_ + np.zeros(len(weights))
    )
    form.strategy = "ova" if getattr(fitted, "multi_class", "ovr") == "ovr" else "crammer_singer"
    return form


def _of_libsvm(fitted: Any, task: str) -> LibsvmForm:
    kernel, options = fitted.kernel, {}
    if kernel == PRECOMPUTED:
        vectors = sparse.eye_array(fitted.shape_fit_[0], format="csr")[fitted.support_]
    else:
        vectors = fitted.support_vectors_.copy()
        vectors = sparse.csr_array(vectors) if sparse.issparse(vectors) else vectors
        options = {"gamma": float(fitted._gamma), "degree": fitted.degree, "coef0": fitted.coef0}
    coef = _dense(fitted.dual_coef_).T
    form = LibsvmForm(task, kernel, options, vectors, coef, fitted.intercept_.copy())
    if is_classifier(fitted):
        form.sizes = fitted.n_support_.tolist()
        form.ties = "margins" if fitted.break_ties and len(form.sizes) > 2 else "first"
        form.sigmoids = (
            (fitted._probA, fitted._probB) if len(getattr(fitted, "_probA", ())) else None
        )
    return form


def _dense(values: Any) -> np.ndarray:
    return values.toarray() if sparse.issparse(values) else np.array(values)
