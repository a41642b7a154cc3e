"""Running Lightning as a library should: nothing printed, read, written or left changed."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only

from torchsvm.devices import solver_device
from torchsvm.training.progress import Progress

QUIET_TRAINER: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "max_epochs": -1,
}
LOGGERS = ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero")


class _Quiet:
    """Shared by fits in several threads: the first one in silences, and the last one restores."""

    lock = threading.Lock()
    users = 0
    undo = ExitStack()


class _ThisProcess(LightningEnvironment):
    """A SLURM job is not taken for a cluster run, and the caller's own ranks stay as they are."""

    def teardown(self) -> None:
        """Lightning's own would delete the caller's WORLD_SIZE."""


class _Card(CUDAAccelerator):
    """Lightning's own empties torch's cache twice, sets CUDA_DEVICE_ORDER, and reads a TF32 flag
    in a way that raises once the caller has used ``fp32_precision``.
    """

    def setup_device(self, device: torch.device) -> None:
        torch.cuda.set_device(device)

    def setup(self, trainer: Trainer) -> None:
        pass

    def teardown(self) -> None:
        pass


@contextmanager
def without_lightning_advice() -> Iterator[None]:
    """Lightning's tips and warnings are about choices that this package has made on purpose."""
    with _Quiet.lock:
        if not _Quiet.users:
            _silence(_Quiet.undo)
        _Quiet.users += 1
    try:
        yield
    finally:
        with _Quiet.lock:
            _Quiet.users -= 1
            if not _Quiet.users:
                _Quiet.undo.close()


def _silence(undo: ExitStack) -> None:
    for logger in map(logging.getLogger, LOGGERS):
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
    # A single-device Trainer declares the whole process to be rank 0.
    undo.callback(setattr, rank_zero_only, "rank", vars(rank_zero_only)["rank"])
    # `catch_warnings` would also undo what other threads set meanwhile.
    warnings.filterwarnings("ignore", module=r"(lightning|torchmetrics)\.(?#torchsvm)")
    undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(entry: Any) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


@contextmanager
def library_trainer(device: torch.device | str | None, progress: bool) -> Iterator[Trainer]:
    """A Trainer for this process and one device. Ctrl-C and SIGTERM act as in any other call."""
    device = solver_device(device)
    current = torch.cuda.current_device() if device.type == "cuda" else None
    on_interrupt = signal.getsignal(signal.SIGINT)
    # Lightning turns gradients on and leaves them so; the outer context puts them back.
    with without_lightning_advice(), torch.inference_mode(False):
        trainer = Trainer(
            accelerator=device.type if current is None else _Card(),
            devices=1 if current is None else [current if device.index is None else device.index],
            plugins=[_ThisProcess()],
            callbacks=[Progress()] if progress else [],
            default_root_dir=os.devnull,  # under SLURM, Lightning resumes from what it finds there
            **QUIET_TRAINER,
        )
        # Afterwards it would set every signal's handler, and so drop those installed from C.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        try:
            yield trainer
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise stop.__context__ from None
        finally:
            if current is not None:
                torch.cuda.set_device(current)
    # These refer to each other, and would keep the rows and the solver until a full collection of
    # garbage. In a search, that can be dozens of fits later.
    for part in (trainer.fit_loop.epoch_loop, trainer.fit_loop, trainer.strategy, trainer):
        vars(part).clear()
