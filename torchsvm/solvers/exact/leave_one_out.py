"""The scores that training rows would have had without their own coefficients.

Were a row left out, the rows on the margin would take over as much of its part as they can. What
they cannot is its squared distance from their span in the kernel's feature space (Vapnik and
Chapelle, 2000). Rows off the margin help too, but less the further they are from it.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchsvm.linalg import invert_factor, product
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.solvers.exact.problems import Duals, take
from torchsvm.tiles.positions import positions

HELPERS_OFF_THE_MARGIN = 48  # enough to span a linear model's few free rows' surroundings
SMALL_MATRIX_COST = 2000  # rows' worth; small factorisations run far under full speed
VALUE_COST = 50  # of a kernel value, in multiply-adds
# A row near its bound helps less (Chapelle and others, 2002). This is the share of the scores'
# deviation that it counts as off the margin; more would overlook the rows that then come free.
RELUCTANCE, MOST_RELUCTANCE = 0.35, 0.03
RIDGE = 1e-4  # of a row's own kernel value; above the rounding of float32 tiles
ABSENT = 1e12  # a ridge that keeps padding from helping


def cost(duals: Duals) -> Tensor:
    """The multiply-adds that `left_out_scores` takes for each problem of one output."""
    helpers = (duals.is_free().sum(1) + HELPERS_OFF_THE_MARGIN).clamp_max(duals.coef.shape[2])
    support = duals.coef.count_nonzero((1, 2))
    return (
        helpers.square() * (support + SMALL_MATRIX_COST)
        + VALUE_COST * support * duals.coef.shape[2]
    )


def left_out_scores(duals: Duals, bias: Tensor, kernel: PassKernel) -> Tensor:
    """For problems of one output, bias included. NaN where the kernel is not definite."""
    coef, is_free = duals.coef, duals.is_free()[:, None]
    everywhere = torch.arange(coef.shape[2], device=coef.device).expand(len(coef), -1)
    duals = replace(duals, scores=kernel.effect(coef, everywhere))  # screened rows' are out of date
    deviation = (duals.scores - duals.scores.median(2, keepdim=True).values).abs().mean(2, True)
    typical = coef.abs().sum(2, keepdim=True) / coef.count_nonzero(2)[:, None].clamp_min(1)
    distance = duals.distance_to_margin(bias)[:, None].masked_fill(is_free, 0)
    count = min(int(is_free.sum(2).max()) + HELPERS_OFF_THE_MARGIN, coef.shape[2])
    helpers = distance[:, 0].topk(count, largest=False, sorted=False).indices
    room = torch.minimum(coef - duals.lower, duals.upper - coef).where(is_free, typical)
    ridge = (2 * distance + (RELUCTANCE * deviation).clamp_max(MOST_RELUCTANCE)) / room.clamp_min(
        1e-30
    )
    ridge = take(ridge if duals.ridge is None else ridge + duals.ridge, helpers).double()
    gram = kernel.gram(helpers).double()
    lengths = gram.diagonal(dim1=1, dim2=2)
    rounding = RIDGE * torch.finfo(coef.dtype).eps / torch.finfo(torch.float32).eps
    ridge = (ridge + max(rounding, 1e-12) * lengths[:, None].abs()).clamp_(1e-30, ABSENT)
    lengths += ridge[:, 0]
    root = torch.zeros_like(gram)
    failed = invert_factor(gram, root)

    # The helpers' coefficients must sum to what is left out, since the bias is free.
    ones = root.sum(1, keepdim=True)
    firmness = ones.square().sum(2, keepdim=True)
    balance = product(ones, root)
    own = 1 / (root.square().sum(2)[:, None] - balance.square() / firmness).clamp_min(1e-30) - ridge
    others = positions(coef[:, 0] != 0)
    seen = kernel.between(others, helpers).double() @ root
    span = kernel.diagonal(others).double() - seen.square().sum(2)
    span = span[:, None] + (1 - product(ones, seen)).square() / firmness
    # A new row does not unbalance the classes as a missing one does, so that part is taken off.
    give = (1 / ridge).sum(2, keepdim=True)
    spans = torch.zeros_like(coef).scatter_(2, others[:, None], (span - 1 / give).to(coef))
    own -= 1 / (give - 1 / ridge).clamp_min(1 / ABSENT)
    spans.scatter_(2, helpers[:, None], own.to(coef))
    scores = duals.scores + bias - coef * spans.clamp_min(0)
    return scores.masked_fill_(failed[:, None, None], torch.nan)
