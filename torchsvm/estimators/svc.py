"""The scikit-learn interface."""

import os
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.linalg import scipy_rows
from torchsvm.model.fitted import Classifier
from torchsvm.model.model_file import load_model, save_model
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.settings import Settings

FLOATS = [np.float32, np.float64]
DENSE_ENOUGH = 0.1  # of a sparse matrix's entries; filled in, it is at most five times the size


class SVC(ClassifierMixin, BaseEstimator):
    """A support vector classifier, with the names and meanings of scikit-learn's ``SVC``.

    It takes arrays, DataFrames, tensors and sparse matrices, and does not scale them. See
    `torchsvm.settings.Settings` for the arguments that are not listed here.

    Args:
        decision_function_shape: ``"ovr"`` for a score for each class, ``"ovo"`` for pair scores.
        device: Where to train and predict. By default the CPU, or the device of a tensor ``X``.
        verbose: Show a progress bar.

    Attributes:
        module_: The fitted `nn.Module`, which maps rows to class scores.
        converged_: Whether training reached `tol`. If not, `fit` has also warned.

    >>> SVC(kernel="linear").fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    classifier_: Classifier

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | nn.Module = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        strategy: str = "auto",
        loss: str = "hinge",
        features: str = "auto",
        n_components: int | None = None,
        class_weight: dict[Any, float] | str | None = None,
        fit_intercept: bool = True,
        probability: bool = False,
        tol: float = Settings.tol,
        max_iter: int = -1,
        batch_size: int | None = None,
        memory_mb: float = Settings.memory_mb,
        random_state: int | np.random.RandomState | None = None,
        decision_function_shape: str = "ovr",
        device: str | torch.device | None = None,
        verbose: bool = False,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.strategy = strategy
        self.loss = loss
        self.features = features
        self.n_components = n_components
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.probability = probability
        self.tol = tol
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.memory_mb = memory_mb
        self.random_state = random_state
        self.decision_function_shape = decision_function_shape
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train on rows and labels, or on a DataLoader or IterableDataset of both."""
        from torchsvm.training import fitting

        settings, device = self.settings(), self._device_for(X)
        data, classes = self.training_rows(X, y, sample_weight)
        module = fitting.fit(settings, data, classes.tolist(), device, progress=self.verbose)
        return self._keep(module, data, classes)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over more rows. The first call needs `classes`, and fixes the features.

        After an exact `fit`, it solves again on the support vectors and the new rows.
        """
        from torchsvm.training import fitting

        solver = getattr(self, "_solver", None)
        is_first = not self.__sklearn_is_fitted__()
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        known = np.unique(classes) if is_first else self.classes_
        if classes is not None and not np.array_equal(np.unique(classes), known):
            raise ValueError(f"classes={classes!r} is not the same as on the first call: {known!r}")
        if self.class_weight == "balanced" or self.probability:
            raise ValueError("class_weight='balanced' and probability=True need all rows; use fit")
        settings, device = self.settings(), self._device_for(X)
        data, _ = self.training_rows(X, y, sample_weight, known, reset=is_first)
        if not (is_first or solver is not None or self._support_labels is not None):
            # Starting afresh would silently throw the model away.
            raise ValueError("partial_fit cannot go on from a loaded or converted model")
        unseen = None if is_first else self._with_unseen(data)
        if is_first or solver is not None:
            size = 0.0 if solver is None else solver.score_size
            module = fitting.fit_more(settings, data, known.tolist(), device, solver)
            if unseen is not None and solver is not None:
                unseen.values = unseen.values * (solver.score_size / size if size else 1)
                # The first rows chose the model.
                module.classifier.about["model"] = self.classifier_.about["model"]
        else:
            kernel = getattr(self.module_.basis, "kernel", "linear")  # with its gamma already fixed
            settings, data = replace(settings, kernel=kernel), self._with_support(data)
            module = fitting.fit(settings, data, known.tolist(), device, calibrate=False)
        if unseen is not None:
            module.unseen = unseen
            module.classifier.calibration = unseen.fit(module.blank_calibration())
        return self._keep(module, data, known)

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.classes_[self.classifier_.predict(rows).cpu().numpy()]

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class; for two classes a single one, positive for ``classes_[1]``."""
        rows = self._rows(X)
        if len(self.classes_) == 2:
            return _array(-self.classifier_.column_scores(rows)[:, 0])
        if self.decision_function_shape == "ovr":
            return _array(self.classifier_.class_scores(rows))
        if self.module_.strategy != "ovo":
            raise ValueError("decision_function_shape='ovo' needs strategy='ovo'")
        return _array(self.classifier_.column_scores(rows))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities. Without class weights, the predicted class leads them."""
        rows = self._rows(X)
        probabilities = _array(self.classifier_.probabilities(rows))
        return probabilities / probabilities.sum(1, keepdims=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model for `torchsvm.load`, in place of any model in that folder."""
        check_is_fitted(self)
        save_model(self.classifier_, folder)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the model as ONNX."""
        from torchsvm.export import export_onnx

        check_is_fitted(self)
        export_onnx(self.classifier_, Path(file))

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        """The same model as a fitted scikit-learn ``SVC`` or ``LinearSVC``."""
        from torchsvm.model.from_sklearn import convert

        return cls.from_classifier(convert(fitted))

    @classmethod
    def from_classifier(cls, classifier: Classifier, **changes: Any) -> Self:
        settings = dict(classifier.about.get("settings", {}))
        if isinstance(settings.get("class_weight"), list):
            settings["class_weight"] = dict(settings["class_weight"])
        svc = cls(**settings | changes)
        svc.n_features_in_ = classifier.svm.in_features
        if "feature_names" in classifier.about:
            svc.feature_names_in_ = np.array(classifier.about["feature_names"], object)
        return svc.adopt(classifier, np.array(classifier.classes))

    def settings(self) -> Settings:
        """The arguments that decide the model, checked."""
        if self.decision_function_shape not in ("ovr", "ovo"):
            shape = self.decision_function_shape
            raise ValueError(f"decision_function_shape must be 'ovr' or 'ovo', got {shape!r}")
        values = {field.name: getattr(self, field.name) for field in fields(Settings)}
        if not isinstance(self.random_state, Integral | None):
            values["random_state"] = check_random_state(self.random_state).randint(2**31)
        return Settings(**values)

    def training_rows(
        self, X: Any, y: Any, weight: Any, classes: np.ndarray | None = None, reset: bool = True
    ) -> tuple[Dataset, np.ndarray]:
        """Checked rows with class indices, and the labels that those stand for."""
        if isinstance(X, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
            from torchsvm.data.collect import collect

            if y is not None or weight is not None or classes is not None:
                raise ValueError("a loader goes to fit alone: its batches hold labels and weights")
            data, classes = collect(X)
            self.n_features_in_ = data.num_features
            if hasattr(self, "feature_names_in_"):
                del self.feature_names_in_
            return data, classes
        X, y = validate_data(
            self, _host(X), _host(y), reset=reset, accept_sparse="csr", dtype=FLOATS
        )
        check_classification_targets(y)
        classes = np.unique(y) if classes is None else classes
        if len(unknown := np.setdiff1d(y, classes)):
            raise ValueError(f"y has labels that are not in classes: {unknown.tolist()}")
        if weight is not None:
            weight = check_array(_host(weight), ensure_2d=False, input_name="sample_weight")
            if weight.shape != y.shape:
                raise ValueError(f"sample_weight has shape {weight.shape}, expected {y.shape}")
        if sparse.issparse(X):
            X = X.toarray() if X.nnz > DENSE_ENOUGH * X.shape[0] * X.shape[1] else _canonical(X)
        return ArrayDataset(X, classes.searchsorted(y), len(classes), weight), classes

    def adopt(self, classifier: Classifier, classes: np.ndarray) -> Self:
        """Become the estimator of this model."""
        self._solver: Any = None
        self._expansion = classifier.svm
        self._support_labels: Any = None
        self.classifier_, self.classes_ = classifier, classes
        self.n_iter_ = classifier.about.get("steps", 0)
        self.converged_ = classifier.about.get("converged", True)
        if hasattr(self, "feature_names_in_"):
            classifier.about["feature_names"] = self.feature_names_in_.tolist()
        return self

    @property
    def module_(self) -> SVM:
        return self.classifier_.svm

    @property
    def support_(self) -> np.ndarray:
        """Indices of the support vectors among the training rows, sorted by class."""
        if self.classifier_.support is None:
            raise AttributeError("only an exact model has support vectors: use features='exact'")
        return self.classifier_.support.cpu().numpy()

    @property
    def support_vectors_(self) -> Any:
        rows = self._support_basis().rows()
        return rows.numpy(force=True) if isinstance(rows, Tensor) else rows

    @property
    def dual_coef_(self) -> np.ndarray:
        """The support vectors' coefficients, laid out as in scikit-learn."""
        self._support_basis()
        return self._signed(self._expansion.coef.T)

    @property
    def coef_(self) -> np.ndarray:
        if self.module_.basis is not None:
            raise AttributeError("coef_ is only available with the linear kernel")
        return self._signed(self.module_.coef.T)

    @property
    def intercept_(self) -> np.ndarray:
        return self._signed(self.module_.bias)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classifier_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _keep(self, module: Any, data: Dataset, classes: np.ndarray) -> Self:
        """Adopt a module's model, with what `partial_fit` needs to go on."""
        self.adopt(module.classifier, classes)
        self._unseen = module.unseen.recent()
        if self.classifier_.support is None:
            self._solver = module.solver
            return self
        if self.module_.basis is None:
            self._expansion = module.solver.expansion()
        assert isinstance(data, ArrayDataset)
        weight = np.ones(len(data)) if data.weight is None else data.weight
        self._support_labels = data.y[self.support_], weight[self.support_]
        return self

    def _with_unseen(self, data: Dataset) -> Any:
        """What calibrated the model so far, and its scores for rows that it has yet to learn."""
        from torchsvm.training.calibrating import Unseen

        x, y, weight = data.load()
        columns, totals = (
            self.classifier_.column_scores(x),
            np.bincount(y, weight, data.num_classes),
        )
        new = Unseen.of_columns(columns, y, weight, totals, self.module_)
        return (self._unseen.then(new) if hasattr(self, "_unseen") else new).recent()

    def _with_support(self, data: Dataset) -> Dataset:
        """The support vectors, which are all of the old rows that the model needs, then `data`."""
        (x, y, weight), (old_y, old_weight) = data.load(), self._support_labels
        parts = [self.support_vectors_, x]
        if any(map(sparse.issparse, parts)):
            x = sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
        else:
            x = np.vstack(parts)
        weight = np.r_[old_weight, np.ones(len(y)) if weight is None else weight]
        return ArrayDataset(x, np.r_[old_y, y], data.num_classes, weight)

    def _support_basis(self) -> KernelBasis:
        basis = self._expansion.basis
        if self.classifier_.support is None:
            raise AttributeError("this model keeps no support vectors: fit with features='exact'")
        if not isinstance(basis, KernelBasis):
            raise AttributeError(
                "a saved linear model holds its weights, not its support vectors: they are the "
                "training rows at support_. A pickle keeps them"
            )
        return basis

    def _signed(self, values: Tensor) -> np.ndarray:
        """A pair's score favours its first class, but scikit-learn's single score its second."""
        return _array(-values if len(self.classes_) == 2 else values)

    def _device_for(self, X: Any) -> str | torch.device | None:
        return self.device or (X.device if isinstance(X, Tensor) else None)

    def _rows(self, X: Any) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self.classifier_.schema is not None:
            return self.classifier_.schema.encode(_host(X))
        # scikit-learn's checks take longer than scoring a row, so plainly good arrays skip them.
        is_plain = (
            type(X) is np.ndarray and X.dtype in FLOATS and X.shape[1:] == (self.n_features_in_,)
        )
        if (
            is_plain
            and 0 < X.size < 1 << 16
            and np.isfinite(X).all()
            and not hasattr(self, "feature_names_in_")
        ):
            return X
        X = validate_data(self, _host(X), reset=False, accept_sparse="csr", dtype=FLOATS)
        return _canonical(X) if sparse.issparse(X) else X


@torch.inference_mode(False)
def load(
    folder: str | os.PathLike[str],
    *,
    kernel: nn.Module | None = None,
    device: str | torch.device | None = None,
) -> SVC:
    """The model that `SVC.save` or ``torchsvm fit`` wrote. It takes rows as training did.

    Args:
        folder: A model folder or a run folder.
        kernel: For a model with a custom kernel, an instance of that kernel.
        device: Where to predict.
    """
    classifier = load_model(folder, kernel)
    if classifier.about.get("has_backbone"):
        raise ValueError(f"the SVM in {folder} sits on a backbone; use torchsvm.load_network")
    classifier.svm.to(device)
    changes = {} if kernel is None else {"kernel": kernel}
    return SVC.from_classifier(classifier, device=device, **changes)


def _host(values: Any) -> Any:
    """Tensors as arrays; anything else as it is."""
    if not isinstance(values, Tensor):
        return values
    if values.layout != torch.strided:
        return scipy_rows(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _canonical(matrix: Any) -> sparse.csr_array:
    """Without repeated entries, and without changing the caller's matrix."""
    matrix = sparse.csr_array(matrix, copy=not matrix.has_canonical_format)
    matrix.sum_duplicates()
    return matrix


def _array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).astype(np.float64, order="C")
