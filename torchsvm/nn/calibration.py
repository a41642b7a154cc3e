"""Probabilities from SVM scores."""

import math

import torch
from torch import Tensor, nn

from torchsvm.functional.precision import at_least_float32
from torchsvm.functional.strategies import pair_columns
from torchsvm.nn.notes import read_notes

LEAD = 1e-4  # in log probability, of the predicted class over any other
FIT_VALUES = 1 << 22


class Calibration(nn.Module):
    """Turns the scores of an `SVMHead` or `SVM` into probabilities.

    A class that leads a rival by ``t`` beats it with probability ``sigmoid(slope * t)``, and

        p(class) ~ (1 + sum over rivals of exp(-slope * t)) ^ -power.

    For class scores this is a softmax with a temperature. The predicted class is always the most
    probable one.

    >>> scores = torch.tensor([[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]])
    >>> Calibration().fit(scores, torch.tensor([0, 1, 1]))(scores).argmax(1)
    tensor([0, 1, 0])
    """

    slope: Tensor
    power: Tensor

    def __init__(self, slope: float = 1.0, power: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("slope", torch.tensor(float(slope)))
        self.register_buffer("power", torch.tensor(float(power)))

    def forward(self, scores: Tensor, pair_scores: Tensor | None = None) -> Tensor:
        """``(..., classes)`` probabilities. One-vs-one votes bring their pair scores with them."""
        pair_scores = _pair_scores(scores, pair_scores)
        logits = _logits(scores, pair_scores, self.slope, self.power)
        # Votes and coupled probabilities can rank a close call differently; the votes decide.
        predicted = scores.argmax(-1, keepdim=True)
        rival = logits.scatter(-1, predicted, -math.inf).amax(-1, keepdim=True)
        lead = torch.maximum(logits.gather(-1, predicted) - rival, torch.full_like(rival, LEAD))
        return (logits - rival).scatter(-1, predicted, lead).softmax(-1)

    def fit(
        self,
        scores: Tensor,
        labels: Tensor,
        pair_scores: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> "Calibration":
        """Minimise the log loss of ``(n, classes)`` scores, on rows that were not trained on."""
        pair_scores = _pair_scores(scores, pair_scores)
        count, classes = scores.shape
        if not count or labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"calibration needs rows with labels from 0 to {classes - 1}")
        width = classes if pair_scores is None else classes**2
        kept = slice(None, None, 1 + count * width // FIT_VALUES)
        with torch.inference_mode(False), torch.enable_grad():
            weight = torch.ones_like(labels) if weight is None else weight
            scores, labels, weight = (x[kept].detach().clone() for x in (scores, labels, weight))
            pair_scores = None if pair_scores is None else pair_scores[kept].detach().clone()
            size = (scores if pair_scores is None else pair_scores).double().std().nan_to_num(1)
            logs = torch.zeros(2, dtype=torch.float64, device=scores.device, requires_grad=True)
            scale = torch.stack([2 / size.clamp_min(1e-12), torch.ones_like(size)])
            optimizer = torch.optim.LBFGS([logs], max_iter=40, line_search_fn="strong_wolfe")

            def log_loss() -> Tensor:
                optimizer.zero_grad()
                logits = _logits(scores, pair_scores, *(logs.exp() * scale))
                # Platt's prior: with no error among n rows, expect one in about n.
                losses = nn.functional.cross_entropy(
                    logits, labels, reduction="none", label_smoothing=1 / (count + 2)
                )
                loss = (losses * weight).sum() / weight.sum() + logs.square().sum() / (4 * count)
                loss.backward()
                return loss

            optimizer.step(log_loss)
        slope, power = logs.detach().exp() * scale
        self.slope.fill_(float(slope))
        self.power.fill_(float(power))
        return self

    @classmethod
    def from_margins(cls, margins: Tensor) -> "Calibration":
        """The slope with the least logistic loss on leads of true classes over their rivals."""
        size = float(margins.abs().mean()) if len(margins) else 0.0
        if not size > 0:
            return cls()
        slopes = torch.logspace(-1.5, 2, 48, device=margins.device) / size
        leads = slopes[:, None] * margins
        losses = nn.functional.softplus(-leads).mean(1) + leads.mean(1) / (len(margins) + 2)
        return cls(float(slopes[losses.argmin()]))


def _pair_scores(scores: Tensor, given: Tensor | None) -> Tensor | None:
    return read_notes(scores)[1] if given is None else given


def _logits(scores: Tensor, pair_scores: Tensor | None, slope: Tensor, power: Tensor) -> Tensor:
    if pair_scores is None:
        return at_least_float32(scores) * (slope * power)
    classes = scores.shape[-1]
    positions = torch.arange(classes, device=scores.device)
    side = torch.where(positions[:-1] >= positions[:, None], 1, -1)
    leads = at_least_float32(pair_scores)[..., pair_columns(classes, scores.device)] * side
    return -power * nn.functional.pad(-slope * leads, (0, 1)).logsumexp(-1)
