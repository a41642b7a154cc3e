"""Picking rows out in shapes that recur."""

import torch
from torch import Tensor


def positions(mask: Tensor, at_least: int = 0) -> Tensor:
    """Each problem's true positions, filled up with false ones to a common, round length."""
    count = max(at_least, int(mask.sum(1).max())) if len(mask) else 0
    # Counting gives each position its place several times sooner than a stable sort would.
    every, trues = torch.arange(mask.shape[1], device=mask.device), mask.cumsum(1)
    places = torch.where(mask, trues - 1, trues[:, -1:] + every - trues)
    ordered = torch.empty_like(places).scatter_(1, places, every.expand_as(places))
    return ordered[:, : round_length(count)]


def round_length(count: int) -> int:
    """Such lengths let oneDNN reuse the routines that it compiles for each shape."""
    unit = 1 << max(3, count.bit_length() - 4) if count < 4096 else 512
    return -(-count // unit) * unit
