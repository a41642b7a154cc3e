"""No model is lost or mixed with another, and no file of the user's is rewritten."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml
from problems import rings
from test_cli import BACKBONE, END_TO_END, FIT, cli, metrics, table  # noqa: F401

import torchsvm
from torchsvm import SVC
from torchsvm.cli import main, tune
from torchsvm.cli.job import Job
from torchsvm.cli.run_folder import RunFolder
from torchsvm.model import model_file
from torchsvm.training.checkpoints import CHECKSUM, ROWS

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUICK = f"{FIT} --data.holdout 0"
STOPPED = f"{QUICK} --model.batch_size 32 --trainer.max_steps 2"
RESUME = "fit --out run --resume --trainer.max_steps -1"
TUNE = f"tune {STOPPED[4:]} --search.C [1,20] --search.gamma [1] --search.folds 2"


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def answers(cli, run="run"):
    scores = torchsvm.load_network(run)(torch.ones(2, 3))
    return cli(f"predict {run} test.csv --probabilities"), scores.tolist()


def interrupt(*_, **__):
    raise KeyboardInterrupt


def as_release_0_2(folder):
    """It kept a backbone's weights apart, and named its class only in the config."""
    description, tensors = model_file.read_model(folder)
    weights = model_file.prefixed(tensors, "backbone.")
    safetensors.torch.save_file(weights, folder / "backbone.safetensors")
    del description["parts"]
    rest = {name: value for name, value in tensors.items() if not name.startswith("backbone.")}
    model_file.write_model(folder, description, rest)


@pytest.mark.parametrize("old", ["stopped", "backbone", "backbone of 0.2"])
def test_a_kill_at_any_file_operation_leaves_a_whole_model(cli, monkeypatch, old):
    """A kill leaves what is on disk at that moment, so each such state is copied and opened."""
    cli(STOPPED if old == "stopped" else f"{QUICK} {BACKBONE * old.startswith('backbone')}")
    if old == "backbone of 0.2":
        as_release_0_2(Path("run"))
    before, states = answers(cli), []

    def after_a_copy(operation):
        def run(*arguments, **options):
            if contents() not in states:
                states.append(contents())
            return operation(*arguments, **options)

        return run

    new = BACKBONE.replace("64", "48") if old.startswith("backbone") else ""
    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        cli(f"{QUICK} --model.C 3 {new} --overwrite")
    after, whole, found = answers(cli), contents(), []
    assert after != before
    for state in states:
        shutil.rmtree("run")
        os.mkdir("run")
        for name, content in state.items():
            Path("run", name).write_bytes(content)
        found.append([before, after].index(answers(cli)))
        if "unfinished-run.json" in state:
            cli("fit --out run --resume")
            assert answers(cli) == after
            assert contents().keys() == whole.keys()
            assert contents()["config.yaml"] == whole["config.yaml"]
    assert found == sorted(found)
    assert set(found) == {0, 1}


