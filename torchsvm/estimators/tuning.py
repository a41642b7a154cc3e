"""`torchsvm.tune`: the search over C and gamma, for arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchsvm.estimators.svc import SVC
from torchsvm.training.search import search


@dataclass(frozen=True)
class SearchResult:
    """What `tune` found, under `GridSearchCV`'s names.

    Attributes:
        best_estimator_: The best candidate, fitted on all rows.
        best_params_: Its ``C`` and ``gamma``.
        best_score_: Its cross-validated accuracy, with rows weighted as in training.
        candidates_: Each candidate's ``C``, ``gamma``, ``accuracy`` and the ``folds`` it lasted.
    """

    best_estimator_: SVC
    best_params_: dict[str, Any]
    best_score_: float
    candidates_: list[dict[str, Any]]


def tune(
    X: Any,
    y: Any,
    *,
    C: Sequence[float] | float | None = None,
    gamma: Sequence[float] | float | None = None,
    cv: int = 5,
    sample_weight: Any = None,
    **options: Any,
) -> SearchResult:
    """Search a grid by stratified cross-validation, and fit the best candidate.

    Args:
        X: Rows, as for `SVC.fit`.
        y: Their labels.
        C: Values to try. The default is 0.1 to 1,000 in steps of ten.
        gamma: Values to try. The default is 1/16 to 16 times ``"scale"``, in steps of four.
        cv: The number of folds.
        sample_weight: Weights of the rows, in training and in scoring.
        options: Other arguments of `SVC`.
    """
    svc = SVC(**options)
    data, task = svc.training_rows(X, y, sample_weight)
    C, gamma = (None if values is None else np.atleast_1d(values).tolist() for values in (C, gamma))
    best, candidates = search(
        svc.settings(),
        data,
        task,
        C=C,
        gamma=gamma,
        cv=cv,
        device=svc.device,
        progress=svc.verbose,
    )
    svc.set_params(**best.params).fit(X, y, sample_weight)
    return SearchResult(svc, best.params, best.accuracy, [one.summary() for one in candidates])
