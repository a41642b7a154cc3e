"""Which rows go into a minibatch of the dual solver, and how many."""

import math

import torch
from torch import Tensor

from torchsvm.solvers.exact.pass_kernel import PassKernel

ROWS_PER_ROOT = 3.5  # a batch has this many times the root of the problem's rows
OVERHEAD_WORK = 3e7  # a step's fixed cost, as the summed cubes of its batch sizes
FIRST_LIMIT = 512  # rows; the Gram matrix of a larger batch leaves the cache
LEAST_SIZE, ROWS_PER_VECTOR = 192, 4  # below the first, a step costs about the same
LIMIT, MAX_GRAM = 2048, 1 << 24  # even for slow problems: rows, and 64 MB of kernel values


def choose_batch(
    move: Tensor,
    free: Tensor,
    kernel: PassKernel,
    size: int,
    generator: torch.Generator,
    is_padding: Tensor | None = None,
) -> Tensor:
    """Half rows on the margin, which can absorb what the others disturb, and half violators.

    Violators are drawn at random by how far they would `move`, as much for one side as the other.
    Where the margin has more rows than fit, the batch keeps to the neighbourhood of one violator:
    rows far apart cannot offset each other.
    """
    size = min(size, move.shape[2])
    noise = torch.empty_like(move[:, 0]).uniform_(1e-6, 1, generator=generator)
    sides = (move.clamp_min(0), move.clamp_max(0))
    up, down = (side.div_(side.sum(2, keepdim=True).abs_() + 1e-30) for side in sides)
    priority = up.sub_(down).sum(1).add_(1e-12).div_(noise)
    if is_padding is not None:
        priority.masked_fill_(is_padding, 0)
    kept = max(1, size // 2)
    if not free.is_cpu or free.sum(1).max() > kept:  # elsewhere, asking would make the host wait
        closeness = priority
        if kernel.tiles.traits.falls_with_distance:
            closeness = kernel.against_all(priority.argmax(1, keepdim=True))[:, 0]
            closeness = closeness.mul_(1 + 1e-3 * noise)  # separates ties
        nearest = torch.where(free, closeness, -1).topk(kept, sorted=False).values
        within = closeness >= nearest.amin(1, keepdim=True)
        free = free & within
        if kernel.tiles.traits.falls_with_distance:
            priority = torch.where(within, priority, priority * 1e-6)
    return priority.masked_fill_(free, torch.inf).topk(size, sorted=False).indices


def first_batch_size(problems: int, outputs: int, rows: int, on_cpu: bool) -> int:
    """Larger batches need fewer steps, but each costs the cube of its size to precondition."""
    size = max(ROWS_PER_ROOT * math.sqrt(rows), (OVERHEAD_WORK / problems) ** (1 / 3))
    size *= outputs**0.25  # all outputs share the preconditioner
    size = min(32 * max(1, round(size / 32)), FIRST_LIMIT)
    return size if on_cpu else larger_batch_size(larger_batch_size(size, problems), problems)


def useful_size(size: int, first_size: int, coef: Tensor) -> int:
    """Around a few support vectors, a batch's other rows would only slow its iterations."""
    if size <= LEAST_SIZE or size > first_size:  # a slow problem has been given more
        return size
    wanted = ROWS_PER_VECTOR * int(coef.any(1).sum(1).max())
    return min(size, max(LEAST_SIZE, 64 * math.ceil(wanted / 64)))


def larger_batch_size(size: int, problems: int) -> int:
    return max(size, min(2 * size, LIMIT, math.isqrt(MAX_GRAM // problems)))
