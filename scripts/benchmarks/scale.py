"""Streamed training on the generated task: memory, two ranks, a race from text, and kill -9.

It writes about 25 GB under --scratch. A time covers a whole process unless its line says not.
"""

import contextlib
import io
import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from measuring import ROOT, PeakMemory, estimator, timed
from processes import in_own_process, python_output, start_python, torchsvm_output
from safetensors.numpy import load_file
from shared_options import add_selection

GENERATOR = ROOT / "scripts/make_large_task.py"
TEST_ROWS, CHUNK_ROWS = 200_000, 20_000


def generated(scratch, rows, kind, seed=0):
    folder = scratch / f"{kind}-{rows}-{seed}"
    if not folder.exists():
        python_output(GENERATOR, folder, "--rows", rows, "--format", kind, "--seed", seed)
    return folder


def start(scratch, *arguments):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return start_python("-m", "torchsvm", *arguments, cache=scratch / "cache", **quiet)


def watched(process):
    """Seconds and peak private MB."""
    with PeakMemory(process.pid) as memory:
        code, seconds = timed(process.wait)
    assert code == 0, process.args
    return seconds, memory.megabytes


def fit(scratch, train, *options):
    """From files that have never been parsed."""
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    run = scratch / "run"
    arguments = ["fit", "--out", run, "--overwrite", "--data.holdout", 0, "--data.train", train]
    seconds, memory = watched(start(scratch, *arguments, *options))
    test = generated(scratch, TEST_ROWS, "csv", 1)
    report = torchsvm_output("test", run, test, "--json", cache=scratch / "cache")
    accuracy = 100 * json.loads(report)["accuracy"]
    metrics = json.loads((run / "metrics.json").read_text())
    print(
        f"torchsvm {train.name} {' '.join(map(str, options))}: {accuracy:.2f}% in {seconds:.1f} s "
        f"({metrics['fit_seconds']:.1f} s training, {metrics['steps']} steps), {memory:.0f} MB; "
        f"{next(run.glob('*.safetensors')).stat().st_size / 2**20:.0f} MB of {metrics['model']}",
        flush=True,
    )


def read_csv(folder, rows=CHUNK_ROWS):
    for file in sorted(folder.iterdir()):
        for chunk in pd.read_csv(file, chunksize=rows, dtype=np.float32):
            yield chunk.iloc[:, :-1].to_numpy(), chunk.iloc[:, -1].to_numpy()


def score(predict, scratch):
    batches = read_csv(generated(scratch, TEST_ROWS, "csv", 1))
    return 100 * np.mean(np.concatenate([predict(x) == y for x, y in batches]))


def memory(arguments):
    scratch = arguments.scratch
    for rows in (arguments.rows, 10 * arguments.rows):
        train = generated(scratch, rows, "npy")
        fit(scratch, train)
        seconds, peak = watched(
            start(scratch, "predict", scratch / "run", train / "part-00000-x.npy")
        )
        print(f"  predict on one part: {seconds:.1f} s, {peak:.0f} MB", flush=True)


def ranks(arguments):
    train = generated(arguments.scratch, 10 * arguments.rows, "npy")
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        for count in (1, 2):
            fit(arguments.scratch, train, "--trainer.devices", count)


def sklearn_pipeline(name, scratch, train):
    from sklearn import kernel_approximation
    from sklearn.linear_model import SGDClassifier

    started, features = time.perf_counter(), None
    model = SGDClassifier(alpha=1e-6, average=True, random_state=0)
    for x, y in read_csv(train):
        if features is None:
            kind, classes = getattr(kernel_approximation, name), np.unique(y)
            features = kind(
                gamma=float(1 / (x.shape[1] * x.var())), n_components=1024, random_state=0
            ).fit(x)
        model.partial_fit(features.transform(x), y, classes=classes)
    seconds = time.perf_counter() - started
    return score(lambda x: model.predict(features.transform(x)), scratch), seconds


