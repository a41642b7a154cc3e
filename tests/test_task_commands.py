"""The command line, for the tasks beyond classes, and for ids, weights and groups."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from problems import waves
from sklearn import metrics
from sklearn.datasets import dump_svmlight_file

import torchsvm
from torchsvm.data import DataError, read_data, read_training_data

X, NUMBERS, LABELS = waves(700)
NAMES = ["sweet", "far out", "rare"]
LISTS = [[name for name, has in zip(NAMES, row, strict=True) if has] for row in LABELS]
FIT = "fit --data.train train.csv --data.test test.csv --out run"


def write(**columns):
    table = pd.DataFrame(X, columns=list("abc")).assign(**columns)
    table[:500].to_csv("train.csv", index=False)
    table[500:].to_csv("test.csv", index=False)
    return table


def frame(text):
    return pd.read_csv(io.StringIO(text))


def test_prices_are_predicted_in_their_unit(command):
    prices = NUMBERS.round() * 100 + 200_000
    write(price=[f"${price:,.0f}" for price in prices])
    assert "test r2 0.9" in command(f"{FIT} --data.target price --plots")
    predicted, true = frame(command("predict run test.csv"))["price"], prices[500:]
    result = json.loads(command("test run test.csv --json"))
    assert result["r2"] == pytest.approx(metrics.r2_score(true, predicted))
    assert result["rmse"] == pytest.approx(metrics.root_mean_squared_error(true, predicted))
    assert result["mae"] == pytest.approx(metrics.mean_absolute_error(true, predicted))
    assert result["guessing"]["mae"] == pytest.approx(np.abs(true - prices[:500].mean()).mean())
    np.testing.assert_allclose(torchsvm.load("run").predict(pd.read_csv("test.csv")), predicted)
    assert Path("run/predictions.png").exists()
    assert "no probabilities" in command("predict run test.csv --probabilities", fails=True)


def test_several_numbers_keep_the_order_that_was_asked_for(command):
    write(one=X[:, 0] ** 2, two=NUMBERS)
    search = "--search.metric mae --search.C [1,10] --search.gamma [0.1,0.3]"
    command(f"tune --data.train train.csv --data.target [two,one] {search} --plots --out run")
    predicted = frame(command("predict run test.csv"))
    assert list(predicted) == ["two", "one"]
    assert metrics.r2_score(NUMBERS[500:], predicted["two"]) > 0.9
    assert json.loads(command("test run test.csv --json"))["r2"] > 0.9


@pytest.mark.parametrize(
    ("columns", "option"),
    [
        ({f"t_{name}": column for name, column in zip(NAMES, LABELS.T, strict=True)}, "t_*"),
        ({name: np.where(c, "Yes", "no") for name, c in zip(NAMES, LABELS.T, strict=True)}, "3:"),
        ({"tags": list(map("; ".join, LISTS))}, "tags"),
        ({"tags": list(map(str, LISTS))}, "tags"),
    ],
    ids=["flags", "words", "semicolons", "brackets"],
)
def test_labels_in_any_layout(columns, option, command):
    write(**columns)
    command(f"{FIT} --data.target {option} --model.C 10 --plots")
    predicted = frame(command("predict run test.csv --probabilities --scores"))
    predicted = predicted.rename(columns=lambda name: name.replace("t_", ""))
    assert (predicted[NAMES] == LABELS[500:]).mean().min() > 0.9
    assert ((predicted["score(rare)"] > 0) == (predicted["p(rare)"] > 0.5)).all()
    result = json.loads(command("test run test.csv --json"))
    for average in ("micro", "macro"):
        expected = metrics.f1_score(LABELS[500:], predicted[NAMES], average=average)
        assert result[f"f1_{average}"] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["a.svm", "a.parquet", "x.npy", "a.tsv", "spaces.csv"])
def test_lists_of_labels_in_other_formats(name, tmp_path):
    path, numbers = tmp_path / name, [row.nonzero()[0].tolist() for row in LABELS]
    table, options = pd.DataFrame(X.round().astype(int), columns=list("abc")), {}
    if name == "a.svm":
        dump_svmlight_file(X, LABELS, str(path), multilabel=True)
    elif name == "a.parquet":
        table.assign(labels=numbers).to_parquet(path)
    elif name == "x.npy":
        np.save(path, X), np.save(tmp_path / "y.npy", LABELS)
    else:
        cells = [("," if name == "a.tsv" else " ").join(map(str, row)) for row in numbers]
        table.assign(labels=cells).to_csv(path, sep="\t" if name == "a.tsv" else ",", index=False)
        options = {"task": "multilabel"}
    train, _, schema = read_training_data(path, **options)
    assert (schema.task, list(map(int, schema.classes))) == ("multilabel", [0, 1, 2])
    for rows in (train, read_data(path, schema)):
        np.testing.assert_array_equal(rows.load().y, LABELS)


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("column", "task"),
    [
        (RNG.normal(size=2000), "regression"),
        (RNG.lognormal(8, 1, 2000).round(), "regression"),
        (RNG.normal(500, 80, 2000).round(), "regression"),
        ([f"{value:.1f} kg" for value in RNG.normal(70, 9, 2000)], "regression"),
        (np.r_[np.zeros(1985), RNG.integers(1000, 5000, 15)], "regression"),
        (RNG.integers(3, 9, 2000), "classification"),
        (RNG.integers(11, size=2000) / 2, "classification"),
        (RNG.integers(300, size=2000), "classification"),
        (
            RNG.choice(["Portland, OR", "Portland, ME", "Salem, OR", "Paris"], 2000),
            "classification",
        ),
        (RNG.integers(18, 80, 2000), "Set `model.task`"),
        (RNG.normal(15, 4, 2000).round().clip(1), "Set `model.task`"),
    ],
)
def test_the_task_is_worked_out_or_asked_for(column, task, tmp_path):
    pd.DataFrame({"x": RNG.normal(size=2000), "y": column}).to_csv(tmp_path / "a.csv", index=False)
    if task.startswith("Set"):
        with pytest.raises(DataError, match=task):
            read_training_data(tmp_path / "a.csv")
        assert read_training_data(tmp_path / "a.csv", task="regression")[0].load().y.shape[1] == 1
    else:
        assert task in read_training_data(tmp_path / "a.csv")[2].describe()


@pytest.mark.parametrize("has_labels", [False, True])
def test_anomalies(has_labels, command):
    is_odd = np.arange(700) >= 680
    table = write(a=X[:, 0] + 6 * is_odd, label=np.where(is_odd, "fault", "ok"))
    if not has_labels:
        table[:500].drop(columns="label").to_csv("train.csv", index=False)
    assert "holdout outliers 0.1" in command(
        "fit --data.train train.csv --model.task one_class --model.nu 0.1 --out run --plots"
    )
    predicted = frame(command("predict run test.csv --scores"))
    assert (predicted["label"] == np.sign(predicted["score"])).all()
    area = metrics.roc_auc_score(is_odd[500:], -predicted["score"])
    assert json.loads(command("test run test.csv --json"))["roc_auc"] == pytest.approx(area, 1e-3)
    assert area > 0.98


def test_classes_get_the_usual_metrics(command):
    y = np.digitize(NUMBERS + RNG.normal(0, 500, 700), [4000, 5000])
    write(y=y)
    command(FIT)
    predicted = frame(command("predict run test.csv --probabilities"))
    result, shares = json.loads(command("test run test.csv --json")), predicted.iloc[:, 1:]
    expected = metrics.balanced_accuracy_score(y[500:], predicted["label"])
    assert result["balanced_accuracy"] == pytest.approx(expected)
    expected = metrics.roc_auc_score(pd.get_dummies(y[500:]), shares)
    assert result["roc_auc"] == pytest.approx(expected, abs=1e-3)
    assert "(guessing: 0.3333)" in command("test run test.csv")


def test_an_id_passes_through_as_text(command):
    ids = [str(i) for i in range(697)] + ["007", "=A1", "1.10"]
    write(order=ids, y=LABELS[:, 0])
    command(f"{FIT} --data.id order")
    lines = command("predict run test.csv").splitlines()
    assert [line.split(",")[0] for line in lines] == ["order", *ids[500:-2], "'=A1", "1.10"]
    assert torchsvm.load("run").n_features_in_ == 3


def test_a_weight_counts_as_copies(command):
    table = write(y=NUMBERS, w=np.where(X[:, 0] > 0, 3, 0))
    options = "--model.tol 0.001 --model.scale_target false --model.C 500 --data.scale false"
    options += " --model.task regression"
    command(f"{FIT} --data.weight w {options}")
    table[:500].loc[table.index[:500].repeat(table.w[:500])].drop(columns="w").to_csv(
        "copies.csv", index=False
    )
    command(f"fit --data.train copies.csv --data.holdout 0 --out copies {options}")
    found, expected = (frame(command(f"predict {run} test.csv")) for run in ("run", "copies"))
    np.testing.assert_allclose(found, expected, atol=10)
    write(y=NUMBERS, w=-1)
    assert "line 2, column 'w'" in command(f"{FIT} --data.weight w --overwrite", fails=True)


@pytest.mark.parametrize("line", ["fit", "fit --data.holdout 0.3", "tune --search.C [10]"])
def test_grouped_noise_scores_as_noise(line, command):
    groups = np.arange(900) // 6
    x = RNG.normal(size=(150, 8))[groups] + RNG.normal(0, 0.01, (900, 8))
    names = [f"p{group}" for group in groups]
    pd.DataFrame(x).add_prefix("x").assign(who=names, y=groups % 2).to_csv("a.csv", index=False)
    command(f"{line} --data.train a.csv --data.group who --model.C 10 --out run")
    result = json.loads(Path("run/metrics.json").read_text())
    assert max(one["accuracy"] for one in (result["holdout"], *result.get("search", []))) < 0.7
    assert frame(command("predict run a.csv --probabilities"))["p(1)"].max() < 0.85


def test_a_model_from_python_finds_its_targets_by_name(command):
    table = write(v=X[:, 0], u=X[:, 1])
    torchsvm.SVR().fit(table[list("abc")], table[["u", "v"]]).save("model")
    assert command("predict model test.csv").startswith("u,v")
    for option in ("", "--target [u,v]", "--target v,u"):
        assert json.loads(command(f"test model test.csv --json {option}"))["r2"] > 0.9


def test_rows_of_weight_zero_are_not_scored(command):
    write(y=NUMBERS * LABELS[:, 1], w=LABELS[:, 1])
    assert "holdout r2 0.9" in command("fit --data.train train.csv --data.weight w --out run")


def test_a_fold_that_cannot_train_costs_only_the_score(command):
    write(y=LABELS[:, 0], who=LABELS[:, 0])
    assert not command("fit --data.train train.csv --data.group who --out run")
    assert torchsvm.load("run").score(pd.read_csv("test.csv"), LABELS[500:, 0]) > 0.85


def test_a_precomputed_kernel_is_not_taken_for_features(command):
    dump_svmlight_file(np.c_[1:101, X[:100] @ X[:100].T], LABELS[:100, 0], "gram.svm")
    assert "precomputed kernel" in command("fit --data.train gram.svm", fails=True)


@pytest.mark.parametrize(
    "options", ["--model.nu 0.4 --model.n_components 50", "--model.features local"]
)
def test_two_processes_agree_with_one(options, command):
    write(y=NUMBERS)
    options += " --trainer.accelerator cpu"  # a GPU draws other random numbers
    command(f"{FIT} {options}")
    line = f"{FIT}2 {options} --trainer.devices 2"
    subprocess.run([sys.executable, "-m", "torchsvm", *line.split()], check=True, timeout=120)
    one, two = (frame(command(f"predict {run} test.csv")) for run in ("run", "run2"))
    np.testing.assert_allclose(one, two, atol=20)
