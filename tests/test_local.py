"""Local models over cells: their accuracy beside the exact SVM, and every way of using one."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from problems import documents, overlapping
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss, recall_score
from test_export import Exponential

import torchsvm
from torchsvm import SVC
from torchsvm.cli import main
from torchsvm.data import ArrayDataset
from torchsvm.data.sampling import Without
from torchsvm.nn import router
from torchsvm.nn.local import LocalSVM
from torchsvm.solvers import plan
from torchsvm.solvers.local import batches, partition, sizing, solver


@pytest.fixture(autouse=True)
def _small_cells(monkeypatch):
    """So that a few thousand rows behave as a million do."""
    monkeypatch.setattr(sizing, "FREE_WORK", 0)
    monkeypatch.setattr(sizing, "LEAST_CELL_ROWS", 200)
    monkeypatch.setattr(batches, "HELD_ROWS", (400, 400))
    monkeypatch.setattr(partition, "FLAT_CELLS", 16)
    monkeypatch.setattr(plan, "MAX_COMPONENTS", 32)
    monkeypatch.setattr(solver, "SCOUT_LANDMARKS", 16)


def chequers(rows, classes=2, seed=0, noise=0.02):
    """More detail than a few landmarks can follow."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, (rows, 2)).astype(np.float32)
    y = x.astype(int).sum(1) % classes
    return x, np.where(rng.random(rows) < noise, rng.integers(classes, size=rows), y)


def local(**options):
    return SVC(**{"features": "local", "C": 10, "gamma": 3} | options)


@pytest.mark.parametrize("classes", [2, 5])
def test_cells_match_the_exact_svm_where_landmarks_fall_short(classes, device, monkeypatch):
    monkeypatch.setattr(sizing, "LEAST_CELL_ROWS", 1000)
    (x, y), (new, truth) = chequers(6000, classes), chequers(6000, classes, 1)
    ours, exact = local(device=device).fit(x, y), svm.SVC(C=10, gamma=3).fit(x, y)
    assert ours.converged_
    assert ours.score(new, truth) > exact.score(new, truth) - 0.005
    assert local(features="nystrom").fit(x, y).score(new, truth) < ours.score(new, truth) - 0.1
    calibrated = local(features="exact").fit(x, y).predict_proba(new)
    assert log_loss(truth, ours.predict_proba(new)) < 1.2 * log_loss(truth, calibrated)


def test_a_single_cell_is_libsvms_model(monkeypatch):
    monkeypatch.setattr(plan, "MAX_BLENDED_OUTPUTS", 0)
    x, y = overlapping(250, 3)
    weight = np.random.default_rng(0).uniform(0, 2, 250).round()
    options = {"C": 2, "gamma": 0.1, "decision_function_shape": "ovo", "tol": 1e-3}
    ours = SVC(features="local", **options).fit(x, y, weight)
    theirs = svm.SVC(**options).fit(x[weight > 0], y[weight > 0], weight[weight > 0])
    np.testing.assert_allclose(ours.decision_function(x), theirs.decision_function(x), atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "ova", "loss": "squared_hinge"},
        {"strategy": "crammer_singer"},
        {"fit_intercept": False},
        {"kernel": "laplacian"},
    ],
)
def test_other_options_learn(options):
    (x, y), (new, truth) = chequers(3000, 3), chequers(2000, 3, 1)
    assert local(**options).fit(x, y).score(new, truth) > 0.9


def test_cells_that_do_not_help_are_never_trained(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 3)).astype(np.float32)
    y = x[:, 0] + rng.normal(size=len(x)) > 0
    monkeypatch.setattr(batches, "HELD_ROWS", (1200, 1200))
    monkeypatch.setattr(solver.weighing, "LEAST_GAIN", 0.01)  # a ninth of the rows show no less
    svc = local(gamma=0.3, C=300).fit(x, y)
    assert not isinstance(svc.module_, LocalSVM)
    assert "did no better" in svc.classifier_.about["model"]
    assert svc.partial_fit(x[:500], y[:500]).score(x, y) > 0.73


