import copy
import math

import pytest
import torch
from torch import nn

from torchsvm import (
    LaplacianKernel,
    LinearKernel,
    NystromFeatures,
    PolynomialKernel,
    RandomFourierFeatures,
    RBFKernel,
    SigmoidKernel,
)
from torchsvm.nn.moments import GAMMA_WARM_UP_STEPS

both_maps = pytest.mark.parametrize("kind", [RandomFourierFeatures, NystromFeatures])


class CauchyKernel(nn.Module):
    def forward(self, x, z):
        return 1 / (1 + torch.cdist(x, z).square())


def kernel_error(features, x):
    phi = features(x)
    return (phi @ phi.T - features.kernel(x, x)).square().mean().sqrt().item()


def assert_state_is(module, state):
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kernel", "orthogonal"), [(RBFKernel, False), (RBFKernel, True), (LaplacianKernel, False)]
)
def test_fourier_error_falls_as_one_over_root_d(kernel, orthogonal, device):
    x = torch.randn(60, 8, device=device)

    def error(size):
        options = {"orthogonal": orthogonal, "device": device}
        maps = [RandomFourierFeatures(8, size, kernel(0.1), **options) for _ in range(6)]
        return sum(kernel_error(features, x) for features in maps) / len(maps)

    for size in (64, 512, 4096):
        assert 0.7 < error(size) * math.sqrt(size) < 1.2


def test_orthogonal_frequencies_are_orthogonal_in_blocks():
    for block in RandomFourierFeatures(8, 20, orthogonal=True).frequencies.split(8):
        directions = nn.functional.normalize(block)
        torch.testing.assert_close(directions @ directions.T, torch.eye(len(block)))


@pytest.mark.parametrize("kernel", [RBFKernel, LaplacianKernel])
@pytest.mark.parametrize("gamma", [0.2, "scale"])
def test_projection_reproduces_the_features(kernel, gamma, device):
    features = RandomFourierFeatures(4, 32, kernel(gamma), device=device, dtype=torch.float64)
    x = 3 + torch.randn(10, 4, device=device, dtype=torch.float64)
    phi = features(x)
    weight, phase = features.projection()
    torch.testing.assert_close(phi, (2 / 32) ** 0.5 * torch.cos(x @ weight.T + phase))


@pytest.mark.parametrize(
    "kernel", [LinearKernel, PolynomialKernel, RBFKernel, LaplacianKernel, CauchyKernel]
)
def test_nystrom_is_exact_on_its_landmarks(kernel, device):
    landmarks = torch.randn(12, 4, device=device, dtype=torch.float64)
    landmarks[1] = landmarks[0]
    assert kernel_error(NystromFeatures(4, 12, kernel(), landmarks=landmarks), landmarks) < 1e-6


def test_nystrom_spans_the_functions_of_an_indefinite_kernel(device):
    landmarks, x = torch.randn(2, 12, 4, device=device, dtype=torch.float64)
    features = NystromFeatures(4, 12, SigmoidKernel(1.0, -1.0), landmarks=landmarks)
    assert torch.linalg.eigvalsh(features.kernel(landmarks, landmarks))[0] < 0
    recovered = features(x) @ features.whitening.inverse()
    torch.testing.assert_close(recovered, features.kernel(x, landmarks))


def test_the_users_landmarks_are_used_unchanged(device):
    landmarks = torch.randn(6, 4, device=device)
    features = NystromFeatures(4, 6, landmarks=landmarks)
    state = copy.deepcopy(features.state_dict())
    features(9 * torch.randn(20, 4, device=device))
    assert torch.equal(features.landmarks, landmarks)
    assert_state_is(features, state)


@pytest.mark.parametrize("gamma", [0.5, "scale"])
def test_fourier_features_with_a_set_gamma_are_static(gamma, device):
    features = RandomFourierFeatures(4, 6, gamma=gamma, device=device, dtype=torch.float64)
    features.kernel.adapt(4, 2.0)
    state = copy.deepcopy(features.state_dict())
    x = torch.randn(5, 4, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(features, x)
    assert_state_is(features, state)


def test_a_static_state_stays_static_in_a_map_that_would_follow(device):
    saved = NystromFeatures(4, 6, landmarks=torch.randn(6, 4, device=device))
    loaded = NystromFeatures(4, 6, device=device)
    loaded.load_state_dict(saved.state_dict())
    x = 9 * torch.randn(20, 4, device=device)
    torch.testing.assert_close(loaded(x), saved(x))


@both_maps
def test_a_saved_map_loads_under_another_seed(kind, device):
    saved, x = kind(4, 16, device=device), 5 * torch.randn(10, 4, device=device)
    saved(x + 1)
    torch.manual_seed(1)
    loaded = kind(4, 16, device=device)
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.eval()(x), saved.eval()(x))
    assert torch.equal(loaded.train()(x), saved.train()(x))


