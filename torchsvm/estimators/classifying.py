"""What all classifiers share, for classes and for several labels."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets

from torchsvm.estimators.base import Estimator, as_array, to_numpy
from torchsvm.model.fitted import Model
from torchsvm.tasks import Classification, Multilabel, Task


class Classifier(ClassifierMixin, Estimator):
    """A 0/1 matrix of targets is multilabel. Its `classes_` are the columns' names or numbers."""

    TASKS = (Classification.name, Multilabel.name)

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        predicted = self._model.predict(rows).cpu().numpy()
        return predicted if predicted.ndim == 2 else self.classes_[predicted]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(X, to_numpy(y), to_numpy(sample_weight))

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class or label; for two classes one, positive for ``classes_[1]``."""
        rows = self._rows(X)
        if self._model.task.strata == 2:
            return -as_array(self._model.scores(rows)[:, 0])
        return self._class_scores(rows)

    @property
    def classifier_(self) -> Model:
        """The same as `model_`."""
        return self.model_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = getattr(self, "nu", None) is None
        return tags

    def _class_scores(self, rows: Any) -> np.ndarray:
        return as_array(self._model.label_scores(rows))

    def _task_of(self, targets: np.ndarray) -> Task:
        if targets.ndim == 2:
            return Multilabel.of_targets(targets)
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

    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        """A pair's score favours its first class, but scikit-learn's single score its second."""
        scale, shift = super()._units()
        return -scale if self._model.task.strata == 2 else scale, shift
