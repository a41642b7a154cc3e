"""What the estimators with a kernel share: support vectors, and kernels that the user computes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from torchsvm.data import Dataset
from torchsvm.estimators.base import FLOATS, Estimator
from torchsvm.model.fitted import Model
from torchsvm.model.precomputed import PRECOMPUTED, over_columns, table_kernel
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.tasks import Task

CALLED_VALUES = 1 << 25  # of a kernel function at a time, when predicting


@dataclass(kw_only=True, repr=False, eq=False)
class KernelEstimator(Estimator):
    """A kernel function is called on the rows as they are given, which need not be numbers."""

    kernel: Any = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 0.0
    features: str = "auto"
    n_components: int | None = None
    shrinking: bool = True  # these two steer only LIBSVM
    cache_size: float = 200

    def training_rows(
        self, X: Any, y: Any, weight: Any, task: Task | None = None, reset: bool = True
    ) -> tuple[Dataset, Task]:
        """With a Gram matrix, the rows are their own numbers, and `settings` gives its kernel."""
        if self._is_function:
            self._fitted_rows = X = _as_given(X)
            X = self._kernel_values(X)
        elif self.kernel == PRECOMPUTED and sparse.issparse(X):
            raise TypeError("Sparse precomputed kernels must be made dense: pass X.toarray()")
        data, task = super().training_rows(X, y, weight, task, reset)
        if self._is_function or self.kernel == PRECOMPUTED:
            self._table, data = table_kernel(data)
        return data, task

    def fit_rows(self, data: Dataset, task: Task, device: Any, **how: Any) -> Self:
        try:
            super().fit_rows(data, task, device, **how)
            if hasattr(self, "_table"):
                self._adopt(over_columns(self._model, len(data)), None)
        finally:
            self.__dict__.pop("_table", None)
        self.shape_fit_ = len(data), self._model.svm.in_features
        if self._is_function:
            del self.n_features_in_
        return self

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        if callable(getattr(fitted, "kernel", None)):
            raise ValueError(
                "cannot convert a model with a kernel function, since scikit-learn keeps its rows "
                "private: fit it on the function's values, with kernel='precomputed'"
            )
        return super().from_sklearn(fitted)

    @property
    def support_(self) -> np.ndarray:
        """Indices of the support vectors among the training rows, sorted by class."""
        if self._model.support is None:
            raise AttributeError("only an exact model has support vectors: use features='exact'")
        return self._model.support.cpu().numpy()

    @property
    def n_support_(self) -> np.ndarray:
        """How many support vectors each class has; or, without classes, how many there are."""
        sizes = self._model.about.get("support_sizes") or self._sizes_by_class()
        return np.array(sizes or [len(self.support_)], np.int32)

    @property
    def support_vectors_(self) -> Any:
        """Empty if the user computes the kernel."""
        rows = self._expansion().basis.rows()  # type: ignore[union-attr, operator]
        if self._is_function or self.kernel == PRECOMPUTED:
            return np.empty((0, 0))
        return self._as_fitted(rows.numpy(force=True)) if isinstance(rows, Tensor) else rows

    @property
    def dual_coef_(self) -> Any:
        """The support vectors' coefficients, laid out as in scikit-learn."""
        return self._as_fitted(self._in_units(self._expansion().coef))

    @property
    def coef_(self) -> Any:
        if self.module_.basis is not None or self._is_function or self.kernel == PRECOMPUTED:
            raise AttributeError("coef_ is only available with the linear kernel")
        weights = self._in_units(self.module_.coef)
        weights.flags.writeable = False  # it is a copy, so a change would be lost
        return self._as_fitted(weights)

    @property
    def intercept_(self) -> np.ndarray:
        return self._intercept()

    @property
    def fit_status_(self) -> int:
        return int(not self.converged_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == PRECOMPUTED
        tags.input_tags.sparse = self.kernel != PRECOMPUTED
        return tags

    @property
    def _is_function(self) -> bool:
        return callable(self.kernel) and not isinstance(self.kernel, nn.Module)

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        if self._is_function or self.kernel == PRECOMPUTED:  # any module, until the rows are read
            return {"kernel": getattr(self, "_table", nn.Identity())}
        return {}

    def _sizes_by_class(self) -> list[int] | None:
        return None

    def _as_fitted(self, values: np.ndarray) -> Any:
        """Sparse, if the training rows were."""
        return sparse.csr_array(values) if getattr(self, "_had_sparse_rows", False) else values

    def _expansion(self) -> SVM:
        expansion = self._model.expansion or self._model.svm
        if self._model.support is None and "support_sizes" not in self._model.about:
            raise AttributeError("this model keeps no support vectors: fit with features='exact'")
        if not isinstance(expansion.basis, KernelBasis):
            raise AttributeError(
                "a saved linear model holds its weights, not its support vectors: they are the "
                "training rows at support_. A pickle keeps them"
            )
        return expansion

    def _whole_model(self) -> Model:
        if self._is_function:
            raise ValueError(
                "a model with a kernel function can only be pickled; to save or export it, write "
                "the kernel as an nn.Module"
            )
        return super()._whole_model()

    def _fit_more(self, X: Any, y: Any, weight: Any, task: Task | None) -> Self:
        if self._is_function or self.kernel == PRECOMPUTED:
            raise ValueError("partial_fit needs a named kernel or an nn.Module")
        return super()._fit_more(X, y, weight, task)

    def _rows(self, X: Any) -> Any:
        if not self._is_function:
            return super()._rows(X)
        check_is_fitted(self)
        X, support = _as_given(X), self.support_
        count, size = _count(X), max(1, CALLED_VALUES // self._model.svm.in_features)
        runs = (X[first : first + size] for first in range(0, count, size))
        values = np.concatenate([self._kernel_values(run)[:, support] for run in runs])
        # The other columns have no weight, so they take no memory.
        places = np.tile(support, count), np.arange(count + 1) * len(support)
        return sparse.csr_array((values.ravel(), *places), (count, self._model.svm.in_features))

    def _kernel_values(self, X: Any) -> np.ndarray:
        values = self.kernel(X, self._fitted_rows)
        values = values.toarray() if sparse.issparse(values) else values
        values = check_array(values, dtype=FLOATS[::-1], input_name="the kernel's result")
        if values.shape != (shape := (_count(X), _count(self._fitted_rows))):
            raise ValueError(f"the kernel function gave the shape {values.shape}, not {shape}")
        return values


def _as_given(X: Any) -> Any:
    """Rows that can be sliced."""
    return X.tocsr() if sparse.issparse(X) else X


def _count(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)
