"""Kills --overwrite runs with SIGKILL, and checks that each leaves the old model or the new one.

Runs are forked with the libraries loaded, so that no kill is spent on an import. Saving takes
only milliseconds, so a second series of kills aims at it. Each killed run is then resumed.
"""

import io
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import torch

import torchsvm
from torchsvm.cli import main

FIT = (
    "fit --data.train rows.npz --data.holdout 0.2 --data.cache_dir cache --checkpoint_seconds 0.05"
)
BACKBONE = "--network.backbone torchsvm.examples.MLP --network.backbone.widths"
PAIRS = {
    "no backbone": ("--model.C 1", "--model.C 30"),
    "frozen backbone": (f"{BACKBONE} [8,32,16]", f"{BACKBONE} [8,64,16] --model.random_state 1"),
}
SAVING_SECONDS = 0.01  # kills that aim at the save are spread over this long
PRELOADED = [
    "lightning.pytorch",
    "jsonargparse",
    "pyarrow",
    "torchsvm.examples",
    "sklearn.exceptions",
    "torch._dynamo",
]


def command(line: str) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            main(line.split())
        except SystemExit:
            raise SystemExit(f"torchsvm {line}\n{errors.getvalue()}") from None
    return output.getvalue()


def answers(folder: str) -> tuple[str, str, list[list[float]]]:
    """What each way of opening the run gives."""
    scores = torchsvm.load_network(folder)(torch.tensor(np.load("rows.npz")["x"]))
    labels = command(f"predict {folder} rows.npz --probabilities")
    return labels, command(f"test {folder} rows.npz --json"), scores.tolist()


def start(line: str) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=command, args=(line,))
    process.start()
    return process


def kill_runs(old: str, new: str, kills: int, rng: random.Random) -> bool:
    start(f"{FIT} {old} --out old").join()
    process, started = start(f"{FIT} {new} --out new"), time.monotonic()
    process.join()
    seconds = time.monotonic() - started
    models = {name: answers(name) for name in ("old", "new")}
    assert models["old"] != models["new"]
    is_safe = True
    for moment in ("at random", "while saving"):
        left: Counter[str] = Counter()
        while left.total() < kills:
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree("old", "run")
            process = start(f"{FIT} {new} --out run --overwrite")
            while moment == "while saving" and process.is_alive() and not is_saving():
                time.sleep(0.0002)
            time.sleep(rng.uniform(0, seconds if moment == "at random" else SAVING_SECONDS))
            process.kill()
            process.join()
            if process.exitcode == 0:  # too late
                continue
            assert process.exitcode == -signal.SIGKILL
            found = answers("run")
            outcome = next((name for name in models if models[name] == found), "a mixture")
            if Path("run/unfinished-run.json").exists():
                command("fit --out run --resume")
                outcome += ", resumed" if answers("run") == models["new"] else ", resumed wrongly"
            is_safe &= "mixture" not in outcome and "wrongly" not in outcome
            left[outcome] += 1
        print(f"  killed {moment}: {dict(left)}", flush=True)
    return is_safe


def is_saving() -> bool:
    return any(name.startswith(".tensors-") for name in os.listdir("run"))


def add_options(parser):
    parser.add_argument("--kills", type=int, default=20, help="in each series")
    parser.add_argument("--seed", type=int, default=0)


def run(arguments):
    x = np.random.default_rng(arguments.seed).normal(size=(1500, 8)).astype(np.float32)
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # killed runs leave semaphores
    results = []
    for name, pair in PAIRS.items():
        print(name)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            np.savez("rows.npz", x=3 * x + 10, y=np.abs(x[:, :3]).argmax(1))
            results.append(kill_runs(*pair, arguments.kills, random.Random(arguments.seed)))
    sys.exit(not all(results))
