"""Small seeded problems, and textbook objectives written without torchsvm."""

from itertools import combinations

import numpy as np
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.feature_extraction.text import TfidfTransformer

ESTIMATORS = "SVC", "NuSVC", "LinearSVC", "SVR", "NuSVR", "LinearSVR", "OneClassSVM"


def overlapping(rows=300, classes=3, features=6, seed=0):
    return make_classification(
        rows,
        features,
        n_informative=features - 1,
        n_redundant=0,
        n_classes=classes,
        flip_y=0.03,
        random_state=seed,
    )


def rings(rows=600, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y, angle = rng.integers(classes, size=rows), rng.uniform(0, 2 * np.pi, rows)
    x = (1 + y)[:, None] * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.15, (rows, 2))
    return x.astype(np.float32), y


def waves(rows=600, seed=0):
    """Rows with a number in the thousands to predict, and with three labels, one of them rare."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    clean = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2 + x[:, 1]
    labels = np.c_[clean > 0, x[:, 0] ** 2 + x[:, 1] ** 2 > 1.5, x[:, 2] > 1.6].astype(int)
    return x, 5000 + 1000 * (clean + rng.normal(0, 0.1, rows)), labels


def documents(rows, words, classes, length=60):
    """Sparse tf-idf rows with Zipf's word counts. An eighth of the rarer words tell the class."""
    rng = np.random.default_rng(0)
    y, used = rng.integers(classes, size=rows), (words ** rng.random((rows, length))).astype(int)
    tells = (rng.random(used.shape) < 1 / 8) & (used > 20)
    used = np.where(tells, used // classes * classes + y[:, None], used) % words
    places = np.arange(rows).repeat(length), used.ravel()
    counts = sparse.csr_matrix((np.ones(used.size, np.float32), places), (rows, words))
    return TfidfTransformer().fit_transform(counts), y


def summed_loss(scores, y, strategy, power=1, weight=1.0):
    rows, own = np.arange(len(y)), y[:, None] == np.arange(y.max() + 1)
    if strategy == "ovo":
        pairs = combinations(range(y.max() + 1), 2)
        signs = np.stack([own[:, a] * 1.0 - own[:, b] for a, b in pairs], 1)
        violations = np.maximum(0, 1 - signs * scores) * np.abs(signs)
    elif strategy == "ova":
        violations = np.maximum(0, 1 - np.where(own, scores, -scores))
    else:
        violations = np.maximum(0, 1 + scores - scores[rows, y][:, None]) * ~own
    if strategy == "crammer_singer":
        violations = violations.max(1, keepdims=True)
    return float(((violations**power).sum(1) * weight).sum())


def objective(svc, x, y, C, power=1, weight=1.0):
    """Of a torchsvm SVC, in the units of LIBSVM."""
    scores = svc.classifier_.scores(x).double().cpu().numpy()
    loss = summed_loss(scores, y, svc.module_.strategy, power, weight)
    return float(svc.module_.penalty().detach()) + C * loss


def one_hot_table(rows, numbers, seed=0):
    """One-hot columns, heavy-tailed numbers among them, and three classes."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(20, size=(rows, 9))
    flags = np.eye(20)[codes].reshape(rows, -1)
    x = np.insert(flags, [7] * numbers, rng.standard_t(3, (rows, numbers)), 1)
    return x.astype(np.float32), (codes[:, 0] + (x[:, 7] > 0.5)) % 3
