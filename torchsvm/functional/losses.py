"""Hinge losses of each row, from ``(N, columns)`` scores and ``(N,)`` class indices."""

import math
from typing import Any

import torch
from torch import Tensor

from torchsvm.functional.precision import at_least_float32
from torchsvm.functional.strategies import STRATEGIES, Strategy, class_pairs

DAMPED_MARGIN = 2.0


def hinge_losses(
    scores: Tensor, labels: Tensor, strategy: Strategy, squared: bool = False, margin: float = 1.0
) -> Tensor:
    """The textbook loss of each row, summed over columns. With ``h(t) = max(0, margin - t)``:

    - ``"ova"``: ``h(s_y) + sum_j h(-s_j)`` over the other classes ``j``. A single column is a
      two-class problem in which a positive score favours class 1.
    - ``"ovo"``: ``sum h(+-s_p)`` over the pairs ``p`` that hold class ``y``. The scores are pair
      scores, in the order of `class_pairs`.
    - ``"crammer_singer"``: ``max_j h(s_y - s_j)``.
    - ``"weston_watkins"``: ``sum_j h(s_y - s_j)``.

    ``squared`` squares each ``h``.

    >>> hinge_losses(torch.tensor([[1.0, 0.5, 2.0]]), torch.tensor([0]), "weston_watkins")
    tensor([2.5000])
    """
    check_strategy(strategy)
    scores, labels = at_least_float32(scores), labels[:, None]
    if strategy in ("ova", "ovo"):
        signs = _column_signs(scores, labels, strategy)
        violations = (margin - signs * scores).relu() * signs.abs()
    else:
        violations = _rival_violations(scores, labels, margin)
    if strategy == "crammer_singer":
        violations = violations.amax(1, keepdim=True)
    return (violations.square() if squared else violations).sum(1)


def damped_hinge_losses(scores: Tensor, labels: Tensor, margin: float = DAMPED_MARGIN) -> Tensor:
    """``log(1 + sum_j max(0, 1 - (s_y - s_j) / margin)^2)`` over the other classes ``j``.

    This is the squared Weston-Watkins hinge under a logarithm: zero for a row that clears the
    margin, as in any SVM, but with a gradient that stays the size of cross-entropy's.

    >>> damped_hinge_losses(torch.tensor([[3.0, 1.0, 0.0], [0.0, 0.0, 0.0]]), torch.tensor([0, 0]))
    tensor([0.0000, 1.0986])
    """
    if torch.compiler.is_compiling():  # compilers fuse the plain form themselves
        return damp(hinge_losses(scores, labels, "weston_watkins", True, margin), margin)
    return damp(_SquaredWestonWatkins.apply(scores, labels[:, None], margin), margin)


def damp(squared_hinge: Tensor, margin: float) -> Tensor:
    """The damped loss that goes with a squared Weston-Watkins loss."""
    return (squared_hinge / margin**2).log1p()


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, got {strategy!r}")


def count_classes(columns: int, strategy: Strategy | None) -> int:
    """How many classes this many score columns stand for."""
    if strategy == "ovo":
        classes = int(math.sqrt(2 * columns)) + 1
        if classes * (classes - 1) != 2 * columns:
            raise ValueError(f"one-vs-one needs a score for each pair of classes, got {columns}")
        return classes
    if columns == 1 and strategy == "ova":
        return 2
    if columns < 2:
        raise ValueError(
            f"got {columns} score column(s); give one for each class, "
            "or use strategy='ova' for a single two-class score"
        )
    return columns


def _column_signs(scores: Tensor, labels: Tensor, strategy: Strategy) -> Tensor:
    """The side of each column that a row belongs on: 1, -1, or 0 where it takes no part."""
    columns = scores.shape[1]
    classes = count_classes(columns, strategy)
    if strategy == "ovo":
        pairs = class_pairs(classes, scores.device)
        return (labels == pairs[0]).to(scores.dtype) - (labels == pairs[1]).to(scores.dtype)
    favoured = torch.arange(classes - columns, classes, device=scores.device)
    return 2 * (labels == favoured).to(scores.dtype) - 1


def _rival_violations(scores: Tensor, labels: Tensor, margin: float) -> Tensor:
    """``max(0, margin - s_y + s_j)``, and 0 at ``j = y``: one new tensor, float32 at least."""
    own = at_least_float32(scores.gather(1, labels))
    return (scores - (own - margin)).scatter_(1, labels, 0.0).clamp_min_(0)


class _SquaredWestonWatkins(torch.autograd.Function):
    """Allocates one ``N x C`` tensor in each direction, and keeps neither.

    Backward recomputes the violations in ordinary operations, so it is differentiable too.
    """

    @staticmethod
    def forward(scores: Tensor, labels: Tensor, margin: float) -> Tensor:
        violations = _rival_violations(scores, labels, margin)
        return violations.mul_(violations).sum(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
        scores, labels, ctx.margin = inputs
        ctx.save_for_backward(scores, labels)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        scores, labels = ctx.saved_tensors
        gradient = _rival_violations(scores, labels, ctx.margin).mul_(2 * upstream[:, None])
        return gradient.scatter_(1, labels, -gradient.sum(1, keepdim=True)), None, None
