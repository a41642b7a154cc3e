"""Models that shift their labels or pool their scores.

scripts/check_real_models.py does the same with transformers' own classes.
"""

import pytest
import torch
from torch import nn

from torchsvm import HingeLoss, SVMHead, TrainerLoss, replace_head


class CausalLMOutputWithCrossAttentions(dict):
    __getattr__ = dict.get


class TextModel(nn.Module):
    main_input_name, device = "input_ids", "cpu"

    def __init__(self, shifts=False, last_token=False):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(7, 4), nn.Dropout())
        self.score = nn.Linear(4, 7)
        self.shifts, self.last_token = shifts, last_token

    def forward(self, input_ids, labels=None, return_dict=True):
        if input_ids.max() >= 7:  # like the real ones, it cannot be traced
            raise ValueError("unknown token")
        logits = self.score(self.embed(input_ids))
        logits = logits[:, -1] if self.last_token else logits
        loss = None if labels is None else self.own_loss(nn.CrossEntropyLoss(), logits, labels)
        return CausalLMOutputWithCrossAttentions(logits=logits, loss=loss)

    def own_loss(self, criterion, logits, labels):
        logits, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        return criterion(logits.mT, labels)


class Trainer:
    def __init__(self, model, compute_loss_func):
        self.model, self.compute_loss_func = model, compute_loss_func

    def compute_loss(self, outputs, labels):
        return self.compute_loss_func(outputs, labels, num_items_in_batch=None)


def test_each_model_is_scored_by_its_own_convention_and_left_as_it_was():
    tokens, loss = torch.randint(7, (2, 5)), TrainerLoss()
    for model in (TextModel(shifts=True), TextModel(shifts=False)):
        model.score.eval()
        outputs, random_state = model(tokens), torch.get_rng_state()
        found = Trainer(model, loss).compute_loss(outputs, tokens)
        torch.testing.assert_close(found, model.own_loss(HingeLoss(), outputs.logits, tokens))
        assert (model.embed.training, model.score.training) == (True, False)
        assert torch.equal(torch.get_rng_state(), random_state)


def test_without_a_trainer_an_ambiguous_output_needs_the_convention_named():
    model, tokens = TextModel(), torch.randint(7, (2, 5))
    outputs = model(tokens)
    with pytest.raises(ValueError, match="pass shift_labels"):
        TrainerLoss()(outputs, tokens)
    expected = model.own_loss(HingeLoss(), outputs.logits, tokens)
    torch.testing.assert_close(TrainerLoss(shift_labels=False)(outputs, tokens), expected)


class Tagger(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.head, self.finish = nn.Linear(4, 3), finish

    def forward(self, x):
        return self.finish(self.head(x))


@pytest.mark.parametrize(
    "model",
    [
        TextModel(last_token=True),
        Tagger(lambda scores: scores[:, 0]),
        Tagger(lambda scores: scores[torch.tensor([0, 1]), -1]),
        Tagger(lambda scores: {"logits": torch.mean(2 * scores, 1)}),
        Tagger(lambda scores: scores.sum(1) / scores.shape[1]),
        nn.Sequential(Tagger(nn.AdaptiveAvgPool2d((1, None)))),
    ],
)
def test_one_vs_one_is_refused_where_the_model_pools_its_scores(model):
    before = set(vars(model))
    with pytest.raises(ValueError, match="cannot be pooled or indexed"):
        replace_head(model, strategy="ovo")
    assert set(vars(model)) == before
    assert not any(isinstance(module, SVMHead) for module in model.modules())


@pytest.mark.parametrize(
    ("model", "x", "scores_of"),
    [
        (TextModel(), torch.tensor([1, 2]), lambda outputs: outputs.logits),
        (Tagger(nn.Identity()), torch.ones(2, 4), lambda scores: scores),
        (Tagger(lambda scores: (scores, scores.max(1))), torch.ones(2, 4), lambda pair: pair[0]),
    ],
)
def test_one_vs_one_trains_where_the_scores_come_out_whole(model, x, scores_of):
    replace_head(model, strategy="ovo")
    HingeLoss(strategy="ovo")(scores_of(model(x)), torch.tensor([0, 1])).backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_votes_that_are_pooled_outside_the_model_are_explained():
    votes = SVMHead(4, 3, strategy="ovo")(torch.ones(2, 5, 4))
    with pytest.raises(ValueError, match="indexed, pooled or copied"):
        HingeLoss(strategy="ovo")(votes[:, -1], torch.tensor([0, 1]))
