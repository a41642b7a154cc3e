"""How much the cells count beside the model of the whole space, judged on held-out rows."""

from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.linalg import chunks
from torchsvm.nn.svm import SVM
from torchsvm.tasks import Task
from torchsvm.tiles.local_scorer import scorer_of

# The whole space's model always keeps a part, since it ranks the rows of cells that hold one class.
SHARES = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
# The misfit favours an even blend more than accuracy does, so this much of its gain is given up.
LEANING = 0.1
LEAST_GAIN = 0.003  # of the misfit; on noisy labels that is about 0.1 point of accuracy
SLOPES = 0.1, 100.0, 48  # the range and the number that are tried: 16% apart
FAR_BEHIND = 2.0  # times the cells' misfit; eight times the landmarks never made up for that


def misfits(task: Task, whole: SVM, local: SVM, x: Any, y: Tensor, weight: Tensor) -> list[float]:
    """For each of the `SHARES`, the log loss of the margins at their best scale.

    It varies less than the errors do.
    """
    scorers, parts = (scorer_of(whole), scorer_of(local)), []
    for rows, targets in zip(chunks(x, size := scorers[1].chunk_rows), y.split(size), strict=True):
        first, second = (scorer(rows) for scorer in scorers)
        parts.append(torch.stack([task.margins(first.lerp(second, s), targets) for s in SHARES]))
    least, most, count = SLOPES
    slopes = least * (most / least) ** torch.linspace(0, 1, count, device=y.device).to(weight)
    losses = (nn.functional.softplus(-slopes[:, None] * margins) for margins in torch.cat(parts, 1))
    return [float((loss @ weight).min()) for loss in losses]


def best_share(misfits: list[float], are_costly: bool) -> float:
    """It is 0 where cells that `are_costly` would not repay their time."""
    gain = misfits[0] - (least := min(misfits))
    if are_costly and gain < LEAST_GAIN * misfits[0]:
        return 0.0
    good = (
        s for s, misfit in zip(SHARES, misfits, strict=True) if misfit <= least + LEANING * gain
    )
    return max(SHARES[1], *good)


def is_far_behind(misfits: list[float]) -> bool:
    return misfits[0] > FAR_BEHIND * misfits[-1]
