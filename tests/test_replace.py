from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from torchsvm import HingeLoss, RandomFourierFeatures, SVMHead, TrainerLoss, replace_head
from torchsvm.nn import find_head


def holder(**children):
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def mlp(*tail):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), *tail)


def timm_like(*declared, **children):
    model = holder(**children)
    model.get_classifier = lambda: tuple(map(model.get_submodule, declared))
    return model


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (mlp(), "2"),
        (nn.Sequential(nn.Flatten(), mlp(nn.Softmax(1))), "1.2"),
        (holder(fc=nn.Linear(8, 3), body=mlp()), "fc"),
        (holder(body=mlp(), heads=nn.Sequential(OrderedDict(head=nn.Linear(8, 3)))), "heads.head"),
        (holder(pre_classifier=nn.Linear(8, 8), classifier=nn.Linear(8, 3)), "classifier"),
        (holder(head=holder(dense=nn.Linear(8, 8), out=nn.Linear(8, 3))), "head.out"),
        (holder(conv=nn.Conv2d(1, 2, 3), fc1=nn.Linear(4, 8), fc2=nn.Linear(8, 3)), "fc2"),
        (holder(network=mlp()), "network.2"),
        (timm_like("odd", odd=nn.Linear(8, 3), fc=nn.Linear(8, 8)), "odd"),
    ],
)
def test_the_classifier_is_found(model, name):
    assert find_head(model) == name
    assert isinstance(replace_head(model).get_submodule(name), SVMHead)


@pytest.mark.parametrize(
    "model",
    [
        timm_like("head", "head_dist", head=nn.Linear(8, 3), head_dist=nn.Linear(8, 3)),
        timm_like("fc", body=mlp(), fc=nn.Identity()),
        holder(AuxLogits=holder(fc=nn.Linear(8, 3)), fc=nn.Linear(8, 3)),
        holder(colour=nn.Linear(8, 3), size=nn.Linear(8, 5)),
        holder(encoder=mlp(), pooler=holder(dense=nn.Linear(8, 8))),
        mlp(nn.ReLU()),
    ],
)
def test_doubt_asks_for_a_name_and_lists_candidates(model):
    with pytest.raises(ValueError, match=r"pass name=.*candidates"):
        replace_head(model)


def test_a_named_layer_alone_is_replaced():
    model = replace_head(holder(colour=nn.Linear(8, 3), size=nn.Linear(8, 5)), name="colour")
    assert [type(child) for child in model.children()] == [SVMHead, nn.Linear]


def test_a_linear_head_keeps_the_scores_and_an_existing_optimiser(device):
    model, x = mlp().to(device), torch.randn(5, 4, device=device)
    before, parameters = model(x), list(model.parameters())
    assert replace_head(model) is model
    assert torch.equal(model(x), before)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert not torch.equal(replace_head(model, keep_weights=False)(x), before)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_device_dtype_and_mode_are_kept(where):
    model = mlp().to(where, torch.float64).eval()
    replace_head(model, features=RandomFourierFeatures(8, 16))
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {(where, torch.float64)}
    assert not any(module.training for module in model.modules())


def test_a_softmax_after_the_head_is_removed():
    model, x = mlp(nn.LogSoftmax(1)), torch.randn(5, 4)
    scores = model[:3](x)
    assert torch.equal(replace_head(model)(x), scores)


def test_a_convolutional_classifier_keeps_its_layout(device):
    model = nn.Sequential(nn.Conv2d(4, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    x = torch.randn(2, 4, 5, 6, device=device)
    before = model(x)
    torch.testing.assert_close(replace_head(model)(x), before, rtol=1e-3, atol=1e-3)


def test_a_new_class_count_reaches_the_models_own_records():
    model = holder(fc=nn.Linear(8, 3))
    model.num_classes, model.config = 3, SimpleNamespace(num_labels=3)
    replace_head(model, num_classes=5)
    assert (model.fc.num_classes, model.num_classes, model.config.num_labels) == (5, 5, 5)


def test_a_changed_model_reloads():
    saved, loaded = (replace_head(mlp(), features=RandomFourierFeatures(8, 16)) for _ in range(2))
    x = torch.randn(5, 4)
    saved(x)
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.eval()(x), saved.eval()(x))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (mlp(), {"name": "fc"}, "no layer named 'fc'"),
        (mlp(), {"name": "1"}, "is a ReLU"),
        (mlp(), {"num_classes": 5, "keep_weights": True}, "keep_weights needs"),
        (nn.Sequential(nn.Linear(4, 1)), {}, "num_classes=2"),
        (nn.Sequential(nn.LazyLinear(3)), {}, "lazy"),
        (nn.Sequential(nn.Conv2d(4, 3, 1)), {"strategy": "ovo"}, "cannot be pooled"),
    ],
)
def test_bad_requests_are_explained(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        replace_head(model, **options)


@pytest.mark.parametrize("strategy", [None, "ovo"])
def test_trainer_loss_over_accumulated_batches_is_the_mean_of_them_all(strategy, device):
    head = SVMHead(6, 4, strategy=strategy, device=device)
    x, labels = torch.randn(4, 5, 6, device=device), torch.randint(4, (4, 5), device=device)
    labels[0, 1:] = -100
    expected = HingeLoss(strategy=strategy)(head(x.flatten(0, 1)), labels.flatten())
    loss = TrainerLoss(strategy=strategy)
    parts = [loss({"logits": head(x[i:][:2])}, labels[i:][:2], 16) for i in (0, 2)]
    torch.testing.assert_close(sum(parts), expected)
    torch.testing.assert_close(loss((head(x),), labels), expected)


def test_trainer_loss_counts_a_soft_target_once():
    logits, shares = torch.randn(2, 6, 3).softmax(2)
    found = TrainerLoss()({"logits": logits}, shares, num_items_in_batch=shares.numel())
    torch.testing.assert_close(found, HingeLoss()(logits, shares))


def test_trainer_loss_scores_a_language_model_on_the_next_token():
    class CausalLMOutput(dict):
        pass

    logits, tokens = torch.randn(2, 5, 7), torch.randint(7, (2, 5))
    expected = HingeLoss()(logits[:, :-1].transpose(1, 2), tokens[:, 1:])
    torch.testing.assert_close(TrainerLoss()(CausalLMOutput(logits=logits), tokens), expected)


def test_trainer_loss_says_when_labels_are_missing():
    with pytest.raises(ValueError, match="no 'labels'"):
        TrainerLoss()({"logits": torch.zeros(2, 3)}, None)
