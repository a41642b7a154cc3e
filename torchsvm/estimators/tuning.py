"""`torchsvm.tune`: the search over C and gamma, for arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.multiclass import type_of_target

from torchsvm.data import ArrayDataset
from torchsvm.estimators.base import Estimator, to_numpy
from torchsvm.estimators.scoring import scoring_by
from torchsvm.estimators.svc import SVC
from torchsvm.estimators.svr import SVR
from torchsvm.tasks import OneClass
from torchsvm.training.search import search


@dataclass(frozen=True)
class SearchResult:
    """What `tune` found, under `GridSearchCV`'s names.

    Attributes:
        best_estimator_: The best candidate, fitted on all rows.
        best_params_: Its ``C`` and ``gamma``, as far as the estimator has them.
        best_score_: Its cross-validated score.
        candidates_: Each candidate's ``C``, ``gamma``, its score under the metric's name, and the
            ``folds`` that it lasted.
    """

    best_estimator_: Any
    best_params_: dict[str, Any]
    best_score_: float
    candidates_: list[dict[str, Any]]


def tune(
    X: Any,
    y: Any,
    *,
    estimator: Estimator | None = None,
    C: Sequence[float] | float | None = None,
    gamma: Sequence[float] | float | None = None,
    scoring: Any = None,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    **options: Any,
) -> SearchResult:
    """Search a grid by cross-validation, and fit the best candidate.

    Args:
        X: Rows, as for `SVC.fit`.
        y: Their targets. For a `OneClassSVM` they only score, and the commonest label is normal.
        estimator: Any of torchsvm's. The default is `SVC`; or, if `y` has fractions, an `SVR` that
            scales its target.
        C: Values to try. The default is 0.1 to 1,000 in steps of ten.
        gamma: Values to try. The default is 1/16 to 16 times ``"scale"``, in steps of four.
        scoring: A scorer of scikit-learn's, or its name. The default is accuracy, R2, micro F1 or
            the area under the ROC curve, by the task.
        cv: The number of folds, a splitter of scikit-learn's, or pairs of row numbers.
        groups: A value for each row. Rows of one value are held out together.
        sample_weight: Weights of the rows, in training and in scoring.
        options: Other arguments of the estimator.
    """
    if estimator is None:
        is_continuous = y is not None and type_of_target(to_numpy(y)).startswith("continuous")
        estimator = SVR(scale_target=True) if is_continuous else SVC()
    model: Any = clone(estimator).set_params(**options)
    data, task = model.training_rows(X, y, sample_weight)
    assert isinstance(data, ArrayDataset)
    if isinstance(task, OneClass):
        _, codes, counts = np.unique(to_numpy(y), return_inverse=True, return_counts=True)
        data.y, task = (codes.reshape(len(data), 1) != counts.argmax()).astype(int), OneClass([0])
    if groups is not None:
        if np.shape(groups := to_numpy(groups)) != (len(data),):
            raise ValueError(f"groups has shape {np.shape(groups)}, expected {(len(data),)}")
        data.groups = np.unique(groups, return_inverse=True)[1]
    if not isinstance(cv, Integral):
        splitter = check_cv(cv, classifier=is_classifier(model))
        cv = list(splitter.split(data.x, data.y if y is None else to_numpy(y), groups))
    C, gamma = (None if values is None else np.atleast_1d(values).tolist() for values in (C, gamma))
    best, candidates = search(
        model.settings(task),
        data,
        task,
        C=C,
        gamma=gamma,
        cv=cv,
        scoring=None if scoring is None else scoring_by(scoring, task.strata),
        device=model.device,
        progress=model.verbose,
    )
    model.set_params(**best.params).fit_rows(data, task, model._device_for(X))
    return SearchResult(model, best.params, best.score, [one.summary() for one in candidates])