@pytest.mark.parametrize("switch", ["rows", "memory"])
def test_past_a_switch_the_default_keeps_its_accuracy_and_its_rare_class(switch, monkeypatch):
    monkeypatch.setattr(sizing, "LEAST_CELL_ROWS", 1000)

    def draw(rows, seed):
        x, y = chequers(rows, seed=seed, noise=0)
        return x, np.where(np.hypot(*(x - 2.5).T) < 0.3, 2, y)

    (x, y), (new, truth) = draw(8000, 0), draw(30_000, 1)
    before = local(features="auto").fit(x, y)
    monkeypatch.setattr(plan, "MAX_EXACT_ROWS", 7999 if switch == "rows" else 8000)
    after = local(features="auto", memory_mb=2048 if switch == "rows" else 0.5).fit(x, y)
    assert isinstance(after.module_, LocalSVM)
    assert len(before.support_)
    assert after.score(new, truth) > before.score(new, truth) - 0.003
    recalls = [recall_score(truth, svc.predict(new), average=None)[2] for svc in (before, after)]
    assert recalls[1] > recalls[0] - 0.03


def test_cells_grow_with_the_dimension_and_say_when_memory_holds_them_back():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 12)).astype(np.float32)
    flat = x[:, :3] @ rng.normal(size=(3, 12)).astype(np.float32)
    sizes = [sizing.needed_cell_rows(ArrayDataset(rows, x[:, 0] > 0, 2)) for rows in (flat, x)]
    assert sizes[0] == 200
    assert sizes[1] > 800
    with pytest.warns(ConvergenceWarning, match="raise it"):
        SVC(memory_mb=0.1).fit(x, np.sin(3 * x[:, 0]) > 0)


@pytest.mark.parametrize("kind", ["repeated", "outlier", "far", "constant", "sorted", "tiny"])
def test_awkward_rows(kind):
    (x, y), (new, truth) = chequers(5000), chequers(2000, seed=1)
    if kind == "repeated":
        x, y = np.r_[x, np.full((20_000, 2), 0.5, np.float32)], np.r_[y, np.zeros(20_000, int)]
    elif kind == "outlier":
        x[::1000, 0] = [1e7, -1e12, 1e30, 1e7, 1e7]
    elif kind == "far":
        x, new = x + np.float64(1e7), new + np.float64(1e7)
    elif kind == "constant":
        assert set(local().fit(x * 0, y).predict(new)) <= {0, 1}
        return
    elif kind == "sorted":
        x, y = x[y.argsort()], np.sort(y)
    else:
        x, y = new, truth = np.array([[0.0, 0], [1, 1], [3, 3]]), np.array([0, 1, 2])
    assert local().fit(x, y).score(new, truth) > 0.93


def test_many_classes_need_no_model_of_the_whole_space():
    rng = np.random.default_rng(0)
    centres, y = rng.uniform(0, 10, (120, 2)), rng.integers(120, size=6000)
    x = (centres[y] + rng.normal(0, 0.15, (6000, 2))).astype(np.float32)
    ours, exact = local().fit(x[:4000], y[:4000]), svm.SVC(C=10, gamma=3).fit(x[:4000], y[:4000])
    assert "landmarks" not in ours.classifier_.about["model"]
    assert ours.score(x[4000:], y[4000:]) > exact.score(x[4000:], y[4000:]) - 0.01


def test_shortened_cells_keep_their_scores(monkeypatch):
    monkeypatch.setattr(sizing, "LEAST_CELL_ROWS", 600)
    (x, y), (new, _) = chequers(12_000, noise=0.3), chequers(2000, seed=1)
    whole = local(gamma=0.5).fit(x, y)
    monkeypatch.setattr(solver, "SMALL_MODEL_BYTES", 0)
    short = local(gamma=0.5).fit(x, y)
    assert len(short.module_.vectors) < len(whole.module_.vectors) / 4
    assert np.abs(short.decision_function(new) - whole.decision_function(new)).mean() < 0.025