@pytest.mark.parametrize("earlier", [QUICK, STOPPED])
@pytest.mark.parametrize("mistake", ["--trainer.precision bf16-mixed", "--data.target rng", "disk"])
def test_a_failed_overwrite_changes_nothing(cli, monkeypatch, earlier, mistake):
    cli(earlier)
    before, room = contents(), [None] * 4  # enough for the record, the model and the config

    def fsync(_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    if mistake == "disk":
        monkeypatch.setattr(os, "fsync", fsync)
    cli(f"{QUICK} --model.C 3 --overwrite {mistake.removeprefix('disk')}", fails=True)
    assert contents() == before


@pytest.mark.parametrize("stop", ["--trainer.max_steps 4", "--checkpoint_seconds 0"])
def test_an_interrupted_overwrite_resumes_from_its_own_checkpoint(cli, monkeypatch, stop):
    new = f"{QUICK} --model.batch_size 32 --model.C 3"
    cli(f"{new} --out whole")
    cli(STOPPED)
    before = answers(cli)
    with monkeypatch.context() as patch:
        patch.setattr(Job, "_finish", interrupt)
        cli(f"{new} --overwrite {stop}", fails=True)
    assert answers(cli) == before
    assert RunFolder("run").has_own_checkpoint()
    cli(RESUME)
    assert answers(cli) == answers(cli, "whole")


def test_a_live_run_holds_its_folder(cli, monkeypatch):
    refusals, prepare = [], Job.prepare

    def meanwhile(job):
        monkeypatch.setattr(Job, "prepare", prepare)
        for flag in ("", "--resume", "--overwrite"):
            refusals.append(cli(f"{QUICK} --out runs/run-1 {flag}", fails=True))
        with pytest.raises(FileExistsError, match="holds a run"):
            SVC().fit(*rings(50)).save("runs/run-1")
        cli(QUICK.replace("--out run", "--model.C 3"))
        prepare(job)

    monkeypatch.setattr(Job, "prepare", meanwhile)
    cli(QUICK.replace("--out run", ""))
    assert ["in use" in message for message in refusals] == [True] * 3
    assert [torchsvm.load(f"runs/run-{number}").C for number in (1, 2)] == [10, 3]


def test_only_one_of_two_runs_gets_a_name_that_both_saw_free(cli):
    first, second = next(RunFolder.unused()), next(RunFolder.unused())
    assert (first.create(), second.create()) == (True, False)


def test_a_refused_run_leaves_no_folder(cli):
    cli(f"{QUICK} --trainer.precision bf16-mixed", fails=True)
    assert not Path("run").exists()


@pytest.mark.parametrize("flag", ["", "--resume", "--overwrite"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "data: {train: train.csv, target: ring}"),
        ("config.yaml", "- of another program"),
        ("metrics.json", "{}"),
        ("checkpoint.ckpt", "mine"),
        ("model.json", '{"format": "layers-model"}'),
    ],
)
def test_the_users_own_files_are_never_rewritten(cli, flag, name, text):
    os.mkdir("run")
    Path("run", name).write_text(text)
    assert f"{name} was not written by" in cli(f"{QUICK} {flag}", fails=True)
    assert contents() == {name: text.encode()}


def test_a_config_that_the_user_worked_on_is_no_run(cli):
    cli(f"{QUICK} --out first")
    os.mkdir("run")
    Path("run/config.yaml").write_text("# my notes\n" + Path("first/config.yaml").read_text())
    assert "was not written by" in cli(RESUME, fails=True)
    # Release 0.2 left just the config if it was killed before its first checkpoint.
    shutil.copy("first/config.yaml", "run")
    cli(RESUME)
    assert answers(cli) == answers(cli, "first")


def test_a_saved_model_is_no_run_and_a_run_is_no_place_to_save(cli):
    svc = SVC().fit(*rings(50))
    svc.save("run")
    before = contents()
    assert "no run to resume" in cli(f"{QUICK} --resume", fails=True)
    assert contents() == before
    cli(f"{QUICK} --overwrite")
    before = contents()
    with pytest.raises(FileExistsError, match="holds a run"):
        svc.save("run")
    assert contents() == before


def test_saves_and_loads_at_once_give_whole_models(tmp_path):
    x, y = rings(60)
    models = [SVC(C=C).fit(x, y) for C in (0.1, 1, 10)]
    scores = [model.decision_function(x).tolist() for model in models]
    models[0].save(tmp_path)
    done = threading.Event()

    def keep_saving(model):
        while not done.wait(0.001):
            model.save(tmp_path)

    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(keep_saving, model) for model in models]
        try:
            loaded = [torchsvm.load(tmp_path) for _ in range(100)]
        finally:
            done.set()
    assert [saver.exception() for saver in savers] == [None] * 3
    assert all(model.decision_function(x).tolist() in scores for model in loaded)
    assert len(contents(tmp_path)) == 2


