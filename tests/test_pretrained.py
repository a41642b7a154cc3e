"""Tiny local networks of each library, from the command line to ONNX."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import strings
import torch
from PIL import Image

import torchsvm
from torchsvm.pretrained import Pretrained, load_pretrained, network

TEXT = "--data.train train.csv --data.test test.csv"
IMAGES = "--data.train train --data.test test"
DATA = {"bert": TEXT, "sentence_transformer": TEXT, "vit": IMAGES, "timm": IMAGES}


@pytest.fixture
def prepare(command):
    """Saves a network and data for it, and gives the line that fits them."""

    def prepare(name):
        pytest.importorskip({"timm": "timm"}.get(name, "sentence_transformers"))
        getattr(strings, f"save_{name}")("network")
        for split, count, seed in (("train", 90, 0), ("test", 24, 1)):
            if DATA[name] == TEXT:
                strings.texts(3 * count, seed).to_csv(f"{split}.csv", index=False)
            else:
                strings.write_images(split, count, seed)
        return f"fit {DATA[name]} --network.pretrained network --out run --overwrite"

    return prepare


@pytest.fixture
def extracted(monkeypatch):
    cells, embed = [], Pretrained.embed
    monkeypatch.setattr(
        Pretrained,
        "embed",
        lambda self, own, *rest: (cells.extend(own), embed(self, own, *rest))[1],
    )
    return cells


def metrics():
    return json.loads(Path("run/metrics.json").read_text())


def predictions(command, source):
    return pd.read_csv(io.StringIO(command(f"predict run {source} --probabilities")))


def stored_weights():
    (folder,) = Path("run").glob("pretrained-*")
    return torch.nn.utils.parameters_to_vector(
        p.contiguous() for p in load_pretrained(str(folder)).parameters()
    )


@pytest.mark.parametrize("name", DATA)
def test_every_way_to_predict_agrees_without_the_original(command, prepare, name, device):
    command(f"{prepare(name)} --plots --trainer.accelerator {device.type}")
    original, source = load_pretrained("network"), DATA[name].split()[-1]
    shutil.rmtree("network")
    assert metrics()["test_accuracy"] > 0.75
    tested = json.loads(command(f"test run {source} --json --device {device}"))
    assert tested["accuracy"] == metrics()["test_accuracy"]
    printed = predictions(command, source)
    cells = list(printed.file if DATA[name] == IMAGES else pd.read_csv(source).text)
    module, inputs = torchsvm.load_network("run").to(device), original.inputs(cells)
    classes = np.array(module.classes)
    for rows in (cells, inputs):
        assert classes[module(rows).argmax(1).cpu()].tolist() == printed.label.tolist()
    command("export run model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    for rows in (slice(None), slice(1)):
        given = {key: value.numpy() for key, value in original.inputs(cells[rows]).items()}
        labels, _, probabilities = session.run(None, given)
        assert labels.tolist() == printed.label[rows].tolist()
        np.testing.assert_allclose(probabilities, printed.filter(like="p(")[rows], atol=2e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert list(json.loads(metadata["preparation"])) == [", ".join(inputs)]
    if DATA[name] == TEXT:
        import tokenizers

        encoded = tokenizers.Tokenizer.from_str(metadata["tokenizer"]).encode_batch(cells)
        assert [row.ids for row in encoded] == inputs["input_ids"].tolist()


def test_the_features_are_the_libraries_own(prepare):
    prepare("sentence_transformer")
    import sentence_transformers
    import transformers

    cells = [*strings.texts(20).text, "", "soup " * 100]
    expected = sentence_transformers.SentenceTransformer("network", device="cpu").encode(cells)
    np.testing.assert_allclose(load_pretrained("network").embed(cells), expected, atol=1e-5)
    by_mean = sentence_transformers.SentenceTransformer("network-body", device="cpu").encode(cells)
    np.testing.assert_allclose(load_pretrained("network-body").embed(cells), by_mean, atol=1e-5)

    strings.save_vit("vit")
    images = list(map(Image.open, strings.write_images("photos", 3)))
    pixels = transformers.AutoImageProcessor.from_pretrained("vit")(images, return_tensors="pt")
    classifier = transformers.ViTForImageClassification.from_pretrained("vit")
    features = torch.from_numpy(load_pretrained("vit").embed(images))
    torch.testing.assert_close(classifier.classifier(features), classifier(**pixels).logits)


def test_features_are_extracted_once(command, prepare, extracted):
    fit = prepare("vit")
    command(f"{fit} --trainer.max_steps 1")
    assert len(extracted) == 90 + 24
    command("fit --out run --resume --trainer.max_steps -1")
    command("fit --out run --resume")
    command(f"{fit.replace('fit', 'tune')} --search.C [1] --search.gamma [0.1]")
    assert "in 5 folds" in command(fit.replace("--data.test test", ""))
    assert len(extracted) == 90 + 24
    strings.save_vit("network")  # other weights under the same name
    command(fit)
    assert len(extracted) == 2 * (90 + 24)
    assert len(list(Path("run").glob("*pretrained*"))) == 1


def test_other_images_are_not_resumed(command, prepare):
    command(f"{prepare('vit')} --trainer.max_steps 1")
    strings.write_images("train", 90, seed=7)
    assert "data has changed" in command("fit --out run --resume", fails=True)


@pytest.mark.parametrize("allowed", [0, 1])
def test_rounding_needs_to_pass_a_probe(prepare, monkeypatch, allowed):
    prepare("bert")
    monkeypatch.setattr(network, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr(network, "MOST_ROUNDING", allowed)
    model, cells = load_pretrained("network"), list(strings.texts(80).text)
    exact = model.embed(cells)
    model.freeze(may_round=True)
    assert np.array_equal(model.embed(cells, roughly=True), exact) == (not allowed)
    np.testing.assert_array_equal(model.embed(cells), exact)


def test_an_embedding_beside_other_columns(command, prepare):
    fit = prepare("bert")
    for name, seed in (("train.csv", 0), ("test.csv", 1)):
        table, rng = pd.read_csv(name), np.random.default_rng(seed)
        price = rng.choice([100, 900], len(table)) + rng.normal(0, 30, len(table))
        table = table.assign(price=price, label=table.label + np.where(price > 500, "-dear", ""))
        table.to_csv(name, index=False)
    command(fit)
    assert metrics()["test_accuracy"] > 0.75
    command("export run model.onnx")
    inputs = {k: v.numpy() for k, v in load_pretrained("network").inputs(list(table.text)).items()}
    inputs["price"] = table.price.to_numpy(np.float32)
    labels = onnxruntime.InferenceSession("model.onnx").run(["label"], inputs)[0]
    assert labels.tolist() == predictions(command, "test.csv").label.tolist()
    assert "'price' in data.ignore" in command(f"{fit} --network.frozen false", fails=True)


@pytest.mark.parametrize("name", ["sentence_transformer", "vit"])
def test_fine_tuning_starts_from_the_solvers_fit(command, prepare, name, device):
    fit = f"{prepare(name)} --network.frozen false --trainer.accelerator {device.type}"
    command(f"{fit} --trainer.max_steps 1 --network.warm_start false")
    cold = metrics()["test_accuracy"]
    command(f"{fit} --trainer.max_steps 1")
    assert metrics()["test_accuracy"] > max(cold, 0.6)
    before = stored_weights()
    command("fit --out run --resume --trainer.max_steps 4")
    assert 0 < (stored_weights() - before).abs().max() < 1e-3
    source = DATA[name].split()[-1]
    assert (
        json.loads(command(f"test run {source} --json"))["accuracy"] == metrics()["test_accuracy"]
    )


def test_fine_tuning_keeps_the_batch_statistics(command, prepare):
    fit = prepare("vit")
    import transformers

    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained("network")
    command(f"{fit} --network.frozen false --trainer.max_steps 2")
    (folder,) = Path("run").glob("pretrained-*")
    before, after = (dict(load_pretrained(str(f)).named_buffers()) for f in ("network", folder))
    assert before
    torch.testing.assert_close(after, before)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, image):
        Counting.calls += 1
        return image.rotate(90)


def test_only_training_images_are_augmented(command, prepare):
    Path("augment.yaml").write_text(f"network:\n  augment:\n    - class_path: {__name__}.Counting")
    fit = f"{prepare('vit')} -c augment.yaml"
    assert "network.frozen: false" in command(fit, fails=True)
    command(f"{fit} --network.frozen false --data.val test --trainer.max_epochs 1")
    assert Counting.calls == 90


def test_the_worst_mistakes_are_drawn(command, prepare, monkeypatch):
    fit, drawn = prepare("vit"), []
    Path("train/red/2.png").rename("train/blue/misfiled.png")
    draw = torchsvm.plots.worst_mistakes
    monkeypatch.setattr(torchsvm.plots, "worst_mistakes", lambda *a: (drawn.extend(a), draw(*a))[1])
    command(f"{fit.replace('--data.test test', '')} --plots")
    assert [Path(drawn[0][0]).name, drawn[1][0], drawn[2][0]] == ["misfiled.png", "blue", "red"]
    assert Path("run/worst-mistakes.png").exists()


def test_mistakes_are_named(command, prepare, monkeypatch):
    fit = prepare("bert")
    Path("numbers.csv").write_text("x,label\n1,a\n2,b\n")
    assert "option `text`" in command(f"{fit} --data.train numbers.csv", fails=True)
    assert "no such folder" in command(f"{fit} --network.pretrained ./gone", fails=True)
    command(fit)
    (folder,) = Path("run").glob("pretrained-*")
    (folder / ".DS_Store").touch()
    command("predict run test.csv")
    (folder / "tokenizer.json").unlink()
    assert "checksum is wrong" in command("predict run test.csv", fails=True)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[transformers]"' in command(fit, fails=True)


@pytest.mark.parametrize("name", ["bert", "sentence_transformer"])
def test_code_that_comes_with_a_network_is_not_run(command, prepare, name):
    fit = prepare(name)
    Path("network/own.py").write_text("open('ran', 'w')\nclass Own: pass")
    path = Path("network", "config.json" if name == "bert" else "modules.json")
    content = json.loads(path.read_text())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own", "AutoModel": "own.Own"}}
    path.write_text(
        json.dumps(content | own if name == "bert" else [content[0] | {"type": "own.Own"}])
    )
    assert "cannot load the pretrained network" in command(fit, fails=True)
    assert not Path("ran").exists()


def test_two_ranks_share_the_extraction(prepare):
    Path("counted.py").write_text(
        "import os, time\n"
        "from torchsvm.cli import main\n"
        "from torchsvm.data.store.embeddings import PIECE_ROWS\n"
        "from torchsvm.pretrained import Pretrained\n"
        "PIECE_ROWS['image'], embed = 10, Pretrained.embed\n"
        "def counted(self, cells, *rest):\n"
        "    print(len(cells), file=open(f'rank-{os.getpid()}', 'a'), flush=True)\n"
        "    while sum(name.startswith('rank-') for name in os.listdir()) < 2:\n"
        "        time.sleep(0.05)\n"
        "    return embed(self, cells, *rest)\n"
        "Pretrained.embed = counted\n"
        "main()\n"
    )
    line = f"{prepare('vit')} --trainer.devices 2 --trainer.accelerator cpu"
    subprocess.run([sys.executable, "counted.py", *line.split()], check=True, timeout=200)
    counts = [sum(map(int, path.read_text().split())) for path in Path().glob("rank-*")]
    assert (len(counts), sum(counts)) == (2, 90 + 24)
    assert metrics()["test_accuracy"] > 0.9
