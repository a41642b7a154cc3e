"""What the estimators of all tasks share: fitting, checking rows, and storing the model."""

import os
import warnings
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.devices import present, solver_device
from torchsvm.linalg import canonical, scipy_rows
from torchsvm.model import pickles
from torchsvm.model.fitted import Model
from torchsvm.model.model_file import save_model
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.tasks import Task, task_of
from torchsvm.training.deferred import Deferred, may_defer
from torchsvm.training.fitting import fit
from torchsvm.training.incremental import learn_more, memory_of

FLOATS = [np.float32, np.float64]
DENSE_ENOUGH = 0.1  # of a sparse matrix's entries; filled in, it is at most five times the size
UNCHECKED_VALUES = 1 << 16  # beyond, scikit-learn's checks take no time beside the scoring


@dataclass(kw_only=True, repr=False, eq=False)
class Estimator(BaseEstimator):
    """A subclass adds fields of `Settings` as its arguments, and says what its targets mean.

    Attributes:
        TASKS: The names of those that it can learn.
        CALIBRATES: Whether its models get probabilities, if their task has any.
    """

    TASKS: ClassVar[tuple[str, ...]]
    CALIBRATES: ClassVar[bool] = True

    tol: float = Settings.tol
    max_iter: int = -1
    batch_size: int | None = None
    memory_mb: float = Settings.memory_mb
    random_state: Any = None
    device: str | torch.device | None = None
    verbose: bool | int = False

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train on rows and targets, or on a DataLoader or IterableDataset of both."""
        self.settings()  # a bad argument is refused before the rows are read
        return self.fit_rows(*self.training_rows(X, y, sample_weight), self._device_for(X))

    def fit_rows(self, data: Dataset, task: Task, device: Any, **how: Any) -> Self:
        """`fit`, for what `training_rows` gave."""
        settings = self.settings(task)
        is_deferred = self.CALIBRATES and not how and may_defer(settings, data, task)
        how |= {"progress": bool(self.verbose), "calibrates": self.CALIBRATES and not is_deferred}
        fitting = fit(settings, data, task, device, **how)
        memory = memory_of(fitting) if hasattr(self, "partial_fit") and not is_deferred else None
        self._adopt(fitting.model.to(device), memory)
        self._deferred: Deferred | None = Deferred(settings, data, task) if is_deferred else None
        return self

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. A new ``device`` also moves a fitted model."""
        if "device" in params and self.__sklearn_is_fitted__():
            self._model.to(present(params["device"]))
        return super().set_params(**params)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model for `torchsvm.load`, in place of any model in that folder."""
        save_model(self._whole_model(), folder)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the model as ONNX or, if the name ends in ``.model``, in LIBSVM's format."""
        from torchsvm.export import export_model

        export_model(self._whole_model(), Path(file))

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        """The same model as a fitted SVM of scikit-learn's, without training."""
        from torchsvm.model.from_sklearn import convert

        return cls.from_model(convert(fitted))

    @classmethod
    def from_model(cls, model: Model, **changes: Any) -> Self:
        """An estimator with the settings that the model records, but for these changes."""
        if model.task.name not in cls.TASKS:
            raise TypeError(f"{cls.__name__} cannot hold a model of the task {model.task.name}")
        recorded = Settings.arguments_from_plain(model.about.get("settings", {}))
        given, names = cls._arguments_for(recorded) | changes, cls._get_param_names()
        estimator = cls(**{name: value for name, value in given.items() if name in names})
        estimator.n_features_in_ = model.svm.in_features
        estimator._had_sparse_rows = model.is_sparse
        if model.feature_names is not None:
            estimator.feature_names_in_ = np.array(model.feature_names, object)
        return estimator._adopt(model, None)

    def settings(self, task: Task | None = None) -> Settings:
        """The arguments that decide the model, checked. Some depend on the `task` of the rows."""
        names = {field.name for field in fields(Settings)}
        values = {k: v for k, v in self.get_params(deep=False).items() if k in names}
        if not isinstance(self.random_state, Integral | None):
            values["random_state"] = check_random_state(self.random_state).randint(2**31)
        return Settings(**values | self._own_settings(task))

    def training_rows(
        self, X: Any, y: Any, weight: Any, task: Task | None = None, reset: bool = True
    ) -> tuple[Dataset, Task]:
        """Checked rows with encoded targets, and their task."""
        self._had_sparse_rows = sparse.issparse(X := to_numpy(X))
        if isinstance(X, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
            from torchsvm.data.collect import collect

            if y is not None or weight is not None or task is not None:
                raise ValueError("a loader goes to fit alone: its batches hold labels and weights")
            data, task = collect(X, self._task_of, "one_class" not in self.TASKS)
            self.n_features_in_ = data.num_features
            self.__dict__.pop("feature_names_in_", None)
            return data, task
        names = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
        X, y = self._checked(X, to_numpy(y), reset)
        task = task or self._task_of(y).named(names)
        if (encoded := task.encode(y)).ndim == 1 and (encoded < 0).any():
            unknown = np.unique(y[encoded < 0]).tolist()
            raise ValueError(f"y has labels that are not in classes: {unknown}")
        if sparse.issparse(X):
            if X.nnz > DENSE_ENOUGH * X.shape[0] * X.shape[1]:
                X = X.toarray()
            elif getattr(self, "kernel", "linear") != "linear":
                X = canonical(X)  # products need no order, and sorting outlasts their fit
        return ArrayDataset(X, encoded, task.strata, _checked_weights(weight, len(y))), task

    @property
    def model_(self) -> Model:
        """The fitted model, which needs neither scikit-learn nor Lightning."""
        if self._deferred and self._model.calibration is None:
            self._model.calibration = self._deferred.calibration
        return self._model

    @property
    def module_(self) -> SVM:
        return self._model.svm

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
            state["_stored"] = pickles.store(self.model_, self._learned())
            del state["_model"], state["_memory"], state["_deferred"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "classifier_" in state:
            from torchsvm.estimators.old_pickles import migrate

            state = migrate(state)
        elif "_stored" in state:
            state = dict(state)
            state["_model"], state["_memory"] = pickles.restore(state.pop("_stored"))
        super().__setstate__(state | {"_deferred": None} if "_model" in state else state)

    @classmethod
    def _arguments_for(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The inverse of `_own_settings`."""
        return settings

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        """Those that are not arguments of the same name and meaning."""
        return {}

    def _task_of(self, targets: np.ndarray) -> Task:
        return task_of(targets, self.TASKS[0])

    def _checked(self, X: Any, y: Any, reset: bool) -> tuple[Any, np.ndarray]:
        """A single column of targets is taken for a vector, with scikit-learn's warning."""
        if "one_class" in self.TASKS:
            X = validate_data(self, X, reset=reset, **_row_checks(X))
            return X, np.zeros(X.shape[0])
        y = y.toarray() if sparse.issparse(y) else y
        shape: tuple[int, ...] = () if y is None else np.asarray(y).shape
        are_several = len(shape) == 2 and shape[1] > 1
        return validate_data(self, X, y, reset=reset, multi_output=are_several, **_row_checks(X))

    def _fit_more(self, X: Any, y: Any, weight: Any, task: Task | None) -> Self:
        is_first, settings = not self.__sklearn_is_fitted__(), self.settings()
        data, task = self.training_rows(X, y, weight, task, reset=is_first)
        if is_first:
            return self.fit_rows(data, task, self._device_for(X), feed="one pass")
        if (learned := self._learned()) is None:  # starting afresh would throw the model away
            raise ValueError("partial_fit cannot go on from a loaded or converted model")
        device = self._model.svm.coef.device  # it learns where it is, wherever the rows are
        known = self.model_.to(solver_device(device))
        model, memory = learn_more(settings, known, learned, data, solver_device(device))
        return self._adopt(model.to(device), memory)

    def _adopt(self, model: Model, memory: dict[str, Any] | None) -> Self:
        self._model, self._memory = model, memory
        self._deferred = None
        self.n_iter_: Any = model.about.get("steps", 0)
        self.converged_ = model.about.get("converged", True)
        if hasattr(self, "feature_names_in_"):
            model.feature_names = self.feature_names_in_.tolist()
        return self

    def _whole_model(self) -> Model:
        """One that predicts without the estimator."""
        check_is_fitted(self)
        return self.model_

    def _learned(self) -> dict[str, Any] | None:
        """What `partial_fit` needs besides the model."""
        if self._deferred and hasattr(self, "partial_fit"):
            return self._deferred.memory
        return self._memory

    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift from the model's outputs to scikit-learn's decision values."""
        scale, shift = self._model.task.units or ([1.0], [0.0])
        return np.array(scale), np.array(shift)

    def _in_units(self, coef: Tensor) -> np.ndarray:
        """``(size, outputs)`` coefficients, laid out and scaled as in scikit-learn."""
        return as_array(coef.T) * self._units()[0][:, None]

    def _intercept(self) -> np.ndarray:
        if isinstance(self.module_, LocalSVM):
            raise AttributeError("a local model has an intercept for each cell: module_.cell_bias")
        scale, shift = self._units()
        return as_array(self.module_.bias) * scale + shift

    def _decision_values(self, X: Any) -> np.ndarray:
        """``(rows, outputs)``"""
        rows = self._rows(X)
        scale, shift = self._units()
        return as_array(self._model.scores(rows)) * scale + shift

    def _answers(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self._model.answers(rows)

    def _device_for(self, X: Any) -> str | torch.device | None:
        if self.device:
            return present(self.device)
        return X.device if isinstance(X, Tensor) else None

    def _rows(self, X: Any) -> Any:
        """Checked rows for the model to score."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if self._model.schema is not None:
            return self._model.schema.encode(to_numpy(X))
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
        X = validate_data(self, to_numpy(X), reset=False, **_row_checks(X))
        return canonical(X) if sparse.issparse(X) else X


def as_array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True).astype(np.float64, order="C")


def _row_checks(X: Any) -> dict[str, Any]:
    """Python's own numbers are double precision."""
    return {"accept_sparse": "csr", "dtype": np.float64 if isinstance(X, list) else FLOATS}


def _checked_weights(weight: Any, rows: int) -> np.ndarray | None:
    if weight is None:
        return None
    weight = check_array(to_numpy(weight), ensure_2d=False, input_name="sample_weight")
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, expected {(rows,)}")
    if count := np.count_nonzero(weight < 0):
        message = f"{count:,} sample weights are negative: as in LIBSVM, their rows are left out"
        warnings.warn(message, stacklevel=4)
    return weight.clip(0)


def to_numpy(values: Any) -> Any:
    """Tensors as arrays; anything else as it is."""
    if not isinstance(values, Tensor):
        return values
    if values.layout != torch.strided:
        return scipy_rows(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
