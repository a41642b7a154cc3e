"""A step for ill-conditioned batches, at the price of a factorisation.

The gradient is preconditioned by ``(K + rho I)^-1`` on the batch's own Gram matrix, alternating
with projection (Douglas-Rachford splitting). That is stable for any ``rho``.
"""

import torch
from torch import Tensor

from torchsvm.linalg import affine, invert_factor, product
from torchsvm.solvers.exact.problems import Duals, total

ITERATIONS, MAX_ROUNDS = 20, 4
JOINT_ITERATIONS, TUBE_ITERATIONS = 10, 30  # joint projections are slow; a tube has more corners
RELAXATION = 1.7  # over-relaxing converges sooner, and is stable under 2
PROJECTION_SHARE = 0.05  # of the step's effect on the model, that the last projection may add
OUTLYING = 100  # times the usual squared length
INERTIA = 3.0  # a row held by a third of the largest error starts to count as fixed
MAX_INERTIA = 1e3  # with more, a row that was misjudged could not move in this step


def splitting_step(batch: Duals, gram: Tensor, slope: Tensor, rho: Tensor, slack: Tensor) -> Tensor:
    """New coefficients for `batch`.

    They are projected onto their bounds, which leaves exact zeros, unless that would jolt the
    scores: by more than `slack`, and by more than a small share of the step itself. Then they stay
    just outside, and a later step brings them in.
    """
    # Padding is no part of the model, so it must never stray from zero, even briefly.
    is_real = (batch.upper > batch.lower).any(1, keepdim=True)
    if not (is_real.is_cpu and is_real.all()):  # elsewhere, asking would make the host wait
        gram, slope = gram * is_real * is_real.mT, slope * is_real
    inverse, rho = damped_inverse(gram, rho * _inertia(batch, slope, rho) * _bulk(batch, gram))
    offset = torch.baddbmm(batch.coef, slope - rho * batch.coef, inverse)
    inverse *= rho.mT
    point, project = batch.coef + slope / rho, batch.projection(rho)
    feasible = project(point)
    iterations = ITERATIONS if batch.tube is None else TUBE_ITERATIONS
    for _ in range(MAX_ROUNDS):
        for _ in range(JOINT_ITERATIONS if batch.sums_to_zero else iterations):
            smooth = affine(point.lerp(feasible, 2), inverse, offset)
            feasible = project(point.add_(smooth - feasible, alpha=RELAXATION))
        jolt, step = feasible - smooth, smooth - batch.coef
        shift = jolt @ gram
        is_minor = total(shift * jolt) <= PROJECTION_SHARE * total(step @ gram * step)
        is_gentle = is_minor | (shift.abs().amax((1, 2), keepdim=True) <= slack)
        if is_gentle.all():
            return feasible
    return torch.where(is_gentle, feasible, smooth)


def is_nearly_definite(gram: Tensor, rho: Tensor) -> bool:
    """Whether ``rho`` dwarfs any negative eigenvalues, as `splitting_step` needs it to."""
    return not invert_factor(_damped(gram, rho / 4), torch.zeros_like(gram)).any()


def _inertia(batch: Duals, slope: Tensor, rho: Tensor) -> Tensor | float:
    """A factor on each row's ``rho``: large for rows held against a bound by more than any error.

    Such rows will not move, and telling the preconditioner so saves it many iterations.
    """
    if batch.sums_to_zero:
        return 1.0
    point = batch.coef + slope / rho
    feasible = batch.project(point, rho)
    is_held = (feasible == batch.lower) | (feasible == batch.upper)
    beyond = (point - feasible).abs_()
    if batch.tube is not None:  # zero holds a row too, until its point leaves the tube
        beyond, is_held = beyond.sub_(batch.tube / rho).abs_(), is_held | (feasible == 0)
    held = (beyond * is_held).amin(1, keepdim=True)
    error = (feasible - batch.coef).abs_().amax((1, 2), keepdim=True)
    return (INERTIA * held / (error + 1e-30)).square_().add_(1).clamp_max_(MAX_INERTIA)


def _bulk(batch: Duals, gram: Tensor) -> Tensor | float:
    """A factor on the ``rho`` of outliers that no row can offset: their coefficients are tiny."""
    lengths = gram.diagonal(dim1=1, dim2=2).abs()[:, None]
    usual = lengths.where(lengths > 0, torch.nan).nanmedian(2, keepdim=True).values
    excess = (lengths / (OUTLYING * usual)).nan_to_num_(1)
    if excess.is_cpu and not (excess > 1).any():
        return 1.0
    classes = batch.target.argmax(1) if batch.target.shape[1] > 1 else batch.target[:, 0]
    opposed = torch.where(classes[:, None] == classes[..., None], -gram, gram).clamp_min_(0)
    return excess.minimum(lengths / (opposed.sum(1, keepdim=True) + 1e-30)).clamp_min_(1)


def _damped(gram: Tensor, rho: Tensor) -> Tensor:
    damped = gram.clone()
    damped.diagonal(dim1=1, dim2=2).add_(rho[:, 0])
    return damped


def damped_inverse(gram: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """``(gram + rho I)^-1``, with ``rho`` raised until that is positive definite."""
    # Rounding may lower an eigenvalue by this much, and the steps would then grow without end.
    rounding = gram.shape[1] * torch.finfo(gram.dtype).eps
    rho = rho.maximum(rounding * gram.diagonal(dim1=1, dim2=2)[:, None])
    while True:
        root = torch.zeros_like(gram)
        failed = invert_factor(_damped(gram, rho), root)
        if not failed.any():
            return product(root, root), rho
        if not (gram.isfinite().all() and rho.isfinite().all() and rho.all()):
            raise ValueError("the kernel's values overflow or are NaN: scale the features")
        rho = torch.where(failed[:, None, None], 4 * rho, rho)
