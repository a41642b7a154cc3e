"""One step of the dual solver: move a minibatch's coefficients, all others held fixed.

A plain projected gradient step would be tiny, because kernel matrices have a few huge
eigenvalues. So the gradient is preconditioned by ``(K + rho I)^-1`` on the batch's own Gram matrix,
alternating with projection (Douglas-Rachford splitting). That is stable for any ``rho``.
"""

import torch
from torch import Tensor

from torchsvm.optim.duals import Duals, total

ITERATIONS, MAX_ROUNDS = 20, 5
RELAXATION = 1.7
PROJECTION_SHARE = 0.01  # of the gain, that the last projection may cost


def batch_step(batch: Duals, gram: Tensor, bias: Tensor, rho: Tensor) -> Tensor:
    """New coefficients for `batch`, feasible and no worse than its present ones."""
    inverse, rho = _preconditioner(gram, rho)
    slope = batch.target - batch.scores - bias
    offset = torch.baddbmm(batch.coef, slope - rho * batch.coef, inverse)
    inverse *= rho
    point = batch.coef + slope / rho - batch.move(bias, rho)
    feasible = batch.project(point, rho)
    for _ in range(MAX_ROUNDS):
        for _ in range(ITERATIONS):
            overshoot = torch.baddbmm(offset, point.lerp(feasible, 2), inverse).sub_(feasible)
            feasible = batch.project(point.add_(overshoot, alpha=RELAXATION), rho)
        change = feasible - batch.coef
        descent, curvature = total(slope * change), total(change @ gram * change)
        if batch.ridge is not None:
            descent -= total(batch.ridge * batch.coef * change)
            curvature += total(batch.ridge * change.square())
        gain = descent - curvature / 2
        if total(overshoot @ gram * overshoot).sum() <= PROJECTION_SHARE * gain.abs().sum():
            break
    # Whole steps leave exact zeros, so a step is cut short only if it would gain little.
    length = torch.where(curvature > 0, 1.5 * descent / curvature, 1).clamp_(0, 1)
    return batch.coef.lerp(feasible, length)


def _preconditioner(gram: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """``(gram + rho I)^-1``, with ``rho`` raised as far as an indefinite kernel needs."""
    while True:
        damped = gram.clone()
        damped.diagonal(dim1=1, dim2=2).add_(rho[:, 0])
        factor, failed = torch.linalg.cholesky_ex(damped.mT)
        if not failed.any():
            return torch.cholesky_inverse(factor).mT, rho
        if not damped.isfinite().all():
            raise ValueError("the kernel's values overflow or are NaN: scale the features")
        rho = torch.where(failed[:, None, None] > 0, 8 * rho, rho)
