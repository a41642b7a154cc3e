"""Train small networks with a softmax head and with SVM heads under one unchanged recipe."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import public_sets
import torch
from shared_options import add_data, add_seeds, add_selection
from torch import nn

import torchsvm

WIDTH = 128
BATCH = 128


class WordLayer(nn.EmbeddingBag):
    """A linear layer over the rows of a SciPy sparse matrix."""

    def forward(self, rows):
        words, starts = (torch.from_numpy(a).long() for a in (rows.indices, rows.indptr[:-1]))
        return super().forward(words, starts, torch.from_numpy(rows.data))


def mlp(inputs):
    return [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]


def cnn(_):
    def block(before, after):
        return [nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]

    convolutions = [nn.Unflatten(1, (1, 28, 28)), *block(1, 16), *block(16, 32), nn.Flatten()]
    return [*convolutions, nn.Linear(32 * 7 * 7, WIDTH), nn.ReLU()]


def word_mlp(inputs):
    layer = WordLayer(inputs, WIDTH, mode="sum")
    nn.init.normal_(layer.weight, std=0.1)
    return [layer, nn.ReLU()]


def sgd(rate):
    return functools.partial(torch.optim.SGD, lr=rate, momentum=0.9, weight_decay=1e-4, fused=True)


def adamw(rate):
    return functools.partial(torch.optim.AdamW, lr=rate, fused=True)


@dataclass
class Recipe:
    data: str
    backbone: Callable
    optimiser: Callable
    epochs: int


RECIPES = {
    "mlp-sgd-0.02": Recipe("fashion", mlp, sgd(0.02), 8),
    "mlp-sgd-0.1": Recipe("fashion", mlp, sgd(0.1), 8),
    "mlp-adamw": Recipe("fashion", mlp, adamw(3e-3), 8),
    "cnn": Recipe("fashion", cnn, sgd(0.05), 3),
    "sector": Recipe("sector", word_mlp, adamw(1e-2), 10),
}
FEATURES = {
    "linear": lambda: None,
    "fourier": lambda: torchsvm.RandomFourierFeatures(WIDTH, 512),
    "nystrom": lambda: torchsvm.NystromFeatures(WIDTH, 256),
}


@functools.cache
def load(name, folder, validate):
    """Training and held-out rows. With validate, a fifth of the training rows is held out."""
    x, y, x_test, y_test = public_sets.load(name, folder, sparse=True)
    classes = np.unique(y)
    y, y_test = np.searchsorted(classes, y), np.searchsorted(classes, y_test)
    if validate:
        held, kept = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 5])
        x, y, x_test, y_test = x[kept], y[kept], x[held], y[held]
    if name == "sector":
        common = x.getnnz(0) >= 3
        x, x_test = x[:, common], x_test[:, common]
    else:
        x, x_test = (torch.from_numpy((a - x.mean()) / x.std()) for a in (x, x_test))
    return x, torch.from_numpy(y), x_test, torch.from_numpy(y_test)


def build(recipe, head, inputs, classes):
    model = nn.Sequential(*recipe.backbone(inputs), nn.Linear(WIDTH, classes))
    if head == "softmax":
        return model, nn.CrossEntropyLoss()
    torchsvm.replace_head(model, features=FEATURES[head]())
    return model, torchsvm.HingeLoss()


def accuracy(recipe, head, data, seed, flip):
    """Held-out accuracy in percent. Heads share a seed's backbone, batches and flipped labels."""
    x, y, x_test, y_test = data
    classes = int(y.max()) + 1
    torch.manual_seed(seed)
    other_labels = (y + torch.randint_like(y, 1, classes)) % classes
    y = torch.where(torch.rand(len(y)) < flip, other_labels, y)
    orders = [torch.randperm(len(y)) for _ in range(recipe.epochs)]
    model, criterion = build(recipe, head, x.shape[1], classes)
    optimiser = recipe.optimiser(model.parameters())
    steps = recipe.epochs * math.ceil(len(y) / BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for order in orders:
        for rows in order.split(BATCH):
            optimiser.zero_grad()
            criterion(model(x[rows.numpy()]), y[rows]).backward()
            optimiser.step()
            schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(x_test).argmax(1) == y_test).double().mean().item()


def add_options(parser):
    heads = ["softmax", *FEATURES]
    add_data(parser)
    add_selection(parser, "--recipes", RECIPES)
    parser.add_argument("--heads", nargs="+", choices=heads, default=heads[:3])
    add_seeds(parser)
    parser.add_argument("--flip", type=float, default=0.0, help="share of wrong training labels")
    parser.add_argument("--validate", action="store_true", help="leave the test rows unscored")


def run(arguments):
    torch.set_flush_denormal(True)
    for name in arguments.recipes:
        recipe = RECIPES[name]
        data = load(recipe.data, arguments.data, arguments.validate)
        for head in arguments.heads:
            scores = [
                accuracy(recipe, head, data, seed, arguments.flip)
                for seed in range(arguments.seeds)
            ]
            each = " ".join(f"{score:.2f}" for score in scores)
            print(f"{name:13} {head:8} {statistics.mean(scores):.2f}  ({each})", flush=True)
