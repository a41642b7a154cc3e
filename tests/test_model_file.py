import errno
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from problems import overlapping, rings

import torchsvm
from torchsvm import SVC

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": {3: 2.0}},
        {"kernel": "linear", "strategy": "crammer_singer"},
        {"kernel": "poly", "degree": 2, "coef0": 1, "probability": True},
        {"kernel": "sigmoid", "n_components": 20},
        {"kernel": "laplacian", "features": "fourier", "n_components": 20},
    ],
    ids=str,
)
def test_round_trip(options, tmp_path, device):
    x, y = overlapping()
    x = pd.DataFrame(x + 3, columns=list("abcdef"))
    svc = SVC(device=device, **options).fit(x, np.array([3, 7, 9])[y])
    svc.save(tmp_path)
    loaded = torchsvm.load(tmp_path, device=device)
    np.testing.assert_array_equal(loaded.predict(x), svc.predict(x))
    np.testing.assert_allclose(loaded.predict_proba(x), svc.predict_proba(x), atol=1e-6)
    assert loaded.get_params() == svc.get_params()
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(x.iloc[:, ::-1])


class Scaled(torch.nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))

    def forward(self, x, z):
        return torch.exp(-self.scale * torch.cdist(x, z))


def test_a_custom_kernel_must_be_handed_in(tmp_path):
    x, y = rings(100)
    svc = SVC(kernel=Scaled(0.4)).fit(x, y)
    svc.save(tmp_path)
    with pytest.raises(ValueError, match=r"custom kernel .*Scaled"):
        torchsvm.load(tmp_path)
    loaded = torchsvm.load(tmp_path, kernel=Scaled())
    np.testing.assert_array_equal(loaded.decision_function(x), svc.decision_function(x))


@pytest.fixture
def saved(tmp_path):
    SVC().fit(*rings(100)).save(tmp_path)
    return tmp_path


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_truncated_file_is_refused(saved, pattern):
    (path,) = saved.glob(pattern)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="truncated"):
        torchsvm.load(saved)


def test_a_newer_version_is_refused(saved):
    path = saved / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="version 99, which is newer"):
        torchsvm.load(saved)


@pytest.mark.parametrize("failing_write", [1, 2])
def test_a_failed_save_keeps_the_old_model(saved, monkeypatch, failing_write):
    writes = []

    def fsync(_):
        writes.append(1)
        if len(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=r"cannot write .* No space"):
        SVC().fit(*rings(100, 2)).save(saved)
    assert len(torchsvm.load(saved).classes_) == 3
    assert not list(saved.glob(".*"))


@pytest.mark.parametrize("name", ["table", "fourier", "sparse"])
def test_models_of_format_1_open(name):
    """These folders were written by the first release. Never regenerate them."""
    folder = STORED / "model-1" / name
    example = json.loads((folder / "example.json").read_text())
    rows = pd.DataFrame(example["rows"]) if name == "table" else np.array(example["rows"])
    model = torchsvm.load(folder)
    assert model.predict(rows).tolist() == example["labels"]
    np.testing.assert_allclose(model.predict_proba(rows), example["probabilities"], atol=1e-4)
