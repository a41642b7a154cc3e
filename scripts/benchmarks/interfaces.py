"""The LightningModule and the command line behind `fit` and `predict`, so one timer suits all."""

import logging
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Trainer
from measuring import PEER_CACHE_MB
from processes import python_output

from torchsvm import SVMDataModule, SVMModule

QUIET_TRAINER = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
PEER_FIT = """
import pickle, numpy
from sklearn.svm import SVC
rows = numpy.load("train.npz")
pickle.dump(SVC(**{}).fit(rows["x"], rows["y"]), open("peer.pickle", "wb"))
"""
PEER_PREDICT = """
import pickle, numpy
print("label", *pickle.load(open("peer.pickle", "rb")).predict(numpy.load("new.npy")))
"""


class Module:
    """`Trainer.fit`, then the module's own `forward`."""

    def __init__(self, options, device):
        self.module, self.device = SVMModule(**options), torch.device(device)
        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)

    def fit(self, x, y):
        trainer = Trainer(accelerator=self.device.type, devices=1, max_epochs=-1, **QUIET_TRAINER)
        trainer.fit(self.module, SVMDataModule((x, y)))
        self.classes = np.unique(y)
        self.module.to(self.device)

    @torch.no_grad()
    def predict(self, x):
        indices = self.module(torch.as_tensor(x, device=self.device)).argmax(1)
        return self.classes[indices.cpu().numpy()]


class CommandLine:
    """A new process for each call, so the imports count. The peer is a scikit-learn script."""

    def __init__(self, options, folder, is_peer):
        self.options, self.folder, self.is_peer = options, folder, is_peer
        self._python = partial(python_output, cwd=folder, cache=folder)

    def fit(self, x, y):
        np.savez(self.folder / "train.npz", x=x, y=y)
        if self.is_peer:
            return self._python("-c", PEER_FIT.format(self.options | {"cache_size": PEER_CACHE_MB}))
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
