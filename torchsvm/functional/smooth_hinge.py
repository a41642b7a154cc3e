"""The default loss: the Crammer-Singer hinge with its corners rounded."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from torchsvm.precision import at_least_float32

# Chosen on held-out rows, so that learning rates tuned for cross-entropy carry over; the command is
# `python scripts/benchmarks heads --validate`. Cross-entropy too is near 0 at this lead.
SMOOTH_MARGIN = 8.0
# margin / temperature. The soft maximum exceeds the best rival by at most T log(classes), which
# this keeps under half the margin for 1,000 classes.
SHARPNESS = 16.0
FAST_PATH_ENTRIES = 2**14  # on fewer scores, the plain form has the lower fixed cost


def smooth_hinge_losses(scores: Tensor, labels: Tensor, margin: float = SMOOTH_MARGIN) -> Tensor:
    """A squared hinge on each row's lead over its strongest rivals, which turns linear far out::

        lead = s_y - T log sum_{j != y} exp(s_j / T)        with T = margin / 16
        v    = max(0, margin - lead)
        loss = v^2 / (4 margin) if v < 2 margin else v - margin

    It is convex, and zero past the margin. As in cross-entropy, the gradient is at most 1 on the
    true class and at most 1 on all the others together, however many there are.

    >>> smooth_hinge_losses(torch.tensor([[9.0, 1.0], [0.0, 0.0]]), torch.tensor([0, 0]))
    tensor([0., 2.])
    """
    labels, temperature = labels[:, None], margin / SHARPNESS
    # Compilers fuse the plain form themselves.
    if torch.compiler.is_compiling() or scores.numel() < FAST_PATH_ENTRIES:
        lead = _lead(scores, labels, temperature)
    else:
        lead = _FastLead.apply(scores, labels, temperature * math.log(2))[0]
    return _rounded_hinge(lead, margin).squeeze(1)


def smooth_hinge_losses_by_label(scores: Tensor, margin: float) -> Tensor:
    """``(N, classes)``: entry ``k`` is `smooth_hinge_losses` with every label ``k``."""
    temperature = margin / SHARPNESS
    top, best = scores.detach().max(1, keepdim=True)
    gaps = scores - top
    terms = (gaps / temperature).exp()
    # Taking the top class's own term off the sum would cancel every digit, so it goes separately.
    rivals = terms.sum(1, keepdim=True) - terms.scatter(1, best, 0.0)
    leads = (gaps - temperature * rivals.log()).scatter(1, best, _lead(scores, best, temperature))
    return _rounded_hinge(leads, margin)


def _rounded_hinge(lead: Tensor, margin: float) -> Tensor:
    target = torch.full_like(lead, margin)
    return smooth_l1_loss(lead.clamp_max(margin), target, reduction="none", beta=2 * margin)


def _scaled_rivals(scores: Tensor, labels: Tensor, scale: float) -> Tensor:
    # The lowest finite number, not -inf, so that a row whose rivals are all masked stays finite.
    scaled = at_least_float32(scores) * scale
    return scaled.scatter_(1, labels, torch.finfo(scaled.dtype).min)


def _lead(scores: Tensor, labels: Tensor, temperature: float) -> Tensor:
    rivals = _scaled_rivals(scores, labels, 1 / temperature).logsumexp(1, keepdim=True)
    return scores.gather(1, labels) - temperature * rivals


def _rival_terms(scores: Tensor, labels: Tensor, unit: float) -> tuple[Tensor, Tensor]:
    """``2^(s_j / unit - top)`` for each rival, and ``top``. exp2 is several times exp's speed."""
    terms = _scaled_rivals(scores, labels, 1 / unit)
    top = terms.detach().amax(1, keepdim=True)
    return terms.sub_(top).exp2_(), top


class _FastLead(torch.autograd.Function):
    """`_lead` in one ``N x C`` tensor, which the backward pass turns into the gradient in place."""

    @staticmethod
    def forward(scores: Tensor, labels: Tensor, unit: float) -> tuple[Tensor, ...]:
        terms, top = _rival_terms(scores, labels, unit)
        total = terms.sum(1, keepdim=True)
        return scores.gather(1, labels) - unit * (top + total.log2()), terms, total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        scores, labels, ctx.unit = inputs
        _, ctx.terms, ctx.total = output
        ctx.mark_non_differentiable(ctx.terms, ctx.total)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(scores, labels)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, None, None]:
        if upstream is None:
            return None, None, None
        scores, labels = ctx.saved_tensors
        terms, ctx.terms = ctx.terms, None
        if terms is None or torch.is_grad_enabled():  # a second pass, or a second derivative
            terms, _top = _rival_terms(scores, labels, ctx.unit)
            gradient = terms * (-upstream / terms.sum(1, keepdim=True))
        else:
            gradient = terms.mul_(-upstream / ctx.total)
        return gradient.scatter_(1, labels, upstream), None, None
