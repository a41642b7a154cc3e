"""Nearly solves tiny linear problems, whose singular Gram matrices stall the other steps.

The coefficients stay strictly inside their bounds, behind a barrier that each Newton step lowers
(primal-dual path following). A step solves a system of the rows' width (Ferris and Munson, 2002).
"""

import torch
from torch import Tensor, nn

from torchsvm.solvers.exact.problems import Duals

MOST_STEPS = 40  # a dozen are usual
GAP = 1e-5  # of the coefficients' sum; then it is plain which rows are on the margin
REACH = 0.99  # of the way to the nearest bound
FIRST_SHRINKING, MOST_SHRINKING = 0.2, 0.05  # factors on the barrier; bolder ones shorten the steps


def suits(duals: Duals, rows: Tensor) -> bool:
    """For the plain hinge, whose bounds are finite, on more rows than features."""
    is_narrow = rows.is_floating_point() and rows.shape[2] < rows.shape[1] / 2
    return is_narrow and duals.ridge is None and duals.tube is None


def near_solution(duals: Duals, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients and the bias, for whole float64 problems and their stacked `rows`."""
    lower, upper = duals.lower, duals.upper
    is_real = upper > lower
    rows = nn.functional.pad(rows, (0, 1), value=1.0).mul_(is_real.mT)  # for the bias
    penalty = torch.eye(rows.shape[2], dtype=rows.dtype, device=rows.device)
    penalty[-1, -1] = 0
    target, half = duals.target * is_real, (upper - lower).where(is_real, 1) / 2
    # For each row: its room to fall and to rise, and then the forces of those two bounds.
    state = torch.cat([half, half, torch.ones_like(half), torch.ones_like(half)], 1)
    (room, force), signs = state.chunk(2, 1), rows.new_tensor([[1.0], [-1.0]])
    shrinking, weights = rows.new_tensor(FIRST_SHRINKING), torch.zeros_like(rows[:, :1].mT)
    for _ in range(MOST_STEPS):
        coef, barrier = lower + room[:, :1], (room * force).mean((1, 2), keepdim=True)
        is_open = barrier > GAP * (coef * is_real).abs_().mean(2, keepdim=True)
        if not is_open.any():
            break
        aim, ratio = barrier * shrinking / room, force / room
        give, pull = ratio.sum(1, keepdim=True).reciprocal_(), target + signs.T @ aim
        system = torch.baddbmm(penalty, rows.mT * give, rows)
        weights = torch.linalg.solve_ex(system, rows.mT @ coef.addcmul(pull, give).mT).result
        move = pull.baddbmm_(weights.mT, rows.mT, alpha=-1).mul_(give) * signs
        change = torch.cat([move, aim.sub_(force).addcmul_(ratio, move, value=-1)], 1)
        length = -REACH / (change / state).amin((1, 2), keepdim=True).clamp_max_(-REACH)
        state.addcmul_(change, length * is_open)
        shrinking = (1 - length).square_().clamp_min_(MOST_SHRINKING)
    return coef * is_real, weights[:, -1:]