def test_a_model_past_its_limit_is_cut_and_says_so(monkeypatch):
    x, y = chequers(6000, noise=0.3)
    monkeypatch.setattr(solver, "MODEL_SHARE", 0)
    monkeypatch.setattr(solver, "LEAST_MODEL_BYTES", 40_000)
    with pytest.warns(ConvergenceWarning, match="room for"):
        module = local(gamma=10).fit(x, y).module_
    assert module.vectors.nbytes + module.terms.nbytes + module.cell_coef.nbytes < 50_000


def test_hubs_send_nearly_every_row_to_its_nearest_cell():
    x, y = chequers(20_000)
    cells = partition.partition(ArrayDataset(x, y, 2), 100, 0, torch.zeros(0))
    assert len(cells.router.hubs) > 1
    nearest = torch.cdist(torch.tensor(x) - cells.router.origin, cells.router.centres).argmin(1)
    assert (cells.router(x) == nearest).float().mean() > 0.995
    rows, numbers = cells.members(x)
    assert len(rows) == pytest.approx(1.5 * len(x), rel=0.05)
    assert np.bincount(numbers).max() < 400


def test_a_dataset_without_some_rows():
    x, y = chequers(50)
    gone = np.array([0, 1, 7, 49])
    rest = Without(ArrayDataset(x, y, 2, x[:, 0]), gone)
    np.testing.assert_array_equal(rest.load().x, np.delete(x, gone, 0))
    np.testing.assert_array_equal(rest.weight, rest.load().weight)
    np.testing.assert_array_equal(rest.stratum_sizes, np.bincount(np.delete(y, gone)))


@pytest.mark.parametrize("case", ["two", "laplacian", "custom", "sparse"])
def test_every_form_of_the_model_agrees(case, tmp_path, monkeypatch):
    x, y = chequers(3000, 2 if case == "two" else 3)
    options = {"kernel": {"laplacian": "laplacian", "custom": Exponential()}.get(case, "rbf")}
    if case == "sparse":
        (x, y), options = documents(1500, 1500, 3), {"gamma": 1}
        monkeypatch.setattr(sizing, "MOST_CELL_ROWS", 500)
    svc = local(**options).fit(x, y)
    assert isinstance(svc.module_, LocalSVM)
    new = x[:300]
    dense = new.toarray().astype(np.float32) if case == "sparse" else new
    scores, shares = svc.classifier_.label_scores(new), svc.predict_proba(new)
    close = {"atol": 1e-2 if case == "custom" else 1e-3, "rtol": 0}  # cdist rounds near zero
    for turn_values in (0, 1 << 40):  # cell by cell, and all cells at once
        monkeypatch.setattr(router, "TURN_VALUES", turn_values)
        torch.testing.assert_close(svc.classifier_.label_scores(new), scores, **close)
        torch.testing.assert_close(svc.module_(torch.tensor(dense)), scores, **close)
    targets = torch.tensor(y[:300])
    torchsvm.HingeLoss(strategy="ovo")(svc.module_(torch.tensor(dense)), targets).backward()
    assert svc.module_.cell_coef.grad.any()
    svc.save(tmp_path)
    kernel = Exponential() if case == "custom" else None
    for copy in (torchsvm.load(tmp_path, kernel=kernel), pickle.loads(pickle.dumps(svc))):
        np.testing.assert_allclose(copy.predict_proba(new), shares, **close)
    svc.export(tmp_path / "model.onnx")
    labels, _, theirs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"input": dense}
    )
    np.testing.assert_array_equal(labels, svc.predict(new))
    np.testing.assert_allclose(theirs, shares, **close)


