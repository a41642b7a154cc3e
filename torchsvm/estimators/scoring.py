"""scikit-learn's scorers, for a search."""

import inspect
from annotationlib import Format
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer

from torchsvm.data import Batch
from torchsvm.estimators.loading import estimator_class
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, OneClass
from torchsvm.training.scoring import Score, Scoring

# The names of a report's figures, where scikit-learn has others. Errors are negated.
ALIASES = {
    "rmse": "neg_root_mean_squared_error",
    "mae": "neg_mean_absolute_error",
    "mse": "neg_mean_squared_error",
    "log_loss": "neg_log_loss",
}


def scoring_by(scoring: Any, classes: int) -> Scoring:
    """`scoring` is the name of a scorer, or a function of an estimator, rows and targets."""
    is_named = isinstance(scoring, str)
    name = ALIASES.get(scoring, scoring) if is_named else "score"
    name = "roc_auc_ovr" if name == "roc_auc" and classes > 2 else name
    scorer = get_scorer(name if is_named else scoring)
    arguments = inspect.signature(scorer, annotation_format=Format.STRING).parameters
    takes_weights = "sample_weight" in arguments

    def score(model: Model, held: Batch) -> Score:
        estimator, y = estimator_class(model).from_model(model), held.y
        if isinstance(model.task, Classification):
            y = estimator.classes_[y]
        else:
            y = model.task.answers(y != 0 if isinstance(model.task, OneClass) else y)
        is_weighted = takes_weights and np.ptp(held.weight) > 0  # type: ignore[arg-type]
        value = scorer(
            estimator, held.x, y, **{"sample_weight": held.weight} if is_weighted else {}
        )
        # A fold that lacks a class has no figure for some metrics, whatever the candidate.
        return Score(np.nan_to_num([value]), float(not np.isnan(value)))

    return Scoring(name, score, needs_probabilities=True)
