"""An SVM head for a frozen backbone, in one call."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torchsvm.data.collect import collect_encoded
from torchsvm.nn.backbones import extract
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import fit


def fit_head(backbone: nn.Module, loader: Iterable[Any], **settings: Any) -> SVM:
    """Extract the features once, then solve for the head. The backbone is left as it was.

    Args:
        backbone: Gives ``(batch, features)``. It runs in eval mode, on the device that it is on.
        loader: Batches of inputs and class indices.
        settings: As for `SVC`; the default is an exact RBF SVM.

    Returns:
        An ordinary module from features to class scores, which
        ``HingeLoss(strategy=head.strategy)`` can train further. With ``probability=True``,
        ``head.calibration(head(features))`` gives probabilities.
    """
    checked, data = Settings(**settings), collect_encoded(extract(backbone, loader))
    device = next((parameter.device for parameter in backbone.parameters()), None)
    model = fit(checked, SVMDataModule(data), device).model
    if checked.probability:  # otherwise the head's state stays its weights alone
        model.svm.add_module("calibration", model.calibration)
    return model.svm.to(device)
