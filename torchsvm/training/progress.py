"""A progress bar on stderr, and the history that training curves are drawn from."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from torchsvm.tasks import TASKS

MAX_RECORDS = 400  # about as many as a picture has room for
RECORD_SHARE = 1 / 30  # of the steps so far, between records; so a curve is smooth on a log scale


def log_mean(module: Any, name: str, mean: Any, rows: int) -> None:
    """Log a batch's mean, which Lightning averages over the rows of all batches and processes."""
    # It averages the processes' counts as whole numbers, so they must divide by the processes.
    size, is_shown = rows * module.trainer.world_size, not name.endswith("_loss")
    module.log(name, mean, prog_bar=is_shown, batch_size=size, sync_dist=True)


def monitored(callbacks: Any) -> list[str]:
    """The figures that callbacks such as EarlyStopping and ModelCheckpoint watch."""
    return [name for callback in callbacks if (name := getattr(callback, "monitor", None))]


def log_progress(module: Any, step: int) -> None:
    """Log the module's `progress`, only at those steps at which something will read it."""
    trainer, every = module.trainer, module.trainer.log_every_n_steps
    is_shown = trainer.loggers or trainer.progress_bar_callback
    is_due = trainer.should_stop or (every and step % every == 0)
    is_monitored = any(not name.startswith("val_") for name in monitored(trainer.callbacks))
    if is_monitored or (is_shown and is_due):
        figures = {"train_loss" if k == "loss" else k: v for k, v in module.progress.items()}
        module.log_dict(figures, prog_bar=True, on_step=True, on_epoch=False)


class Progress(Callback):
    """Notes the module's `progress` now and then; reading it makes the host wait for the device."""

    def __init__(self, show: bool = True) -> None:
        self.show = show
        self.history: list[dict[str, float]] = []
        self.bar: Any = None
        self.last_noted = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        hidden = not (self.show and trainer.is_global_zero)
        step = trainer.global_step
        self.bar = tqdm(desc="Training", unit=" steps", initial=step, delay=1, disable=hidden)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        step = trainer.global_step
        last = self.history[-1]["step"] if self.history else 0
        if step - last > step * RECORD_SHARE or time.monotonic() - self.last_noted > 1:
            self._note(step, module.progress)
            self.bar.set_postfix(module.progress, refresh=False)
        self.bar.update()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        for name in {f"val_{task.logged}" for task in TASKS.values()} & {*trainer.callback_metrics}:
            self._note(trainer.global_step, {name: float(trainer.callback_metrics[name])})

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def _note(self, step: int, figures: dict[str, float]) -> None:
        if len(self.history) >= MAX_RECORDS:
            self.history = self.history[::2]
        if not self.history or self.history[-1]["step"] != step:
            self.history.append({"step": step})
        self.history[-1] |= figures
        self.last_noted = time.monotonic()
