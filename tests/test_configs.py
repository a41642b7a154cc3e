"""Configs and options as people write them, and what a fit says of a useless model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_cli import BACKBONE, FIT, cli, table  # noqa: F401

import torchsvm
from torchsvm.cli import main
from torchsvm.cli.config import make_parser, parse
from torchsvm.tasks.tallies import beats_guessing

# ruff: noqa: F811
QUICK = f"{FIT} --data.holdout 0"


def parsed(*arguments):
    return parse(make_parser("fit"), arguments)


@pytest.mark.parametrize(
    "form", ["--config c.yaml", "-c c.yaml", "--config=c.yaml", "--model m.yaml"]
)
def test_options_win_over_files_in_any_order(cli, form):
    Path("c.yaml").write_text("model: {C: 2, degree: 5}")
    Path("m.yaml").write_text("C: 2\ndegree: 5")
    for line in (f"--model.C 50 {form}", f"{form} --model.C 50"):
        model = parsed(*line.split()).model
        assert (model.C, model.degree) == (50, 5)


def test_later_files_win_and_may_merge(cli):
    Path("a.yaml").write_text("model: {C: 2, degree: 5}", "utf-8-sig")
    Path("b.yaml").write_text("model: {<<: {C: 3}, C: 4, tol: 1e-3, probability: yes}")
    model = parsed("-c", "a.yaml", "-c", "b.yaml").model
    assert (model.C, model.degree, model.tol, model.probability) == (4, 5, 0.001, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model:\n  C: 100\ndata: {}\nmodel:\n  gamma: 1", "model is set twice, on lines 1 and 4"),
        ("model: {C: 1, C: 2}", "model.C is set twice"),
        ("model.C: 1\nmodel: {C: 2}", "model.C is set twice"),
        ("model:\n\tC: 1", "line 2"),
        ("model: {C: [1}", "line 1"),
        ("model: {kernal: rbf}", "kernal"),
        ("model: {C: large}", "model.C"),
        ("data: {target: caf\xe9}", "position"),
    ],
)
def test_mistakes_in_a_file_name_it(cli, text, cause):
    Path("good.yaml").write_text("plots: false")
    Path("bad.yaml").write_text(text, "cp1252")
    message = cli("fit -c good.yaml -c bad.yaml", fails=True)
    assert "error: bad.yaml: " in message
    assert cause in message


def test_named_choices_take_any_case(cli):
    Path("c.yaml").write_text("model: {kernel: RBF, gamma: Auto}\ndata: {target: RBF}")
    config = parsed("-c", "c.yaml", "--model.strategy", "OVA", "--model.loss=Hinge")
    model = config.model
    assert (model.kernel, model.gamma, model.strategy, model.loss) == (
        "rbf",
        "auto",
        "ova",
        "hinge",
    )
    assert config.data.target == "RBF"


def test_the_datas_own_words_stay_as_written(cli):
    Path("c.yaml").write_text("data: {target: no, missing: [-999, off, null, 007, 1.10, 12:30]}")
    data = parsed("-c", "c.yaml", "--data.ignore", "[0, NO]").data
    assert data.target == "no"
    assert list(data.missing) == ["-999", "off", "null", "007", "1.10", "12:30"]
    assert list(data.ignore) == ["0", "NO"]
    Path("c.yaml").write_text("data: {target: -1}")
    assert parsed("-c", "c.yaml").data.target == -1


@pytest.mark.parametrize(
    ("labels", "key", "label"),
    [
        (("yes", "no", "maybe"), "yes", "yes"),
        (("On", "Off", "Off"), "on", "On"),
        (("010", "8", "x"), "010", "010"),
        ((4, 5, 6), "5", 5),
        ((True, False, False), "true", True),
    ],
)
def test_class_weights_reach_their_labels(cli, labels, key, label):
    table(200, 0, labels).to_csv("train.csv", index=False)
    Path("c.yaml").write_text(f"model:\n  class_weight:\n    {key}: 5")
    cli(f"{QUICK} -c c.yaml")
    ((found, weight),) = torchsvm.load("run").class_weight.items()
    assert (str(found), weight) == (str(label), 5)
    cli("fit -c run/config.yaml --out again")
    main([*f"{QUICK} --out typed --model.class_weight".split(), f"{{{key}: 5}}"])
    assert len({Path(run, "model.json").read_text() for run in ("run", "again", "typed")}) == 1


def test_class_weights_reach_their_labels_behind_a_backbone(cli):
    cli(f"{QUICK} {BACKBONE} --model.class_weight.middle 0")
    assert set(cli("predict run test.csv").split()[1:]) == {"inner", "outer"}


def test_a_class_weight_for_no_class_is_refused(cli):
    assert "names 'iner'" in cli(f"{QUICK} --model.class_weight.iner 2", fails=True)


@pytest.mark.parametrize("options", ["", "--data.holdout 0", "--model.class_weight balanced"])
def test_a_fit_that_only_guesses_says_so(cli, capsys, options):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.integers(3, size=300), "ring": rng.random(300) < 0.3})
    rows.to_csv("noise.csv", index=False)
    for file, is_useless in [("noise.csv", True), ("train.csv", False)]:
        main(f"{FIT} --overwrite {options} --data.train {file}".split())
        assert ("no better than guessing" in capsys.readouterr().err) == is_useless


@pytest.mark.parametrize(
    ("matrix", "beats"),
    [
        ([[700, 0], [300, 0]], False),
        ([[260, 240], [240, 260]], False),  # luck
        ([[600, 390], [6, 4]], False),  # weights, on noise
        ([[800, 190], [2, 8]], True),  # weights: far less accurate than the guess
        ([[985, 5], [7, 3]], True),  # finds some of a rare class
        ([[300, 200], [200, 300]], True),
        ([[2, 0], [0, 2]], True),
        ([[9, 0], [0, 0]], True),
    ],
)
def test_what_counts_as_better_than_guessing(matrix, beats):
    assert beats_guessing(torch.tensor([*matrix, [0, 0]])) == beats
