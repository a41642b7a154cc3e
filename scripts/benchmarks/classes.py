"""Many classes beside scikit-learn's SVC, and the exact solver on one rank and on two."""

import numpy as np
import public_sets
from measuring import PeakMemory, estimator, timed, warm_up
from processes import in_own_process, python_output
from shared_options import add_data, add_selection

PARTS = ["classes", "ranks"]
TEST_ROWS = 500
# Classes, their mean size, features, noise beside centres of deviation 1, and whether sizes differ.
SHAPES = [
    (100, 5, 6, 0.3, False),
    (100, 100, 6, 0.2, False),
    (100, 100, 20, 1.0, False),
    (300, 20, 6, 0.3, False),
    (300, 20, 20, 0.8, True),
    (300, 20, 100, 2.0, False),
    (1000, 5, 20, 0.6, False),
    (1000, 10, 6, 0.2, True),
]


def blobs(classes, size, features, noise, is_unequal):
    """Unequal sizes follow Zipf's law."""
    rng = np.random.default_rng(0)
    centres, shares = rng.normal(size=(classes, features)), np.arange(1.0, classes + 1)
    shares = rng.permutation(shares**-is_unequal)
    sizes = (shares / shares.mean() * size).astype(int).clip(2)
    y = rng.permutation(np.repeat(np.arange(classes), sizes))
    y = np.r_[y, rng.choice(y, TEST_ROWS)]
    x = (centres[y] + noise * rng.normal(size=(len(y), features))).astype(np.float32)
    return x[:-TEST_ROWS], y[:-TEST_ROWS], x[-TEST_ROWS:], y[-TEST_ROWS:]


def measure_shape(tool, shape, kernel):
    x, y, x_test, y_test = blobs(*shape)
    warm_up(tool)
    with PeakMemory() as memory:
        model, fit = timed(estimator(tool, {"kernel": kernel}).fit, x, y)
        predicted, predict = timed(model.predict, x_test)
    shares = f"{timed(model.predict_proba, x_test)[1]:8.2f}" if tool == "torchsvm" else " " * 8
    accuracy = 100 * np.mean(predicted == y_test)
    return f"{accuracy:8.1f} {fit:7.2f} {predict:9.2f} {shares} {memory.megabytes:10.0f}"


def fit_on_ranks(name, folder, ranks):
    """Lightning starts this script again for each further rank."""
    import torch
    from lightning.pytorch import Trainer

    from torchsvm import SVMDataModule, SVMModule
    from torchsvm.training.quiet import QUIET_TRAINER

    torch.set_num_threads(1)
    x, y, x_test, y_test = public_sets.load(name, folder)
    for _ in range(2):  # the first fit waits for the other ranks to start
        module = SVMModule(**public_sets.SETTINGS[name])
        trainer = Trainer(accelerator="cpu", devices=ranks, **QUIET_TRAINER)
        _, seconds = timed(trainer.fit, module, SVMDataModule((x, y)))
    model = module.model
    if trainer.is_global_zero:
        predicted = np.array(model.task.labels)[model.predict(x_test)]
        print(f"{100 * np.mean(predicted == y_test):8.2f} {seconds:7.2f}")


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--parts", PARTS)
    parser.add_argument("--kernel", default="rbf")


def run(arguments):
    if "classes" in arguments.parts:
        print(
            "classes size features unequal tool     accuracy   fit s predict s  proba s  memory MB"
        )
        for shape in SHAPES:
            for tool in ("torchsvm", "sklearn"):
                row = in_own_process(measure_shape, tool, shape, arguments.kernel)
                name = f"{shape[0]:7} {shape[1]:4} {shape[2]:8} {shape[4]!s:>7}"
                print(f"{name} {tool:8} {row}", flush=True)
    if "ranks" in arguments.parts:
        print("set         one-thread ranks accuracy   fit s")
        for name in ("letter", "covtype-93k"):
            for ranks in (1, 2):
                row = python_output(__file__, name, arguments.data, ranks)
                print(f"{name:11} {ranks:16} {row}", end="", flush=True)


if __name__ == "__main__":
    import sys

    fit_on_ranks(sys.argv[1], sys.argv[2], int(sys.argv[3]))
