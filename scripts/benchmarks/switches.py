"""The default just before and just past each of its switches, on the same rows."""

import warnings
from unittest.mock import patch

import numpy as np
import public_sets
from measuring import timed, warm_up
from shared_options import add_data, add_selection
from sklearn.metrics import log_loss, recall_score

from torchsvm import SVC
from torchsvm.solvers import fixed_choice, plan
from torchsvm.solvers.exact.needs import usual_bytes

SETTINGS = public_sets.SETTINGS | {"svmguide1": {}, "nycflights13": {}}
SPARSE = ["sector", "reuters"]
SMOOTH = {"8 features": (8, 1.0), "20 features": (20, 2.0)}  # and the noise beside a signal of 1
SMOOTH_ROWS, TEST_ROWS = 600_000, 200_000
LEAST_RARE_ROWS = 100  # in the test split; the recall of fewer moves by over 0.01 a row


def load(name, folder):
    if name == "nycflights13":
        return public_sets.load_flights(folder)
    return public_sets.load(name, folder, sparse=name in SPARSE)


def judged(model, x, y, x_test, y_test):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, seconds = timed(model.fit, x, y)
    classes, counts = np.unique(y_test, return_counts=True)
    rare = classes[np.where(counts >= min(LEAST_RARE_ROWS, counts.max()), counts, np.inf).argmin()]
    predicted = model.predict(x_test)
    recall = recall_score(y_test, predicted, labels=[rare], average=None)[0]
    loss = log_loss(y_test, model.predict_proba(x_test), labels=model.classes_)
    return (
        f"{100 * np.mean(predicted == y_test):6.2f}%, rare recall {recall:.3f}, log loss "
        f"{loss:.3f}, {seconds:5.1f} s; {model.classifier_.about['model'].split(' (')[0][:70]}"
        + "; warned"
        * bool(caught)
    )


def compare(name, rows, options, before, after):
    """Within `before` the default is the exact SVM, and within `after` it has too many rows."""
    with before:
        model = SVC(**options)
        print(f"{name:13} exact  {judged(model, *rows)}", flush=True)
    needed = usual_bytes(model.training_rows(*rows[:2], None)[0], model.classifier_.task) / 2**20
    with after:
        print(f"{name:13} rows   {judged(SVC(**options), *rows)}", flush=True)
    print(f"{name:13} memory {judged(SVC(**options, memory_mb=0.99 * needed), *rows)}", flush=True)


def kernel(arguments):
    for name in (name for name in arguments.sets if name in SETTINGS):
        limits = (
            patch.object(plan, "MAX_EXACT_CELLS", 1000),
            patch.object(plan, "MAX_EXACT_ROWS", 0),
        )
        compare(name, load(name, arguments.data), SETTINGS[name], *limits)


def linear(arguments):
    for name in (name for name in arguments.sets if name not in ("fashion", "nycflights13")):
        limits = (patch.object(fixed_choice, "GRAM_WORK", work) for work in (np.inf, 0))
        compare(name, load(name, arguments.data), {"kernel": "linear"}, *limits)


def smooth(_):
    for name, (features, noise) in SMOOTH.items():
        rng = np.random.default_rng(0)
        x = rng.standard_normal((SMOOTH_ROWS + TEST_ROWS, features), np.float32)
        signal = np.sin(x @ rng.normal(size=(features, 4)) / np.sqrt(features)).sum(1)
        y = signal / signal.std() > noise * rng.normal(size=len(x))
        rows = x[TEST_ROWS:], y[TEST_ROWS:], x[:TEST_ROWS], y[:TEST_ROWS]
        for choice in ("nystrom", "auto"):
            print(f"{name:13} {choice:7} {judged(SVC(features=choice), *rows)}", flush=True)


TASKS = {task.__name__: task for task in (kernel, linear, smooth)}


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--tasks", TASKS)
    add_selection(parser, "--sets", [*SETTINGS, *SPARSE])


def run(arguments):
    warm_up("torchsvm")
    for task in arguments.tasks:
        TASKS[task](arguments)
