"""An RBF head beside a tuned logistic-regression probe, on frozen ResNet-18 features.

It needs timm, and downloads timm/resnet18.a1_in1k. Both heads are tuned by cross-validation on the
training images alone.
"""

import numpy as np
import public_sets
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import torchsvm


@torch.no_grad()
def features(backbone, pixels, size):
    mean, deviation = (
        torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    parts = []
    for images in torch.from_numpy(pixels).view(-1, 1, 28, 28).split(250):
        images = torch.nn.functional.interpolate(images, size, mode="bilinear")
        parts.append(backbone((images - mean) / deviation))
    return torch.cat(parts)


def add_options(parser):
    parser.add_argument("--rows", type=int, default=10_000, help="training images")
    parser.add_argument("--size", type=int, default=64, help="pixels on a side")


def run(arguments):
    import timm  # no extra installs it, and --help should work without

    x, y, x_test, y_test = public_sets.load_fashion()
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    x, x_test = (features(backbone, part, arguments.size) for part in (x[: arguments.rows], x_test))
    y = y[: arguments.rows]

    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    probe = GridSearchCV(probe, {"logisticregression__C": np.logspace(-3, 0, 7)}, cv=3).fit(
        x.numpy(), y
    )
    print(f"logistic probe {probe.best_params_}: {100 * probe.score(x_test.numpy(), y_test):.2f}%")
    for options in ({}, torchsvm.tune(x, y, cv=3).best_params_):
        head = torchsvm.fit_head(torch.nn.Identity(), [(x, y)], **options)
        accuracy = np.mean(head(x_test).argmax(1).numpy() == y_test)
        print(f"RBF head {options or 'with defaults'}: {100 * accuracy:.2f}%")
