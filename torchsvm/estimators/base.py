"""What the estimators of all tasks share: fitting, checking rows, and storing the model."""

import os
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.linalg import scipy_rows
from torchsvm.model import pickles
from torchsvm.model.fitted import Model
from torchsvm.model.model_file import save_model
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.settings import Settings
from torchsvm.tasks import Task

FLOATS = [np.float32, np.float64]
DENSE_ENOUGH = 0.1  # of a sparse matrix's entries; filled in, it is at most five times the size
UNCHECKED_VALUES = 1 << 16  # beyond, scikit-learn's checks take no time beside the scoring


class Estimator(BaseEstimator):
    """A subclass takes the fields of `Settings` as arguments, and says what its targets mean."""

    device: str | torch.device | None
    kernel: Any
    verbose: bool
    random_state: Any
    _model: Model
    _memory: dict[str, Any] | None  # what `partial_fit` needs to go on

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train on rows and targets, or on a DataLoader or IterableDataset of both."""
        settings = self.settings()
        return self._fit(settings, *self.training_rows(X, y, sample_weight), self._device_for(X))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model for `torchsvm.load`, in place of any model in that folder."""
        check_is_fitted(self)
        save_model(self._model, folder)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the model as ONNX."""
        from torchsvm.export import export_onnx

        check_is_fitted(self)
        export_onnx(self._model, Path(file))

    @classmethod
    def from_model(cls, model: Model, **changes: Any) -> Self:
        """An estimator with the settings that the model records, but for these changes."""
        estimator = cls(**Settings.arguments_from_plain(model.about.get("settings", {})) | changes)
        estimator.n_features_in_ = model.svm.in_features
        if model.feature_names is not None:
            estimator.feature_names_in_ = np.array(model.feature_names, object)
        return estimator._adopt(model, None)

    def settings(self) -> Settings:
        """The arguments that decide the model, checked."""
        values = {field.name: getattr(self, field.name) for field in fields(Settings)}
        if not isinstance(self.random_state, Integral | None):
            values["random_state"] = check_random_state(self.random_state).randint(2**31)
        return Settings(**values)

    def training_rows(
        self, X: Any, y: Any, weight: Any, task: Task | None = None, reset: bool = True
    ) -> tuple[Dataset, Task]:
        """Checked rows with encoded targets, and their task."""
        if isinstance(X, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
            from torchsvm.data.collect import collect

            if y is not None or weight is not None or task is not None:
                raise ValueError("a loader goes to fit alone: its batches hold labels and weights")
            data, labels = collect(X)
            self.n_features_in_ = data.num_features
            self.__dict__.pop("feature_names_in_", None)
            return data, self._task_of(labels)
        X, y = validate_data(
            self, _host(X), _host(y), reset=reset, accept_sparse="csr", dtype=FLOATS
        )
        task = task or self._task_of(y)
        if ((encoded := task.encode(y)) < 0).any():
            unknown = np.unique(y[encoded < 0]).tolist()
            raise ValueError(f"y has labels that are not in classes: {unknown}")
        if weight is not None:
            weight = check_array(_host(weight), ensure_2d=False, input_name="sample_weight")
            if weight.shape != y.shape:
                raise ValueError(f"sample_weight has shape {weight.shape}, expected {y.shape}")
        if sparse.issparse(X):
            if X.nnz > DENSE_ENOUGH * X.shape[0] * X.shape[1]:
                X = X.toarray()
            elif self.kernel != "linear":  # products need no order, and sorting outlasts their fit
                X = _canonical(X)
        return ArrayDataset(X, encoded, task.strata, weight), task

    @property
    def module_(self) -> SVM:
        return self._model.svm

    @property
    def support_(self) -> np.ndarray:
        """Indices of the support vectors among the training rows, sorted by class."""
        if self._model.support is None:
            raise AttributeError("only an exact model has support vectors: use features='exact'")
        return self._model.support.cpu().numpy()

    @property
    def support_vectors_(self) -> Any:
        rows = self._expansion().basis.rows()  # type: ignore[union-attr, operator]
        return rows.numpy(force=True) if isinstance(rows, Tensor) else rows

    @property
    def dual_coef_(self) -> np.ndarray:
        """The support vectors' coefficients, laid out as in scikit-learn."""
        return self._signed(self._expansion().coef.T)

    @property
    def coef_(self) -> np.ndarray:
        if self.module_.basis is not None:
            raise AttributeError("coef_ is only available with the linear kernel")
        return self._signed(self.module_.coef.T)

    @property
    def intercept_(self) -> np.ndarray:
        if isinstance(self.module_, LocalSVM):
            raise AttributeError("a local model has an intercept for each cell: module_.cell_bias")
        return self._signed(self.module_.bias)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The model goes in its versioned format, so a pickle names none of the code inside."""
        state = dict(super().__getstate__())
        if "_model" in state:
            state["_stored"] = pickles.store(state.pop("_model"), state.pop("_memory"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "classifier_" in state:
            from torchsvm.estimators.old_pickles import migrate

            state = migrate(state)
        elif "_stored" in state:
            state = dict(state)
            state["_model"], state["_memory"] = pickles.restore(state.pop("_stored"))
        super().__setstate__(state)

    def _task_of(self, targets: np.ndarray) -> Task:
        raise NotImplementedError

    def _signed(self, values: Tensor) -> np.ndarray:
        """The model's coefficients, with the sign that scikit-learn gives them."""
        return as_array(values)

    def _fit(self, settings: Settings, data: Dataset, task: Task, device: Any, **how: Any) -> Self:
        from torchsvm.training.datamodule import SVMDataModule
        from torchsvm.training.fitting import fit
        from torchsvm.training.incremental import memory_of

        module = fit(settings, SVMDataModule(data, task=task), device, progress=self.verbose, **how)
        return self._adopt(module.model, memory_of(module))

    def _fit_more(self, X: Any, y: Any, weight: Any, task: Task) -> Self:
        from torchsvm.training.incremental import learn_more

        is_first, settings, device = (
            not self.__sklearn_is_fitted__(),
            self.settings(),
            self._device_for(X),
        )
        data, _ = self.training_rows(X, y, weight, task, reset=is_first)
        if is_first:
            return self._fit(settings, data, task, device, feed="one pass")
        if self._memory is None:  # starting afresh would silently throw the model away
            raise ValueError("partial_fit cannot go on from a loaded or converted model")
        return self._adopt(*learn_more(settings, self._model, self._memory, data, device))

    def _adopt(self, model: Model, memory: dict[str, Any] | None) -> Self:
        self._model, self._memory = model, memory
        self.n_iter_ = model.about.get("steps", 0)
        self.converged_ = model.about.get("converged", True)
        if hasattr(self, "feature_names_in_"):
            model.feature_names = self.feature_names_in_.tolist()
        return self

    def _expansion(self) -> SVM:
        expansion = self._model.expansion or self._model.svm
        if self._model.support is None:
            raise AttributeError("this model keeps no support vectors: fit with features='exact'")
        if not isinstance(expansion.basis, KernelBasis):
            raise AttributeError(
                "a saved linear model holds its weights, not its support vectors: they are the "
                "training rows at support_. A pickle keeps them"
            )
        return expansion

    def _device_for(self, X: Any) -> str | torch.device | None:
        return self.device or (X.device if isinstance(X, Tensor) else None)

    def _rows(self, X: Any) -> Any:
        """Checked rows for the model to score."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._model.schema is not None:
            return self._model.schema.encode(_host(X))
        # scikit-learn's checks take longer than scoring a row, so plainly good arrays skip them.
        is_plain = (
            type(X) is np.ndarray and X.dtype in FLOATS and X.shape[1:] == (self.n_features_in_,)
        )
        if (
            is_plain
            and 0 < X.size < UNCHECKED_VALUES
            and np.isfinite(X).all()
            and not hasattr(self, "feature_names_in_")
        ):
            return X
        X = validate_data(self, _host(X), reset=False, accept_sparse="csr", dtype=FLOATS)
        return _canonical(X) if sparse.issparse(X) else X


def as_array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).astype(np.float64, order="C")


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
