"""Checkpoints that survive a kill, a full disk, SIGTERM and Ctrl-C."""

import io
import math
import pickle
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from torchsvm.data import Dataset
from torchsvm.files import CONTENT_ERRORS, cause_of, write_atomically
from torchsvm.training.resuming import CannotResumeError

STEPS_BETWEEN_VOTES = 8  # processes must agree to save, and agreeing makes them wait
CHECKSUM, ROWS = "torchsvm_checksum", "torchsvm_rows"  # keys; release 0.2 wrote neither
DATA_CHANGED = "the training data has changed; restore it, or start again with --overwrite"


class Stopped(SystemExit):
    """Training was signalled to stop and has saved a checkpoint. The code is 128 + the signal."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save copies across file systems, and hides permission errors."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint | {CHECKSUM: _checksum(checkpoint)}, buffer)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(path), buffer.getbuffer())

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        try:
            checkpoint = super().load_checkpoint(path, *arguments, **options)
            written = checkpoint.pop(CHECKSUM, None)
        except PermissionError:
            raise
        except (*CONTENT_ERRORS, OSError, EOFError, pickle.UnpicklingError):
            raise _damaged(path, "torch cannot read it") from None
        if written is not None and written != _checksum(checkpoint):
            raise _damaged(path, "its checksum is wrong")
        return checkpoint


class Checkpoints(Callback):
    """Keeps one checkpoint at `path`, renewed every `seconds` and on SIGTERM or Ctrl-C.

    `rows` gives the training rows' checksum. It takes a pass over them, so a short run never asks.
    """

    def __init__(self, path: Path, seconds: float, rows: Callable[[], str | None]) -> None:
        self.path, self.seconds, self.rows = path, seconds, rows
        self.signal = 0
        self.handlers: dict[int, Any] = {}
        self.has_trained = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Around a resumed fit, to name the checkpoint when restoring it fails."""
        try:
            yield
        except CannotResumeError as error:
            raise ValueError(f"cannot resume from {self.path}: {error}") from None
        except CONTENT_ERRORS as error:
            # A ValueError has its own message, and one with a checksum is as it was written.
            if self.has_trained or isinstance(error, ValueError) or self.has_checksum():
                raise
            raise _damaged(self.path, cause_of(error)) from None

    def has_checksum(self) -> bool:
        """Release 0.2 wrote none."""
        return CHECKSUM in torch.load(self.path, "cpu", weights_only=True, mmap=True)

    def is_of(self, rows: Dataset) -> bool:
        """Whether the saved checkpoint is known to be of these rows."""
        saved = AtomicCheckpointIO().load_checkpoint(self.path, weights_only=True)
        return bool(saved.get(ROWS) == rows_checksum(rows))

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[ROWS] = self.rows() if trainer.is_global_zero else None

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if len(checkpoint["optimizer_states"]) != 1:  # Lightning would skip it, and start afresh
            raise CannotResumeError("it lacks the state of training")
        if trainer.is_global_zero and checkpoint.get(ROWS) and checkpoint[ROWS] != self.rows():
            raise CannotResumeError(DATA_CHANGED)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.saved_at = time.monotonic()
        self.handlers = {s: signal.signal(s, self._note) for s in (signal.SIGINT, signal.SIGTERM)}

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self.has_trained = True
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


def rows_checksum(rows: Dataset, labels_only: bool = False, most_bytes: float = math.inf) -> str:
    """The same for the same rows in the same order, wherever they are kept.

    Of more than `most_bytes`, evenly spaced blocks are read.
    """
    sums = [0] * 4
    if rows.weight is not None:
        sums[0] = zlib.crc32(np.ascontiguousarray(rows.weight).data)
    for x, y, _ in rows.portable().small_blocks(every=1 + int(rows.nbytes / most_bytes)):
        parts = [x] if isinstance(x, np.ndarray) else [x.data, x.indices, np.diff(x.indptr)]
        for place, part in enumerate([y] if labels_only else [y, *parts]):
            dtype = np.int64 if part.dtype.kind == "i" else None  # SciPy's choice varies
            sums[place] = zlib.crc32(np.ascontiguousarray(part, dtype).data, sums[place])
    return "".join(f"{value:08x}" for value in sums)


def _checksum(value: Any, start: int = 0) -> int:
    """Of the tensors, numbers and text in a checkpoint. torch checks nothing as it loads."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.items() if isinstance(value, Mapping) else value:
            start = _checksum(part, start)
        return start
    if isinstance(value, torch.Tensor):
        start = _checksum([str(value.dtype), *value.shape], start)
        values = value.coalesce().values() if value.is_sparse else value
        flat = values.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    is_plain = value is None or isinstance(value, str | int | float)
    return zlib.crc32(repr(value).encode(), start) if is_plain else start


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is truncated or damaged ({cause}); delete it to start again")
