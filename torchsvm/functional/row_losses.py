"""Textbook hinge losses of each row, from ``(N, outputs)`` scores and ``(N,)`` class indices."""

import math

import torch
from torch import Tensor

from torchsvm.functional.strategies import STRATEGIES, Strategy, class_pairs
from torchsvm.precision import at_least_float32


def hinge_losses(
    scores: Tensor, labels: Tensor, strategy: Strategy, squared: bool = False, margin: float = 1.0
) -> Tensor:
    """The textbook loss of each row, summed over its scores. With ``h(t) = max(0, margin - t)``:

    - ``"ova"``: ``h(s_y) + sum_j h(-s_j)`` over the other classes ``j``. A single score is a
      two-class problem, and a positive one favours class 1.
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
        signs = _wanted_signs(scores, labels, strategy)
        violations = (margin - signs * scores).relu() * signs.abs()
    else:
        violations = (margin - scores.gather(1, labels) + scores).scatter(1, labels, 0.0).relu()
    if strategy == "crammer_singer":
        violations = violations.amax(1, keepdim=True)
    return (violations.square() if squared else violations).sum(1)


def check_strategy(strategy: str) -> None:
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, got {strategy!r}")


def count_classes(outputs: int, strategy: Strategy | None) -> int:
    """How many classes this many scores in a row stand for."""
    if strategy == "ovo":
        classes = int(math.sqrt(2 * outputs)) + 1
        if classes * (classes - 1) != 2 * outputs:
            raise ValueError(f"one-vs-one needs a score for each pair of classes, got {outputs}")
        return classes
    if outputs == 1 and strategy == "ova":
        return 2
    if outputs < 2:
        raise ValueError(
            f"got {outputs} score column(s); give one for each class, "
            "or use strategy='ova' for a single two-class score"
        )
    return outputs


def _wanted_signs(scores: Tensor, labels: Tensor, strategy: Strategy) -> Tensor:
    """The sign that each of a row's scores should have: 1, -1, or 0 where any will do."""
    outputs = scores.shape[1]
    classes = count_classes(outputs, strategy)
    if strategy == "ovo":
        pairs = class_pairs(classes, scores.device)
        return (labels == pairs[0]).to(scores.dtype) - (labels == pairs[1]).to(scores.dtype)
    favoured = torch.arange(classes - outputs, classes, device=scores.device)
    return 2 * (labels == favoured).to(scores.dtype) - 1
