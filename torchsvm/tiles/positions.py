"""Picking rows out in shapes that recur."""

from torch import Tensor

from torchsvm.linalg import ascending


def positions(mask: Tensor, at_least: int = 0) -> Tensor:
    """Each problem's true positions, filled up with false ones to a common, round length."""
    count = max(at_least, int(mask.sum(1).max())) if len(mask) else 0
    return ascending(~mask, stable=True)[:, : round_length(count)]


def round_length(count: int) -> int:
    """Such lengths let oneDNN reuse the routines that it compiles for each shape."""
    unit = 1 << max(3, count.bit_length() - 4) if count < 4096 else 512
    return -(-count // unit) * unit
