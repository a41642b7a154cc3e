"""The log loss of default probabilities, beside scikit-learn's and the class frequencies' own.

To pass, it is at most 1.1 times scikit-learn's plus 0.01, and at most the frequencies'.
"""

import warnings

import numpy as np
import pandas as pd
import public_sets
from joblib import Memory
from shared_options import add_data
from sklearn import datasets, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss

import torchsvm

SHARED = ("C", "kernel", "gamma", "class_weight")
BALANCED, LINEAR = {"class_weight": "balanced"}, {"kernel": "linear"}
TEST_ROWS = 6000


def problems(folder, seed):
    """Each problem's name, rows and options."""
    rng = np.random.default_rng(seed)

    def drawn(x, y, counts):
        """Training rows in these numbers for each class, and test rows in the same proportion."""
        members = [rng.permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
        counts = np.broadcast_to(counts, len(members))
        spare = min(
            (len(rows) - count) / count for rows, count in zip(members, counts, strict=True)
        )
        ends = (counts * (1 + min(spare, 5 * TEST_ROWS / counts.sum()))).astype(int)
        train = np.concatenate([rows[:n] for rows, n in zip(members, counts, strict=True)])
        test = np.concatenate([r[n:e] for r, n, e in zip(members, counts, ends, strict=True)])
        return x[train], y[train], x[test], y[test]

    def public(name):
        x, y, x_test, y_test = public_sets.load(name, folder)
        return np.r_[x, x_test], np.r_[y, y_test]

    def text(name, rows):
        tables = [
            pd.read_csv(folder / f"text/{name}/{split}.csv.gz") for split in ("train", "test")
        ]
        train, test = (table.sample(frac=1, random_state=seed) for table in tables)
        train, test, words = train[:rows], test[:TEST_ROWS], TfidfVectorizer(sublinear_tf=True)
        test = test[test["label"].isin(train["label"])]
        x = words.fit_transform(train["text"])
        return x, train["label"].to_numpy(), words.transform(test["text"]), test["label"].to_numpy()

    def wide(signal, classes):
        y = np.arange(4000) % classes
        return rng.normal(size=(4000, 5000)) + signal * rng.normal(size=(classes, 5000))[y], y

    digits, cancer = (
        f(return_X_y=True) for f in (datasets.load_digits, datasets.load_breast_cancer)
    )
    cancer = (cancer[0] - cancer[0].mean(0)) / cancer[0].std(0), cancer[1]
    satimage, letter, ijcnn, adult = map(public, ("satimage", "letter", "ijcnn1", "a9a"))
    yield "digits, 5 a class", drawn(*digits, 5), {}
    yield "digits, 5 a class, linear", drawn(*digits, 5), LINEAR
    yield "digits, 5 a class, ova", drawn(*digits, 5), {"strategy": "ova"}
    yield "digits, 5 a class, joint", drawn(*digits, 5), {"strategy": "crammer_singer"}
    yield "digits, 5 a class, C=0.01", drawn(*digits, 5), {"C": 0.01}
    yield "digits, 5 a class, Fourier", drawn(*digits, 5), {"features": "fourier"}
    yield "cancer, 5 a class", drawn(*cancer, 5), {}
    yield "a9a, 5 a class", drawn(*adult, 5), {}
    yield "letter, 5 a class", drawn(*letter, 5), {"C": 10}
    yield "cancer, 100 a class, linear", drawn(*cancer, 100), LINEAR
    yield "100 x 5,000", drawn(*wide(0.12, 2), 50), {}
    yield "100 x 5,000, linear", drawn(*wide(0.08, 2), 50), LINEAR
    yield "100 x 5,000, 4 classes", drawn(*wide(0.2, 4), [40, 30, 20, 10]), {"C": 10}
    yield "100 x 5,000, fixed linear", drawn(*wide(0.12, 2), 50), LINEAR | {"features": "linear"}
    yield "1,500 x 5,000", drawn(*wide(0.04, 2), 750), {}
    for name, rows in (("ijcnn1", ijcnn), ("a9a", adult)):
        for weights in ({}, BALANCED):
            label = f"{name}, 1:100{', balanced' * bool(weights)}"
            yield label, drawn(*rows, [8000, 80]), weights
            yield f"{label}, 1,010 rows", drawn(*rows, [1000, 10]), weights
            yield f"{label}, linear", drawn(*rows, [5000, 50]), weights | LINEAR
            yield f"{label}, Nystrom", drawn(*rows, [5000, 50]), weights | {"n_components": 256}
            fixed = weights | LINEAR | {"features": "linear"}
            yield f"{label}, fixed linear", drawn(*rows, [5000, 50]), fixed
    uneven = drawn(*satimage, [800, 8, 400, 30, 300, 8])
    yield "satimage, uneven", uneven, {}
    yield "satimage, uneven, balanced", uneven, BALANCED
    yield "satimage, uneven, ova", uneven, {"strategy": "ova"}
    yield "satimage", public_sets.load("satimage", folder), public_sets.SMALL["satimage"]
    yield "satimage, Nystrom", drawn(*satimage, 300), {"n_components": 512}
    yield "satimage, Fourier", drawn(*satimage, 300), {"features": "fourier", "n_components": 512}
    yield "letter", public_sets.load("letter", folder), public_sets.LARGE["letter"]
    yield "r8", text("r8", 3000), LINEAR
    yield "banking77", text("banking77", 3000), LINEAR
    for rows in (20_000, 20_001):
        yield f"imdb, {rows:,} rows", text("imdb", rows), LINEAR


def peer_probabilities(x, y, x_test, options):
    if hasattr(x, "indptr") and options["kernel"] == "linear":  # the same SVM, far sooner
        x, x_test, options = gram(x, x), gram(x_test, x), options | {"kernel": "precomputed"}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return svm.SVC(probability=True, random_state=0, **options).fit(x, y).predict_proba(x_test)


def gram(a, b):
    return np.vstack([(b @ a[i : i + 256].toarray().T).T for i in range(0, a.shape[0], 256)])


def add_options(parser):
    add_data(parser)
    parser.add_argument("--seed", type=int, default=0, help="draws the rows")
    parser.add_argument("--cache", help="a folder that keeps scikit-learn's results")
    parser.add_argument("--skip", nargs="*", default=[], help="words in the problems' names")


def run(arguments):
    peer, passes = Memory(arguments.cache, verbose=0).cache(peer_probabilities), []
    print(f"{'problem':42}   ours  scikit-learn  frequencies")
    for name, (x, y, x_test, y_test), options in problems(arguments.data, arguments.seed):
        if any(word in name for word in arguments.skip):
            continue
        classes, counts = np.unique(y, return_counts=True)
        shares = (
            torchsvm.SVC(**options).fit(x, y).predict_proba(x_test),
            peer(x, y, x_test, {key: options[key] for key in SHARED if key in options}),
            np.tile(counts / len(y), (len(y_test), 1)),
        )
        ours, theirs, constant = (log_loss(y_test, p, labels=classes) for p in shares)
        passes.append(ours <= min(1.1 * theirs + 0.01, constant + 1e-4))
        line = f"{name:42} {ours:6.4f} {theirs:13.4f} {constant:12.4f}"
        print(line + "  MISS" * (not passes[-1]), flush=True)
    print(f"{sum(passes)} of {len(passes)} pass")
