"""The classifiers with a kernel."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from torchsvm.data import Dataset
from torchsvm.estimators.base import as_array
from torchsvm.estimators.classifying import Classifier
from torchsvm.estimators.kernel_base import KernelEstimator
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, Task


@dataclass(kw_only=True, repr=False, eq=False)
class KernelClassifier(Classifier, KernelEstimator):
    class_weight: dict[Any, float] | str | None = None
    probability: bool = False
    decision_function_shape: str = "ovr"
    break_ties: bool | None = None

    def fit_rows(self, data: Dataset, task: Task, device: Any, **how: Any) -> Self:
        super().fit_rows(data, task, device, **how)
        if isinstance(task, Classification):
            self.class_weight_ = task.stratum_weights(self.settings(), data.stratum_sizes)
        return self

    def predict(self, X: Any) -> np.ndarray:
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError(
                "break_ties must be False or None beside decision_function_shape='ovo'"
            )
        return super().predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities. Without class weights, they agree with `predict`."""
        rows = self._rows(X)
        probabilities = as_array(self.model_.probabilities(rows))
        if isinstance(self._model.task, Classification):
            probabilities /= probabilities.sum(1, keepdims=True)
        return probabilities

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def _own_settings(self, task: Task | None) -> dict[str, Any]:
        if (shape := self.decision_function_shape) not in ("ovr", "ovo"):
            raise ValueError(f"decision_function_shape must be 'ovr' or 'ovo', got {shape!r}")
        return super()._own_settings(task)

    def _class_scores(self, rows: Any) -> np.ndarray:
        model, task = self._model, self._model.task
        if not isinstance(task, Classification):
            return super()._class_scores(rows)
        if self.decision_function_shape == "ovo":
            if not task.has_pairs:
                raise ValueError("decision_function_shape='ovo' needs strategy='ovo'")
            return as_array(model.scores(rows))
        if self.break_ties is False:  # scikit-learn's scores break the ties that it does not
            task = replace(task, ties="margins")
        return np.concatenate([as_array(task.label_scores(s)) for s in model.score_chunks(rows)])

    def _adopt(self, model: Model, memory: dict[str, Any] | None) -> Self:
        super()._adopt(model, memory)
        self.n_iter_ = np.full(model.task.problems, self.n_iter_)  # pairs are stepped side by side
        return self

    def _sizes_by_class(self) -> list[int] | None:
        """For models that do not record them. A coefficient's sign tells its row's class."""
        if not isinstance(task := self._model.task, Classification):
            return None
        svm = self._expansion()
        classes = task.decide(svm.coef) if svm.class_sizes is None else None
        return (
            svm.class_sizes if classes is None else classes.bincount(minlength=task.strata).tolist()
        )


@dataclass(kw_only=True, repr=False, eq=False)
class SVC(KernelClassifier):
    """A support vector classifier, with the names and meanings of scikit-learn's ``SVC``.

    It takes arrays, DataFrames, tensors and sparse matrices, and does not scale them. A 0/1 matrix
    of targets is multilabel. See `torchsvm.settings.Settings` for the arguments not listed here.

    Args:
        kernel: Also ``"precomputed"``, or a function of two sets of rows.
        decision_function_shape: ``"ovr"`` for a score for each class, ``"ovo"`` for pair scores.
        device: Where to train and predict. By default the CPU, or the device of a tensor ``X``.
        verbose: Show a progress bar.
        shrinking, cache_size: Accepted for scikit-learn's sake. They change nothing.

    Attributes:
        module_: The fitted `nn.Module`, which maps rows to class scores.
        converged_: Whether training reached `tol`. If not, `fit` has also warned.

    >>> SVC(kernel="linear").fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    C: float = 1.0
    strategy: str = "auto"
    loss: str = "hinge"
    fit_intercept: bool = True

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over more rows. The first call needs `classes`, and fixes the features.

        After an exact `fit`, it solves again on the support vectors and the new rows.
        """
        if self.class_weight == "balanced" or self.probability:
            cause = "probability=True" if self.probability else "class_weight='balanced'"
            raise ValueError(f"partial_fit cannot take {cause}, which needs all rows at once")
        is_first = not self.__sklearn_is_fitted__()
        if not (is_first or isinstance(self._model.task, Classification)):
            return self._fit_more(X, y, sample_weight, self._model.task)
        if is_first and len(shape := getattr(y, "shape", [])) == 2 and shape[1] > 1:
            return self._fit_more(X, y, sample_weight, None)
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        known = np.unique(classes) if is_first else self.classes_
        if classes is not None and not np.array_equal(np.unique(classes), known):
            raise ValueError(f"classes={classes!r} is not the same as on the first call: {known!r}")
        return self._fit_more(X, y, sample_weight, self._task_of(known))


@dataclass(kw_only=True, repr=False, eq=False)
class NuSVC(KernelClassifier):
    """`SVC` with `nu` in place of C: at most that share of each pair's rows violates the margin,
    and at least that share are support vectors.

    >>> NuSVC().fit([[0.0], [0.2], [0.8], [1.0]], [0, 0, 1, 1]).predict([[0.9]]).tolist()
    [1]
    """

    nu: float = 0.5
    break_ties: bool | None = False
