"""How class labels relate to score columns under each multiclass strategy."""

from typing import Literal, get_args

import torch
from torch import Tensor

Strategy = Literal["ova", "ovo", "crammer_singer", "weston_watkins"]
STRATEGIES: tuple[str, ...] = get_args(Strategy)


def class_pairs(num_classes: int, device: torch.device | str | None = None) -> Tensor:
    """The ``(2, pairs)`` classes of each one-vs-one column; a positive score favours the first.

    >>> class_pairs(3).T.tolist()
    [[0, 1], [0, 2], [1, 2]]
    """
    return torch.triu_indices(num_classes, num_classes, 1, device=device)


def vote(pair_scores: Tensor, pairs: Tensor, num_classes: int) -> Tensor:
    """Class scores from pair scores: wins, plus a summed margin squashed into (-1/3, 1/3).

    The margin settles ties and can never outweigh a win.

    >>> vote(torch.tensor([[1.0, -3.0, 1.0]]), class_pairs(3), 3).argmax(-1)
    tensor([2])
    """
    first, second = pairs[0], pairs[1]
    flat = pair_scores.reshape(-1, pair_scores.shape[-1]).T
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    zeros = flat.new_zeros(num_classes, flat.shape[1])
    won = (flat > 0).to(flat.dtype)
    first, second = first[:, None].expand_as(flat), second[:, None].expand_as(flat)
    wins = zeros.scatter_add(0, first, won).scatter_add(0, second, 1 - won)
    margin = zeros.scatter_add(0, first, flat).scatter_add(0, second, -flat)
    scores = wins + margin / (3 * (margin.abs() + 1))
    return scores.T.reshape(*pair_scores.shape[:-1], num_classes)


def pair_columns(num_classes: int, device: torch.device | str | None = None) -> Tensor:
    """``(classes, classes - 1)``: the one-vs-one columns of each class, in the order of its rivals.

    >>> pair_columns(3).tolist()
    [[0, 1], [0, 2], [1, 2]]
    """
    own = torch.arange(num_classes, device=device)[:, None]
    rival = own[:-1].T + (own[:-1].T >= own)
    first, second = own.minimum(rival), own.maximum(rival)
    return first * (2 * num_classes - first - 3) // 2 + second - 1
