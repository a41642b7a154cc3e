"""CUDA and Apple's MPS. Without the hardware, these run on `pretend_device`, if it is there."""

import pickle
from contextlib import nullcontext
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from problems import overlapping
from scipy import sparse
from torch import nn

import torchsvm
from torchsvm import SVC, SVR, OneClassSVM
from torchsvm.solvers.local import sizing
from torchsvm.tiles.dense import Tiles
from torchsvm.training.fitting import Fitting
from torchsvm.training.quiet import QUIET_TRAINER

IS_THERE = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.fixture(params=IS_THERE)
def accelerator(request):
    is_there = IS_THERE[request.param]
    with (
        nullcontext() if is_there else pytest.importorskip("pretend_device").pretend(request.param)
    ):
        yield request.param


only_cuda = pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)


def rows(count=400, classes=3):
    x, y = overlapping(count, classes)
    return x.astype(np.float32), y


FITS = {
    "exact": (SVC, {}),
    "folds": (SVC, {"probability": True}),
    "joint": (SVC, {"strategy": "crammer_singer"}),
    "float64": (SVC, {"C": 1e7, "gamma": 3}),
    "newton": (SVC, {"n_components": 32}),
    "sgd": (SVC, {"features": "fourier", "n_components": 64, "batch_size": 64}),
    "linear": (SVC, {"kernel": "linear", "features": "linear"}),
    "local": (SVC, {"features": "local", "n_components": 16}),
    "lasso": (torchsvm.LinearSVC, {"penalty": "l1"}),
    "nu": (torchsvm.NuSVC, {}),
    "regression": (SVR, {}),
    "one class": (OneClassSVM, {"nu": 0.2}),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_predicts_as_on_the_cpu(accelerator, name, tmp_path):
    (kind, options), (x, y) = FITS[name], rows()
    y = x[:, 0] * x[:, 1] if kind is SVR else y
    expected, model = (kind(device=d, **options).fit(x, y) for d in ("cpu", accelerator))
    model.save(tmp_path)
    for found in (model, torchsvm.load(tmp_path, device=accelerator)):
        assert np.isclose(found.predict(x), expected.predict(x), atol=0.2).mean() > 0.9
        if kind is SVC:
            np.testing.assert_allclose(found.predict_proba(x).sum(1), 1, atol=1e-5)
    is_on_host = name in ("float64", "local") and accelerator == "mps"
    assert model.module_.coef.device.type == ("cpu" if is_on_host else accelerator)


@pytest.mark.parametrize("layout", ["sparse", "many classes", "labels"])
def test_other_kinds_of_rows(accelerator, layout):
    x, y = rows(300)
    y = np.arange(300) % 50 if layout == "many classes" else y
    x = np.pad(x, ((0, 0), (0, 90)))
    x, y = (
        (sparse.csr_array(x) if layout == "sparse" else x),
        np.eye(3, dtype=int)[y] if layout == "labels" else y,
    )
    expected, found = (SVC(device=d).fit(x, y).predict(x) for d in ("cpu", accelerator))
    assert np.mean(found == expected) > 0.95


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("options", [{}, {"n_components": 16, "batch_size": 64}])
def test_a_trainer_fits_validates_and_tests(accelerator, dtype, options):
    x, y = rows()
    data = torchsvm.SVMDataModule(*[(x.astype(dtype), y)] * 3)
    trainer, module = (
        Trainer(accelerator=accelerator, **QUIET_TRAINER),
        torchsvm.SVMModule(**options),
    )
    trainer.fit(module, data)
    expected = SVC(**options).fit(x, y).score(x, y)
    assert trainer.test(module, data, verbose=False)[0]["test_accuracy"] == pytest.approx(
        expected, abs=0.05
    )
    scores = module.to(accelerator)(torch.tensor(x, device=accelerator))
    assert scores.device.type == accelerator


@pytest.mark.parametrize("features", [torchsvm.NystromFeatures, torchsvm.RandomFourierFeatures])
def test_heads_train(accelerator, features):
    x, y = (torch.tensor(part, device=accelerator) for part in rows())
    head = torchsvm.SVMHead(6, 3, features=features(6, 16)).to(accelerator)
    torchsvm.HingeLoss()(head(x), y).backward()
    assert head.weight.grad.abs().sum() > 0
    probabilities = torchsvm.Calibration().to(accelerator).fit(head(x), y)(head(x))
    assert probabilities.device.type == accelerator
    fitted = torchsvm.fit_head(nn.Linear(6, 6).to(accelerator), [(x, y)])
    assert fitted.predict_proba(x).device.type == accelerator


def test_the_command_line(accelerator, command):
    x, y = rows()
    np.savez("rows.npz", x=x, y=y)
    grid = "--search.C [1] --search.gamma [0.1]"
    command(f"tune --data.train rows.npz {grid} --out run --trainer.accelerator {accelerator}")
    assert command(f"predict run rows.npz --device {accelerator}") == command(
        "predict run rows.npz"
    )


def test_tensors_on_the_device_mix_with_arrays(accelerator):
    x, y = rows()
    on_x, on_y = (torch.tensor(part, device=accelerator) for part in (x, y))
    svc, weight = SVC().fit(on_x, on_y), torch.ones(len(y), device=accelerator)
    assert svc.score(on_x, on_y, weight) == svc.score(x, y)
    assert SVR().fit(x, y).score(on_x, on_y.float()) == SVR().fit(x, y).score(x, y)
    for first, second in (((x, y), (on_x, on_y)), ((on_x, on_y), (x, y))):
        learner = SVC().partial_fit(*first, classes=[0, 1, 2]).partial_fit(*second)
        assert learner.score(x, y) > 0.6


def test_set_params_moves_the_model(accelerator):
    x, y = rows()
    svc = SVC().fit(x, y)
    before = svc.predict(x)
    for device in (accelerator, "cpu"):
        assert svc.set_params(device=device).module_.coef.device.type == device
        assert np.mean(svc.predict(x) == before) > 0.99


def test_a_missing_device_is_named_and_changes_nothing():
    svc = SVC().fit(*rows())
    for call in (
        lambda: svc.set_params(device="cuda:99"),
        lambda: SVC(device="cuda:99").fit(*rows()),
    ):
        with pytest.raises(ValueError, match="'cuda:99' is not available"):
            call()
    assert svc.device is None


def test_a_pickle_from_a_device_works_without_it(accelerator, monkeypatch):
    x, y = rows()
    stored = pickle.dumps(SVC(n_components=16, device=accelerator).fit(x, y))
    monkeypatch.setattr("torchsvm.devices.is_present", lambda device: True)
    assert pickle.loads(stored).module_.coef.device.type == accelerator
    monkeypatch.setattr("torchsvm.devices.is_present", lambda device: device.type == "cpu")
    svc = pickle.loads(stored)
    assert svc.module_.coef.is_cpu
    assert svc.partial_fit(x, y).module_.coef.is_cpu


@only_cuda
def test_the_current_gpu_is_used_and_stays_current(accelerator, monkeypatch):
    chosen = []
    for name, value in {"device_count": 4, "current_device": 3}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(
        torch.cuda, "set_device", lambda device: chosen.append(getattr(device, "index", device))
    )
    with mock.patch("torchsvm.training.fitting.Fitting", side_effect=KeyError) as fitting:
        for device in ("cuda", "cuda:1"):
            with pytest.raises(KeyError):
                SVC(device=device).fit(*rows())
    assert [call.args[3].index for call in fitting.call_args_list] == [3, 1]
    assert chosen == [3, 3, 1, 3]


@only_cuda
@pytest.mark.parametrize("owner", ["all", "products"])
def test_tf32_is_left_as_it_was_set(accelerator, owner):
    flags = torch.backends if owner == "all" else torch.backends.cuda.matmul
    flags.fp32_precision = "tf32"
    try:
        assert SVC(device="cuda").fit(*rows()).score(*rows()) > 0.6
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        flags.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


@only_cuda
def test_tiles_follow_the_free_memory(accelerator, monkeypatch):
    sizes, tile = [], Tiles._weighted_sum
    monkeypatch.setattr(
        Tiles,
        "_weighted_sum",
        lambda self, c, z, x: (
            sizes.append(z.shape[:-1].numel() * x.shape[-2]),
            tile(self, c, z, x),
        )[1],
    )
    monkeypatch.setattr("torchsvm.devices.free_bytes", lambda device: 1 << 24)
    x, y = rows(1500)
    SVC(device="cuda").fit(x, y).predict(np.tile(x, (10, 1)))
    assert 0 < 4 * max(sizes) <= (1 << 24) / 8


@only_cuda
def test_a_card_takes_more_cells_at_once_if_it_has_room_and_none_is_left_idle(
    accelerator, monkeypatch
):
    x, y = np.zeros((600_000, 2), np.float32), np.arange(600_000) % 2
    how = SVC().settings(), *reversed(SVC().training_rows(x, y, None))
    on_cpu, card = sizing.batch_rows(*how, torch.zeros(1), 1), torch.zeros(1, device="cuda")
    assert sizing.batch_rows(*how, card, 1) == 600_000
    assert sizing.batch_rows(*how, card, 8) == on_cpu < 600_000 / 4
    monkeypatch.setattr("torchsvm.devices.free_bytes", lambda device: 1 << 27)
    assert sizing.batch_rows(*how, card, 1) < on_cpu


@only_cuda
def test_a_full_card_is_explained(accelerator, command, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")

    monkeypatch.setattr("torchsvm.solvers.exact.solver.ExactSolver.step", fail)
    np.savez("rows.npz", **dict(zip("xy", rows(), strict=True)))
    assert "model.memory_mb" in command("fit --data.train rows.npz", fails=True)


def test_the_host_waits_once_in_most_exact_steps_and_seldom_in_sgd():
    x, y = overlapping(6000, 2)
    for options, most in (({"batch_size": 128}, 1), ({"batch_size": 64, "n_components": 16}, 0)):
        with pytest.importorskip("pretend_device").pretend("cuda", count=True) as gpu:
            svc, waits = SVC(**options), []
            data, task = svc.training_rows(x.astype(np.float32), y, None)
            solver = Fitting(svc.settings(), data, task, torch.device("cuda")).solver
            for batch in islice(solver.batches(), 30):
                solver.step(batch)
                waits.append(gpu.waits.total())
        assert np.median(np.diff(waits)) == most
