"""Bringing coefficients back inside their bounds without jolting the scores.

On a badly conditioned kernel, even a tiny change in one coefficient moves every score, so
`splitting_step` leaves some just outside. Here the rows on the margin make up for the change.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from torchsvm.linalg import product
from torchsvm.solvers.exact.batch_choice import LIMIT
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.solvers.exact.problems import Duals, take
from torchsvm.solvers.exact.splitting import damped_inverse
from torchsvm.tiles.positions import positions

ROUNDS = 8  # each can push further rows against their bounds, which the next makes up for


def feasible_neighbours(
    duals: Duals, move: Tensor, kernel: PassKernel, rho: Tensor, stiffness: Tensor
) -> Iterator[Duals]:
    """Duals inside their bounds, with scores ever closer to those of `duals`."""
    bounds = replace(duals, ridge=None, tube=None)
    everywhere = torch.arange(move.shape[2], device=move.device).expand(len(move), -1)
    aim = duals.coef + move
    coef = torch.where((aim <= duals.lower) | (aim >= duals.upper), aim, duals.coef)
    for _ in range(ROUNDS):
        coef = bounds.project(coef, rho)
        change = coef - duals.coef
        shift = kernel.effect(change, everywhere)
        yield replace(duals, coef=coef, scores=duals.scores + shift)
        shift += stiffness * change.sum(2, keepdim=True)
        is_free, coef = (coef > duals.lower) & (coef < duals.upper) & (coef != 0), coef.clone()
        for output in range(coef.shape[1]):
            one = slice(output, output + 1)
            rows = positions(is_free[:, output], at_least=1)
            if rows.shape[1] > LIMIT:  # so many would cost their cube; the most jolted will do
                rows = shift[:, output].abs().where(is_free[:, output], -1).topk(LIMIT).indices
            mask = take(is_free[:, one], rows)
            gram = kernel.gram(rows).add_(stiffness) * mask * mask.mT
            amends = product(take(shift[:, one], rows) * mask, damped_inverse(gram, rho)[0])
            coef[:, one].scatter_add_(2, rows[:, None], -amends)