@both_maps
def test_a_seed_fixes_the_map_and_spares_the_global_generator(kind):
    before = torch.get_rng_state()
    assert_state_is(kind(4, 16, seed=3), kind(4, 16, seed=3).state_dict())
    assert torch.equal(torch.get_rng_state(), before)


@both_maps
def test_features_keep_their_meaning_when_inputs_shift_and_grow(kind, device):
    features, probe = kind(4, 64, device=device), torch.randn(50, 4, device=device)
    for _ in range(64):
        features(torch.randn(128, 4, device=device))
    before = features.eval()(probe)
    features.train()
    for _ in range(128):
        features(500 + 30 * torch.randn(128, 4, device=device))
    after = features.eval()(500 + 30 * probe)
    assert features.kernel.gamma.item() == pytest.approx(1 / (4 * 30**2), rel=0.1)
    assert torch.cosine_similarity(before, after).mean() > 0.95


def test_landmarks_follow_data_that_turns(device):
    def plane(angle):
        basis = torch.eye(4, device=device)
        turned = math.cos(angle) * basis[:2] + math.sin(angle) * basis[2:]
        return torch.randn(64, 2, device=device) @ turned

    features = NystromFeatures(4, 24, refresh_every=2, device=device)
    features(plane(0))
    stale = kernel_error(features.eval(), plane(math.pi / 2))
    features.train()
    for angle in torch.linspace(0, math.pi / 2, 300).tolist():
        features(plane(angle))
    assert kernel_error(features.eval(), plane(math.pi / 2)) < stale / 4


def test_a_batch_smaller_than_the_landmarks_sets_them_all(device):
    features, x = NystromFeatures(3, 64, device=device), 100 + torch.randn(200, 3, device=device)
    features(x[:8])
    assert len(features.landmarks.unique(dim=0)) == 64
    assert kernel_error(features.eval(), x) < 0.05


@both_maps
def test_eval_mode_sets_up_once_and_training_starts_afresh(kind, device):
    features = kind(4, 16, device=device).eval()
    with torch.inference_mode():
        features(torch.zeros(2, 4, device=device))
        features(100 * torch.randn(200, 4, device=device))
        features(torch.randn(200, 4, device=device))
    assert features.kernel.gamma.item() == pytest.approx(1 / (4 * 100**2), rel=0.2)
    features.train()(torch.randn(200, 4, device=device))
    assert features.kernel.gamma.item() == pytest.approx(1 / 4, rel=0.2)


@both_maps
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_an_overflowed_batch_leaves_no_trace(kind, fault, device):
    features, x = kind(4, 16, device=device), torch.randn(10, 4, device=device)
    features(x)
    state = copy.deepcopy(features.state_dict())
    x[0, 0] = fault
    features(x)
    assert_state_is(features, state)


@both_maps
def test_the_backbone_is_not_pushed_to_shift_the_whole_batch(kind, device):
    features, x = kind(4, 16, device=device), torch.randn(10, 4, device=device, requires_grad=True)
    (features(x).sum() + features(2 * x).sum()).backward()
    assert x.grad.mean(0).abs().max() < 1e-4 * x.grad.abs().max()


@both_maps
def test_a_learned_gamma_starts_by_the_rule_and_is_then_left_to_the_optimiser(kind, device):
    features = kind(4, 16, RBFKernel(learn_gamma=True), device=device)
    x = 10 * torch.randn(200, 4, device=device)
    for _ in range(GAMMA_WARM_UP_STEPS - 1):
        features(x)
    (features(x).sum() + features(5 * x).sum()).backward()
    assert features.kernel.gamma.item() == pytest.approx(1 / (4 * 10**2), rel=0.2)
    assert features.kernel.log_gamma.grad != 0


@both_maps
def test_no_tensor_strays_from_the_device_or_dtype(kind):
    features = kind(4, 16, device="meta", dtype=torch.float64)
    x = torch.empty(2, 5, 4, device="meta", dtype=torch.float64)
    assert (features(x).shape, features(x).dtype) == ((2, 5, 16), torch.float64)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: RandomFourierFeatures(4, 8, PolynomialKernel()), "NystromFeatures takes any"),
        (lambda: RandomFourierFeatures(4, 8, LaplacianKernel(), orthogonal=True), "needs an RBF"),
        (lambda: RandomFourierFeatures(4, 8, RBFKernel(), gamma=1.0), "give gamma"),
        (lambda: RandomFourierFeatures(4, 8)(torch.zeros(2, 5)), r"\(\.\.\., 4\), got \(2, 5\)"),
        (lambda: NystromFeatures(4, 0), "must be positive"),
        (lambda: NystromFeatures(4, 8, "rbf"), "must be a module"),
        (lambda: NystromFeatures(4, 8, refresh_every=0), "refresh_every"),
        (lambda: NystromFeatures(4, 8, landmarks=torch.zeros(4, 8)), "must have shape"),
        (lambda: NystromFeatures(1, 1, landmarks=torch.tensor([[math.nan]])), "NaN"),
    ],
)
def test_bad_input_is_explained(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
