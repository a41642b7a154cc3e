"""Kernel heads over a backbone whose output shifts and grows as it trains."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from torchsvm import (
    HingeLoss,
    LaplacianKernel,
    NystromFeatures,
    RandomFourierFeatures,
    RBFKernel,
    SVMHead,
)

OPTIMISERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9),
}
MAPS = {
    "nystrom": lambda: NystromFeatures(64, 96),
    "fixed gamma": lambda: NystromFeatures(64, 96, gamma=0.1),
    "learned gamma": lambda: NystromFeatures(64, 96, RBFKernel(learn_gamma=True)),
    "learned fourier": lambda: RandomFourierFeatures(64, 256, RBFKernel(learn_gamma=True)),
}


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("features", MAPS)
def test_accuracy_never_falls_far_from_its_best(features, optimiser):
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    backbone = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*backbone, SVMHead(64, 10, features=MAPS[features]()))
    optimiser, accuracies = OPTIMISERS[optimiser](model.parameters()), []
    for rows in torch.randint(len(y), (160, 128)):
        optimiser.zero_grad()
        HingeLoss()(model.train()(x[rows]), y[rows]).backward()
        optimiser.step()
        with torch.no_grad():
            accuracies.append((model.eval()(x[::4]).argmax(1) == y[::4]).float().mean())
    accuracies = torch.stack(accuracies)[20:]  # the linear head's first steps are erratic too
    assert (accuracies.cummax(0).values - accuracies).max() < 0.1
    assert accuracies[-1] > 0.95


@pytest.mark.parametrize("kernel", [RBFKernel, LaplacianKernel])
def test_landmarks_keep_up_between_refreshes_and_the_whitening_still_fits(kernel, device):
    features = NystromFeatures(4, 12, kernel(), refresh_every=1000, device=device).double()
    x = torch.randn(200, 4, device=device, dtype=torch.float64)
    for _ in range(32):
        before = features(x)
    for _ in range(31):
        after = features(5 + 10 * x)
    torch.testing.assert_close(after, before, rtol=0, atol=1e-3)


def test_a_state_whose_landmarks_lag_its_moments_scores_by_those_landmarks(device):
    saved, x = NystromFeatures(4, 12, device=device), torch.randn(50, 4, device=device)
    expected = saved(x)
    state = copy.deepcopy(saved.state_dict())
    state["moments.mean"] += 3
    state["moments.variance"] *= 4
    loaded = NystromFeatures(4, 12, device=device).eval()
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), expected)


def test_a_move_that_the_map_does_not_undo_keeps_its_gradient(device):
    features = NystromFeatures(4, 12, gamma=0.3, device=device)
    x = torch.randn(20, 4, device=device, requires_grad=True)
    found, true = (torch.autograd.grad(features.train(mode)(x).sum(), x) for mode in (True, False))
    torch.testing.assert_close(found, true)
