"""An SVM head for a frozen backbone, in one call."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from torchsvm.data.collect import collect
from torchsvm.nn.backbones import extract
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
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
    checked = Settings(**settings)
    data, labels = collect(extract(backbone, loader))
    if labels.dtype.kind not in "iu" or labels[0] < 0:
        raise ValueError(f"labels must be class indices from 0, got {labels[:5].tolist()}")
    # Score columns must line up with the labels, even if the loader lacks some class.
    data.y, data.num_classes = labels[data.y].astype("int64"), int(labels[-1]) + 1
    device = next((parameter.device for parameter in backbone.parameters()), None)
    fitted = fit(checked, data, range(data.num_classes), device).classifier
    if checked.probability:  # otherwise the head's state stays its weights alone
        fitted.svm.add_module("calibration", fitted.calibration)
    return fitted.svm.to(device)
