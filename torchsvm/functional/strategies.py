"""How class labels relate to scores under each multiclass strategy."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from torchsvm.precision import at_least_float32

Strategy = Literal["ova", "ovo", "crammer_singer", "weston_watkins"]
Ties = Literal["defeats", "first", "margins"]
STRATEGIES: tuple[str, ...] = get_args(Strategy)
ZERO_SCORE = -1e-12  # LIBSVM gives a pair that scores 0 to its second class
# The most that wins add to a tie-break by defeats: enough to part classes whose defeats are equal.
MARGIN_IN_TIES = 0.01
CACHED_LEADS = 1 << 19  # 2 MB


def class_pairs(num_classes: int, device: torch.device | str | None = None) -> Tensor:
    """The ``(2, pairs)`` classes of each one-vs-one score; a positive score favours the first.

    >>> class_pairs(3).T.tolist()
    [[0, 1], [0, 2], [1, 2]]
    """
    return torch.triu_indices(num_classes, num_classes, 1, device=device)


def vote(pair_scores: Tensor, pairs: Tensor, num_classes: int, ties: Ties = "defeats") -> Tensor:
    """Class scores from pair scores: wins, plus a summed margin squashed into (-1/3, 1/3).

    Two such margins differ by less than a win. A tie for the most wins goes to the class with the
    narrowest defeats, because a wide win over an unrelated class says nothing about the tie.
    Converted models keep scikit-learn's `ties`: the ``"first"`` class, or the widest ``"margins"``.

    >>> vote(torch.tensor([[1.0, -3.0, 1.0]]), class_pairs(3), 3).argmax(-1)
    tensor([2])
    """
    scores = at_least_float32(pair_scores)
    if ties == "first":
        scores = scores.where(scores != 0, ZERO_SCORE)
    wins, margin, lost = over_rivals(scores, pairs, num_classes, _tallies)
    is_tied = (wins == wins.amax(0, keepdim=True)).sum(0, keepdim=True) > 1
    defeats = lost + MARGIN_IN_TIES * margin / (margin.abs() + 1)
    earliness = -torch.arange(num_classes, device=wins.device)[:, None].to(wins.dtype)
    margin = torch.where(
        is_tied, {"defeats": defeats, "first": earliness}.get(ties, margin), margin
    )
    scores = wins + margin / (3 * (margin.abs() + 1))
    return scores.T.reshape(*pair_scores.shape[:-1], num_classes)


def over_rivals(
    pair_values: Tensor, pairs: Tensor, num_classes: int, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """Applies `reduce` to ``(classes, rivals, rows)`` leads, to give ``(..., classes, rows)``.

    On a CPU it takes a few classes at a time, whose leads stay in the cache.
    """
    flat, (first, second) = pair_values.reshape(-1, pair_values.shape[-1]).T.contiguous(), pairs
    slots = torch.cat([first * (num_classes - 1) + second - 1, second * (num_classes - 1) + first])
    numbers = torch.arange(pairs.shape[1], device=pairs.device).repeat(2)
    columns = numbers.scatter(0, slots, numbers).view(num_classes, -1)
    sides, size = rival_sides(num_classes, flat.device).to(flat.dtype)[..., None], num_classes
    if flat.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        size = max(1, CACHED_LEADS // max(1, num_classes * flat.shape[1]))
    blocks = [
        reduce(flat.index_select(0, some.flatten()).unflatten(0, some.shape) * signs)
        for some, signs in zip(columns.split(size), sides.split(size), strict=True)
    ]
    return torch.cat(blocks, -2)


def _tallies(leads: Tensor) -> Tensor:
    """Each class's wins, its summed leads, and its summed defeats."""
    return torch.stack([leads.sign().clamp_min(0).sum(1), leads.sum(1), leads.clamp_max(0).sum(1)])


def pair_columns(num_classes: int, device: torch.device | str | None = None) -> Tensor:
    """``(classes, classes - 1)``: where each class's pair scores are, in the order of its rivals.

    >>> pair_columns(3).tolist()
    [[0, 1], [0, 2], [1, 2]]
    """
    own = torch.arange(num_classes, device=device)[:, None]
    rival = own[:-1].T + (own <= own[:-1].T)
    first, second = own.minimum(rival), own.maximum(rival)
    return first * (2 * num_classes - first - 3) // 2 + second - 1


def rival_sides(num_classes: int, device: torch.device | str | None = None) -> Tensor:
    """Beside `pair_columns`: 1 where the class is the pair's first, else -1."""
    positions = torch.arange(num_classes, device=device)
    return torch.where(positions[:-1] >= positions[:, None], 1, -1)


def own_leads(pair_scores: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """``(rows, classes - 1)``: by how much each row's class leads each of its rivals."""
    places, sides = (f(num_classes, pair_scores.device) for f in (pair_columns, rival_sides))
    labels = labels.to(pair_scores.device).long()
    return pair_scores.gather(1, places[labels]) * sides[labels]


def pair_sides(num_classes: int, like: Tensor) -> Tensor:
    """``(pairs, classes)``: 1 for each pair's first class, -1 for its second, 0 elsewhere."""
    own = torch.eye(num_classes, dtype=like.dtype, device=like.device)
    first, second = class_pairs(num_classes, like.device)
    return own[first] - own[second]
