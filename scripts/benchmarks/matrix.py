"""Kernels, strategies, feature maps, layouts, sizes, interfaces and untuned settings, beside peers.

The peer is scikit-learn's exact SVC unless the line names another. It has only one-vs-one and the
plain hinge, so other strategies and losses are other models and may differ in accuracy.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from interfaces import CommandLine, Module
from measuring import estimator, measure, warm_up
from problems import documents
from public_sets import SETTINGS, load
from scipy import sparse
from shared_options import add_data, add_device, add_selection
from sklearn.datasets import make_classification
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import SGDClassifier
from sklearn.metrics.pairwise import laplacian_kernel
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

ROWS = 5000


class Case(NamedTuple):
    label: str
    data: Any
    options: dict  # for torchsvm, and for the peer unless that is a model already
    peer: Any = "sklearn"
    interface: str = "estimator"


def sample(name, folder, rows=ROWS):
    x, y, x_test, y_test = load(name, folder)
    train, test = (np.random.default_rng(0).permutation(len(labels)) for labels in (y, y_test))
    return x[train[:rows]], y[train[:rows]], x_test[test[:ROWS]], y_test[test[:ROWS]]


def split(x, y):
    return x[:-ROWS], y[:-ROWS], x[-ROWS:], y[-ROWS:]


def generated(rows, classes, features=20):
    x, y = make_classification(
        rows + ROWS, features, n_informative=12, n_classes=classes, class_sep=1.5, random_state=0
    )
    return split(x.astype(np.float32), y)


def settings(folder):
    for name in ("letter", "a9a", "ijcnn1", "covtype-93k"):
        data, base = sample(name, folder), SETTINGS[name]
        for C, gamma in ((0.01, 1), (100, 1), (1, 0.01), (1, 100), (100, 0.01)):
            options = {"C": base["C"] * C, "gamma": base["gamma"] * gamma}
            yield Case(f"{name} C x {C}, gamma x {gamma}", data, options)
        x, y, *test = data
        rng = np.random.default_rng(1)
        noisy = np.where(rng.random(len(y)) < 0.2, rng.permutation(y), y)
        yield Case(f"{name} 20% random labels", (x, noisy, *test), base)
        kept = (y == y.min()) | (rng.random(len(y)) < 0.1)
        yield Case(f"{name} imbalanced", (x[kept], y[kept], *test), base)
        for kernel in ("linear", "poly", "sigmoid"):
            yield Case(f"{name} {kernel}", data, {"kernel": kernel})


def models(folder):
    data, base = sample("satimage", folder), SETTINGS["satimage"]
    for key, values in {
        "strategy": ("ova", "crammer_singer", "weston_watkins"),
        "loss": ("squared_hinge",),
        "features": ("nystrom", "fourier"),
    }.items():
        for value in values:
            yield Case(f"satimage {value}", data, base | {key: value}, estimator("sklearn", base))
    for name, kind in (("nystrom", Nystroem), ("fourier", RBFSampler)):
        features = kind(gamma=base["gamma"], n_components=2048, random_state=0)
        peer = make_pipeline(features, estimator("sklearn", {"C": base["C"], "kernel": "linear"}))
        yield Case(f"satimage {name}, as many features", data, base | {"features": name}, peer)
    peer = estimator("sklearn", {"kernel": partial(laplacian_kernel, gamma=0.2)})
    yield Case("satimage laplacian", data, {"kernel": "laplacian", "gamma": 0.2}, peer)


def layouts(folder):
    data = [part.astype(np.float64) for part in sample("satimage", folder)]
    yield Case("satimage float64", data, SETTINGS["satimage"])
    x, y, x_test, y_test = sample("a9a", folder)
    yield Case("a9a sparse", (sparse.csr_matrix(x), y, sparse.csr_matrix(x_test), y_test), {})
    data = load("reuters", folder, sparse=True)
    for kernel in ("rbf", "linear"):
        yield Case(f"reuters sparse {kernel}", data, {"kernel": kernel})
    for rows, words, classes in ((50_000, 100_000, 20), (300_000, 1_000_000, 2)):
        data, label = split(*documents(rows + ROWS, words, classes, 100)), f"{classes} classes"
        peer = LinearSVC(loss="hinge")
        yield Case(f"{rows} documents, {label}", data, {"kernel": "linear"}, peer)


def sizes(_):
    yield Case("generated, 100 classes", generated(8000, 100), {})
    yield Case("generated, 500 features", generated(20_000, 2, 500), {}, "intelex")
    for rows in (200, 2000, 20_000, 100_000):
        yield Case(f"generated, {rows} rows", generated(rows, 2), {}, "intelex")
    data = generated(1_000_000, 2)
    yield Case("generated, 1M rows, linear", data, {"kernel": "linear"}, SGDClassifier())
    yield Case("generated, 1M rows", data, {}, SGDClassifier())


def interfaces(folder):
    for name, rows in (("satimage", ROWS), ("letter", None), ("a9a", None)):
        data = sample(name, folder, rows)
        for interface in ("module", "command line"):
            yield Case(f"{name}, {interface}", data, SETTINGS[name], interface=interface)


GROUPS = {group.__name__: group for group in (settings, models, layouts, sizes, interfaces)}


def compare(case, device, scratch):
    if case.interface == "command line":
        tools = (CommandLine(case.options, scratch, is_peer) for is_peer in (False, True))
        return [measure(tool, *case.data, calls=3) for tool in tools]
    ours = estimator("torchsvm", case.options | {"device": device})
    if case.interface == "module":
        ours = Module(case.options, device)
    peer = case.peer
    if isinstance(peer, str):
        warm_up(peer)
        peer = estimator(peer, case.options)
    return [measure(tool, *case.data) for tool in (ours, peer)]


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--groups", GROUPS)
    add_device(parser)


def run(arguments):
    warnings.simplefilter("ignore")
    warm_up("torchsvm")
    titles = ("accuracy %", "fit s", "predict s", "one row ms")
    print("torchsvm / peer".ljust(36), *(title.rjust(15) for title in titles))
    for case in (case for name in arguments.groups for case in GROUPS[name](arguments.data)):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = compare(case, arguments.device, Path(scratch))
        scales = {"accuracy": 1, "fit": 1, "predict": 1, "one_row": 1e3}
        figures = [f"{k * ours[key]:7.2f} {k * theirs[key]:7.2f}" for key, k in scales.items()]
        peer = case.peer if isinstance(case.peer, str) else type(case.peer).__name__
        notes = [peer] * (peer not in ("sklearn", "SVC")) + ["warns"] * ours["warned"]
        notes += ["LESS ACCURATE"] * (ours["accuracy"] < theirs["accuracy"] - 0.5)
        print(f"{case.label:36}", *figures, *notes, flush=True)
