import math

import pytest
import torch
from torch import nn

from torchsvm import HingeLoss
from torchsvm.functional import hinge_loss, hinge_losses, smooth_hinge, smooth_hinge_losses
from torchsvm.functional.strategies import STRATEGIES

CLASSES = 4
FORMS = [{}] + [{"strategy": s, "squared": q} for s in STRATEGIES for q in (False, True)]
every_form = pytest.mark.parametrize("form", FORMS, ids=str)


@pytest.fixture(autouse=True, params=[0, math.inf], ids=["fast", "plain"])
def _path(request, monkeypatch):
    monkeypatch.setattr(smooth_hinge, "FAST_PATH_ENTRIES", request.param)


def batch(form, device, rows=12, dtype=torch.float64):
    columns = math.comb(CLASSES, 2) if form.get("strategy") == "ovo" else CLASSES
    spread = 2 if form else 8
    scores = spread * torch.randn(rows, columns, device=device, dtype=dtype)
    return scores.requires_grad_(), torch.arange(rows, device=device) % CLASSES


def naive_loss(s, y, margin, strategy=None, squared=False):
    rivals = [j for j in range(CLASSES) if j != y]
    if strategy is None:
        soft_best = margin / 16 * math.log(sum(math.exp(16 * s[j] / margin) for j in rivals))
        short = max(0, margin - s[y] + soft_best)
        return short**2 / (4 * margin) if short < 2 * margin else short - margin
    if strategy == "ova":
        leads = [s[y]] + [-s[j] for j in rivals]
    elif strategy == "ovo":
        pairs = [(a, b) for a in range(CLASSES) for b in range(a + 1, CLASSES)]
        leads = [s[p] if y == a else -s[p] for p, (a, b) in enumerate(pairs) if y in (a, b)]
    else:
        leads = [s[y] - s[j] for j in rivals]
    terms = [max(0, margin - lead) ** (1 + squared) for lead in leads]
    return max(terms) if strategy == "crammer_singer" else sum(terms)


@every_form
@pytest.mark.parametrize("margin", [1.0, 6.5])
def test_losses_follow_their_formulas(form, margin, device):
    scores, labels = batch(form, device, rows=40)
    rows = zip(scores.tolist(), labels.tolist(), strict=True)
    expected = [naive_loss(s, y, margin, **form) for s, y in rows]
    found = hinge_loss(scores, labels, reduction="none", margin=margin, **form)
    assert found.tolist() == pytest.approx(expected)


def test_textbook_losses_match_torch_and_scikit_learn():
    from sklearn.metrics import hinge_loss as sklearn_hinge

    scores, labels = torch.randn(30, CLASSES), torch.arange(30) % CLASSES
    for power in (1, 2):
        expected = nn.functional.multi_margin_loss(scores, labels, p=power) * CLASSES
        found = HingeLoss(strategy="weston_watkins", squared=power == 2)(scores, labels)
        torch.testing.assert_close(found, expected)
    found = HingeLoss(strategy="crammer_singer")(scores, labels)
    assert found.item() == pytest.approx(sklearn_hinge(labels, scores))
    found = hinge_losses(scores[:, :1], labels % 2, "ova").mean()
    assert found.item() == pytest.approx(sklearn_hinge(labels % 2, scores[:, 0]))


def test_squared_alone_is_tangs_l2_svm(device):
    scores, labels = batch({}, device)
    signs = 2 * nn.functional.one_hot(labels) - 1
    expected = (1 - signs * scores).relu().square().sum(1).mean()
    torch.testing.assert_close(HingeLoss(squared=True)(scores, labels), expected)


@every_form
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_first_and_second_derivatives(form, smoothing, device):
    scores, labels = batch(form, device, rows=5)

    def loss(scores):
        return hinge_loss(scores, labels, reduction="none", label_smoothing=smoothing, **form)

    assert torch.autograd.gradcheck(loss, scores)
    assert torch.autograd.gradgradcheck(loss, scores)


def test_every_route_to_the_default_gradient_agrees(device):
    scores, labels = batch({}, device)
    loss = HingeLoss()(scores, labels)
    (first,) = torch.autograd.grad(loss, scores, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, scores)[0], first)
    torch.testing.assert_close(torch.func.grad(HingeLoss())(scores, labels), first)


@pytest.mark.parametrize("classes", [2, 10, 4000])
@pytest.mark.parametrize("spread", [0.0, 1.0, 1e4])
def test_default_gradient_is_bounded_whatever_the_class_count(classes, spread, device):
    scores = (spread * torch.randn(8, classes, device=device)).requires_grad_()
    smooth_hinge_losses(scores, torch.zeros(8, dtype=torch.long, device=device)).sum().backward()
    assert 0.5 <= scores.grad.abs().sum(1).max() <= 2 + 1e-5


@pytest.mark.parametrize("rival", [1.0, -math.inf])
def test_rows_past_the_margin_cost_exactly_nothing(rival, device):
    scores = torch.tensor([[10.0, rival, -math.inf]], device=device, requires_grad=True)
    loss = HingeLoss()(scores, torch.tensor([0], device=device))
    loss.backward()
    assert loss == 0
    assert not scores.grad.any()


def test_default_allocates_one_tensor_the_size_of_the_scores(monkeypatch):
    monkeypatch.undo()
    scores, labels = torch.randn(256, 512, requires_grad=True), torch.arange(256)
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.autograd.grad(HingeLoss()(scores, labels), scores)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert sum(size >= scores.nbytes / 4 for size in sizes) == 1


