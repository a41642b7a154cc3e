"""Hinge losses behind the calling convention of ``cross_entropy``."""

import math
from typing import Literal

import torch
from torch import Tensor

from torchsvm.functional import row_losses, smooth_hinge
from torchsvm.functional.soft_targets import hinge_losses_by_label
from torchsvm.functional.strategies import Strategy

Reduction = Literal["mean", "sum", "none"]
# Rounding to bfloat16 moves a soft target's sum by under 1%, and mixing in it by a few times that.
SHARE_TOLERANCE = 0.05


def hinge_loss(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    sample_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    strategy: Strategy | None = None,
    squared: bool = False,
    margin: float | None = None,
) -> Tensor:
    """The function under `HingeLoss`, which describes the arguments.

    With ``strategy="ovo"`` the scores are pair scores.

    >>> hinge_loss(torch.tensor([[0.5, 0.0], [9.0, 9.0]]), torch.tensor([0, -100]), strategy="ova")
    tensor(1.5000)
    """
    check_options(reduction, label_smoothing, strategy, margin)
    strategy = resolve_strategy(strategy, squared)
    if margin is None:
        margin = smooth_hinge.SMOOTH_MARGIN if strategy is None else 1.0
    class_dim = 0 if scores.ndim == 1 else 1
    classes = row_losses.count_classes(scores.shape[class_dim], strategy)
    _check_shapes(scores, target, class_dim, classes, weight, sample_weight)
    row_shape = scores.shape[:class_dim] + scores.shape[class_dim + 1 :]
    scores = _as_rows(scores)
    dtype = torch.promote_types(scores.dtype, torch.float32)
    weight = None if weight is None else weight.to(dtype)

    shares = counted = None
    if target.is_floating_point():
        shares = _as_rows(target).to(dtype)
        _check_shares(shares)
    else:
        labels, counted = _checked_labels(target.reshape(-1).long(), classes, ignore_index)
        if label_smoothing:
            shares = (labels[:, None] == torch.arange(classes, device=labels.device)).to(dtype)

    if shares is None:
        rows = _hard_losses(scores, labels, strategy, squared, margin)
        row_weights = None if weight is None else weight[labels]
        rows = _times(rows, row_weights)
    else:
        shares = _times(shares * (1 - label_smoothing) + label_smoothing / classes, weight)
        rows = (shares * _losses_by_label(scores.to(dtype), strategy, squared, margin)).sum(1)
        row_weights = shares.sum(1)

    if counted is not None:
        rows, row_weights = rows.where(counted, 0.0), _times(counted.to(dtype), row_weights)
    if sample_weight is not None:
        sample_weight = sample_weight.reshape(-1).to(dtype)
        rows, row_weights = rows * sample_weight, _times(sample_weight, row_weights)
    if reduction == "none":
        return rows.reshape(row_shape)
    if reduction == "sum":
        return rows.sum()
    if row_weights is None:
        return rows.mean()
    total = row_weights.sum()
    return rows.sum() / total.where(total != 0, 1.0)


def resolve_strategy(strategy: Strategy | None, squared: bool) -> Strategy | None:
    """``squared=True`` alone means Tang's L2-SVM, which is one-vs-all."""
    return "ova" if squared and strategy is None else strategy


def check_options(
    reduction: str, label_smoothing: float, strategy: str | None, margin: float | None
) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing!r}")
    if margin is not None and not 0 < margin < math.inf:
        raise ValueError(f"margin must be positive, got {margin!r}")
    if strategy is not None:
        row_losses.check_strategy(strategy)


def _hard_losses(
    scores: Tensor, labels: Tensor, strategy: Strategy | None, squared: bool, margin: float
) -> Tensor:
    if strategy is None:
        return smooth_hinge.smooth_hinge_losses(scores, labels, margin)
    return row_losses.hinge_losses(scores, labels, strategy, squared, margin)


def _losses_by_label(
    scores: Tensor, strategy: Strategy | None, squared: bool, margin: float
) -> Tensor:
    if strategy is None:
        return smooth_hinge.smooth_hinge_losses_by_label(scores, margin)
    return hinge_losses_by_label(scores, strategy, squared, margin)


def _check_shapes(
    scores: Tensor,
    target: Tensor,
    class_dim: int,
    classes: int,
    weight: Tensor | None,
    sample_weight: Tensor | None,
) -> None:
    before, after = tuple(scores.shape[:class_dim]), tuple(scores.shape[class_dim + 1 :])
    rows, soft = (*before, *after), (*before, classes, *after)
    if target.shape != (soft if target.is_floating_point() else rows):
        hint = "; multi-hot targets need MultilabelHingeLoss" if target.shape == soft else ""
        raise ValueError(
            f"scores of shape {tuple(scores.shape)}, with classes in dimension {class_dim}, need "
            f"integer labels of shape {rows} or probabilities of shape {soft}, "
            f"got {target.dtype} of shape {tuple(target.shape)}{hint}"
        )
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"weight must have shape ({classes},), got {tuple(weight.shape)}")
    if sample_weight is not None and sample_weight.shape != rows:
        raise ValueError(f"sample_weight must have shape {rows}, got {tuple(sample_weight.shape)}")


def _checked_labels(
    labels: Tensor, classes: int, ignore_index: int
) -> tuple[Tensor, Tensor | None]:
    """Labels that are safe to index by, and which rows count; None if plainly all do."""
    is_readable = _is_readable(labels)
    if is_readable and len(labels):
        lowest, highest = map(int, labels.aminmax())
        if lowest >= 0 and highest < classes and not lowest <= ignore_index <= highest:
            return labels, None
    counted = labels != ignore_index
    labels = labels * counted
    wrong = (labels < 0) | (labels >= classes)
    if not is_readable:
        torch._assert_async(~wrong.any(), "a label is outside the range of the classes")
    elif wrong.any():
        raise ValueError(
            f"label {labels[wrong][0].item()} is out of range: "
            f"{classes} classes have labels 0 to {classes - 1}"
        )
    return labels, counted


def _check_shares(shares: Tensor) -> None:
    """A row that sums to less than 1 is allowed: it counts for less, and zeros mask it."""
    rule = (
        "a soft target must share one label among the classes, with no entry below 0 and a sum of "
        "at most 1; multi-hot targets, with several labels a row, need MultilabelHingeLoss"
    )
    wrong = (shares.sum(1) > 1 + SHARE_TOLERANCE) | (shares.amin(1) < -SHARE_TOLERANCE)
    if not _is_readable(shares):
        torch._assert_async(~wrong.any(), rule)
    elif wrong.any():
        row = shares[wrong][0].detach()
        raise ValueError(f"{rule}; one row sums to {row.sum():g}, with a minimum of {row.min():g}")


def _is_readable(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def _as_rows(tensor: Tensor) -> Tensor:
    """``(C,)`` or ``(N, C, ...)`` as ``(rows, C)``."""
    if tensor.ndim == 1:
        return tensor[None]
    return tensor if tensor.ndim == 2 else tensor.movedim(1, -1).flatten(0, -2)


def _times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor
