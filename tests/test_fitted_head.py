"""What `fit_head` takes, and what its result can do."""

import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import strings
import torch
from problems import overlapping
from torch import nn

import torchsvm
from torchsvm.examples import Digits


def rows(count=300):
    x, y = overlapping(count, 3)
    return torch.tensor(x).float(), torch.tensor(y)


@pytest.mark.parametrize("keys", [("image", "label"), ("input", "labels")])
def test_dict_batches_give_the_same_head(keys):
    (x, y), backbone = rows(), nn.Sequential(nn.Linear(6, 8))
    batch = dict(zip(keys, (x, y), strict=True)) | {"path": ["a"] * 300, "id": torch.arange(300)}
    one, other = (torchsvm.fit_head(backbone, [b]) for b in (batch, (x, y)))
    torch.testing.assert_close(one.state_dict(), other.state_dict())
    with pytest.raises(ValueError, match="cannot tell which"):
        torchsvm.fit_head(backbone, [{"left": x, "right": x, "label": y}])


def test_a_backbone_may_name_types_that_it_never_imports():
    class Backbone(nn.Module):
        def forward(self, image: OnlyForTypeCheckers):  # noqa: F821
            return image

    x, y = rows()
    head = torchsvm.fit_head(Backbone(), [{"image": x, "other": -x, "label": y}])
    torch.testing.assert_close(head(x), torchsvm.fit_head(nn.Identity(), [(x, y)])(x))


def test_a_transformers_model_is_a_backbone(tmp_path):
    transformers = pytest.importorskip("transformers")
    strings.save_bert(tmp_path)
    model, table = transformers.AutoModel.from_pretrained(tmp_path), strings.texts(200)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer(list(table.text), padding=True, return_tensors="pt")
    labels = torch.tensor(table.label.factorize()[0])
    head = torchsvm.fit_head(model, [{**batch, "labels": labels}])
    scores = head(torchsvm.nn.features_of(model, batch))
    assert (scores.argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize(
    "options", [{}, {"probability": True}, {"features": "local"}, {"kernel": "linear"}]
)
def test_a_head_gives_probabilities_and_loads(options, tmp_path, device):
    x, y = rows()
    head = torchsvm.fit_head(nn.Identity(), [(x, y)], **options).to(device)
    expected = torchsvm.SVC(**options).fit(x, y).predict_proba(x)
    torch.testing.assert_close(
        head.predict_proba(x.to(device)).cpu(), torch.as_tensor(expected).float(), atol=1e-3, rtol=0
    )
    head.save(tmp_path)
    for loaded in (torchsvm.load_head(tmp_path), pickle.loads(pickle.dumps(head))):
        assert loaded.state_dict().keys() == head.state_dict().keys()
        torch.testing.assert_close(
            loaded.to(device).predict_proba(x.to(device)), head.predict_proba(x.to(device))
        )
    assert any("calibration" in key for key in head.state_dict()) == ("probability" in options)


def test_a_head_loads_in_a_new_process(tmp_path):
    x, _ = rows()
    head = torchsvm.fit_head(nn.Identity(), [(x, 100 * x[:, 0] + 0.5)])
    with pytest.raises(ValueError, match="has no probabilities"):
        head.predict_proba(x)
    head.save(tmp_path)
    code = "import sys, torch, torchsvm; print(torchsvm.load_head('.')(torch.ones(1, 6)).item())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    assert float(printed) == pytest.approx(head(torch.ones(1, 6)).item(), rel=1e-5)


def test_runs_with_your_own_backbone_export(command):
    x, y = rows()
    np.savez("rows.npz", x=100 * x[:, :4] * torch.tensor([1, 1, 50, 1]), y=y)
    (digits := Digits()).setup("fit")
    backbone = "--network.backbone torchsvm.examples.MLP --network.backbone.widths"
    for options, inputs in {
        f"--data.train rows.npz {backbone} [4,16,8]": torch.tensor(np.load("rows.npz")["x"]),
        f"--datamodule torchsvm.examples.Digits {backbone} [64,32,16]": next(
            iter(digits.train_dataloader())
        )[0],
    }.items():
        command(f"fit {options} --out run --overwrite")
        command("export run model.onnx --overwrite")
        scores = onnxruntime.InferenceSession("model.onnx").run(
            ["scores"], {"input": inputs.numpy()}
        )
        np.testing.assert_allclose(
            scores[0], torchsvm.load_network("run")(inputs).detach(), atol=1e-3
        )