@every_form
def test_soft_targets_give_the_expected_loss(form, device):
    scores, labels = batch(form, device)
    scores = scores.detach().round()  # ties
    shares = torch.rand(len(labels), CLASSES, device=device, dtype=scores.dtype).softmax(1)
    weight = torch.rand(CLASSES, device=device)
    options = {"reduction": "none", **form}
    expected = sum(
        shares[:, k] * hinge_loss(scores, torch.full_like(labels, k), weight, **options)
        for k in range(CLASSES)
    )
    torch.testing.assert_close(hinge_loss(scores, shares, weight, **options), expected)


def test_soft_targets_on_a_single_column(device):
    scores, labels = torch.randn(6, 1, device=device), torch.arange(6, device=device) % 2
    loss = HingeLoss(strategy="ova")
    shares = nn.functional.one_hot(labels).float()
    torch.testing.assert_close(loss(scores, shares), loss(scores, labels))


def test_label_smoothing_is_a_soft_target(device):
    scores, labels = batch({}, device)
    shares = 0.8 * nn.functional.one_hot(labels).double() + 0.2 / CLASSES
    labels[0] = -100
    found = HingeLoss(label_smoothing=0.2)(scores, labels)
    torch.testing.assert_close(found, HingeLoss()(scores[1:], shares[1:]))


@pytest.mark.parametrize("strategy", [None, "ova", "crammer_singer", "weston_watkins"])
def test_bfloat16_maps_with_ignored_labels_equal_the_masked_float32_loss(strategy, device):
    scores = torch.randn(2, 3, 4, 4, device=device).bfloat16().requires_grad_()
    labels = torch.randint(3, (2, 4, 4), device=device)
    labels[:, ::2] = -100
    kept = labels >= 0
    loss = HingeLoss(strategy=strategy)
    found = loss(scores, labels)
    torch.testing.assert_close(found, loss(scores.float().movedim(1, -1)[kept], labels[kept]))
    found.backward()
    assert not scores.grad.movedim(1, -1)[~kept].any()


@pytest.mark.parametrize("shape", [(3,), (5, 3), (0, 3), (5, 3, 2), (2, 3, 4, 4)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("soft", [False, True])
def test_results_are_shaped_as_cross_entropys(shape, reduction, soft, device):
    scores = torch.randn(shape, device=device)
    class_dim = min(1, len(shape) - 1)
    target = scores.softmax(class_dim) if soft else scores.argmax(class_dim)
    expected = nn.CrossEntropyLoss(reduction=reduction)(scores, target)
    assert HingeLoss(reduction=reduction)(scores, target).shape == expected.shape


@every_form
def test_class_weights_weigh_rows_and_their_scale_drops_out(form, device):
    scores, labels = batch(form, device)
    weight = torch.rand(CLASSES, device=device, dtype=scores.dtype)
    rows = hinge_loss(scores, labels, reduction="none", **form)
    expected = (rows * weight[labels]).sum() / weight[labels].sum()
    for factor in (1, 10):
        torch.testing.assert_close(hinge_loss(scores, labels, factor * weight, **form), expected)


@every_form
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_weight_of_three_is_three_copies(form, reduction, device):
    scores, labels = batch(form, device, rows=4)
    copies, weights = [0, 0, 0, 1, 2, 3], torch.tensor([3, 1, 1, 1], device=device)
    torch.testing.assert_close(
        hinge_loss(scores, labels, sample_weight=weights, reduction=reduction, **form),
        hinge_loss(scores[copies], labels[copies], reduction=reduction, **form),
    )


def test_a_batch_with_every_label_ignored_costs_nothing(device):
    scores, labels = batch({}, device)
    loss = HingeLoss(ignore_index=255)(scores, torch.full_like(labels, 255, dtype=torch.uint8))
    loss.backward()
    assert loss == 0
    assert not scores.grad.any()


@every_form
@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_nan_score_gives_a_nan_loss(form, column, smoothing, device):
    scores, labels = batch(form, device)
    scores.detach()[0, column] = math.nan
    assert hinge_loss(scores, labels, label_smoothing=smoothing, **form).isnan()


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(label, device):
    with pytest.raises(ValueError, match=f"label {label} is out of range"):
        HingeLoss()(torch.zeros(2, 3, device=device), torch.tensor([0, label], device=device))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strategy": "ovr"}, "strategy must be one of"),
        ({"reduction": "avg"}, "reduction"),
        ({"margin": 0}, "margin"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"weight": [1, -1]}, "class weights"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(ValueError, match=cause):
        HingeLoss(**options)


@pytest.mark.parametrize(
    ("columns", "target", "options", "cause"),
    [
        (3, torch.zeros(2), {}, "integer labels of shape"),
        (3, torch.tensor([[0], [1]]), {}, "integer labels of shape"),
        (1, torch.tensor([0, 1]), {}, "single two-class score"),
        (4, torch.tensor([0, 1]), {"strategy": "ovo"}, "each pair"),
        (3, torch.tensor([0, 1]), {"weight": torch.ones(2)}, "weight must have shape"),
        (3, torch.tensor([0, 1]), {"sample_weight": torch.ones(3)}, "sample_weight"),
    ],
)
def test_shapes_that_do_not_fit_are_explained(columns, target, options, cause):
    with pytest.raises(ValueError, match=cause):
        hinge_loss(torch.zeros(2, columns), target, **options)


@every_form
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_no_tensor_strays_from_the_device(form, smoothing):
    scores, labels = batch(form, "meta")
    hinge_loss(scores, labels, label_smoothing=smoothing, **form).backward()
    assert scores.grad.is_meta
