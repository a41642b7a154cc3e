"""The detector of outliers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import OutlierMixin

from torchsvm.estimators.kernel_base import KernelEstimator
from torchsvm.tasks import OneClass


@dataclass(kw_only=True, repr=False, eq=False)
class OneClassSVM(OutlierMixin, KernelEstimator):
    """Learns where rows usually lie, with the names and meanings of scikit-learn's class.

    Args:
        nu: About the share of the training rows that end up as outliers.

    >>> rows = np.random.default_rng(0).normal(size=(200, 2))
    >>> OneClassSVM(nu=0.1, gamma=0.1).fit(rows).predict([[0, 0], [9, 9]]).tolist()
    [1, -1]
    """

    TASKS = (OneClass.name,)

    nu: float = 0.5

    def predict(self, X: Any) -> np.ndarray:
        """1 for an inlier, and -1 for an outlier."""
        return self._answers(X)

    def decision_function(self, X: Any) -> np.ndarray:
        """Positive for inliers."""
        return self._decision_values(X)[:, 0]

    def score_samples(self, X: Any) -> np.ndarray:
        """`decision_function`, before the threshold `offset_` is taken off."""
        return self.decision_function(X) + self.offset_

    @property
    def offset_(self) -> np.ndarray:
        scale, shift = self._units()
        return -(self.module_.bias.numpy(force=True) * scale + shift)

    @classmethod
    def _arguments_for(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"nu": settings.get("nu") or cls.nu}
