"""The scores that a descent's rows would have had, had they not been trained on."""

import torch
from torch import Tensor

from torchsvm.solvers.exact import leave_one_out
from torchsvm.solvers.exact.descent import COMPARED_ROWS, DualDescent
from torchsvm.solvers.exact.measures import moments
from torchsvm.solvers.exact.pass_kernel import PassKernel
from torchsvm.solvers.exact.problems import Duals, take
from torchsvm.tiles.positions import positions

FEW_ROWS = 300  # in a class; a quarter of them makes a model much like the final one


def unseen_scores(descent: DualDescent, duals: Duals, bias: Tensor, spare_work: float) -> Tensor:
    """For the descent's `result`. They include the bias, and are NaN if unknown.

    The scores that most rows had before the last pass cost nothing, but a sample's model stands in
    badly where a class has few rows. There, `spare_work` goes into better ones.
    """
    size = descent.size
    unseen = torch.full_like(duals.scores, torch.nan)
    if 0 < (first := size - descent.early_scores.shape[2]) < size:
        mean, deviation = moments(_first_scores(descent, min(first, COMPARED_ROWS)))
        unseen[..., first:] = descent.early_scores * deviation + mean + bias
    outputs = duals.coef.shape[1]
    single = duals.map(lambda values: values.flatten(0, 1)[:, None])
    single.sums_to_zero, bias = False, bias.reshape(-1, 1, 1)
    smaller = torch.minimum((single.upper > 0).sum((1, 2)), (single.lower < 0).sum((1, 2)))
    wanted = ((smaller < FEW_ROWS) | (first == size)).nonzero()[:, 0]
    wanted = wanted[smaller[wanted].argsort(stable=True)]
    chosen = wanted[leave_one_out.cost(single)[wanted].cumsum(0) <= spare_work]
    flat = unseen.view(-1, 1, size)
    for some in chosen.split(1 if descent.is_ragged else len(chosen)) if len(chosen) else ():
        kernel = PassKernel(descent.tiles, descent.embed(descent.rows[some // outputs]))
        scores = leave_one_out.left_out_scores(single.only(some), bias[some], kernel)
        flat[some] = torch.where(scores.isnan(), flat[some], scores)
    return unseen


def _first_scores(descent: DualDescent, count: int) -> Tensor:
    """Computed afresh, since screened rows' are out of date."""
    coef, tiles, rows = descent.duals.coef, descent.tiles, descent.rows
    support = positions(coef.any(1))
    parts = take(coef, support), rows.gather(1, support), rows[:, :count]
    depth = 1 if descent.is_ragged else len(coef)  # spares a copy of all support vectors
    return torch.cat(
        [
            tiles.expand(own, tiles.as_centres(descent.embed(centres)), descent.embed(some))
            for own, centres, some in zip(*(part.split(depth) for part in parts), strict=True)
        ]
    )
