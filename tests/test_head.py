import pytest
import torch
from torch import nn

from torchsvm import HingeLoss, NystromFeatures, RandomFourierFeatures, SVMHead
from torchsvm.functional import hinge_loss
from torchsvm.functional.strategies import STRATEGIES


def train(model, loss, x, y, steps=80):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return (model.eval()(x).argmax(1) == y).float().mean()


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
@pytest.mark.parametrize("kind", [None, RandomFourierFeatures, NystromFeatures])
def test_a_small_network_learns_three_blobs(strategy, kind, device):
    y = torch.arange(90, device=device) % 3
    x = 5 * nn.functional.one_hot(y) + torch.randn(90, 3, device=device)
    head = SVMHead(16, 3, features=kind and kind(16, 32), strategy=strategy)
    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), head).to(device)
    start = model[0].weight.detach().clone()
    assert train(model, HingeLoss(strategy=strategy), x, y) > 0.95
    assert not torch.equal(model[0].weight, start)


@pytest.mark.parametrize("kind", [RandomFourierFeatures, NystromFeatures])
def test_a_kernel_head_alone_separates_rings(kind, device):
    y = torch.arange(200, device=device) % 2
    x = 300 + 20 * (1 + 2 * y[:, None]) * nn.functional.normalize(torch.randn(200, 2).to(device))
    assert train(SVMHead(2, 2, features=kind(2, 64), device=device), HingeLoss(), x, y) > 0.98


def test_the_least_negative_score_wins(device):
    head = SVMHead(3, 3, bias=False, device=device)
    nn.init.eye_(head.weight)
    assert head(torch.tensor([-3, -0.2, -1], device=device)).argmax() == 1


def test_the_most_probable_class_is_the_predicted_class(device):
    x, y = torch.randn(30, 2, device=device), torch.arange(30, device=device) % 3
    head = SVMHead(2, 3, strategy="ovo", device=device)
    train(head, HingeLoss(strategy="ovo"), x, y)
    assert torch.equal(head(x).softmax(1).argmax(1), head(x).argmax(1))


@pytest.mark.parametrize("strategy", [None, "ovo"])
@pytest.mark.parametrize("kind", [None, RandomFourierFeatures, NystromFeatures, nn.Linear])
@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 7)])
def test_any_leading_shape_gives_class_scores(strategy, kind, leading, device):
    head = SVMHead(6, 5, features=kind and kind(6, 8), strategy=strategy, device=device)
    assert head(torch.randn(*leading, 6, device=device)).shape == (*leading, 5)


@pytest.mark.parametrize("gain", [None, 3.0])
def test_penalty_is_half_the_squared_norm_of_the_kernel_expansion(gain, device):
    landmarks = torch.randn(5, 3, device=device, dtype=torch.float64)
    features = NystromFeatures(3, 5, landmarks=landmarks)
    head = SVMHead(3, 2, features=features, gain=gain)
    gram = features.kernel(landmarks, landmarks)
    alpha = torch.linalg.solve(gram, head(landmarks) - head.bias)
    torch.testing.assert_close(head.penalty(), 0.5 * (alpha.T @ gram @ alpha).trace())


def test_weights_over_a_static_map_apply_as_they_stand():
    x = torch.randn(5, 3)
    for features in (NystromFeatures(3, 5, landmarks=x), RandomFourierFeatures(3, 5, gamma=1.0)):
        head = SVMHead(3, 2, features=features)
        torch.testing.assert_close(head(x), features(x) @ head.weight.T + head.bias)


def test_four_thousand_classes_work_and_one_vs_one_states_its_size(device):
    head = SVMHead(512, 4000, device=device)
    HingeLoss()(head(torch.randn(4, 512, device=device)), torch.arange(4).to(device)).backward()
    assert head.weight.grad.isfinite().all()
    with pytest.raises(ValueError, match=r"7,998,000 pairs x 512 weights, 15\.25 GiB"):
        SVMHead(512, 4000, strategy="ovo")


def test_one_vs_one_trains_on_pair_scores_in_either_mode(device):
    head = SVMHead(6, 4, strategy="ovo", device=device)
    x, y = torch.randn(8, 6, device=device), torch.arange(8, device=device) % 4
    expected = hinge_loss(head.column_scores(x), y, strategy="ovo")
    for training in (True, False):
        assert HingeLoss(strategy="ovo")(head.train(training)(x), y) == expected


@pytest.mark.parametrize(
    ("in_head", "in_loss"),
    [("ovo", None), ("ovo", "ova"), ("ova", "weston_watkins"), (None, "ovo")],
)
def test_a_mismatched_loss_is_refused(in_head, in_loss):
    scores = SVMHead(6, 3, strategy=in_head)(torch.randn(3, 6))  # three pairs: shapes cannot tell
    with pytest.raises(ValueError, match="strategy="):
        HingeLoss(strategy=in_loss)(scores, torch.arange(3))


@pytest.mark.parametrize("loss", [HingeLoss(), nn.CrossEntropyLoss()])
def test_votes_refuse_to_be_trained_on(loss):
    votes = SVMHead(6, 3, strategy="ovo")(torch.randn(3, 6)).clone()
    with pytest.raises(RuntimeError, match="votes cannot be trained on"):
        loss(votes, torch.arange(3)).backward()


@pytest.mark.parametrize("strategy", [None, "ovo"])
def test_no_tensor_strays_from_the_device(strategy):
    head = SVMHead(6, 4, features=RandomFourierFeatures(6, 8), strategy=strategy, device="meta")
    labels = torch.zeros(5, dtype=torch.long, device="meta")
    assert HingeLoss(strategy=strategy)(head(torch.empty(5, 6, device="meta")), labels).is_meta


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: SVMHead(4, 1), "at least two classes"),
        (lambda: SVMHead(4, 3, gain=0), "gain must be positive"),
        (lambda: SVMHead(4, 3, strategy="ovr"), "strategy must be one of"),
        (lambda: SVMHead(4, 3, features=nn.ReLU()), "out_features"),
        (lambda: SVMHead(4, 3, features=RandomFourierFeatures(5, 8)), "takes 5 inputs"),
        (lambda: SVMHead(4, 3)(torch.zeros(2, 5)), "expected input of shape"),
    ],
)
def test_bad_input_is_explained(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
