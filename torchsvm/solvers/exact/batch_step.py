"""One step of the dual solver: move a minibatch's coefficients, all others held fixed.

A single projected gradient step would be tiny, because kernel matrices have a few huge
eigenvalues. So a step is many of them, with momentum, on the batch's own Gram matrix. Where even
that would take too many, the matrix is factorised instead.
"""

import math

import torch
from torch import Tensor

from torchsvm.linalg import affine
from torchsvm.solvers.exact.problems import Duals
from torchsvm.solvers.exact.splitting import splitting_step

LEAST_ITERATIONS, ITERATIONS_PER_ROOT = 8, 6.0  # root of the batch's condition number
TUBE_ITERATIONS_PER_ROOT = 10.0  # a regression keeps more of its rows between their bounds
# What `splitting_step` costs, in iterations of ours. Joint strategies pay mostly for projecting.
MOST_ITERATIONS, MOST_JOINT_ITERATIONS = 200, 25
CURVATURE_SHARE = 0.8  # momentum is stable down to three quarters of the true curvature
CACHED_VALUES = 1 << 20  # of the Gram matrices that are iterated on together
MOST_OVERSHOOT = 0.1  # of a step; from about five times that, steps grow without end
MOST_DAMPING = 4  # in diagonals; tiny coefficients would otherwise hold a step back


def batch_step(
    batch: Duals,
    gram: Tensor,
    bias: Tensor,
    rho: Tensor,
    slack: Tensor,
    is_convex: bool,
    like_condition: float | None = None,
) -> tuple[Tensor, Tensor]:
    """New coefficients for `batch`, and its condition number. It uses up `gram`.

    See `splitting_step` for `slack`. A `like_condition` spares the wait for the batch's own.
    """
    slope = batch.target - batch.scores - bias
    # By Gershgorin's theorem, the diagonal matrix of these sums is at least `gram`.
    curvature = gram.abs().sum(2)[:, None].mul_(CURVATURE_SHARE)
    # No direction matters that is flatter than `rho`, and the flattest is under the diagonal.
    diagonal = gram.diagonal(dim1=1, dim2=2).abs().mean()
    flattest = rho.minimum(diagonal)
    condition = (curvature / flattest).mean()
    per_root = ITERATIONS_PER_ROOT if batch.tube is None else TUBE_ITERATIONS_PER_ROOT
    iterations = LEAST_ITERATIONS + per_root * math.sqrt(like_condition or condition)
    affordable = MOST_JOINT_ITERATIONS if batch.sums_to_zero else MOST_ITERATIONS
    if not math.isfinite(iterations) or (is_convex and iterations > affordable):
        damping = rho.minimum(MOST_DAMPING * diagonal)
        parts = gram, slope, damping, slack
        if _rounding_would_grow(curvature, damping):
            wide = splitting_step(batch.map(Tensor.double), *map(Tensor.double, parts))
            return wide.to(gram), condition
        return splitting_step(batch, *parts), condition
    curvature = curvature.maximum(rho / 100)
    return momentum_step(batch, gram, slope, curvature, int(min(iterations, affordable))), condition


def _rounding_would_grow(curvature: Tensor, damping: Tensor) -> bool:
    """Rounding in the inverse, times the largest curvature, is how far a step may overshoot."""
    if curvature.dtype == torch.float64:
        return False
    rounding = torch.finfo(curvature.dtype).eps * math.sqrt(curvature.shape[2])
    return bool(rounding * (curvature / damping).mean(2).max() > MOST_OVERSHOOT)


def momentum_step(
    batch: Duals, gram: Tensor, slope: Tensor, curvature: Tensor, iterations: int
) -> Tensor:
    """Nesterov's accelerated projected gradient, with a step size for each row."""
    depth = max(2, CACHED_VALUES // gram[0].numel()) if gram.is_cpu else len(gram)
    if len(gram) > depth:
        count = -(-len(gram) // depth)
        runs = (slice(len(gram) * i // count, len(gram) * (i + 1) // count) for i in range(count))
        parts = ((batch.only(i), gram[i], slope[i], curvature[i]) for i in runs)
        return torch.cat([momentum_step(*part, iterations) for part in parts])
    descend = gram.div_(-curvature)
    descend.diagonal(dim1=1, dim2=2).add_(1)
    coef = ahead = batch.coef
    offset = coef + slope / curvature - coef @ descend
    project = batch.projection(curvature)
    for done in range(iterations):
        last, coef = coef, project(affine(ahead, descend, offset))
        ahead = last.lerp(coef, 1 + done / (done + 1))
    return coef