def test_a_load_that_a_save_overtakes_gives_the_new_model(tmp_path, monkeypatch):
    SVC().fit(*rings(60)).save(tmp_path)
    read = model_file.read_description

    def read_then_save(folder):
        monkeypatch.undo()
        description = read(folder)
        SVC(C=5).fit(*rings(60)).save(tmp_path)
        return description

    monkeypatch.setattr(model_file, "read_description", read_then_save)
    assert torchsvm.load(tmp_path).C == 5


@pytest.mark.parametrize("model", ["", "--model.n_components 20", "end to end"])
@pytest.mark.parametrize("edit", ["a cell", "the order"])
def test_resuming_on_edited_data_is_refused(cli, model, edit):
    cli(f"{QUICK} {END_TO_END} --trainer.max_steps 2" if "end" in model else f"{STOPPED} {model}")
    before, rows = contents(), table(400, 0)
    rows.loc[200, "b"] += 0.5 * (edit == "a cell")
    (rows[::-1] if edit == "the order" else rows).to_csv("train.csv", index=False)
    assert "training data has changed" in cli(RESUME, fails=True)
    assert contents() == before
    table(400, 0).to_csv("moved.csv", index=False)
    cli("fit --out run --resume --trainer.max_steps 4 --data.train moved.csv")
    assert metrics()["steps"] == 4


@pytest.mark.parametrize("pattern", ["tensors-*", "model.json"])
def test_a_run_that_lost_its_model_is_not_called_finished(cli, pattern):
    cli(QUICK)
    (path,) = Path("run").glob(pattern)
    path.unlink()
    assert path.name in cli(RESUME, fails=True)


@pytest.mark.parametrize("cut", [None, "_train", "_finish"])
@pytest.mark.parametrize("verb", ["fit", "tune"])
def test_a_resumed_tune_keeps_its_search(cli, monkeypatch, verb, cut):
    with monkeypatch.context() as patch:
        if cut:
            patch.setattr(Job, cut, interrupt)
        cli(TUNE, fails=bool(cut))
    monkeypatch.setattr(tune, "search", interrupt)
    cli(RESUME.replace("fit", verb))
    assert [candidate["C"] for candidate in metrics()["search"]] == [1, 20]
    assert torchsvm.load("run").gamma == 1


def test_a_tune_cut_in_its_search_searches_again(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tune, "search", interrupt)
        cli(TUNE, fails=True)
        assert "train.csv/run" in cli(f"{TUNE} --out train.csv/run", fails=True)
    assert "torchsvm tune --out run --resume" in cli(RESUME, fails=True)
    cli(RESUME.replace("fit", "tune"))
    assert len(metrics()["search"]) == 2


EDITS = [
    lambda model: model["classes"].pop(),
    lambda model: model["classes"].append("more"),
    lambda model: model.update(classes=["a", "a", "b"], schema=None),
    lambda model: model.update(classes=3),
    lambda model: model.update(in_features=7),
    lambda model: model.update(strategy="ova"),
    lambda model: model.update(strategy="other"),
    lambda model: model["class_sizes"].pop(),
    lambda model: model.update(class_sizes=[1, 2, 3]),
    lambda model: model.update(class_sizes=None),
    lambda model: model.update(kernel=None),
    lambda model: model.update(kernel="rbf"),
    lambda model: model.update(kernel={"name": "cubic"}),
    lambda model: model.update(calibration={"slope": "steep"}),
    lambda model: model.update(about=[]),
    lambda model: model["about"]["settings"].update(cost=1),
    lambda model: model.update(version="1"),
    lambda model: model.update(tensors="../other"),
    lambda model: model.pop("tensors"),
    lambda model: model["schema"]["columns"].pop(0),
    lambda model: model["schema"]["columns"][0].update(scale="wide"),
    lambda model: model["schema"]["columns"][0].update(scale=0),
    lambda model: model["schema"]["columns"][2]["categories"].pop(),
    lambda model: model["schema"]["classes"].reverse(),
]


