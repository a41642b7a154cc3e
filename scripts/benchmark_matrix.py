"""Kernels, strategies, feature maps, layouts, sizes and untuned settings, each beside a peer.

The peer is scikit-learn's exact SVC unless the line names another. It has only one-vs-one and the
plain hinge, so other strategies and losses are other models and may differ in accuracy.
"""

import argparse
import warnings
from pathlib import Path

import benchmark_data
import numpy as np
from benchmark_tools import estimator, machine, measure, warm_up
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.linear_model import SGDClassifier

ROWS = 5000


def sample(name, folder, rows=ROWS):
    x, y, x_test, y_test = benchmark_data.load(name, folder)
    train, test = (np.random.default_rng(0).permutation(len(labels)) for labels in (y, y_test))
    return x[train[:rows]], y[train[:rows]], x_test[test[:ROWS]], y_test[test[:ROWS]]


def generated(rows, classes, features=20):
    x, y = make_classification(
        rows + ROWS, features, n_informative=12, n_classes=classes, class_sep=1.5, random_state=0
    )
    x = x.astype(np.float32)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def cells(folder):
    """Label, data, shared options, torchsvm's own options, and the peer."""
    settings = benchmark_data.LARGE | benchmark_data.SMALL
    for name in ("letter", "a9a", "ijcnn1", "covtype-93k"):
        data, base = sample(name, folder), settings[name]
        for key in ("C", "gamma"):
            for factor in (0.01, 100):
                yield (
                    f"{name} {key} x {factor}",
                    data,
                    base | {key: base[key] * factor},
                    {},
                    "sklearn",
                )
        x, y, *test = data
        rng = np.random.default_rng(1)
        noisy = np.where(rng.random(len(y)) < 0.2, rng.permutation(y), y)
        yield f"{name} 20% random labels", (x, noisy, *test), base, {}, "sklearn"
        kept = (y == y.min()) | (rng.random(len(y)) < 0.1)
        yield f"{name} imbalanced", (x[kept], y[kept], *test), base, {}, "sklearn"
        for kernel in ("linear", "poly", "sigmoid"):
            yield f"{name} {kernel}", data, {"kernel": kernel}, {}, "sklearn"
    data, base = sample("satimage", folder), settings["satimage"]
    for own in (
        *({"strategy": name} for name in ("ova", "crammer_singer", "weston_watkins")),
        {"loss": "squared_hinge"},
        {"features": "nystrom"},
        {"features": "fourier"},
        {"kernel": "laplacian", "gamma": "scale"},
    ):
        yield f"satimage {next(iter(own.values()))}", data, base, own, "sklearn"
    yield "satimage float64", [part.astype(np.float64) for part in data], base, {}, "sklearn"
    x, y, x_test, y_test = sample("a9a", folder)
    yield (
        "a9a sparse",
        (sparse.csr_matrix(x), y, sparse.csr_matrix(x_test), y_test),
        {},
        {},
        "sklearn",
    )
    for kernel in ("rbf", "linear"):
        yield (
            f"reuters sparse {kernel}",
            benchmark_data.load("reuters", folder, sparse=True),
            {"kernel": kernel},
            {},
            "sklearn",
        )
    yield "generated, 100 classes", generated(8000, 100), {}, {}, "sklearn"
    for rows in (200, 2000, 20_000, 100_000):
        yield f"generated, {rows} rows", generated(rows, 2), {}, {}, "intelex"
    data = generated(1_000_000, 2)
    yield "generated, 1M rows, linear", data, {"kernel": "linear"}, {}, "SGDClassifier"
    yield "generated, 1M rows", data, {}, {}, "SGDClassifier"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, required=True, help="holds NAME/train.svm.gz and so on"
    )
    parser.add_argument("--device", default="cpu", help="for torchsvm")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(machine())
    for tool in ("torchsvm", "intelex"):
        warm_up(tool)
    titles = ("accuracy %", "fit s", "predict s", "one row ms")
    print("torchsvm / peer".ljust(30), *(title.rjust(15) for title in titles))
    for label, data, shared, own, peer in cells(arguments.data):
        ours = measure(estimator("torchsvm", shared | own | {"device": arguments.device}), *data)
        theirs = measure(
            SGDClassifier() if peer == "SGDClassifier" else estimator(peer, shared), *data
        )
        scales = {"accuracy": 1, "fit": 1, "predict": 1, "one_row": 1e3}
        figures = [f"{k * ours[key]:7.2f} {k * theirs[key]:7.2f}" for key, k in scales.items()]
        notes = [peer] * (peer != "sklearn") + ["unconverged"] * ours["warned"]
        notes += ["LESS ACCURATE"] * (ours["accuracy"] < theirs["accuracy"] - 0.5)
        print(f"{label:30}", *figures, *notes, flush=True)


if __name__ == "__main__":
    main()
