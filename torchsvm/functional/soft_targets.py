"""The hinge loss that each row would have under every label, which soft targets average."""

import torch
from torch import Tensor

from torchsvm.functional.row_losses import count_classes
from torchsvm.functional.strategies import Strategy, class_pairs


def hinge_losses_by_label(
    scores: Tensor, strategy: Strategy, squared: bool, margin: float
) -> Tensor:
    """``(N, classes)``: entry ``k`` is `hinge_losses` with every label ``k``, without a loop."""
    if strategy == "weston_watkins":
        return _weston_watkins(scores, squared, margin)

    def hinge(lead: Tensor) -> Tensor:
        violation = (margin - lead).relu()
        return violation.square() if squared else violation

    if strategy == "crammer_singer":
        best = scores.topk(2, dim=1)
        strongest_rival = best.values[:, :1].expand_as(scores)
        return hinge(scores - strongest_rival.scatter(1, best.indices[:, :1], best.values[:, 1:]))
    if_positive, if_negative = hinge(scores), hinge(-scores)
    if strategy == "ovo":
        classes = count_classes(scores.shape[1], strategy)
        pairs = class_pairs(classes, scores.device)
        zeros = scores.new_zeros(scores.shape[0], classes)
        return zeros.index_add(1, pairs[0], if_positive).index_add(1, pairs[1], if_negative)
    if scores.shape[1] == 1:
        return torch.cat([if_negative, if_positive], 1)
    return if_negative.sum(1, keepdim=True) - if_negative + if_positive


def _weston_watkins(scores: Tensor, squared: bool, margin: float) -> Tensor:
    """A class's violators are the best few scores, so running sums over a sort give every loss."""
    gaps = scores.detach().amax(1, keepdim=True) - scores
    ranked = gaps.sort(1).values
    reach = gaps + margin  # class j violates class k by reach[k] - gaps[j]
    last = (torch.searchsorted(ranked.contiguous(), reach.contiguous()) - 1).clamp_min(0)
    gap_sums = ranked.cumsum(1).gather(1, last)
    # Each class is counted among its own violators, by exactly the margin.
    if squared:
        square_sums = ranked.square().cumsum(1).gather(1, last)
        losses = reach * ((last + 1) * reach - 2 * gap_sums) + square_sums - margin**2
    else:
        losses = (last + 1) * reach - gap_sums - margin
    return losses.clamp_min(0)
