"""The losses of multilabel classification and of regression, as modules."""

import math

import torch
from torch import Tensor, nn

from torchsvm.functional.batch_loss import Reduction, check_options
from torchsvm.functional.task_losses import epsilon_insensitive_losses, multilabel_hinge_losses


class MultilabelHingeLoss(nn.Module):
    """A hinge for each label, called like `nn.BCEWithLogitsLoss`. A positive score means present.

    The target is shaped like the scores, with 0 or 1 for each label. A share in between gives the
    expected loss. The result is float32 at least.

    Args:
        weight: Factors on the losses, which broadcast against the scores.
        pos_weight: Likewise, on the losses of the labels that are present.
        reduction: ``"mean"`` divides by the number of scores.
        squared: Square each violation.
        margin: The score at which a label stops counting.

    >>> MultilabelHingeLoss()(torch.tensor([[0.5, -2.0]]), torch.tensor([[1, 0]]))
    tensor(0.2500)
    """

    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        pos_weight: Tensor | None = None,
        reduction: Reduction = "mean",
        squared: bool = False,
        margin: float = 1.0,
    ) -> None:
        super().__init__()
        check_options(reduction, 0.0, None, margin)
        for name, values in {"weight": weight, "pos_weight": pos_weight}.items():
            self.register_buffer(name, None if values is None else torch.as_tensor(values))
        self.reduction, self.squared, self.margin = reduction, squared, margin

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        losses = multilabel_hinge_losses(input, target, self.margin, self.squared, self.pos_weight)
        return _reduced(losses if self.weight is None else losses * self.weight, self.reduction)


class EpsilonInsensitiveLoss(nn.Module):
    """The error beyond `epsilon`, called like `nn.L1Loss`. The result is float32 at least.

    >>> EpsilonInsensitiveLoss(0.5)(torch.tensor([0.0, 3.0]), torch.tensor([0.2, 1.0]))
    tensor(0.7500)
    """

    def __init__(
        self, epsilon: float = 0.1, *, reduction: Reduction = "mean", squared: bool = False
    ) -> None:
        super().__init__()
        check_options(reduction, 0.0, None, None)
        if not 0 <= epsilon < math.inf:
            raise ValueError(f"epsilon must be at least 0, got {epsilon!r}")
        self.epsilon, self.reduction, self.squared = epsilon, reduction, squared

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        losses = epsilon_insensitive_losses(input, target, self.epsilon, self.squared)
        return _reduced(losses, self.reduction)

    def extra_repr(self) -> str:
        return f"epsilon={self.epsilon}"


def _reduced(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / max(losses.numel(), 1) if reduction == "mean" else losses.sum()
