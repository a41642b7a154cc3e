"""The regressors with a kernel, and what all regressors share."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from torchsvm.estimators.base import Estimator, to_numpy
from torchsvm.estimators.kernel_base import KernelEstimator
from torchsvm.tasks import Regression, Task

# scikit-learn's names for the losses of `Settings`
LOSSES = {"epsilon_insensitive": "hinge", "squared_epsilon_insensitive": "squared_hinge"}


@dataclass(kw_only=True, repr=False, eq=False)
class Regressor(RegressorMixin, Estimator):
    """A matrix of targets gives a matrix of predictions."""

    TASKS = (Regression.name,)

    C: float = 1.0
    scale_target: bool = False

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(X, to_numpy(y), to_numpy(sample_weight))

    def predict(self, X: Any) -> np.ndarray:
        return self._answers(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @classmethod
    def _arguments_for(cls, settings: dict[str, Any]) -> dict[str, Any]:
        names = {ours: theirs for theirs, ours in LOSSES.items()}
        return super()._arguments_for(settings) | {"loss": names[settings.get("loss", "hinge")]}

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        if (loss := getattr(self, "loss", "epsilon_insensitive")) not in LOSSES:
            raise ValueError(f"loss must be one of {', '.join(LOSSES)}, got {loss!r}")
        return super()._own_settings(task) | {"loss": LOSSES[loss]}


@dataclass(kw_only=True, repr=False, eq=False)
class SVR(Regressor, KernelEstimator):
    """Support vector regression, with the names and meanings of scikit-learn's ``SVR``.

    It takes the same input as `SVC`. Several targets share their kernel values.

    Args:
        epsilon: The error that costs nothing.
        scale_target: Let C and epsilon refer to the standardised target. Predictions are in the
            target's own units either way.

    >>> model = SVR(kernel="linear", C=100, epsilon=0).fit([[0.0], [1.0], [2.0]], [1, 3, 5])
    >>> model.predict([[3.0]]).round(2).tolist()
    [7.0]
    """

    epsilon: float = 0.1
    loss: str = "epsilon_insensitive"
    fit_intercept: bool = True

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """As `SVC.partial_fit`."""
        task = self._model.task if self.__sklearn_is_fitted__() else None
        return self._fit_more(X, y, sample_weight, task)


@dataclass(kw_only=True, repr=False, eq=False)
class NuSVR(Regressor, KernelEstimator):
    """`SVR` with `nu` in place of epsilon: at most that share of the rows lies outside the tube,
    and at least that share are support vectors.
    """

    nu: float = 0.5
