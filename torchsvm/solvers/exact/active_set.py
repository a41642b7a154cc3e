"""Ends a tiny problem's descent, once it has nearly told which rows lie on the margin.

Their coefficients and the bias then solve a linear system. Where that pushes rows onto the margin
or off it, the system is solved again (Hintermueller, Ito and Kunisch, 2002). That may never end, so
a result counts only if it meets the optimality conditions.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torchsvm.solvers.exact.problems import Duals, take, total

TRIES = 6  # each costs about a fifth of a step
ROUNDINGS = 16  # added to the diagonal, so that copies of a row leave the system solvable


def exact_solution(
    duals: Duals, gram: Tensor, coef: Tensor, bias: Tensor, rho: Tensor, slack: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Coefficients and biases near those given, and which have no violation over `slack`.

    Args:
        duals: Whole problems with a free bias, at any earlier coefficients.
        gram: Their kernel values.
    """
    project = duals.projection(rho)
    target = torch.baddbmm(duals.target - duals.scores, duals.coef, gram)
    slope = torch.baddbmm(target, coef, gram, alpha=-1)
    aim = project(torch.addcdiv(coef, slope - bias, rho))
    for _ in range(TRIES):
        coef, bias = _on_the_margin(replace(duals, coef=aim, target=target), gram, bias)
        slope = torch.baddbmm(target, coef, gram, alpha=-1)
        aim = project(torch.addcdiv(coef, slope - bias, rho))
        move = aim - coef
        # Even a tiny move back inside the bounds may jolt the scores.
        worst = torch.cat([rho * move, move @ gram, rho * total(aim)], 2).abs_().amax(2, True)
        if (is_solved := worst <= slack).all():
            break
    return aim, bias, is_solved


def _on_the_margin(duals: Duals, gram: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients and the bias that put the free rows there, all others held fixed."""
    coef, is_free = duals.coef, duals.is_free()
    slope = torch.baddbmm(duals.target, coef, gram, alpha=-1).sub_(bias)
    if duals.tube is not None:
        slope.addcmul_(duals.tube, coef.sign(), value=-1)
    if duals.ridge is not None:
        slope.addcmul_(duals.ridge, coef, value=-1)
        gram = gram + duals.ridge[:, 0].diag_embed()
    mask, rows = is_free.to(coef).topk(max(1, int(is_free.sum(1).max())), sorted=False)
    size = rows.shape[1]
    # The last unknown is the bias's change. Rows that only fill up `rows` stay as they are.
    system = gram.new_ones(len(rows), size + 1, size + 1)
    system[:, :-1, :-1] = take(take(gram, rows).mT, rows)
    mask = torch.cat([mask, mask.amax(1, keepdim=True)], 1)
    system[:, -1, -1] = 0
    diagonal = system.mul_(mask[:, None] * mask[..., None]).diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + ROUNDINGS * torch.finfo(coef.dtype).eps).add_(1 - mask)
    wanted = torch.cat([take(slope, rows), -total(coef)], 2)[:, 0] * mask
    change = torch.linalg.solve_ex(system, wanted).result[:, None]
    return coef.scatter_add(2, rows[:, None], change[..., :-1]), bias + change[..., -1:]
