"""A fitted model as the head of a network."""

import os
from typing import cast

import torch
from torch import Tensor, nn

from torchsvm.model.fitted import About, Model
from torchsvm.model.model_file import load_model, save_model
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.svm import SVM
from torchsvm.tasks import Task


class FittedHead(SVM):
    """An `SVM` that knows its task and its probabilities."""

    task: Task
    about: About
    calibration: Calibration | None

    def predict_proba(self, features: Tensor) -> Tensor:
        """``(..., classes)`` probabilities, or each label's own."""
        calibration = self._as_model().checked_calibration()
        return self.task.probabilities(calibration, self.column_scores(features))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """As a model folder, for `torchsvm.load_head`."""
        save_model(self._as_model(), folder)

    def _as_model(self) -> Model:
        return Model(self.task, self, self.calibration, about=self.about)


class FittedLocalHead(FittedHead, LocalSVM):
    pass


def as_head(model: Model) -> FittedHead:
    """The model's own module. Its state is its weights alone, unless `probability` was set."""
    model.svm.__class__ = FittedLocalHead if isinstance(model.svm, LocalSVM) else FittedHead
    head = cast(FittedHead, model.svm)
    head.task, head.about = model.task, model.about
    if model.calibration and model.about.get("settings", {}).get("probability"):
        head.calibration = model.calibration
    else:
        vars(head)["calibration"] = model.calibration
    return head


@torch.inference_mode(False)
def load_head(folder: str | os.PathLike[str], kernel: nn.Module | None = None) -> FittedHead:
    """The head that ``head.save(folder)`` wrote. A custom kernel needs an instance of it."""
    return as_head(load_model(folder, kernel))
