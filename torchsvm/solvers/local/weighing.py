"""How much the cells count beside the model of the whole space, judged on held-out rows."""

from typing import Any

import torch
from torch import Tensor

from torchsvm.linalg import chunks
from torchsvm.nn.svm import SVM
from torchsvm.tasks import Task
from torchsvm.tiles.local_scorer import scorer_of

# The whole space's model always keeps a part, since it ranks the rows of cells that hold one class.
SHARES = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
# The misfit favours an even blend more than accuracy does, so this much of its gain is given up.
LEANING = 0.1
LEAST_GAIN = 0.003  # of the misfit; on noisy labels that is about 0.1 point of accuracy
FAR_BEHIND = 2.0  # times the cells' misfit; eight times the landmarks never made up for that


def misfits(task: Task, whole: SVM, local: SVM, x: Any, y: Tensor, weight: Tensor) -> list[float]:
    """The task's misfit for each of the `SHARES`."""
    scorers, sums = (scorer_of(whole), scorer_of(local)), weight.new_zeros(())
    size = scorers[1].chunk_rows
    for rows, targets, factors in zip(
        chunks(x, size), y.split(size), weight.split(size), strict=True
    ):
        first, second = (scorer(rows) for scorer in scorers)
        losses = (task.misfit(first.lerp(second, share), targets) for share in SHARES)
        sums = sums + torch.stack([loss.to(factors) @ factors for loss in losses])
    return sums.amin(1).tolist()


def best_share(misfits: list[float], must_gain: bool) -> float:
    """It is 0 where cells `must_gain`, and would not repay their time."""
    gain = misfits[0] - (least := min(misfits))
    if must_gain and gain < LEAST_GAIN * misfits[0]:
        return 0.0
    good = (
        s for s, misfit in zip(SHARES, misfits, strict=True) if misfit <= least + LEANING * gain
    )
    return max(SHARES[1], *good)


def is_far_behind(misfits: list[float]) -> bool:
    return misfits[0] > FAR_BEHIND * misfits[-1]
