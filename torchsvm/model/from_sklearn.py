"""Fitted scikit-learn SVMs as torchsvm models."""

from dataclasses import replace
from typing import Any

import torch
from scipy import sparse
from sklearn import svm
from sklearn.utils.validation import check_is_fitted

from torchsvm.linalg import dense_like, rows_like
from torchsvm.model.fitted import Model
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.kernel_names import named_kernel
from torchsvm.nn.svm import KernelBasis, as_centres
from torchsvm.tasks import Classification

SHARED = ("C", "kernel", "gamma", "degree", "coef0", "loss", "fit_intercept")


@torch.inference_mode(False)
def convert(fitted: Any) -> Model:
    """A float64 model with the same decision values and labels."""
    if not isinstance(fitted, svm.SVC | svm.LinearSVC):
        raise TypeError(f"expected scikit-learn's SVC or LinearSVC, got {type(fitted).__name__}")
    check_is_fitted(fitted)
    settings: dict[str, Any] = {"kernel": "linear"} | {
        k: v for k, v in fitted.get_params().items() if k in SHARED
    }
    if settings["kernel"] not in ("linear", "rbf", "poly", "sigmoid"):
        raise ValueError(f"cannot convert an SVC with kernel={settings['kernel']!r}")
    like, classes = torch.zeros(0, dtype=torch.float64), len(fitted.classes_)
    if isinstance(fitted, svm.LinearSVC) and classes > 2:
        settings["strategy"] = "ova" if fitted.multi_class == "ovr" else "crammer_singer"
    basis = sizes = support = None
    if settings["kernel"] != "linear":
        options = {"degree": fitted.degree, "coef0": fitted.coef0, "dtype": like.dtype}
        kernel = named_kernel(fitted.kernel, gamma=float(fitted._gamma), **options)
        vectors = fitted.support_vectors_.copy()
        vectors = sparse.csr_array(vectors) if sparse.issparse(vectors) else vectors
        basis = KernelBasis(kernel, as_centres(rows_like(vectors, like), like))
        sizes = fitted.n_support_.tolist() if classes > 2 else None
        support = torch.tensor(fitted.support_).long()
    sign = -1 if classes == 2 else 1
    coef = sign * dense_like(fitted.coef_ if basis is None else fitted.dual_coef_, like).T
    outputs = len(coef.T) if sizes is None else len(fitted.intercept_)
    bias = sign * dense_like(fitted.intercept_, like).expand(outputs)
    task = Classification(fitted.classes_.tolist(), settings.get("strategy", "ovo"))
    if isinstance(fitted, svm.SVC):
        task = replace(task, ties="margins" if fitted.break_ties and classes > 2 else "first")
    machine = task.machine(fitted.n_features_in_, basis, coef, bias, sizes)
    model = Model(
        task, machine, _calibration(fitted), support=support, about={"settings": settings}
    )
    if hasattr(fitted, "feature_names_in_"):
        model.feature_names = fitted.feature_names_in_.tolist()
    return model


def _calibration(fitted: Any) -> Calibration | None:
    """LIBSVM's sigmoid for each pair, if it fitted any."""
    if not len(getattr(fitted, "_probA", ())):
        return None
    return Calibration(
        -fitted._probA, pair_offset=-fitted._probB, follows_scores=False, is_libsvms=True
    )
