"""Time HingeLoss beside cross-entropy: the loss alone, and inside a whole training step."""

import functools
import statistics
import time

import torch
from shared_options import add_device
from torch import nn

import torchsvm


def convolutional(classes):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 128), (128, 256)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes))


def mlp(inputs, width, classes):
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, classes))


# The network, its input's shape and its class count.
STEPS = {
    "CNN, 64 x 3x32x32, 10 classes": (convolutional, (64, 3, 32, 32), 10),
    "MLP, 4,096 rows, 1,000 classes": (functools.partial(mlp, 256, 256), (4096, 256), 1000),
    "MLP, 512 rows, 32,000 classes": (functools.partial(mlp, 128, 128), (512, 128), 32000),
    "MLP, 256 rows, 10 classes": (functools.partial(mlp, 784, 512), (256, 784), 10),
    "tiny MLP, 128 rows, 10 classes": (functools.partial(mlp, 784, 128), (128, 784), 10),
}


def loss_jobs(rows, classes, device):
    scores = torch.randn(rows, classes, device=device, requires_grad=True)
    labels = torch.randint(classes, (rows,), device=device)

    def job(loss):
        torch.autograd.grad(loss(scores, labels), scores)

    return [functools.partial(job, loss) for loss in (nn.CrossEntropyLoss(), torchsvm.HingeLoss())]


def step_jobs(network, shape, classes, device):
    x, labels = torch.randn(shape, device=device), torch.randint(classes, shape[:1], device=device)

    def job(model, loss):
        # A tiny rate keeps both models from fitting the batch and so changing the work.
        optimiser = torch.optim.SGD(model.to(device).parameters(), lr=1e-6, momentum=0.9)

        def step():
            optimiser.zero_grad()
            loss(model(x), labels).backward()
            optimiser.step()

        return step

    return [
        job(network(classes), nn.CrossEntropyLoss()),
        job(torchsvm.replace_head(network(classes)), torchsvm.HingeLoss()),
    ]


def median_milliseconds(jobs, seconds, device):
    """The jobs take turns, so that a passing load on the machine falls on all of them."""
    times = [[] for _ in jobs]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 6 or time.perf_counter() < deadline:
        for job, taken in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken[1:]) for taken in times]


def add_options(parser):
    add_device(parser)
    parser.add_argument("--seconds", type=float, default=3, help="time spent on each row")


def run(arguments):
    device = torch.device(arguments.device)
    cases = {
        f"loss {rows:,} x {classes:,}": functools.partial(loss_jobs, rows, classes)
        for rows, classes in [(4096, 1000), (512, 32000)]
    }
    cases |= {f"step {name}": functools.partial(step_jobs, *case) for name, case in STEPS.items()}
    print(f"{f'{torch.get_num_threads()} thread(s)':38}{'softmax ms':>11}{'hinge ms':>10}  ratio")
    for name, make_jobs in cases.items():
        softmax, hinge = median_milliseconds(make_jobs(device), arguments.seconds, device)
        print(f"{name:38}{softmax:11.2f}{hinge:10.2f}{hinge / softmax:7.2f}", flush=True)
