"""The LightningModule and the command line behind `fit` and `predict`, so one timer suits all."""

import os
import subprocess
import sys

import numpy as np
import torch
from lightning.pytorch import Trainer

from torchsvm import SVMDataModule, SVMModule
from torchsvm.training.quiet import QUIET_TRAINER, without_lightning_advice

PEER_FIT = """
import pickle, numpy
from sklearn.svm import SVC
rows = numpy.load("train.npz")
pickle.dump(SVC(**{}, cache_size=4000).fit(rows["x"], rows["y"]), open("peer.pickle", "wb"))
"""
PEER_PREDICT = """
import pickle, numpy
print("label", *pickle.load(open("peer.pickle", "rb")).predict(numpy.load("new.npy")))
"""


class Module:
    """`Trainer.fit`, then the module's own `forward`."""

    def __init__(self, options, device):
        self.module, self.device = SVMModule(**options), torch.device(device)

    def fit(self, x, y):
        with without_lightning_advice():
            trainer = Trainer(accelerator=self.device.type, devices=1, **QUIET_TRAINER)
            trainer.fit(self.module, SVMDataModule((x, y)))
        self.module.to(self.device)

    @torch.no_grad()
    def predict(self, x):
        indices = self.module(torch.as_tensor(x, device=self.device)).argmax(1)
        return np.array(self.module.classifier.classes)[indices.cpu().numpy()]


class CommandLine:
    """A new process for each call, so the imports count. The peer is a scikit-learn script."""

    def __init__(self, options, folder, is_peer):
        self.options, self.folder, self.is_peer = options, folder, is_peer

    def fit(self, x, y):
        np.savez(self.folder / "train.npz", x=x, y=y)
        if self.is_peer:
            return self._python("-c", PEER_FIT.format(self.options))
        line = (
            "fit --out run --overwrite --data.train train.npz --data.holdout 0 --data.scale false"
        )
        settings = [f"--model.{key}={value}" for key, value in self.options.items()]
        return self._python("-m", "torchsvm", *line.split(), *settings)

    def predict(self, x):
        np.save(self.folder / "new.npy", x)
        ours = ["-m", "torchsvm", "predict", "run", "new.npy"]
        output = self._python(*["-c", PEER_PREDICT] if self.is_peer else ours)
        return np.array(output.split()[1:], int)

    def _python(self, *arguments):
        return subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | {"TORCHSVM_CACHE": str(self.folder)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
