"""The one way to fit, for the estimators, `fit_head`, searches and the command line."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from torchsvm.devices import Device
from torchsvm.settings import Settings
from torchsvm.solvers import State
from torchsvm.solvers.plan import Feed
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.module import SVMModule
from torchsvm.training.quiet import library_trainer


@torch.inference_mode(False)
def fit(
    settings: Settings,
    data: SVMDataModule,
    runner: Trainer | Device = None,
    *,
    checkpoint: Path | None = None,
    progress: bool = False,
    feed: Feed = "solver",
    start: State | None = None,
    choices: dict[str, Any] | None = None,
    is_trial: bool = False,
    calibrates: bool | None = None,
) -> SVMModule:
    """Train a module.

    Args:
        settings: What to train.
        data: The rows.
        runner: A Trainer; or a device, for a Trainer that leaves no trace.
        checkpoint: Where a Trainer goes on from.
        progress: Whether a device's Trainer shows a progress bar.
        feed, start, choices, is_trial: See `SVMModule`.
        calibrates: Whether the model gets probabilities. By default it does, unless it is a trial.
    """
    module = SVMModule(**vars(settings))
    module.feed, module.start, module.choices, module.is_trial = feed, start, choices, is_trial
    module.calibrates = not is_trial if calibrates is None else calibrates
    if isinstance(runner, Trainer):
        runner.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        return module
    with library_trainer(runner, progress) as trainer:
        trainer.fit(module, datamodule=data)
    module.trainer = data.trainer = None  # type: ignore[assignment]
    return module