def test_an_edited_description_is_named(cli):
    cli(QUICK)
    path = Path("run/model.json")
    text = path.read_text()
    for number, edit in enumerate(EDITS):
        edit(model := json.loads(text))
        path.write_text(json.dumps(model))
        message = cli("predict run test.csv", fails=True)
        assert message.count("\n") == 1, number
        assert f"{path} is truncated or damaged" in message, number


@pytest.mark.parametrize("release", ["this", "0.2"])
def test_a_damaged_checkpoint_is_named(cli, release):
    cli(STOPPED)
    path = Path("run/checkpoint.ckpt")
    content = path.read_bytes()
    for size in (0, 100, len(content) // 2, len(content) - 30):
        path.write_bytes(content[:size])
        assert f"{path} is truncated" in cli(RESUME, fails=True)
    for edit in (
        lambda _, solver: solver.update(coef=solver["coef"][1:]),
        lambda _, solver: solver.update(steps="two"),
        lambda _, solver: solver.pop("bias"),
        lambda _, solver: solver["begun"][0]["descent"].update(scores=torch.zeros(7, 7)),
        lambda checkpoint, _: checkpoint.pop("state_dict"),
        lambda checkpoint, _: checkpoint.update(optimizer_states=3),
        lambda checkpoint, _: checkpoint.update(optimizer_states=[]),
    ):
        path.write_bytes(content)
        checkpoint = torch.load(path, weights_only=True)
        if release == "0.2":
            del checkpoint[CHECKSUM], checkpoint[ROWS]
        edit(checkpoint, checkpoint["optimizer_states"][0]["solver"])
        torch.save(checkpoint, path)
        assert str(path) in cli(RESUME, fails=True).splitlines()[-1]


@pytest.mark.parametrize("backbone", ["", BACKBONE.replace("[4,", "[5,")])
def test_the_network_takes_the_files_own_numbers(cli, backbone):
    rows = table(400, 0).drop(columns="colour")
    rows.insert(0, "unused", 1.5)
    rows.insert(1, "grade", np.resize([30, 10, 20], 400))
    rows["b"] += 1000
    rows.loc[::9, "a"], rows.loc[::11, "b"] = -999.5, np.nan
    rows.to_csv("train.csv", index=False)
    Path("c.yaml").write_text(yaml.dump({"data": {"missing": ["-999.5"], "ignore": ["unused"]}}))
    cli(f"{QUICK} -c c.yaml --data.categorical [grade] {backbone}")
    network, raw = torchsvm.load_network("run"), torch.tensor(rows.iloc[:, :-1].to_numpy())
    expected = cli("predict run train.csv").split()[1:]
    for columns in (raw, raw[:, 1:]):
        assert np.unique(rows["ring"])[network(columns).argmax(1)].tolist() == expected
    assert np.mean(expected == rows["ring"]) > 0.7


def test_the_network_takes_every_column_of_a_sparse_file(cli):
    x, y = rings(200)
    rows = zip(x, y, strict=True)
    Path("wide.svm").write_text("".join(f"{c} 3:{a} 1100000:{b}\n" for (a, b), c in rows))
    cli("fit --data.train wide.svm --data.holdout 0 --out run")
    raw = torch.zeros(12, 1_100_000)
    raw[:, [2, -1]] = torch.tensor(x[:12]).float()
    labels = torchsvm.load_network("run")(raw).argmax(1).tolist()
    assert list(map(str, labels)) == cli("predict run wide.svm").split()[1:13]


def test_a_finished_run_is_not_taken_for_one_of_edited_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = rings(200)
    np.savez("rows.npz", x=x, y=y)
    command = ["fit", "--data.train", "rows.npz", "--data.holdout", "0", "--out", "run", "--resume"]
    main(command)
    x[77, 1] += 0.5
    np.savez("rows.npz", x=x, y=y)
    with pytest.raises(SystemExit):
        main(command)
    assert "has finished, but the training data has changed" in capsys.readouterr().err
    os.remove("rows.npz")
    main(command)
    assert "has already finished" in capsys.readouterr().err
