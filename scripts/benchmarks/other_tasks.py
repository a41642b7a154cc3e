"""Regression, outliers and several labels, beside their peers."""

import json
import subprocess
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import public_sets
from measuring import PEER_CACHE_MB, PeakMemory, geometric_mean, timed
from processes import in_own_process, start_python, torchsvm_output
from shared_options import add_data, add_device, add_selection
from sklearn.metrics import f1_score, r2_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier

MODULES = {"torchsvm": "torchsvm", "sklearn": "sklearn.svm", "intelex": "sklearnex.svm"}
MULTILABEL = {
    "yeast": ("SVC", {}),
    "bibtex": ("LinearSVC", {"C": 0.1}),
    "goemotions": ("LinearSVC", {}),
}
FIGURES = {
    "load_regression": lambda model, x, y: r2_score(y, model.predict(x)),
    "load_anomalies": lambda model, x, y: roc_auc_score(y, -model.decision_function(x)),
    "load_multilabel": lambda model, x, y: f1_score(y, model.predict(x), average="micro"),
}
PART_ROWS = 500_000


def measure(tool, kind, options, loader, name, arguments):
    x, y, x_test, y_test = getattr(public_sets, loader)(name, arguments.data)
    model = getattr(import_module(MODULES[tool]), kind)(**options)
    if tool == "torchsvm":
        model.set_params(device=arguments.device)
    elif loader == "load_multilabel":
        model = OneVsRestClassifier(model)
        warnings.filterwarnings("ignore", "Label ")  # the first rows lack some
    else:
        model.set_params(cache_size=PEER_CACHE_MB)
    model.fit(x[:200], None if y is None else y[:200])  # it finishes its imports
    seconds = timed(model.fit, x, y)[1]
    return FIGURES[loader](model, x_test, y_test), seconds


def compare(peers, kind, options, loader, name, arguments):
    """Gives the speed-up over the faster peer."""
    tools = ["torchsvm", *peers]
    found = [
        in_own_process(measure, tool, kind, options, loader, name, arguments) for tool in tools
    ]
    ratio = min(seconds for _, seconds in found[1:]) / found[0][1]
    parts = (f"{tool} {f:.4f} in {s:.2f} s" for tool, (f, s) in zip(tools, found, strict=True))
    print(f"{name}: {'; '.join(parts)}; {ratio:.1f}x", flush=True)
    return ratio


def regression(arguments):
    peers = ["intelex"] if arguments.quick else ["intelex", "sklearn"]
    sets = public_sets.REGRESSION.items()
    ratios = [compare(peers, "SVR", own, "load_regression", name, arguments) for name, own in sets]
    print(f"geometric mean of the first five: {geometric_mean(ratios[:5]):.1f}x")


def outliers(arguments):
    for name in public_sets.ANOMALIES:
        compare(["sklearn"], "OneClassSVM", {"nu": 0.1}, "load_anomalies", name, arguments)


def labels(arguments):
    for name, (kind, options) in MULTILABEL.items():
        compare(["sklearn"], kind, options, "load_multilabel", name, arguments)


def diamonds(arguments):
    """From the raw file, with no options, and on through ONNX."""
    train, test = (
        arguments.data / "regression/diamonds" / f"{s}.parquet" for s in ("train", "test")
    )
    with tempfile.TemporaryDirectory() as name:
        run, file = Path(name, "run"), Path(name, "model.onnx")
        seconds = timed(torchsvm_output, "fit", "--data.train", train, "--out", run)[1]
        result = json.loads(torchsvm_output("test", run, test, "--json"))
        predicted = np.loadtxt(torchsvm_output("predict", run, test).split()[1:])
        torchsvm_output("export", run, file)
        session, table = onnxruntime.InferenceSession(file), pd.read_parquet(test)
    types = {"tensor(string)": str, "tensor(float)": np.float32}
    inputs = {one.name: table[one.name].to_numpy(types[one.type]) for one in session.get_inputs()}
    gap = np.abs(session.run(None, inputs)[0] - predicted).max()
    print(f"diamonds: R2 {result['r2']:.4f} in {seconds:.1f} s; ONNX differs by at most ${gap:.2f}")


def streamed(arguments):
    """Friedman's first task in ten features, whose noise allows an R2 of 0.96."""
    from sklearn.datasets import make_friedman1

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train").mkdir()
        paths = [folder / f"train/part{i}.npz" for i in range(arguments.rows // PART_ROWS)]
        for seed, path in enumerate([folder / "test.npz", *paths]):
            x, y = make_friedman1(PART_ROWS if seed else 50_000, noise=1, random_state=seed)
            np.savez(path, x=x.astype(np.float32), y=y)
        line = "-m", "torchsvm", "fit", "--data.train", folder / "train", "--out", folder / "run"
        process = start_python(*line, cache=folder, stderr=subprocess.DEVNULL)
        with PeakMemory(process.pid) as memory:
            seconds = timed(process.wait)[1]
        line = "test", folder / "run", folder / "test.npz", "--json"
        tested = torchsvm_output(*line, cache=folder)
    figures = f"R2 {json.loads(tested)['r2']:.4f}, {seconds:.0f} s, {memory.megabytes:,.0f} MB"
    print(f"{arguments.rows:,} rows: {figures}")


TASKS = {task.__name__: task for task in (regression, outliers, labels, diamonds, streamed)}


def add_options(parser):
    add_data(parser)
    add_device(parser)
    add_selection(parser, "--tasks", TASKS)
    parser.add_argument("--quick", action="store_true", help="leave out scikit-learn's slow SVR")
    parser.add_argument("--rows", type=int, default=10_000_000, help="for `streamed`")


def run(arguments):
    for task in arguments.tasks:
        TASKS[task](arguments)
