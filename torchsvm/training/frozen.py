"""An SVM head for a frozen backbone, in one call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from torchsvm.data.collect import collect, indexed_task
from torchsvm.nn.backbones import extract
from torchsvm.nn.svm import SVM
from torchsvm.settings import Settings
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import fit


def fit_head(backbone: nn.Module, loader: Iterable[Any], **settings: Any) -> SVM:
    """Extract the features once, then solve for the head. The backbone is left as it was.

    Args:
        backbone: Gives ``(batch, features)``. It runs in eval mode, on the device that it is on.
        loader: Batches of inputs and targets: class indices, a 0/1 matrix of labels, or numbers.
            With ``task="one_class"``, inputs alone will do.
        settings: Those of `torchsvm.settings.Settings`; the default is an exact RBF SVM.

    Returns:
        An ordinary module from features to class scores, which
        ``HingeLoss(strategy=head.strategy)`` can train further. With ``probability=True``,
        ``head.calibration(head(features))`` gives probabilities. For the other tasks it gives
        ``(batch, outputs)`` label scores, numbers in the targets' units, or decision values.
    """
    checked = Settings(**settings)
    batches = (batch if isinstance(batch, tuple | list) else [batch] for batch in loader)
    find_task, has_targets = partial(indexed_task, name=checked.task), checked.task != "one_class"
    data, task = collect(extract(backbone, batches), find_task, has_targets)
    device = next((parameter.device for parameter in backbone.parameters()), None)
    model = fit(checked, SVMDataModule(data, task=task), device).model
    if (
        checked.probability and model.calibration
    ):  # otherwise the head's state stays its weights alone
        model.svm.add_module("calibration", model.calibration)
    return model.svm.to(device)
