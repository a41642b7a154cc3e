"""Real networks through the command line, for check_real_models.py."""

import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image

import torchsvm

IMAGE_MODELS = ["timm/resnet18.a1_in1k", "facebook/dinov2-small", "microsoft/resnet-50"]
IMAGE_MODELS += ["google/vit-base-patch16-224"]
TEXT_MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"]
TEXT_MODELS += ["distilbert/distilgpt2", "google-t5/t5-small"]
TOPICS = {
    "food": ["soup", "bread", "cheese", "salad", "pasta", "rice", "cake", "stew"],
    "sport": ["match", "race", "goal", "team", "coach", "league", "referee", "stadium"],
}
FORMS = ["the {} was good", "what a terrible {} that was, all in all", "tell me about the {}"]
FORMS += ["I have been thinking about this {} since last week", "{} again?", "is the {} ready"]


def run(*arguments, **environment):
    line = [sys.executable, "-m", "torchsvm", *map(str, arguments)]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def write_images(folder, count, rng):
    """Noisy stripes, of many sizes."""
    for number in range(count):
        name, (height, width) = ["across", "down"][number % 2], rng.integers(60, 300, 2)
        places = np.indices((height, width))[number % 2]
        shades = 60 + 120 * (places // rng.integers(5, 15) % 2)[..., None]
        pixels = (shades + rng.normal(0, 25, (height, width, 3))).clip(0, 255).astype(np.uint8)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name / f"{number}.jpg")


def write_texts(folder):
    rows = [(f.format(w), topic) for topic, words in TOPICS.items() for w in words for f in FORMS]
    table = pd.DataFrame(rows, columns=["text", "label"])
    table[table.index % 5 > 0].to_csv(folder / "train.csv", index=False)
    table[::5].to_csv(folder / "test.csv", index=False)


def prepared(session, cells):
    """The inputs, by what the file itself says."""
    metadata = session.get_modelmeta().custom_metadata_map
    if "tokenizer" in metadata:
        from tokenizers import Tokenizer

        encoded = Tokenizer.from_str(metadata["tokenizer"]).encode_batch(cells)
        ids, mask = ([getattr(e, name) for e in encoded] for name in ("ids", "attention_mask"))
        return {"input_ids": np.array(ids), "attention_mask": np.array(mask)}
    how = json.loads(metadata["preparation"])["pixel_values"]
    images = [Image.open(path).convert("RGB") for path in cells]
    if kind := re.search(r"transformers\.(\w+)", how["steps"]):
        import transformers

        processor = getattr(transformers, kind[1])(**how["settings"])
        return {"pixel_values": processor(images, return_tensors="pt").pixel_values.numpy()}
    import timm

    transform = timm.data.create_transform(**how["settings"])
    return {"pixel_values": np.stack(list(map(transform, images)))}


def check_run(name, train, test, folder, *options):
    out, file = folder / "run", folder / "model.onnx"
    data = "--data.train", train, "--data.test", test, "--data.cache_dir", folder / "cache"
    run("fit", *data, "--network.pretrained", name, "--out", out, "--overwrite", *options)
    accuracy = json.loads((out / "metrics.json").read_text())["test_accuracy"]
    assert accuracy >= 0.8, f"{name} reached only {accuracy:.0%}"
    offline = {"HF_HOME": str(folder / "no-hub-cache"), "HF_HUB_OFFLINE": "1"}
    printed = run("predict", out, test, "--probabilities", **offline)
    assert not (folder / "no-hub-cache").exists()
    predicted = pd.read_csv(io.StringIO(printed))
    cells = (predicted.file if test.is_dir() else pd.read_csv(test).text).tolist()
    classes = np.array(json.loads((out / "model.json").read_text())["classes"])
    assert (classes[torchsvm.load_network(out)(cells).argmax(1)] == predicted.label).all()
    run("export", out, file, "--overwrite", **offline)
    session = onnxruntime.InferenceSession(file)
    for rows in (slice(None), slice(1)):
        labels, _, probabilities = session.run(None, prepared(session, cells[rows]))
        assert (labels == predicted.label[rows]).all()
        np.testing.assert_allclose(probabilities, predicted.filter(like="p(")[rows], atol=2e-3)
    print(f"{name} {' '.join(options)}: {accuracy:.0%}; offline, the module and ONNX agree")


def check_pretrained(folder):
    rng = np.random.default_rng(0)
    write_images(folder / "train", 80, rng)
    write_images(folder / "test", 20, rng)
    write_texts(folder)
    for names, suffix in ((IMAGE_MODELS, ""), (TEXT_MODELS, ".csv")):
        splits = folder / f"train{suffix}", folder / f"test{suffix}"
        for name in names:
            check_run(name, *splits, folder)
        for name in names[:2]:
            check_run(name, *splits, folder, "--network.frozen", "false")
