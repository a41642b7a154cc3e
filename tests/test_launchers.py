"""The command under SLURM, simulated by its environment, and with ranks that die."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from problems import overlapping
from test_training import ENDLESS, files, fit, metrics, start, wait_for  # noqa: F401

from torchsvm.cli import main
from torchsvm.cli.sources import shared_features
from torchsvm.data import ArrayDataset
from torchsvm.data.collect import collect_encoded
from torchsvm.solvers import Ranks

pytestmark = pytest.mark.usefixtures("files")
BATCH_SCRIPT = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "train",
    "SLURM_NODELIST": "127.0.0.1",
    "SLURM_NNODES": "1",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}
MODEL = "--model.n_components 40 --trainer.accelerator cpu"


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"SLURM_NTASKS": "1"},
        {"SLURM_NTASKS_PER_NODE": "4"},
        {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=str,
)
def test_one_process_of_a_job_just_trains(monkeypatch, more):
    for name, value in (BATCH_SCRIPT | more).items():
        monkeypatch.setenv(name, value)
    os.mkdir("run")
    for folder in (".", "run"):
        Path(folder, "hpc_ckpt_1.ckpt").write_text("of another program")
    main(fit("run", MODEL))
    assert metrics("run")["converged"]
    assert os.environ["SLURM_JOB_NAME"] == "train"


def test_the_tasks_of_srun_are_the_ranks():
    with socket.create_server(("127.0.0.1", 0)) as server:
        step = {"MASTER_PORT": str(server.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    step |= {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
    model = f"{MODEL} --network.backbone torch.nn.Softsign"
    line = f"-m torchsvm fit --data.train train.npz --data.val val.npz {model}"
    tasks = [
        subprocess.Popen(
            [sys.executable, *line.split()],
            env=os.environ | BATCH_SCRIPT | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    assert [b"val accuracy" in task.communicate(timeout=120)[0] for task in tasks] == [True, False]
    assert [task.returncode for task in tasks] == [0, 0]
    assert os.listdir("runs") == ["run-1"]
    main(fit("one", model))
    assert metrics("runs/run-1")["val_accuracy"] == pytest.approx(
        metrics("one")["val_accuracy"], abs=0.003
    )


def test_ranks_share_a_frozen_backbones_rows():
    x, y = overlapping(1100, 3)
    data, shares = ArrayDataset(x.astype(np.float32), y, 3), [[], [], []]
    for rank, share in enumerate(shares):
        alone = Ranks(rank, 3, gathered=lambda own, share=share: share.append(own) or [])
        assert not list(shared_features(torch.nn.Softsign(), data, alone))
    assert [sum(len(y) for turn in share for _, y in turn) for share in shares] == [512, 332, 256]
    turns = zip(*shares, strict=True)
    together = Ranks(0, 3, gathered=lambda _: next(turns))
    found = collect_encoded(shared_features(torch.nn.Softsign(), data, together), 3)
    np.testing.assert_allclose(found.x, x / (1 + np.abs(x)), atol=1e-6)
    assert (found.y == y).all()


def ranks_of(process):
    """Not every child is one: multiprocessing starts a helper to track tqdm's lock."""
    leader = psutil.Process(process.pid)
    return [leader, *(child for child in leader.children() if "fit" in child.cmdline())]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_named_and_frees_the_folder(rank):
    process = start(fit("run", f"{ENDLESS} --trainer.devices 2"))
    wait_for("run/checkpoint.ckpt", process)
    ranks_of(process)[rank].kill()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert errors.count("error:") == 1, errors
    assert f"error: rank {rank} " in errors
    assert "Traceback" not in errors
    main(fit("run", "--resume --trainer.devices 1 --model.max_iter 1"))
    assert metrics("run")["steps"] > 1
