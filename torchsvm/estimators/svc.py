"""The classifier."""

import os
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor, nn

from torchsvm.estimators.base import Estimator, as_array
from torchsvm.model.fitted import Model
from torchsvm.model.model_file import load_model
from torchsvm.settings import Settings
from torchsvm.tasks import Classification


class SVC(ClassifierMixin, Estimator):
    """A support vector classifier, with the names and meanings of scikit-learn's ``SVC``.

    It takes arrays, DataFrames, tensors and sparse matrices, and does not scale them. See
    `torchsvm.settings.Settings` for the arguments that are not listed here.

    Args:
        decision_function_shape: ``"ovr"`` for a score for each class, ``"ovo"`` for pair scores.
        device: Where to train and predict. By default the CPU, or the device of a tensor ``X``.
        verbose: Show a progress bar.

    Attributes:
        module_: The fitted `nn.Module`, which maps rows to class scores.
        converged_: Whether training reached `tol`. If not, `fit` has also warned.

    >>> SVC(kernel="linear").fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str | nn.Module = "rbf",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        strategy: str = "auto",
        loss: str = "hinge",
        features: str = "auto",
        n_components: int | None = None,
        class_weight: dict[Any, float] | str | None = None,
        fit_intercept: bool = True,
        probability: bool = False,
        tol: float = Settings.tol,
        max_iter: int = -1,
        batch_size: int | None = None,
        memory_mb: float = Settings.memory_mb,
        random_state: int | np.random.RandomState | None = None,
        decision_function_shape: str = "ovr",
        device: str | torch.device | None = None,
        verbose: bool = False,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.strategy = strategy
        self.loss = loss
        self.features = features
        self.n_components = n_components
        self.class_weight = class_weight
        self.fit_intercept = fit_intercept
        self.probability = probability
        self.tol = tol
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.memory_mb = memory_mb
        self.random_state = random_state
        self.decision_function_shape = decision_function_shape
        self.device = device
        self.verbose = verbose

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over more rows. The first call needs `classes`, and fixes the features.

        After an exact `fit`, it solves again on the support vectors and the new rows.
        """
        is_first = not self.__sklearn_is_fitted__()
        if is_first and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        known = np.unique(classes) if is_first else self.classes_
        if classes is not None and not np.array_equal(np.unique(classes), known):
            raise ValueError(f"classes={classes!r} is not the same as on the first call: {known!r}")
        if self.class_weight == "balanced" or self.probability:
            cause = "probability=True" if self.probability else "class_weight='balanced'"
            raise ValueError(f"partial_fit cannot take {cause}, which needs all rows at once")
        return self._fit_more(X, y, sample_weight, self._task_of(known))

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return self.classes_[self._model.predict(rows).cpu().numpy()]

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class; for two classes a single one, positive for ``classes_[1]``."""
        rows = self._rows(X)
        if len(self.classes_) == 2:
            return self._signed(self._model.scores(rows)[:, 0])
        if self.decision_function_shape == "ovr":
            return as_array(self._model.label_scores(rows))
        if self._model.task.problems == 1:
            raise ValueError("decision_function_shape='ovo' needs strategy='ovo'")
        return as_array(self._model.scores(rows))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities. Without class weights, the predicted class leads them."""
        rows = self._rows(X)
        probabilities = as_array(self._model.probabilities(rows))
        return probabilities / probabilities.sum(1, keepdims=True)

    @classmethod
    def from_sklearn(cls, fitted: Any) -> Self:
        """The same model as a fitted scikit-learn ``SVC`` or ``LinearSVC``."""
        from torchsvm.model.from_sklearn import convert

        return cls.from_model(convert(fitted))

    @property
    def classifier_(self) -> Model:
        """The fitted model, which needs neither scikit-learn nor Lightning."""
        return self._model

    def settings(self) -> Settings:
        if self.decision_function_shape not in ("ovr", "ovo"):
            shape = self.decision_function_shape
            raise ValueError(f"decision_function_shape must be 'ovr' or 'ovo', got {shape!r}")
        return super().settings()

    def _task_of(self, targets: np.ndarray) -> Classification:
        words = set(targets.tolist()) if targets.dtype == object else {0}
        if all(isinstance(word, str) for word in words):  # the check would sort all of them
            targets = np.array(list(words), object)
        else:
            check_classification_targets(targets)
        labels = np.unique(targets)
        self._label_dtype = labels.dtype
        return Classification(labels.tolist())

    def _adopt(self, model: Model, memory: dict[str, Any] | None) -> Self:
        self.classes_ = np.array(model.task.labels, self.__dict__.pop("_label_dtype", None))
        return super()._adopt(model, memory)

    def _signed(self, values: Tensor) -> np.ndarray:
        """A pair's score favours its first class, but scikit-learn's single score its second."""
        return as_array(-values if len(self.classes_) == 2 else values)


@torch.inference_mode(False)
def load(
    folder: str | os.PathLike[str],
    *,
    kernel: nn.Module | None = None,
    device: str | torch.device | None = None,
) -> SVC:
    """The model that `SVC.save` or ``torchsvm fit`` wrote. It takes rows as training did.

    Args:
        folder: A model folder or a run folder.
        kernel: For a model with a custom kernel, an instance of that kernel.
        device: Where to predict.
    """
    model = load_model(folder, kernel)
    model.svm.to(device)
    return SVC.from_model(model, device=device, **({} if kernel is None else {"kernel": kernel}))
