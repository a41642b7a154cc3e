"""The commands, in this process unless a new one is the point."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from problems import rings

import torchsvm
from torchsvm.cli import main

CONFIGS = Path(__file__).parents[1] / "configs"


def table(rows, seed, labels=("inner", "middle", "outer")):
    x, y = rings(rows, seed=seed)
    colour = np.random.default_rng(seed).choice(["red", "blue"], rows)
    return pd.DataFrame(
        {"a": x[:, 0] * 1000, "b": x[:, 1], "colour": colour, "ring": np.array(labels)[y]}
    )


@pytest.fixture
def cli(command):
    table(400, 0).to_csv("train.csv", index=False)
    table(100, 1).to_csv("test.csv", index=False)
    return command


FIT = "fit --data.train train.csv --data.target ring --model.C 10 --out run"


def metrics():
    return json.loads(Path("run/metrics.json").read_text())


def test_fit_test_predict_agree(cli):
    assert "test accuracy" in cli(f"{FIT} --data.test test.csv")
    result = json.loads(cli("test run test.csv --json"))
    assert result["accuracy"] == metrics()["test_accuracy"] > 0.9
    assert "precision" in cli("test run test.csv")
    rows = table(100, 1)
    rows[["colour", "b", "a"]].assign(extra=1).to_csv("new.csv", index=False)
    predicted = pd.read_csv(io.StringIO(cli("predict run new.csv --probabilities")))
    assert (predicted["label"] == rows["ring"]).mean() == result["accuracy"]
    np.testing.assert_allclose(
        predicted.iloc[:, 1:], torchsvm.load("run").predict_proba(rows), atol=1e-4
    )


def test_with_class_weights_the_label_is_still_predicts(cli):
    rng = np.random.default_rng(0)
    a = rng.normal(size=600)
    pd.DataFrame({"a": a, "ring": a + rng.normal(size=600) > 2}).to_csv("rare.csv", index=False)
    cli(f"{FIT} --data.train rare.csv --data.holdout 0 --model.class_weight balanced")
    labels = pd.read_csv(io.StringIO(cli("predict run rare.csv")))["label"]
    both = pd.read_csv(io.StringIO(cli("predict run rare.csv --probabilities")))
    assert both["label"].equals(labels)
    assert (labels & (both.iloc[:, 2] < 0.5)).sum() > 20


def test_reading_options_reach_test_and_predict(cli):
    table(400, 0, ("caf\xe9", "b", "c")).to_csv("train.csv", index=False, encoding="cp1252")
    cli(f"{FIT} --data.holdout 0 --data.encoding cp1252")
    command = [sys.executable, "-X", "utf8", "-m", "torchsvm", "predict", "run", "-"]
    piped = subprocess.check_output(command, input=Path("train.csv").read_bytes())
    assert piped.decode() == cli("predict run train.csv")
    rows = table(100, 1, ("b", "c", ""))
    rows.to_csv("gaps.csv", index=False)
    result = json.loads(cli("test run gaps.csv --missing_labels drop --json"))
    assert result["rows"] == (rows["ring"] != "").sum()


def test_without_a_test_file_folds_give_the_figure(cli):
    assert "on 400 rows, in 5 folds" in cli(FIT)
    assert metrics()["holdout_accuracy"] > 0.9


def test_the_saved_config_repeats_the_run(cli):
    cli(f"{FIT} --data.holdout 0.2 --model.class_weight.inner 2")
    cli("fit --config run/config.yaml --out again")
    assert Path("run/model.json").read_text() == Path("again/model.json").read_text()


def test_print_config_shows_overrides(cli, capsys):
    with pytest.raises(SystemExit):
        main(
            [
                "fit",
                "--config",
                str(CONFIGS / "digits.yaml"),
                "--model.gamma",
                "2",
                "--print_config",
            ]
        )
    assert yaml.safe_load(capsys.readouterr().out)["model"]["gamma"] == 2


def test_a_run_is_not_overwritten_unasked(cli):
    cli(FIT)
    before = Path("run/model.json").read_text()
    assert "already holds a run" in cli(f"{FIT} --model.C 1", fails=True)
    assert "no column" in cli(f"{FIT} --overwrite --data.target rng", fails=True).lower()
    assert "Fourier" in cli(
        f"{FIT} --overwrite --model.kernel poly --model.features fourier", fails=True
    )
    assert Path("run/model.json").read_text() == before
    cli(f"{FIT} --model.C 1 --overwrite")
    assert Path("run/model.json").read_text() != before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit", "nothing to train on"),
        ("fit --data.train absent.csv", "absent.csv"),
        (f"{FIT} --model.gama 1", "gama"),
        ("fit --config typo.yaml", "kernal"),
        (f"{FIT} --model.C -1", "C must be"),
        (f"{FIT} --model.kernel rfb", "kernel must be"),
        (f"{FIT} --out train.csv/run", "train.csv"),
        (f"{FIT} --trainer.precision bf16-mixed", "precision"),
        ("predict nowhere test.csv", "no finished model"),
        ("export nowhere model.onnx", "no finished model"),
    ],
)
def test_mistakes_name_their_cause(cli, line, cause):
    Path("typo.yaml").write_text("model:\n  kernal: rbf\n")
    assert cause in cli(line, fails=True)


def test_labels_that_look_like_formulas_stay_text(cli):
    table(400, 0, ("=1+1", "-", "@a,b")).to_csv("train.csv", index=False)
    cli(f"{FIT} --data.holdout 0")
    for flag, expected in [("", {"'=1+1", "-", "'@a,b"}), ("--verbatim", {"=1+1", "-", "@a,b"})]:
        rows = list(csv.reader(io.StringIO(cli(f"predict run test.csv {flag}"))))
        assert {row[0] for row in rows[1:]} == expected


def test_a_model_saved_from_python_reads_files(cli):
    rows = table(300, 0)
    rows["a"] /= 1000
    svc = torchsvm.SVC().fit(rows[["a", "b"]], rows["ring"])
    svc.save("named")
    rows[["ring", "b", "a"]].to_csv("new.csv", index=False)
    expected = svc.predict(rows[["a", "b"]]).tolist()
    assert cli("predict named new.csv").split()[1:] == expected
    assert json.loads(cli("test named new.csv --target ring --json"))["accuracy"] > 0.95
    torchsvm.SVC().fit(rows[["a", "b"]].to_numpy(), rows["ring"]).save("plain")
    np.save("new.npy", rows[["a", "b"]].to_numpy())
    assert cli("predict plain new.npy").split()[1:] == expected


def test_tune_leaves_the_best_config_and_pictures(cli):
    cli(
        f"tune {FIT[4:]} --data.ignore [colour] --plots "
        "--search.C [0.001,10] --search.gamma [0.001,2]"
    )
    model = yaml.safe_load(Path("run/config.yaml").read_text())["model"]
    assert (model["C"], model["gamma"]) == (10, 2)
    assert len(list(Path("run").glob("*.png"))) == 4
    cli("fit --config run/config.yaml --out again")


def test_export(cli):
    import onnxruntime

    cli(f"{FIT} --data.ignore [colour] --data.holdout 0")
    cli("export run model.onnx")
    rows = table(100, 1)[["a", "b"]].to_numpy(np.float32)
    labels = onnxruntime.InferenceSession("model.onnx").run(["label"], {"input": rows})[0]
    assert labels.tolist() == cli("predict run test.csv").split()[1:]
    assert "--overwrite" in cli("export run model.onnx", fails=True)


@pytest.mark.parametrize("name", ["digits", "digits-network"])
def test_example_configs(cli, name):
    cli(f"fit --config {CONFIGS / name}.yaml --out run")
    assert metrics()["test_accuracy"] > 0.95


class Wrapper(torch.nn.Module):
    def __init__(self, inner: Any):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


BACKBONE = "--network.backbone torchsvm.examples.MLP --network.backbone.widths [4,64,32]"
END_TO_END = (
    f"{BACKBONE} --model.C 1 --network.frozen false --network.batch_size 32 "
    "--network.optimizer Adam --network.optimizer.lr 0.01"
)


@pytest.mark.parametrize(
    "options",
    [
        BACKBONE,
        END_TO_END,
        f"{END_TO_END} --model.features nystrom --model.n_components 32 --model.strategy ovo",
        f"{END_TO_END} --model.features fourier --model.n_components 256 "
        "--network.learn_gamma true",
        '--model.kernel {"class_path":"test_model_file.Scaled","init_args":{"scale":0.5}}',
        '--network.backbone {"class_path":"test_cli.Wrapper",'
        '"init_args":{"inner":{"class_path":"torch.nn.Identity"}}}',
    ],
    ids=["frozen", "linear", "nystrom", "fourier", "custom kernel", "class in a class"],
)
def test_classes_from_the_config_are_rebuilt(cli, options):
    cli(f"{FIT} --data.val test.csv {options}")
    assert (
        json.loads(cli("test run test.csv --json"))["accuracy"] == metrics()["val_accuracy"] > 0.8
    )
    rows = table(100, 1).drop(columns="ring")
    schema = json.loads(Path("run/model.json").read_text())["schema"]
    rows["colour"] = rows["colour"].map(schema["columns"][2]["categories"].index)
    scores = torchsvm.load_network("run")(torch.tensor(rows.to_numpy()))
    labels = np.array(schema["classes"])[scores.argmax(1)]
    assert labels.tolist() == cli("predict run test.csv").split()[1:]


def test_predict_and_help_stay_light(cli):
    cli(f"{FIT} --data.holdout 0")
    probe = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import torchsvm.__main__"
    )
    for line, absent in [("predict run test.csv", {"lightning", "sklearn"}), ("--help", {"torch"})]:
        output = subprocess.check_output([sys.executable, "-c", probe, *line.split()], text=True)
        assert "torchsvm.cli" in output.split()
        assert not absent & set(output.split())
