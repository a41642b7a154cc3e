"""How far a stack of dual problems is from its optimum."""

from torch import Tensor

from torchsvm.solvers.exact.problems import total

IMBALANCE_COST = 0.075  # what a nonzero sum of coefficients counts for in the error
USUAL_DEVIATION = 0.25  # of the scores in a pass; with less, the tolerance falls as its square
LEAST_SPREAD = 0.01  # there the default tolerance has become LIBSVM's
FINEST_RANKING = 1e-4  # a tenth of that; steps would stall on float32's rounding soon after


def violation(move: Tensor, rho: Tensor, imbalance: Tensor | None) -> Tensor:
    """Each problem's typical violation of the optimality conditions. A bias has an `imbalance`."""
    typical = rho * total(move.square()) / (total(move.abs()) + 1e-30)
    if imbalance is not None:
        typical = typical.maximum(rho * imbalance.abs().amax(1, keepdim=True) * IMBALANCE_COST)
    return typical.flatten()


def spread(scores: Tensor) -> Tensor:
    """A factor on each problem's tolerance: scores that lie close together must still rank."""
    if scores.shape[1] == 1:
        deviation = (scores - scores.mean(2, keepdim=True)).abs_().mean((1, 2))
    else:  # most of many outputs always lie near -1; what counts is how a row's differ
        deviation = (scores.amax(1) - scores.amin(1)).mean(1) / 2
    return deviation.div_(USUAL_DEVIATION).square_().clamp_(LEAST_SPREAD, 1)


def least_spread(tolerance: float) -> float:
    """Ranking does not tighten a tolerance that is already fine."""
    return min(1, FINEST_RANKING / tolerance)


def violates(move: Tensor, rho: Tensor, beyond: float = 1e-4) -> Tensor:
    """``(problems, rows)``: which rows violate the optimality conditions by more than this."""
    return move.abs().amax(1) * rho[:, 0] > beyond


def moments(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the mean deviation, by which two passes' scores for the same rows compare."""
    mean = scores.mean(2, keepdim=True)
    return mean, (scores - mean).abs_().mean(2, keepdim=True).clamp_min_(1e-30)