def race(arguments):
    scratch = arguments.scratch
    train = generated(scratch, arguments.rows, "csv")
    x, y = next(read_csv(train, 50_000))
    model = estimator("intelex", {}).fit(x, y)
    print(f"exact SVC on {len(y):,} rows: {score(model.predict, scratch):.2f}%", flush=True)
    for name in ("Nystroem", "RBFSampler"):
        accuracy, seconds = in_own_process(sklearn_pipeline, name, scratch, train)
        print(
            f"scikit-learn {name}(1024) + SGDClassifier: {accuracy:.2f}% in {seconds:.1f} s",
            flush=True,
        )
    fit(scratch, train)
    fit(scratch, train, "--model.features", "nystrom")
    join_for_vowpal_wabbit(scratch, arguments.rows)
    for _ in range(3):
        vowpal_wabbit(scratch)
        fit(scratch, train, "--model.kernel", "linear")
        seconds = in_own_process(after_imports, scratch, train)
        print(f"  the same without the imports: {seconds:.1f} s", flush=True)


def after_imports(scratch, train):
    from torchsvm.cli import main

    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        main(["fit", "--help"])  # which does the imports
    shutil.rmtree(scratch / "cache")
    options = ["--overwrite", "--data.holdout", "0", "--model.kernel", "linear"]
    paths = ["--out", scratch / "run", "--data.train", train, "--data.cache_dir", scratch / "cache"]
    with contextlib.redirect_stderr(io.StringIO()):
        return timed(main, ["fit", *options, *map(str, paths)])[1]


def join_for_vowpal_wabbit(scratch, rows):
    files = {
        "train": generated(scratch, rows, "vw"),
        "test": generated(scratch, TEST_ROWS, "vw", 1),
    }
    for split, folder in files.items():
        with (scratch / f"{split}.vw").open("wb") as joined:
            for part in sorted(folder.iterdir()):
                joined.write(part.read_bytes())


def vowpal_wabbit(scratch):
    vw = ["-m", "vowpalwabbit", "--quiet", "--loss_function", "hinge"]
    model, scores = scratch / "model.vw", scratch / "scores.txt"
    _, seconds = timed(python_output, *vw, "-d", scratch / "train.vw", "-f", model)
    python_output(*vw, "-t", "-i", model, "-d", scratch / "test.vw", "-p", scores)
    labels = np.loadtxt(scratch / "test.vw", usecols=0)
    accuracy = 100 * np.mean(np.sign(np.loadtxt(scores)) == labels)
    print(f"Vowpal Wabbit: {accuracy:.2f}% in {seconds:.1f} s", flush=True)


def stamp(path):
    return path.exists() and path.stat().st_mtime_ns


def kill(arguments):
    import torch

    scratch = arguments.scratch
    train = generated(scratch, arguments.rows // 10, "npy")
    options = ["--data.train", train, "--data.holdout", 0, "--checkpoint_seconds", 0.05]
    options += ["--model.batch_size", 10_000]  # so that there are steps for every kill to fall in
    whole, cut, rng = scratch / "whole", scratch / "cut", random.Random(0)
    shutil.rmtree(cut, ignore_errors=True)
    watched(start(scratch, "fit", "--out", whole, "--overwrite", *options))
    checkpoint, steps = cut / "checkpoint.ckpt", []
    for _ in range(arguments.kills):
        before = stamp(checkpoint)
        process = start(scratch, "fit", "--out", cut, "--resume", *options)
        while stamp(checkpoint) == before and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.6))
        process.kill()
        process.wait()
        steps.append(
            torch.load(checkpoint, weights_only=True)["global_step"] if checkpoint.exists() else 0
        )
    watched(start(scratch, "fit", "--out", cut, "--resume", *options))
    first, second = (load_file(next(run.glob("*.safetensors"))) for run in (whole, cut))
    same = all(np.array_equal(first[name], second[name]) for name in first)
    print(f"killed after checkpoints at steps {steps}; same weights: {same}")
    print("files left:", *sorted(path.name for path in cut.iterdir()))


TASKS = {task.__name__: task for task in (memory, ranks, race, kill)}


def add_options(parser):
    parser.add_argument("--scratch", type=Path, required=True, help="a folder for this alone")
    add_selection(parser, "--tasks", TASKS)
    parser.add_argument(
        "--rows",
        type=int,
        default=5_000_000,
        help="in the race; ranks takes ten times as many, memory both, and kill a tenth",
    )
    parser.add_argument("--kills", type=int, default=20)


def run(arguments):
    for task in arguments.tasks:
        TASKS[task](arguments)
