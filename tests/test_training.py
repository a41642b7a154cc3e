"""Lightning, several processes, and runs that are cut short."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from problems import overlapping, rings
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsvm
from torchsvm import SVMDataModule, SVMModule
from torchsvm.cli import main
from torchsvm.tasks import classification
from torchsvm.training.quiet import QUIET_TRAINER

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
MODELS = {"exact": "", "nystrom": "--model.n_components 40"}


def trainer(device, **options):
    return Trainer(accelerator=device.type, devices=1, **QUIET_TRAINER | options)


def loader(x, y, **options):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), 64, **options)


def test_trainer_fit_validate_test_predict(device, tmp_path):
    data = SVMDataModule(rings(), rings(seed=1), rings(seed=2))
    module, run = SVMModule(C=10), trainer(device)
    run.fit(module, data)
    assert run.callback_metrics["val_accuracy"] > 0.98
    accuracy = run.test(module, data, verbose=False)[0]["test_accuracy"]
    x, y = rings(seed=2)
    assert np.mean(np.concatenate(run.predict(module, data)) == y) == pytest.approx(accuracy)
    run.save_checkpoint(tmp_path / "last.ckpt")
    loaded = SVMModule.load_from_checkpoint(tmp_path / "last.ckpt", "cpu", weights_only=True)
    torch.testing.assert_close(loaded(torch.tensor(x)), module.cpu()(torch.tensor(x)))


def test_a_users_loader_is_stepped_on(device):
    x, y = rings(2000)
    module, run = SVMModule(n_components=50), trainer(device)
    run.fit(module, loader(x, 10 * y, shuffle=True), loader(x, 10 * y))
    assert module.solver.epoch_steps == 32
    assert run.callback_metrics["val_accuracy"] > 0.98


def test_the_module_follows_the_trainers_precision(device):
    module = SVMModule()
    trainer(device, precision="64-true").fit(module, SVMDataModule(rings()))
    assert module.model.svm.coef.dtype == torch.float64


def test_fit_head_then_fine_tune(device):
    x, y = rings()
    backbone = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Tanh()).to(device)
    head = torchsvm.fit_head(backbone, loader(x, y), C=1)
    assert backbone.training
    assert backbone[1].num_batches_tracked == 0
    model, x, y = (
        nn.Sequential(backbone, head).eval(),
        torch.tensor(x, device=device),
        torch.tensor(y, device=device),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(torchsvm.HingeLoss(strategy=head.strategy)(model(x), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert (model(x).argmax(1) == y).float().mean() > 0.9


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = overlapping(5002, 3)
    labels = np.array(["a", "b", "c"])[y]
    np.savez("train.npz", x=x[:4001], y=labels[:4001])
    np.savez("val.npz", x=x[4001:], y=labels[4001:])


def fit(out, options=""):
    return f"fit --data.train train.npz --data.val val.npz --out {out} {options}".split()


def weights(run):
    return torchsvm.load(run).module_.coef


def metrics(run):
    with open(f"{run}/metrics.json") as file:
        return json.load(file)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stop", [3, 16])
def test_resuming_gives_the_unbroken_runs_weights(model, stop):
    options = f"{MODELS[model]} --model.class_weight balanced"
    main(fit("whole", options))
    main(fit("cut", f"{options} --trainer.max_steps {stop}"))
    assert not metrics("cut")["converged"]
    assert torch.load("cut/checkpoint.ckpt", weights_only=True)["global_step"] == stop
    main(["fit", "--out", "cut", "--resume", "--trainer.max_steps", "-1"])
    assert torch.equal(weights("cut"), weights("whole"))
    assert not os.path.exists("cut/checkpoint.ckpt")


@pytest.mark.parametrize("run", ["exact", "nystrom", "linear"])
def test_released_checkpoints_resume(run, tmp_path, monkeypatch):
    """The stored runs were stopped after a few steps of release 0.1.0. Never write them again."""
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parent / "stored/checkpoint-1", tmp_path / "a")
    )
    main(f"fit --config {run}/config.yaml --out whole --trainer.max_steps -1".split())
    monkeypatch.setattr(classification, "choose_strategy", lambda *_: "ova")  # for a new run
    main(f"fit --out {run} --resume --trainer.max_steps -1".split())
    assert metrics(run)["converged"]
    assert metrics(run)["model"] == metrics("whole")["model"]
    x = np.load("rows.npz")["x"]
    assert np.mean(torchsvm.load(run).predict(x) == torchsvm.load("whole").predict(x)) > 0.98


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize("change", ["--model.C 2", "--data.train val.npz"])
def test_resuming_something_else_is_refused(change, capsys):
    main(fit("run", "--trainer.max_steps 2"))
    config = open("run/config.yaml").read()  # noqa: SIM115
    with pytest.raises(SystemExit):
        main(fit("run", f"--resume {change}"))
    assert "cannot resume" in capsys.readouterr().err
    assert open("run/config.yaml").read() == config  # noqa: SIM115


@pytest.mark.usefixtures("files")
def test_a_truncated_checkpoint_is_refused(capsys):
    main(fit("run", "--trainer.max_steps 2"))
    os.truncate("run/checkpoint.ckpt", 500)
    with pytest.raises(SystemExit):
        main(fit("run", "--resume"))
    assert "checkpoint.ckpt is truncated" in capsys.readouterr().err


@pytest.mark.usefixtures("files")
def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, capsys):
    main(fit("run", "--trainer.max_steps 2"))
    replace = os.replace

    def fail_on_checkpoints(source, target):
        if str(target).endswith(".ckpt"):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_on_checkpoints)
    with pytest.raises(SystemExit):
        main(fit("run", "--resume --trainer.max_steps 9 --checkpoint_seconds 0"))
    assert "No space left" in capsys.readouterr().err
    assert torch.load("run/checkpoint.ckpt", weights_only=True)["global_step"] == 2


@pytest.mark.usefixtures("files")
def test_a_file_sorted_by_class_trains_as_well():
    rows = np.load("train.npz")
    order = rows["y"].argsort()
    np.savez("sorted.npz", x=rows["x"][order], y=rows["y"][order])
    main(fit("mixed", "--model.n_components 200"))
    main(fit("sorted", "--model.n_components 200 --data.train sorted.npz"))
    assert metrics("sorted")["val_accuracy"] == pytest.approx(
        metrics("mixed")["val_accuracy"], abs=0.02
    )


def test_ten_times_the_rows_allocate_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peaks, options = [], "--data.holdout 0 --model.kernel linear --model.max_iter 80"
    for parts in (1, 10):
        os.mkdir(f"data{parts}")
        for part in range(parts):
            x = np.random.default_rng(part).normal(size=(550_000, 4)).astype(np.float32)
            np.savez(f"data{parts}/{part}.npz", x=x, y=x[:, 0] > 0)
        tracemalloc.start()
        main(f"fit --data.train data{parts} {options} --out run{parts}".split())
        main(f"test run{parts} data{parts}".split())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def start(arguments, launcher=()):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "-m", "torchsvm", *arguments]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def wait_for(path, process):
    deadline = time.monotonic() + 90
    while not os.path.exists(path):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


ENDLESS = (
    "--model.n_components 40 --model.tol 1e-9 --checkpoint_seconds 0.2 --trainer.accelerator cpu"
)


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(("number", "devices"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_fails(number, devices):
    process = start(fit("run", f"{ENDLESS} --trainer.devices {devices}"))
    wait_for("run/checkpoint.ckpt", process)
    process.send_signal(number)
    assert "--resume" in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert torch.load("run/checkpoint.ckpt", weights_only=True)["global_step"] > 0


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(("model", "launcher"), [("exact", "lightning"), ("nystrom", "torchrun")])
def test_two_processes_match_one(model, launcher):
    options = f"{MODELS[model]} --trainer.accelerator cpu"
    main(fit("one", options))
    if launcher == "lightning":
        processes = [start(fit("two", f"{options} --trainer.devices 2"))]
    else:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        nodes = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
        processes = [start(fit("two", options), f"{nodes} --node-rank {n}".split()) for n in (0, 1)]
    for process in processes:
        errors = process.communicate(timeout=120)[1]
        assert process.returncode == 0, errors
        assert "leaked" not in errors
    one, two = metrics("one"), metrics("two")
    assert two["val_accuracy"] == pytest.approx(one["val_accuracy"], abs=0.003)
    # The ranks' shared figure equals one process's count over all 1,001 rows.
    assert two["history"][-1]["val_accuracy"] == pytest.approx(two["val_accuracy"], abs=1e-6)