@pytest.mark.parametrize("strategy", ["ovo", "crammer_singer"])
def test_more_rows_later_teach_what_is_new_and_keep_the_rest(strategy):
    (x, y), (more, labels), (new, truth) = (chequers(3000, 3, seed) for seed in range(3))
    svc = local(strategy=strategy).fit(x[x[:, 0] < 5], y[x[:, 0] < 5])
    known, before = new[:, 0] < 5, svc.predict(new) == truth
    for rows in np.split(np.arange(3000), [1, 50, 1000, 2000]):
        svc = pickle.loads(pickle.dumps(svc.partial_fit(more[rows], labels[rows])))
    after = svc.predict(new) == truth
    assert after[known].mean() > before[known].mean() - 0.005
    assert after[~known].mean() > before[~known].mean() + 0.4


def test_a_cell_that_is_listed_twice_scores_as_the_sum():
    x, y = documents(600, 1500, 3)
    module = local(gamma=1).fit(x, y).module_
    rows, parts = torch.tensor(x[:50].toarray()), module.expansions()
    twice = LocalSVM(module, module.router, type(parts).joined([parts, parts]).summed(), 1.0)
    once = LocalSVM(module, module.router, parts, 1.0)
    torch.testing.assert_close(twice.column_scores(rows), 2 * once.column_scores(rows))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("train", 0), ("val", 1)):
        np.savez(name, **dict(zip("xy", chequers(6000, 3, seed), strict=True)))
    data = "--data.train train.npz --data.val val.npz --trainer.accelerator cpu"
    return f"fit {data} --model.features local --model.C 10 --model.gamma 3 --model.batch_size 1500"


def metrics(run):
    with open(f"{run}/metrics.json") as file:
        return json.load(file)


@pytest.mark.parametrize("trains_whole", [False, True])
def test_a_run_resumes_to_the_same_model_from_any_stage(command, trains_whole, monkeypatch):
    monkeypatch.setattr(solver.weighing, "FAR_BEHIND", 1e9 if trains_whole else 0)
    main(f"{command} --out whole".split())
    steps = metrics("whole")["steps"]
    for number, stop in enumerate(sorted({1, 3, steps // 2, steps - 2})):
        start = "fit --resume" if number else command
        main(f"{start} --out cut --trainer.max_steps {stop}".split())
        assert not metrics("cut")["converged"]
    assert metrics("cut")["val_accuracy"] > 0.6
    main(["fit", "--out", "cut", "--resume", "--trainer.max_steps", "-1"])
    states = (torchsvm.load(run).module_.state_dict() for run in ("whole", "cut"))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_rows_beyond_the_memory_are_copied_into_their_batches(command):
    main(f"{command} --out run --model.memory_mb 0.04 --model.n_components 32".split())
    assert metrics("run")["val_accuracy"] > 0.93


def test_two_processes_share_the_cells(command):
    script = (
        "from torchsvm.solvers.local import sizing; sizing.FREE_WORK = 0\n"
        "from torchsvm.cli import main; main()"
    )
    with open("start.py", "w") as file:
        file.write(script)
    options = "--model.n_components 32 --out run --trainer.devices 2"
    subprocess.run([sys.executable, "start.py", *f"{command} {options}".split()], check=True)
    assert metrics("run")["val_accuracy"] > 0.94
    assert sorted(torchsvm.load("run").module_.cells.tolist()) == list(range(6))


def test_tuning_keeps_the_rows_density_and_follows_the_edge(monkeypatch):
    monkeypatch.setattr(plan, "MAX_EXACT_ROWS", 1000)
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 16, (24_000, 2)).astype(np.float32)
    y = x.astype(int).sum(1) % 2
    found = torchsvm.tune(x[:20_000], y[:20_000], C=10, cv=2)
    assert found.best_params_["gamma"] > 20 / (2 * x.var())
    assert found.best_estimator_.score(x[20_000:], y[20_000:]) > 0.9
