import pytest
import torch
from torch import nn

from torchsvm import HingeLoss, TrainerLoss

MULTI_HOT = torch.tensor([[0, 1, 0], [1, 0, 1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_multi_hot_targets_are_refused_by_name(dtype, device):
    scores, target = torch.zeros(2, 3, device=device), MULTI_HOT.to(device, dtype)
    for call in (
        lambda: HingeLoss()(scores, target),
        lambda: HingeLoss(strategy="ova", label_smoothing=0.1)(scores, target),
        lambda: HingeLoss()(scores.T[None], target.T[None]),
        lambda: TrainerLoss()({"logits": scores}, target),
    ):
        with pytest.raises(ValueError, match="multi-hot"):
            call()


def test_targets_of_plus_and_minus_one_are_refused():
    with pytest.raises(ValueError, match="minimum of -1"):
        HingeLoss()(torch.zeros(2, 3), 2.0 * MULTI_HOT - 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("classes", [3, 5000])
def test_smoothed_and_mixed_targets_pass_in_any_precision(classes, dtype, device):
    scores = torch.randn(64, classes, device=device)
    hard = nn.functional.one_hot(scores.argmin(1), classes)

    def loss(dtype):
        smoothed = 0.9 * hard.to(dtype) + 0.1 / classes
        return HingeLoss()(scores, 0.3 * smoothed + 0.7 * scores.to(dtype).softmax(1))

    torch.testing.assert_close(loss(dtype), loss(torch.float64), rtol=0.01, atol=0)


def test_a_row_of_zeros_is_left_out():
    scores, target = torch.randn(2, 3), torch.tensor([[0.0, 1, 0], [0, 0, 0]])
    torch.testing.assert_close(HingeLoss()(scores, target), HingeLoss()(scores[0], target[0]))


def test_the_check_compiles_into_one_graph():
    torch.compiler.reset()
    loss = torch.compile(HingeLoss(), fullgraph=True, backend="aot_eager")
    scores, shares = torch.randn(2, 2, 3).softmax(2)
    torch.testing.assert_close(loss(scores, shares), HingeLoss()(scores, shares))
    with pytest.raises(RuntimeError, match="multi-hot"):
        loss(scores, MULTI_HOT.float())
