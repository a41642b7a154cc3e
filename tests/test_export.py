import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import make_blobs
from torch import nn

import torchsvm
from torchsvm.data import read_training_data
from torchsvm.export import export_onnx
from torchsvm.model.fitted import Model
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.settings import Settings
from torchsvm.tasks import Classification
from torchsvm.training.datamodule import task_of_schema
from torchsvm.training.fitting import fit


class Exponential(nn.Module):
    def forward(self, x, z):
        return torch.exp(-0.3 * torch.cdist(x, z) - 0.1 * torch.cdist(x, z, p=1))


class Branching(nn.Module):
    def forward(self, x, z):
        return x @ z.T if x.sum() > 0 else -x @ z.T


@pytest.fixture
def exported(tmp_path, capfd):
    def session(classifier):
        path = tmp_path / "model.onnx"
        capfd.readouterr()
        export_onnx(classifier, path)
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        loaded = onnxruntime.InferenceSession(path, options)
        assert tuple(capfd.readouterr()) == ("", "")
        return loaded

    return session


def assert_agrees(outputs, classifier, rows):
    labels, scores, probabilities = outputs
    expected = [classifier.task.labels[index] for index in classifier.predict(rows)]
    assert list(map(repr, labels.tolist())) == list(map(repr, expected))
    np.testing.assert_allclose(scores, classifier.label_scores(rows), atol=2e-3)
    np.testing.assert_allclose(probabilities, classifier.probabilities(rows), atol=2e-3)


def blobs(classes):
    x, y = make_blobs(150, 3, centers=len(classes), cluster_std=4, random_state=0)
    return x / 4, np.array(classes)[y]


def from_file(path, **options):
    data, _, schema = read_training_data(path, cache_dir=path.parent / "cache", **options)
    return fit(Settings(max_iter=30), data, task_of_schema(schema), schema=schema).model


def expansion(kernel, centres):
    coef = torch.randn(len(centres), 3)
    basis = KernelBasis(kernel, centres)
    return Model(
        Classification([0, 1, 2], "ova"),
        SVM(centres.shape[1], 3, "ova", basis, coef, torch.zeros(3)),
        Calibration(),
    )


@pytest.mark.filterwarnings("ignore:training stopped")
@pytest.mark.parametrize(
    ("settings", "classes", "offset", "dtype"),
    [
        ({}, [3, 7, 9, 11], 500, np.float32),
        ({}, [False, True], 1e9, np.float64),
        ({"kernel": "linear"}, ["cat", "dög", "007"], 100, np.float32),
        ({"kernel": "linear", "strategy": "ova"}, [3, 7, 9], 1e7, np.float64),
        ({"kernel": "poly", "coef0": 1, "strategy": "ova"}, [1.0, 2.0, 4.0], 0, np.float64),
        ({"kernel": "sigmoid", "strategy": "crammer_singer"}, [3, 7, 9], 0, np.float64),
        ({"kernel": "laplacian", "strategy": "weston_watkins"}, [3, 7, 9], 500, np.float32),
        ({"kernel": Exponential(), "strategy": "ova"}, [3, 7, 9], 0, np.float64),
        ({"features": "nystrom", "n_components": 16}, [3, 7, 9], 0, np.float32),
        ({"features": "fourier", "n_components": 32}, [-1, 1], 1e6, np.float64),
    ],
)
def test_kernels_strategies_and_labels(exported, settings, classes, offset, dtype):
    x, y = blobs(classes)
    x = (x + offset).astype(dtype)
    classifier = torchsvm.SVC(max_iter=30, **settings).fit(x, y).classifier_
    session = exported(classifier)
    assert [output.name for output in session.get_outputs()] == ["label", "scores", "probabilities"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == sorted(classes)
    x = x.astype(np.float64 if offset > 1e5 else np.float32)
    for rows in (x, x[:1], x[:0]):
        assert_agrees(session.run(None, {"input": rows}), classifier, rows)


def test_sparse_centres_stay_sparse_in_the_model(exported):
    x = sparse.random(90, 200, density=0.03, format="csr", dtype=np.float32, random_state=0)
    classifier = torchsvm.SVC().fit(x, np.arange(90) % 3).classifier_
    assert_agrees(exported(classifier).run(None, {"input": x.toarray()}), classifier, x)
    assert classifier.svm.basis.centres.is_sparse


def test_rows_are_scored_in_chunks(exported):
    classifier = expansion(torchsvm.LaplacianKernel(0.01), torch.randn(1000, 500))
    x = torch.randn(101, 500).numpy()
    assert_agrees(exported(classifier).run(None, {"input": x}), classifier, x)


def test_arrays_are_scaled(exported, tmp_path):
    x, y = blobs([3, 7])
    x = (x * [1, 100, 0.01] + 50).astype(np.float32)
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    classifier = from_file(tmp_path / "rows.npz")
    outputs = exported(classifier).run(None, {"input": x})
    assert_agrees(outputs, classifier, classifier.schema.encode(x))


def test_table_of_numbers_with_blanks_and_a_timestamp(exported, tmp_path):
    x, y = blobs([3, 7])
    x[:, 0] += 1.7e9
    x[::7, 1], x[::9, 2] = np.nan, -999
    table = pd.DataFrame(x, columns=["time", "b", "c"])
    table.assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    classifier = from_file(tmp_path / "rows.csv", missing=["-999", "unknown"])
    outputs = exported(classifier).run(None, {"input": x})
    assert_agrees(outputs, classifier, classifier.schema.encode(table))


def test_table_with_categories(exported, tmp_path):
    x, y = blobs(["no", "yes"])
    town = np.where(x[:, 1] > np.median(x[:, 1]), "New York", "Zürich").astype(object)
    table = pd.DataFrame({"age (years)": x[:, 0].astype(np.float32), "label": town})
    table.assign(id=range(len(y)), bought=y).to_csv(tmp_path / "rows.csv", index=False)
    classifier = from_file(tmp_path / "rows.csv", target="bought")
    table.loc[:3, "label"] = ["new york", " Zürich", "Oslo", ""]
    table.loc[4, "age (years)"] = np.nan
    feed = {"age (years)": table["age (years)"].to_numpy(), "label_": table["label"].to_numpy()}
    outputs = exported(classifier).run(None, feed)
    assert_agrees(outputs, classifier, classifier.schema.encode(table))


@pytest.mark.parametrize(
    ("kernel", "width", "message"),
    [(Branching(), 2, "cannot export Branching"), (torchsvm.RBFKernel(1.0), 10**8, "holds 2 GB")],
)
def test_refusals_leave_no_file(tmp_path, capfd, kernel, width, message):
    centres = torch.zeros(10, width, layout=torch.sparse_coo)
    with pytest.raises(ValueError, match=message):
        export_onnx(expansion(kernel, centres), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert tuple(capfd.readouterr()) == ("", "")


def test_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['onnxscript'] = None; from torchsvm.export import *; "
    code += "export_onnx(None, 'a.onnx')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in result.stderr
