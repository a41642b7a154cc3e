"""Running Lightning as a library should: nothing printed, written or left changed."""

import logging
import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torchsvm.training.progress import Progress

QUIET_TRAINER: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "max_epochs": -1,
}


@contextmanager
def without_lightning_advice() -> Iterator[None]:
    """Lightning's tips and warnings are about choices that this package has made on purpose."""
    names = ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero")
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.|torchmetrics\.")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def fit_quietly(
    module: LightningModule,
    data: LightningDataModule,
    device: torch.device | str | None = None,
    progress: bool = False,
) -> None:
    """Fit in this process, on one device. Ctrl-C and SIGTERM act as in any other call."""
    device = torch.device(device or "cpu")
    on_interrupt = signal.getsignal(signal.SIGINT)
    with without_lightning_advice():
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.index is None or device.type == "cpu" else [device.index],
            plugins=[LightningEnvironment()],  # else a SLURM job would be taken for a cluster run
            callbacks=[Progress()] if progress else [],
            **QUIET_TRAINER,
        )
        try:
            trainer.fit(module, datamodule=data)
        except SIGTERMException:
            os.kill(os.getpid(), signal.SIGTERM)
            raise
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise stop.__context__ from None
