"""What releases 0.2.0 (commit 072362f), 0.3.0 (55a2a12) and later wrote. Never regenerate them."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import torchsvm
from torchsvm.cli import main

STORED = Path(__file__).parent / "stored"
FIRST = STORED / "release-0.2.0"  # it holds the rows that all were trained on
THIRD, FOURTH, FIFTH = (STORED / f"release-0.{minor}.0" for minor in (4, 5, 6))
PICKLES = sorted(path.stem for path in FIRST.glob("pickles/*") if path.stem != "unfitted")


@pytest.fixture(params=["0.2.0", "0.3.0"])
def release(request):
    return STORED / f"release-{request.param}"


def expected_of(release, name):
    return json.loads((release / "expected.json").read_text())[name]


def work_in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    shutil.copy(FIRST / "rows.npz", ".")


def rows_for(name):
    x = np.load(FIRST / "rows.npz")["x"]
    if name == "table":
        return pd.read_csv(FIRST / "table.csv")
    if name.startswith("sparse"):
        return sparse.csr_array(np.c_[x, np.zeros((len(x), 60), np.float32)])
    return pd.DataFrame(x, columns=list("abcd")) if name == "exact" else x


def unpickled(release, name):
    return pickle.loads((release / f"pickles/{name}.pkl").read_bytes())


def assert_predicts_as_it_did(release, model, name):
    rows, expected = rows_for(name)[-12:], expected_of(release, name)
    assert model.predict(rows).tolist() == expected["labels"]
    np.testing.assert_allclose(model.decision_function(rows), expected["scores"], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(rows), expected["probabilities"], atol=1e-4)


@pytest.mark.parametrize("name", ["exact", "exact-linear", "nystrom", "table"])
def test_model_folders_open(release, name):
    assert_predicts_as_it_did(release, torchsvm.load(release / "models" / name), name)


@pytest.mark.parametrize("name", PICKLES)
def test_pickles_open_and_can_be_stored_again(release, name, tmp_path):
    model = unpickled(release, name)
    assert_predicts_as_it_did(release, model, name)
    assert_predicts_as_it_did(release, pickle.loads(pickle.dumps(model)), name)
    model.save(tmp_path)
    assert_predicts_as_it_did(release, torchsvm.load(tmp_path), name)


@pytest.mark.parametrize("name", ["exact", "exact-linear", "nystrom", "fourier", "sparse-linear"])
def test_pickles_go_on_learning(release, name):
    model, x, y = unpickled(release, name), rows_for(name), np.load(FIRST / "rows.npz")["y"]
    before = model.predict(x)
    model.partial_fit(x[120:], y[120:])
    assert np.mean(model.predict(x) == before) > 0.75
    assert model.score(x, y) > np.mean(before == y) - 0.02


def test_a_pickled_exact_linear_model_keeps_its_support_vectors(release):
    model = unpickled(release, "exact-linear")
    np.testing.assert_array_equal(model.support_vectors_, rows_for("exact-linear")[model.support_])


def test_an_unfitted_pickle_fits(release):
    model, rows = unpickled(release, "unfitted"), np.load(FIRST / "rows.npz")
    assert model.C == 7
    assert model.fit(rows["x"], rows["y"]).score(rows["x"], rows["y"]) > 0.7


def test_a_run_with_a_backbone_opens(release):
    scores = torchsvm.load_network(release / "models/backbone")(torch.tensor(rows_for("")[-12:]))
    np.testing.assert_allclose(
        scores.detach(), expected_of(release, "backbone")["scores"], atol=1e-3
    )


@pytest.mark.parametrize("run", ["exact", "default-nystrom", "fourier", "ova", "network"])
def test_stopped_runs_resume(release, run, tmp_path, monkeypatch):
    assert_resumes(release, run, tmp_path, monkeypatch)


@pytest.mark.parametrize("run", ["exact", "newton", "local"])
def test_stopped_runs_of_version_3_resume(run, tmp_path, monkeypatch):
    assert_resumes(THIRD, run, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["local", "sparse-local", "linear"])
def test_models_of_version_3_open_and_go_on_learning(name):
    assert_predicts_as_it_did(THIRD, torchsvm.load(THIRD / "models" / name), name)
    assert_predicts_as_it_did(THIRD, model := unpickled(THIRD, name), name)
    x, y = rows_for(name), np.load(FIRST / "rows.npz")["y"]
    before = model.score(x, y)
    assert model.partial_fit(x[120:], y[120:]).score(x, y) > before - 0.02


@pytest.mark.parametrize("name", sorted(path.stem for path in FOURTH.glob("pickles/*")))
def test_models_of_version_4_open(name):
    x = rows_for(name)
    rows = x[-12:] @ x[:120].T if name == "precomputed" else x[-12:]
    for model in (torchsvm.load(FOURTH / "models" / name), unpickled(FOURTH, name)):
        for method, expected in expected_of(FOURTH, name).items():
            found = getattr(model, method)(rows)
            if method == "predict" and "svr" not in name:
                assert found.tolist() == expected
            else:
                np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("task", ["regression", "multilabel", "one_class"])
def test_runs_of_version_4_predict(task, command, monkeypatch):
    monkeypatch.chdir(FOURTH)
    printed = command(f"predict runs/{task} new.csv")
    found, expected = (
        pd.read_csv(file, dtype={"key": str}) for file in (io.StringIO(printed), f"runs/{task}.csv")
    )
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5)


@pytest.mark.parametrize("run", ["regression", "multilabel", "one_class", "piloted"])
def test_stopped_runs_of_version_4_resume(run, tmp_path, monkeypatch):
    work_in_a_copy(FOURTH, tmp_path, monkeypatch)
    main(f"fit --config stopped/{run}/config.yaml --out whole --trainer.max_steps -1".split())
    main(f"fit --out stopped/{run} --resume --trainer.max_steps -1".split())
    table = pd.read_csv("table.csv")
    whole, resumed = (torchsvm.load(out).predict(table) for out in ("whole", f"stopped/{run}"))
    assert np.isclose(whole, resumed, rtol=0.02).mean() > 0.95


def assert_resumes(release, run, tmp_path, monkeypatch):
    work_in_a_copy(release, tmp_path, monkeypatch)
    main(f"fit --config stopped/{run}/config.yaml --out whole --trainer.max_steps -1".split())
    main(f"fit --out stopped/{run} --resume --trainer.max_steps -1".split())
    x = torch.tensor(rows_for(run + "-rows"))
    whole, resumed = (
        torchsvm.load_network(out)(x).argmax(1) for out in ("whole", f"stopped/{run}")
    )
    assert (whole == resumed).float().mean() > (0.8 if run in ("network", "local") else 0.97)


def test_a_stopped_run_never_goes_on_with_rows_that_now_scale_differently(
    tmp_path, monkeypatch, capsys
):
    work_in_a_copy(FIRST, tmp_path, monkeypatch)
    rows = dict(np.load("rows.npz"))
    rows["x"][5, 1] = -9999
    np.savez("rows.npz", **rows)
    with pytest.raises(SystemExit):
        main(["fit", "--out", "stopped/exact", "--resume"])
    assert "start again with --overwrite" in capsys.readouterr().err


def test_a_stopped_run_keeps_its_standardised_flags(tmp_path, monkeypatch):
    work_in_a_copy(STORED / "release-0.3.0", tmp_path, monkeypatch)
    limitless = "--trainer.max_steps -1"
    main(f"fit --config stopped/flags/config.yaml --out new {limitless}".split())
    for _ in range(2):  # the second finds it finished
        main(f"fit --out stopped/flags --resume {limitless}".split())
    old, new = (torchsvm.load(run).classifier_ for run in ("stopped/flags", "new"))
    assert old.about["converged"]
    assert old.schema.inputs[1].scale == pytest.approx(0.4, abs=0.05)
    assert (new.schema.inputs[1].shift, new.schema.inputs[1].scale) == (0, 1)


@pytest.mark.parametrize("run", ["text", "one_class", "letters", "embedded", "images"])
def test_runs_of_version_5_predict(run, command, monkeypatch):
    monkeypatch.chdir(FIFTH)
    printed = command(f"predict runs/{run} {'photos' if run == 'images' else 'new.csv'} --scores")
    found, expected = map(pd.read_csv, (io.StringIO(printed), f"runs/{run}.csv"))
    pd.testing.assert_frame_equal(found, expected, atol=5e-3)


def test_a_stopped_run_and_a_pickle_of_version_5_open(tmp_path, monkeypatch):
    work_in_a_copy(FIFTH, tmp_path, monkeypatch)
    main(["fit", "--out", "stopped", "--resume", "--trainer.max_steps", "-1"])
    rows, expected = pd.read_csv("new.csv"), pd.read_csv("runs/text.csv").label.tolist()
    for model in (torchsvm.load("stopped"), pickle.loads(Path("text.pkl").read_bytes())):
        assert model.predict(rows).tolist() == expected
