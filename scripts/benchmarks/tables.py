"""Tables of kinds that the public sets lack, and tiny fits, with every tool's defaults."""

import time
import warnings

import numpy as np
import pandas as pd
from measuring import estimator, measure, timed, warm_up
from processes import in_own_process
from public_sets import REGRESSION, load, load_flights, load_regression
from shared_options import add_data, add_selection
from sklearn import datasets, svm
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV, LeaveOneOut, cross_val_score
from sklearn.preprocessing import scale

ROWS, TEST_ROWS = 43_500, 10_000


def split(x, y):
    x = np.ascontiguousarray(x[: ROWS + TEST_ROWS], np.float32)
    return x[:-TEST_ROWS], y[: len(x) - TEST_ROWS], x[-TEST_ROWS:], y[len(x) - TEST_ROWS : len(x)]


def census(_):
    """400 one-hot columns beside six heavy-tailed standardised numbers."""
    rng, rows, sizes = np.random.default_rng(1), ROWS + TEST_ROWS, [5, 10, 15, 20, 50] * 4
    codes = [rng.zipf(1.8, rows) % size for size in sizes]
    numbers = scale(rng.pareto(2.5, (rows, 6)))
    signal = sum(rng.normal(size=size)[code] for size, code in zip(sizes, codes, strict=True))
    y = scale(signal + np.tanh(numbers).sum(1)) + rng.normal(0, 0.4, rows) > 1
    flags = [np.eye(size)[code] for size, code in zip(sizes, codes, strict=True)]
    return split(np.hstack([numbers, *flags]), y.astype(int))


def survey(_):
    """30 one-hot categories with rare levels, beside eight skewed numbers; 7% are positive."""
    rng, rows = np.random.default_rng(2), ROWS + TEST_ROWS
    sizes = rng.integers(2, 30, 30)
    codes = [rng.choice(size, rows, p=rng.dirichlet(np.full(size, 0.5))) for size in sizes]
    numbers = rng.lognormal(0, 1.2, (rows, 8)) * (rng.random((rows, 8)) < 0.6)
    signal = sum(rng.normal(size=size)[code] for size, code in zip(sizes, codes, strict=True))
    y = scale(signal + np.log1p(numbers).sum(1)) + rng.normal(0, 0.5, rows) > 1.65
    flags = [np.eye(size)[code] for size, code in zip(sizes, codes, strict=True)]
    return split(np.hstack([scale(numbers), *flags]), y.astype(int))


def separable(_):
    """Seven very unequal classes that hardly overlap, so that few rows are support vectors."""
    shares = np.array([0.785, 0.15, 0.057, 0.004, 0.002, 0.001, 0.001])
    sizes = np.ceil(shares * (ROWS + TEST_ROWS)).astype(int)
    x, y = datasets.make_blobs(sizes, 9, cluster_std=2.5, random_state=1)
    return split(scale(x), y)


def flights(folder):
    x, y, *_ = load_flights(folder)
    rows = np.random.default_rng(0).permutation(len(y))[: ROWS + TEST_ROWS]
    return split(x[rows].toarray() if hasattr(x, "toarray") else x[rows], y[rows])


def diamonds(folder):
    """Is the price above the median?"""
    files = [folder / "regression" / "diamonds" / f"{part}.parquet" for part in ("train", "test")]
    table = pd.concat(map(pd.read_parquet, files))
    price, numbers = table.pop("y").to_numpy(), table.select_dtypes("number").columns
    table[numbers] = scale(table[numbers].astype(float))
    return split(pd.get_dummies(table).to_numpy(float), (price > np.median(price)).astype(int))


def protein(folder):
    """Is the deviation above the median?"""
    x, y, x_test, y_test = load_regression("protein", folder)
    y = np.r_[y, y_test]
    return split(np.r_[x, x_test], (y > np.median(y)).astype(int))


TABLES = {make.__name__: make for make in (census, flights, diamonds, separable, survey, protein)}
SLOW_IN_SKLEARN = "census", "flights", "survey", "protein"  # minutes


def measure_table(tool, name, folder):
    data = TABLES[name](folder)
    warm_up(tool)
    return measure(estimator(tool, {}), *data)


def report_table(name, folder):
    for tool in ["torchsvm", "intelex"] + ["sklearn"] * (name not in SLOW_IN_SKLEARN):
        row = in_own_process(measure_table, tool, name, folder)
        times = f"fit {row['fit']:.2f} s, predict {row['predict']:.3f} s"
        print(f"{name:10} {tool:9} {row['accuracy']:.2f}%, {times}", flush=True)


def tiny():
    import torchsvm

    x, y = datasets.load_wine(return_X_y=True)
    x, grid = scale(x), {"C": [0.1, 1, 10, 100, 1000], "gamma": list(4.0 ** np.arange(-2, 3) / 13)}
    searches = {
        torchsvm.SVC: lambda: torchsvm.tune(x, y, **grid),
        svm.SVC: lambda: GridSearchCV(svm.SVC(), grid).fit(x, y),
    }
    for label, (repeats, work) in {
        "fit": (100, lambda kind: kind().fit(x, y)),
        "fit, linear": (100, lambda kind: kind(kernel="linear").fit(x, y)),
        "a 5 x 5 search": (5, lambda kind: searches[kind]()),
        "leave-one-out": (1, lambda kind: cross_val_score(kind(), x, y, cv=LeaveOneOut())),
        "RFE": (5, lambda kind: RFE(kind(kernel="linear")).fit(x, y)),
    }.items():
        runs = [[timed(work, kind)[1] for kind in searches] for _ in range(repeats)]
        ours, peer = 1e3 * np.median(runs, 0)
        print(f"wine, {label}: {ours:.1f} / {peer:.1f} ms, {ours / peer:.1f} times as long")


MIDDLING_ROWS = 12_000
MIDDLING = {
    "LinearSVC": ["cod-rna", "a9a", "letter"],
    "LinearSVR": ["cadata", "pol"],
    "NuSVR": ["cadata", "pol"],
}


def middling(folder):
    """Other estimators on the first rows of public sets, beside the faster peer that has them."""
    import sklearnex.svm

    import torchsvm

    warnings.simplefilter("ignore")  # LIBLINEAR's regression stops at its limit of iterations
    for kind, names in MIDDLING.items():
        peer = getattr(sklearnex.svm, kind, None) or getattr(svm, kind)
        for name in names:
            x, y, *test = (load_regression if name in REGRESSION else load)(name, folder)
            parts = []
            for model in (getattr(torchsvm, kind)(), peer()):
                time.sleep(0.2)  # the last tool's threads stop spinning
                rows = x[:MIDDLING_ROWS], y[:MIDDLING_ROWS]
                seconds = np.median([timed(model.fit, *rows)[1] for _ in range(3)])
                parts.append(f"{model.score(*test):.4f} in {seconds:.3f} s")
            print(f"{kind}, {name}: {' / '.join(parts)}", flush=True)


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--tables", [*TABLES, "tiny", "middling"])


def run(arguments):
    for name in arguments.tables:
        if name == "tiny":
            tiny()
        elif name == "middling":
            middling(arguments.data)
        else:
            report_table(name, arguments.data)
