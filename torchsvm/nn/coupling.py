"""From the log odds of every pair of classes to the log probability of each class."""

import torch
from torch import Tensor

from torchsvm.functional.strategies import class_pairs, over_rivals, pair_columns, rival_sides

MOST_ITERATIONS = 16  # the system is well conditioned, so these give four digits
LEAST_SHARE = 1e-7  # LIBSVM's own


def couple(odds: Tensor, classes: int) -> Tensor:
    """Price and others (1994): ``1 / (1 + the sum of the rivals' odds)``, up to a factor."""
    pairs = class_pairs(classes, odds.device)
    rivals = over_rivals(odds, pairs, classes, lambda leads: (-leads).logsumexp(1))
    logits = -torch.stack([rivals, torch.zeros_like(rivals)]).logsumexp(0)
    return logits.T.reshape(*odds.shape[:-1], classes)


def couple_as_libsvm(odds: Tensor, classes: int) -> Tensor:
    """Wu, Lin and Weng (2004): the probabilities that agree best with all pairs, in squares.

    It is solved by conjugate gradients, since ONNX has no linear solver.
    """
    leads = odds[..., pair_columns(classes, odds.device)] * rival_sides(classes, odds.device)
    places = torch.arange(classes, device=leads.device)
    rivals = places[:-1] + (places[:-1] >= places[:, None])
    wins = leads.sigmoid().clamp(LEAST_SHARE, 1 - LEAST_SHARE)
    own, shared = (1 - wins).square().sum(-1), wins * (1 - wins)
    shares, residual = torch.zeros_like(own), torch.ones_like(own)
    direction, size = residual, residual.sum(-1, keepdim=True)
    for _ in range(min(classes, MOST_ITERATIONS)):
        # The last term holds the sum at 1, and makes the system definite.
        pull = own * direction - (shared * direction[..., rivals]).sum(-1)
        pull = pull + direction.sum(-1, keepdim=True)
        step = size / (direction * pull).sum(-1, keepdim=True).clamp_min(1e-30)
        shares, residual = shares + step * direction, residual - step * pull
        last, size = size, residual.square().sum(-1, keepdim=True)
        direction = residual + size / last.clamp_min(1e-30) * direction
    return shares.clamp_min(1e-30).log()
