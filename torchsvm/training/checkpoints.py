"""Checkpoints that survive a kill, a full disk, SIGTERM and Ctrl-C."""

import io
import pickle
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from torchsvm.files import write_atomically

STEPS_BETWEEN_VOTES = 8  # processes must agree to save, and agreeing makes them wait


class Stopped(SystemExit):
    """Training was signalled to stop and has saved a checkpoint. The code is 128 + the signal."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save copies across file systems, and hides permission errors."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), buffer.getbuffer())

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        try:
            return super().load_checkpoint(path, *arguments, **options)
        except (RuntimeError, EOFError, pickle.UnpicklingError):
            raise ValueError(f"{path} is truncated or damaged; delete it to start again") from None


class Checkpoints(Callback):
    """Keeps one checkpoint at `path`, renewed every `seconds` and on SIGTERM or Ctrl-C."""

    def __init__(self, path: Path, seconds: float) -> None:
        self.path, self.seconds = path, seconds
        self.signal = 0
        self.handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.saved_at = time.monotonic()
        self.handlers = {s: signal.signal(s, self._note) for s in (signal.SIGINT, signal.SIGTERM)}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        stop, due = self.signal, int(time.monotonic() - self.saved_at >= self.seconds)
        if trainer.world_size > 1:
            if trainer.global_step % STEPS_BETWEEN_VOTES:
                return
            votes = torch.tensor([stop, due], device=module.device)
            stop, due = trainer.strategy.all_gather(votes).amax(0).tolist()
        if stop or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if stop:
            raise Stopped(128 + stop)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        solver = getattr(module, "solver", None)
        if not trainer.strategy.broadcast(solver is not None and solver.done):
            trainer.save_checkpoint(self.path, weights_only=False)  # a step limit can be raised
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
