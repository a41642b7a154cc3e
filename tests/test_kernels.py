import pytest
import torch
from sklearn.metrics import pairwise
from sklearn.utils.multiclass import _ovr_decision_function

from torchsvm import LaplacianKernel, LinearKernel, PolynomialKernel, RBFKernel, SigmoidKernel
from torchsvm.functional import class_pairs, vote

KERNELS = {
    "linear": (LinearKernel, {}),
    "polynomial": (PolynomialKernel, {"gamma": 0.3, "degree": 2, "coef0": 0.5}),
    "rbf": (RBFKernel, {"gamma": 0.3}),
    "sigmoid": (SigmoidKernel, {"gamma": 0.3, "coef0": -0.5}),
    "laplacian": (LaplacianKernel, {"gamma": 0.3}),
}


def points(device, dtype=torch.float64):
    return [torch.randn(rows, 3, device=device, dtype=dtype).requires_grad_() for rows in (5, 4)]


@pytest.mark.parametrize("name", KERNELS)
class TestContract:
    @pytest.fixture
    def kernel(self, name):
        kind, options = KERNELS[name]
        return kind(**options, learn_gamma=True, dtype=torch.float64) if options else kind()

    def test_matches_scikit_learn(self, name, kernel, device):
        x, z = points(device)
        arrays = [tensor.detach().cpu().numpy() for tensor in (x, z)]
        expected = pairwise.pairwise_kernels(*arrays, metric=name, **KERNELS[name][1])
        torch.testing.assert_close(kernel.to(device)(x, z).cpu(), torch.from_numpy(expected))

    def test_gradients_in_inputs_and_parameters(self, kernel, device):
        parameters = dict(kernel.to(device).named_parameters())

        def gram(x, z, *values):
            values = dict(zip(parameters, values, strict=True))
            return torch.func.functional_call(kernel, values, (x, z))

        assert torch.autograd.gradcheck(gram, (*points(device), *parameters.values()))

    def test_an_input_equal_to_a_landmark_has_finite_gradients(self, kernel, device):
        x, _ = points(device)
        kernel.to(device)(x, x.detach()).sum().backward()
        assert x.grad.isfinite().all()

    def test_leading_dimensions_are_batches(self, kernel, device):
        x, z = points(device)
        batched = kernel.to(device)(torch.stack([2 * x, x]), z)
        torch.testing.assert_close(batched[1], kernel(x, z))

    def test_follows_device_and_dtype(self, kernel):
        gram = kernel.to("meta", torch.float32)(*points("meta", torch.float32))
        assert (gram.device.type, gram.dtype, gram.shape) == ("meta", torch.float32, (5, 4))


def test_rbf_keeps_its_digits_far_from_the_origin(device):
    x = 500 + torch.rand(20, 6, device=device)
    exact = torch.exp(-(x.double()[:, None] - x.double()).square().sum(-1))
    torch.testing.assert_close(RBFKernel(1.0).to(device)(x, x), exact.float())


@pytest.mark.parametrize("rule", ["scale", "auto"])
def test_gamma_rules_mean_what_they_mean_in_scikit_learn(rule, device):
    x, z = (3 * tensor.detach() for tensor in points(device))
    variance = z.var(correction=0)
    gamma = 1 / (3 * variance.item()) if rule == "scale" else 1 / 3
    kernel = RBFKernel(rule).to(x)
    torch.testing.assert_close(kernel(x, z), RBFKernel(gamma).to(x)(x, z))
    kernel.adapt(3, variance)
    kernel.adapt(3, 100.0)
    assert kernel.gamma.item() == pytest.approx(gamma)


@pytest.mark.parametrize("gamma", [0, -1.0, float("nan"), "median"])
def test_a_bad_gamma_is_refused(gamma):
    with pytest.raises(ValueError, match="gamma must be"):
        RBFKernel(gamma)


def test_votes_match_scikit_learn(device):
    scores = torch.randn(20, 10, dtype=torch.float64)
    expected = _ovr_decision_function((scores < 0).numpy(), -scores.numpy(), 5)
    found = vote(scores.to(device), class_pairs(5, device), 5)
    expected = torch.from_numpy(expected)
    is_clear = expected.round().topk(2).values.diff()[:, 0] < 0  # ties are settled in another way
    torch.testing.assert_close(found.cpu().round(), expected.round())
    torch.testing.assert_close(found.cpu()[is_clear], expected[is_clear])


def test_margins_decide_a_cycle_of_votes(device):
    # 0 beats 1, 2 beats 0 and 1 beats 2; each row makes another of those wins the widest.
    cycles = torch.tensor([[5.0, -1, 1], [1, -1, 5], [1, -5, 1]], device=device)
    assert vote(cycles, class_pairs(3, device), 3).argmax(1).tolist() == [0, 1, 2]
