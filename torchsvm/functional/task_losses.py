"""The losses of multilabel classification and of regression, for each score on its own."""

import torch
from torch import Tensor

from torchsvm.precision import at_least_float32


def multilabel_hinge_losses(
    scores: Tensor,
    target: Tensor,
    margin: float = 1.0,
    squared: bool = False,
    pos_weight: Tensor | None = None,
) -> Tensor:
    """``target * hinge(score) + (1 - target) * hinge(-score)``, for targets from 0 to 1."""
    scores, target = _alike(scores, target)
    # Looking at a GPU's values would make the host wait in every step.
    is_visible = target.is_cpu and not torch.compiler.is_compiling()
    if is_visible and ((target < 0) | (target > 1)).any():
        raise ValueError("multilabel targets must lie from 0 to 1; for -1 and 1, pass target > 0")
    present, absent = ((margin - side).relu() ** (1 + squared) for side in (scores, -scores))
    return (
        target * (present if pos_weight is None else present * pos_weight) + (1 - target) * absent
    )


def epsilon_insensitive_losses(
    predicted: Tensor, target: Tensor, epsilon: float = 0.1, squared: bool = False
) -> Tensor:
    """``max(0, |predicted - target| - epsilon)``. A single column may meet a vector."""
    if predicted.shape == (*target.shape, 1):
        predicted = predicted.squeeze(-1)
    predicted, target = _alike(predicted, target)
    return ((predicted - target).abs() - epsilon).relu() ** (1 + squared)


def _alike(scores: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcasting would pair each row with every other's target."""
    if scores.shape != target.shape:
        raise ValueError(
            f"the target must be shaped like the scores, {tuple(scores.shape)}, "
            f"not {tuple(target.shape)}"
        )
    scores = at_least_float32(scores)
    return scores, target.to(torch.promote_types(scores.dtype, target.dtype))
