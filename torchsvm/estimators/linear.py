"""The estimators that stand in for LIBLINEAR's. As there, the bias is penalised."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from torchsvm.estimators.base import Estimator
from torchsvm.estimators.classifying import Classifier
from torchsvm.estimators.svr import Regressor
from torchsvm.model.fitted import Model
from torchsvm.tasks import Task

STRATEGIES = {"ovr": "ova", "crammer_singer": "crammer_singer"}  # by scikit-learn's multi_class


@dataclass(kw_only=True, repr=False, eq=False)
class LinearEstimator(Estimator):
    """Its weights can be set, to change what it predicts."""

    CALIBRATES = False

    fit_intercept: bool = True
    intercept_scaling: float | None = 1
    dual: bool | str = "auto"  # it only chooses among LIBLINEAR's solvers

    @property
    def coef_(self) -> Any:
        weights = self._in_units(self.module_.coef)
        if self._is_sparsified:
            return sparse.csr_array(weights)
        return weights[0] if isinstance(self, Regressor) and len(weights) == 1 else weights

    @coef_.setter
    def coef_(self, weights: Any) -> None:
        weights = np.atleast_2d(weights.toarray() if sparse.issparse(weights) else weights)
        self._set(self.module_.coef, (weights / self._units()[0][:, None]).T)

    @property
    def intercept_(self) -> np.ndarray:
        return self._intercept()

    @intercept_.setter
    def intercept_(self, values: Any) -> None:
        scale, shift = self._units()
        self._set(self.module_.bias, (values - shift) / scale)

    def sparsify(self) -> Self:
        """Let `coef_` be a sparse matrix."""
        check_is_fitted(self)
        self._is_sparsified = True
        return self

    def densify(self) -> Self:
        check_is_fitted(self)
        self._is_sparsified = False
        return self

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        scaling = self.intercept_scaling if self.fit_intercept else 1
        return super()._own_settings(task) | {"kernel": "linear", "intercept_scaling": scaling}

    def _adopt(self, model: Model, memory: dict[str, Any] | None) -> Self:
        if model.svm.basis is not None:
            raise TypeError(f"{type(self).__name__} cannot hold a model with a kernel")
        model.support = model.expansion = None  # they would be of other weights, once those are set
        model.about["is_liblinears"], self._is_sparsified = True, False
        return super()._adopt(model, memory)

    @torch.no_grad()
    def _set(self, parameter: torch.Tensor, values: np.ndarray) -> None:
        parameter.copy_(torch.from_numpy(values))


@dataclass(repr=False, eq=False)
class LinearSVC(Classifier, LinearEstimator):
    """A linear classifier, with the names and meanings of scikit-learn's ``LinearSVC``.

    Like that, it has no probabilities; ``SVC(kernel="linear")`` has.

    Args:
        penalty: ``"l1"`` leaves most weights exactly zero.
        multi_class: ``"ovr"``, or ``"crammer_singer"``, which takes the plain hinge.
        intercept_scaling: None leaves the bias free.

    >>> LinearSVC("l1").fit([[0.0, 1.0], [0.0, -1.0]], [1, 0]).coef_.nonzero()[1].tolist()
    [1]
    """

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    C: float = 1.0
    multi_class: str = "ovr"
    class_weight: dict[Any, float] | str | None = None

    @classmethod
    def _arguments_for(cls, settings: dict[str, Any]) -> dict[str, Any]:
        names = {ours: theirs for theirs, ours in STRATEGIES.items()}
        return settings | {"multi_class": names.get(settings.get("strategy", "ova"), "ovr")}

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        if self.multi_class not in STRATEGIES:
            choices = ", ".join(STRATEGIES)
            raise ValueError(f"multi_class must be one of {choices}, got {self.multi_class!r}")
        own = super()._own_settings(task) | {"strategy": STRATEGIES[self.multi_class]}
        if self.multi_class == "ovr":
            return own
        # Two classes become one pair, whose weights are penalised half as much as their own.
        factor = 2 if task is not None and task.strata == 2 else 1
        return own | {"loss": "hinge", "penalty": "l2", "C": self.C * factor}


@dataclass(kw_only=True, repr=False, eq=False)
class LinearSVR(Regressor, LinearEstimator):
    """Linear regression, with the names and meanings of scikit-learn's ``LinearSVR``."""

    epsilon: float = 0.0
    loss: str = "epsilon_insensitive"
