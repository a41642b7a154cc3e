"""All of covtype beside a random forest. It reads DATA/covtype/train.parquet and test.parquet."""

import json
import tempfile
from pathlib import Path

import pandas as pd
from measuring import ROOT, estimator, measure, timed, warm_up
from processes import in_own_process, torchsvm_output
from public_sets import load_covtype
from shared_options import add_data, add_seeds, add_selection
from sklearn.ensemble import RandomForestClassifier

TRAINING_ROWS = 520_000
OPTIONS = {"C": 32, "gamma": 32}  # those of Hsieh, Si and Dhillon (2014)


def measure_tool(tool, folder, is_binary, seed):
    x, y = load_covtype(folder)
    y, rows = y == 2 if is_binary else y, TRAINING_ROWS
    warm_up("torchsvm")
    forest = RandomForestClassifier(n_jobs=2, random_state=seed)
    model = forest if tool == "forest" else estimator(tool, OPTIONS, seed)
    return measure(model, x[:rows], y[:rows], x[rows:], y[rows:])


def fit(arguments):
    for is_binary in (True, False):
        for seed in range(arguments.seeds):
            for tool in ("torchsvm", "forest"):
                found = in_own_process(measure_tool, tool, arguments.data, is_binary, seed)
                print(
                    f"{2 if is_binary else 7} classes, {tool}: {found['accuracy']:.2f}%, fit "
                    f"{found['fit']:.1f} s, predict {found['predict']:.2f} s, one row "
                    f"{1000 * found['one_row']:.2f} ms, {found['memory']:.0f} MB",
                    flush=True,
                )


def tune(arguments):
    """torchsvm's time is that of the whole process, and the forest's that of `fit` alone."""
    train, test = (arguments.data / "covtype" / f"{split}.parquet" for split in ("train", "test"))
    table, new = pd.read_parquet(train), pd.read_parquet(test)
    y, truth = table.pop("y"), new.pop("y")
    forest, seconds = timed(RandomForestClassifier(n_jobs=2).fit, table, y)
    print(f"forest: {forest.score(new, truth):.2%} in {seconds:.1f} s", flush=True)
    for command in (["tune"], ["fit", "--config", ROOT / "configs/covtype.yaml"]):
        with tempfile.TemporaryDirectory() as name:
            run = Path(name) / "run"
            files = "--data.train", train, "--data.test", test, "--data.cache_dir", name
            _, seconds = timed(torchsvm_output, *command, *files, "--out", run)
            metrics = json.loads((run / "metrics.json").read_text())
        print(
            f"torchsvm {command[0]}: {metrics['test_accuracy']:.2%} in {seconds:.1f} s, with "
            f"{len(metrics.get('search', []))} candidates; {metrics['model']}",
            flush=True,
        )


TASKS = {task.__name__: task for task in (fit, tune)}


def add_options(parser):
    add_data(parser)
    add_seeds(parser)
    add_selection(parser, "--tasks", TASKS)


def run(arguments):
    for task in arguments.tasks:
        TASKS[task](arguments)
