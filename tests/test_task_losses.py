"""The losses of multilabel classification and of regression."""

import pytest
import torch
from torch import nn

from torchsvm import EpsilonInsensitiveLoss, MultilabelHingeLoss


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_the_losses_match_torchs_own(reduction, device):
    scores = 2 * torch.randn(9, 4, device=device)
    flags, numbers = torch.rand_like(scores) > 0.5, torch.randn_like(scores)
    ranking = nn.MarginRankingLoss(1, reduction=reduction)(scores, 0 * scores, 2.0 * flags - 1)
    torch.testing.assert_close(MultilabelHingeLoss(reduction=reduction)(scores, flags), ranking)
    for squared, peer in ((False, nn.L1Loss), (True, nn.MSELoss)):
        found = EpsilonInsensitiveLoss(0, reduction=reduction, squared=squared)(scores, numbers)
        torch.testing.assert_close(found, peer(reduction=reduction)(scores, numbers))


def test_weights_and_shares():
    loss = MultilabelHingeLoss(
        torch.tensor([1.0, 2.0]), pos_weight=torch.tensor([3.0, 1.0]), reduction="none"
    )
    found = loss(torch.tensor([[0.5, 0.5]]).half(), torch.tensor([[1.0, 0.25]]))
    torch.testing.assert_close(found, torch.tensor([[1.5, 2 * (0.25 * 0.5 + 0.75 * 1.5)]]))


def test_no_gradient_inside_the_tube():
    predicted = torch.tensor([[0.05], [1.0], [-1.0]], requires_grad=True)
    EpsilonInsensitiveLoss(reduction="sum")(predicted, torch.zeros(3)).backward()
    assert predicted.grad.flatten().tolist() == [0, 1, -1]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="shaped like"):
        MultilabelHingeLoss()(torch.zeros(3, 3), torch.zeros(3))
    with pytest.raises(ValueError, match="from 0 to 1"):
        MultilabelHingeLoss()(torch.zeros(2), torch.tensor([-1, 1]))
    with pytest.raises(ValueError, match="shaped like"):
        EpsilonInsensitiveLoss()(torch.zeros(3), torch.zeros(3, 1))
