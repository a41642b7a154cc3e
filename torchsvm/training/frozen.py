"""An SVM head for a frozen backbone, in one call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from torchsvm.data.collect import collect, indexed_task
from torchsvm.model.head import FittedHead, as_head
from torchsvm.nn.backbones import as_pair, extract
from torchsvm.settings import Settings
from torchsvm.training.fitting import fit


def fit_head(backbone: nn.Module, loader: Iterable[Any], **settings: Any) -> FittedHead:
    """Extract the features once, then solve for the head. The backbone is left as it was.

    Args:
        backbone: Gives ``(batch, features)``. It runs in eval mode, on the device that it is on.
        loader: Batches of inputs and targets: class indices, a 0/1 matrix of labels, or numbers.
            With ``task="one_class"``, inputs alone will do. A batch may be a dict, with the targets
            under ``labels``, ``label``, ``targets``, ``target`` or ``y``.
        settings: Those of `torchsvm.settings.Settings`; the default is an exact RBF SVM.

    Returns:
        An ordinary module from features to class scores, which
        ``HingeLoss(strategy=head.strategy)`` can train further. For the other tasks it gives
        ``(batch, outputs)`` label scores, numbers in the targets' units, or decision values. It
        has ``predict_proba(features)``, and ``save(folder)`` for `torchsvm.load_head`.
    """
    checked = Settings(**settings)
    batches = (as_pair(backbone, batch) for batch in loader)
    find_task, has_targets = partial(indexed_task, name=checked.task), checked.task != "one_class"
    data, task = collect(extract(backbone, batches), find_task, has_targets)
    device = next((parameter.device for parameter in backbone.parameters()), None)
    model = fit(checked, data, task, device).model
    return as_head(model.to(device))
