"""How much the cells count beside the model of the whole space, judged on held-out rows."""

import torch
from torch import Tensor, nn

from torchsvm.tasks import Task

# The whole space's model always keeps a part, since it ranks the rows of cells that hold one class.
SHARES = 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
# The misfit favours an even blend more than accuracy does, so this much of its gain is given up.
LEANING = 0.1
LEAST_GAIN = 0.003  # of the misfit; on noisy labels that is about 0.1 point of accuracy
SLOPES = 0.1, 100.0, 48  # the range and the number that are tried: 16% apart
FAR_BEHIND = 2.0  # times the cells' misfit; eight times the landmarks never made up for that


def misfit(task: Task, scores: Tensor, y: Tensor, weight: Tensor) -> float:
    """The log loss of the margins, at their best scale. It varies less than the errors do."""
    margins = task.margins(scores, y)
    least, most, count = SLOPES
    slopes = least * (most / least) ** torch.linspace(0, 1, count, device=y.device).to(margins)
    return float((nn.functional.softplus(-slopes[:, None] * margins) @ weight).min())


def best_share(
    task: Task, whole: Tensor, local: Tensor, y: Tensor, weight: Tensor, are_costly: bool
) -> float:
    """It is 0 where cells that `are_costly` would not repay their time."""
    misfits = {share: misfit(task, whole.lerp(local, share), y, weight) for share in SHARES}
    gain = misfits[0.0] - (least := min(misfits.values()))
    if are_costly and gain < LEAST_GAIN * misfits[0.0]:
        return 0.0
    return max(SHARES[1], *(share for share in SHARES if misfits[share] <= least + LEANING * gain))


def is_far_behind(task: Task, whole: Tensor, local: Tensor, y: Tensor, weight: Tensor) -> bool:
    return misfit(task, whole, y, weight) > FAR_BEHIND * misfit(task, local, y, weight)
