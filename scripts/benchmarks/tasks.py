"""Whole tasks beside scikit-learn: linear models, tuning, probabilities, tables and start-up."""

import json
import tempfile
import warnings

import numpy as np
import public_sets
from measuring import ROOT, measure, timed, warm_up
from processes import python_output, torchsvm_output
from shared_options import add_data, add_selection
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import torchsvm
from torchsvm import SVC

GRID = {"C": [0.25, 1, 4, 16, 64], "gamma": [0.25, 1, 2, 4, 8]}
TABLES = {
    "csv-bank/bank.csv": "y",
    "csv-winequality/winequality-red.csv": "quality",
    "csv-titanic/train.csv": "Survived",
}


def show(label, model, data):
    result = measure(model, *data)
    print(f"{label:44} {result['accuracy']:6.2f}% in {result['fit']:6.2f} s", flush=True)


def linear(folder):
    data = public_sets.load("fashion", folder)
    show("fashion SGDClassifier", SGDClassifier(n_jobs=2, random_state=0), data)
    show("fashion torchsvm", SVC(kernel="linear", C=0.1), data)
    data = public_sets.load("sector", folder, sparse=True)
    for seed in range(3):
        show("sector LinearSVC", svm.LinearSVC(random_state=seed), data)
        show("sector torchsvm", SVC(kernel="linear", random_state=seed), data)


def tune(folder):
    x, y, x_test, y_test = public_sets.load("letter", folder)
    for label, search in [
        ("torchsvm.tune", lambda: torchsvm.tune(x, y, **GRID)),
        ("GridSearchCV", lambda: GridSearchCV(svm.SVC(), GRID, n_jobs=2).fit(x, y)),
    ]:
        result, seconds = timed(search)
        accuracy = 100 * result.best_estimator_.score(x_test, y_test)
        print(
            f"letter {label:14} {result.best_params_} {accuracy:.2f}% in {seconds:.1f} s",
            flush=True,
        )


def probabilities(folder):
    for name in ("letter", "satimage"):
        x, y, x_test, y_test = public_sets.load(name, folder)
        options = public_sets.SETTINGS[name]
        for label, model in [
            ("CalibratedClassifierCV", CalibratedClassifierCV(svm.SVC(**options), n_jobs=2)),
            ("torchsvm", SVC(**options)),
            ("torchsvm, probability=True", SVC(**options, probability=True)),
        ]:
            _, seconds = timed(model.fit, x, y)
            loss = log_loss(y_test, model.predict_proba(x_test))
            print(f"{name} {label:27} log loss {loss:.3f}, fit {seconds:.1f} s", flush=True)


def files(folder):
    """The command line with no option but the file and its target."""
    with tempfile.TemporaryDirectory() as run:
        fit = ["fit", "--out", run, "--overwrite", "--data.train"]
        for file, target in TABLES.items():
            output, seconds = timed(torchsvm_output, *fit, folder / file, "--data.target", target)
            print(f"{file}: {output.strip()}; {seconds:.1f} s in all", flush=True)
        for name in ("svmguide1", "cod-rna"):
            _, seconds = timed(torchsvm_output, *fit, folder / name / "train.svm.gz")
            result = json.loads(
                torchsvm_output("test", run, folder / name / "test.svm.gz", "--json")
            )
            print(
                f"{name}: test accuracy {result['accuracy']:.4f}; {seconds:.1f} s in all",
                flush=True,
            )
        output, seconds = timed(
            torchsvm_output, *fit[:4], "--config", ROOT / "configs/fashion-mnist.yaml"
        )
        predicted, predict = timed(
            torchsvm_output,
            "predict",
            run,
            public_sets.FASHION_FOLDER / "t10k-images-idx3-ubyte.gz",
        )
        accuracy = np.mean(np.array(predicted.split()[1:], int) == public_sets.load_fashion()[3])
        print(
            f"fashion: {output.strip()} in {seconds:.1f} s; "
            f"predict gives {accuracy:.4f} in {predict:.1f} s"
        )


def startup(_):
    print(f"torchsvm --help {timed(torchsvm_output, '--help')[1]:.2f} s")
    seconds = timed(python_output, "-c", "import lightning")[1]
    print(f"import lightning {seconds:.2f} s")


TASKS = {task.__name__: task for task in (linear, tune, probabilities, files, startup)}


def add_options(parser):
    add_data(parser)
    add_selection(parser, "--tasks", TASKS)


def run(arguments):
    warnings.simplefilter("ignore")
    warm_up("torchsvm")
    for name in arguments.tasks:
        TASKS[name](arguments.data)
