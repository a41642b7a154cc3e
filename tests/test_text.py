"""Tables with text, from the command line to ONNX."""

import io
import json
import re
import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score
from strings import TOPICS, texts

import torchsvm

FIT = "fit --data.train train.csv --data.test test.csv --out run"


def write(make):
    for name, count, seed in (("train.csv", 300, 0), ("test.csv", 90, 1)):
        (table := make(count, seed)).to_csv(name, index=False)
    return table


def stored(name):
    return yaml.safe_load(Path("run", name).read_text())


def beside_columns(count, seed):
    rng = np.random.default_rng(seed)
    others = {"price": rng.normal(500, 90, count), "shop": rng.choice(["north", "south"], count)}
    return texts(count, seed).assign(
        **others, note=texts(count, seed + 5).text.sample(frac=1, random_state=seed).to_numpy()
    )


def onnx_inputs(session, table):
    """By the steps in docs/text.md."""
    steps, inputs = json.loads(session.get_modelmeta().custom_metadata_map["preparation"]), {}
    for name in (entry.name for entry in session.get_inputs()):
        if name not in steps:
            inputs[name] = table[name].to_numpy(np.float32 if name == "price" else object)
            continue
        folded = (unicodedata.normalize("NFKC", text).casefold() for text in table[name])
        rows = [re.findall(steps[name]["pattern"], text) for text in folded]
        rows = [words + list(map(" ".join, pairwise(words))) for words in rows]
        inputs[name] = np.array(
            [row + [""] * (max(map(len, rows)) - len(row)) for row in rows], object
        )
    return inputs


@pytest.mark.parametrize(
    ("make", "options"), [(texts, ""), (beside_columns, ""), (beside_columns, "--model.kernel rbf")]
)
def test_every_way_to_predict_agrees(command, make, options):
    table = write(make)
    command(f"{FIT} {options}")
    tested = json.loads(command("test run test.csv --json"))
    assert tested["accuracy"] == stored("metrics.json")["test_accuracy"] > 0.95
    table.loc[:1, "text"] = ["...", "Größe 很好 soup SOUP soup"]
    table.to_csv("new.csv", index=False)
    printed = pd.read_csv(io.StringIO(command("predict run new.csv --probabilities")))
    assert torchsvm.load("run").predict(table).tolist() == printed.label.tolist()
    scores = torchsvm.load_network("run")(table)
    assert np.array(list(TOPICS))[scores.argmax(1)].tolist() == printed.label.tolist()
    command("export run model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for rows in (slice(None), slice(1)):
        labels, _, probabilities = session.run(None, onnx_inputs(session, table[rows]))
        assert labels.tolist() == printed.label[rows].tolist()
        np.testing.assert_allclose(probabilities, printed.filter(like="p(")[rows], atol=1e-3)
    assert "LIBSVM" in command("export run text.model", fails=True)


@pytest.mark.parametrize(
    ("options", "kernel", "loss"),
    [
        ("", "linear", "squared_hinge"),
        ("--model.loss hinge", "linear", "hinge"),
        ("--model.kernel rbf", "rbf", "hinge"),
        ("--model.gamma 0.5", "rbf", "hinge"),
        ("--model.nu 0.2", "linear", "hinge"),
    ],
)
def test_text_gets_a_linear_model_unless_told_otherwise(command, options, kernel, loss):
    write(texts)
    command(f"{FIT} {options}")
    assert [stored("config.yaml")["model"][key] for key in ("kernel", "loss")] == [kernel, loss]


def test_idle_text_does_not_cost_a_curved_boundary(command):
    def rings(count, seed):
        x = np.random.default_rng(seed).normal(size=(count, 2))
        return texts(count, seed).assign(a=x[:, 0], b=x[:, 1], label=np.hypot(*x.T) > 1.2)

    write(rings)
    command(FIT)
    assert stored("config.yaml")["model"]["kernel"] == "rbf"
    assert stored("metrics.json")["test_accuracy"] > 0.88


@pytest.mark.parametrize("options", ["", "--model.strategy ova"])
def test_the_telling_words_are_the_topics(command, options):
    write(beside_columns)
    command(f"{FIT} --plots --model.kernel linear {options}")
    for label, words in stored("metrics.json")["telling_words"].items():
        assert {word for word, _ in words[:6]} == {f"text: {word}" for word in TOPICS[label]}
    assert Path("run/telling-words.png").exists()


def test_the_other_tasks(command):
    def with_target(target):
        return lambda *arguments: (table := texts(*arguments)).assign(label=target(table))

    write(with_target(lambda table: table.label.map(len) * 100 + np.arange(len(table)) / 50))
    command(FIT)
    assert stored("metrics.json")["test_r2"] > 0.9
    assert stored("metrics.json")["telling_words"]["higher label"][0][0] in TOPICS["travel"]
    write(
        with_target(
            lambda table: table.label + np.where(table.text.str.contains("good"), ";good", "")
        )
    )
    command(f"{FIT} --overwrite --model.task multilabel")
    assert stored("metrics.json")["test_f1_micro"] > 0.95


def test_unknown_words_make_a_text_an_outlier(command):
    texts(900).query("label == 'food'").text.to_csv("normal.csv", index=False)
    command("fit --data.train normal.csv --data.text text --model.task one_class --out run")
    scores = torchsvm.load("run").decision_function((table := texts(90, 1)).text)
    assert roc_auc_score(table.label == "food", scores) > 0.98
    command("export run model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    np.testing.assert_allclose(
        session.run(["scores"], onnx_inputs(session, table))[0], scores, atol=1e-3
    )


def test_tuning_and_resuming(command):
    write(texts)
    command(f"{FIT.replace('fit', 'tune')} --search.C [1,10] --trainer.max_steps 0")
    command("fit --out run --resume --trainer.max_steps -1")
    assert [entry["gamma"] for entry in stored("metrics.json")["search"]] == [None, None]
    assert stored("metrics.json")["test_accuracy"] > 0.95


def test_a_run_from_before_text_resumes_without_it(command):
    write(beside_columns)
    command(f"{FIT} --data.text [] --trainer.max_steps 1")
    Path("run/config.yaml").write_text(
        Path("run/config.yaml").read_text().replace("  text: []\n", "")
    )
    command("fit --out run --resume --trainer.max_steps -1")
    assert torchsvm.load("run").n_features_in_ == 3


@pytest.mark.parametrize("key", ["terms", "idf"])
def test_damaged_terms_are_named(command, key):
    write(texts)
    command(FIT)
    description = stored("model.json")
    description["schema"]["columns"][0][key] = description["schema"]["columns"][0][key][16:]
    Path("run/model.json").write_text(json.dumps(description))
    assert "model.json is truncated or damaged" in command("predict run test.csv", fails=True)
