"""A backbone and an SVM head, trained end to end by any torch optimiser."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchsvm.nn.backbones import features_of
from torchsvm.nn.head import SVMHead
from torchsvm.nn.loss import HingeLoss
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.progress import log_mean, log_progress
from torchsvm.training.stored_parts import restore_part, store_part

PARTS = ("backbone", "head", "loss", "optimizer", "lr_scheduler")
LOSS_MOMENTUM = 0.9  # the logged loss is a mean over about ten batches, as one alone is noisy


class NetworkModule(LightningModule):
    """Trains on ``(x, class indices)`` batches.

    Args:
        backbone: Gives the head's input.
        head: The SVM.
        loss: `HingeLoss()` by default.
        optimizer: Makes an optimiser from parameters.
        lr_scheduler: Makes a scheduler from the optimiser.
        interval: Whether the scheduler counts epochs or steps.
    """

    def __init__(
        self,
        backbone: nn.Module,
        head: SVMHead,
        loss: nn.Module | None = None,
        optimizer: Callable[[Iterable[Any]], Optimizer] = torch.optim.AdamW,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        interval: Literal["epoch", "step"] = "epoch",
    ) -> None:
        super().__init__()
        self.backbone, self.head, self.loss = backbone, head, loss or HingeLoss()
        self.make_optimizer, self.make_scheduler, self.interval = optimizer, lr_scheduler, interval
        self.recent_loss = torch.zeros(())
        makers = {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
        words = {f"{name}_call": _call_in_words(maker) for name, maker in makers.items() if maker}
        self.save_hyperparameters({"interval": interval, "num_classes": head.num_classes} | words)

    @property
    def progress(self) -> dict[str, float]:
        return {"loss": float(self.recent_loss)}

    def forward(self, x: Any) -> Tensor:
        return self.head(features_of(self.backbone, x))

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        x, y, *weight = batch
        loss = self.loss(self(x), y, *weight)
        self.recent_loss = loss.detach().lerp(
            self.recent_loss.to(loss), LOSS_MOMENTUM * bool(self.global_step)
        )
        log_progress(self, self.global_step + 1)
        return loss

    def on_train_epoch_end(self) -> None:
        if not self.recent_loss.isfinite():
            raise ValueError("the loss is NaN or infinite: lower the learning rate")
        self.log("train_loss", self.recent_loss, sync_dist=True)

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("val", batch)

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> Tensor:
        """Class scores, for a batch of inputs with or without their targets."""
        return self(batch[0] if isinstance(batch, tuple | list) else batch)

    def setup(self, stage: str) -> None:
        if isinstance(getattr(self.trainer, "datamodule", None), SVMDataModule):
            raise ValueError("an SVMDataModule feeds SVMModule; give NetworkModule DataLoaders")

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad])
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer), "interval": self.interval}
        return {"optimizer": optimizer, "lr_scheduler": scheduler | {"monitor": "train_loss"}}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        parts = self.backbone, self.head, self.loss, self.make_optimizer, self.make_scheduler
        checkpoint["parts"] = dict(zip(PARTS, map(store_part, parts), strict=True))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, *arguments: Any, **options: Any
    ) -> Self:
        """As in Lightning. The checkpoint supplies the arguments that are not given.

        Classes from outside torch and torchsvm are built only with ``weights_only=False``.
        """
        is_trusted = options.get("weights_only") is False
        checkpoint = TorchCheckpointIO().load_checkpoint(
            checkpoint_path, weights_only=not is_trusted
        )
        stored = checkpoint.get("parts", dict.fromkeys(PARTS[:2]))  # 0.2.0 kept none
        for name in stored.keys() & inspect.signature(cls).parameters - options.keys():
            options[name] = restore_part(name, stored[name], is_trusted)
        return super().load_from_checkpoint(checkpoint_path, *arguments, **options)

    def _evaluate(self, split: str, batch: Any) -> None:
        scores, y = self(batch[0]), batch[1]
        log_mean(self, f"{split}_accuracy", (scores.argmax(-1) == y).float().mean(), len(y))
        # A label that training never saw is negative, and has no loss.
        loss = self.loss(scores, y.where(y >= 0, getattr(self.loss, "ignore_index", 0)), *batch[2:])
        log_mean(self, f"{split}_loss", loss, len(y))


def _call_in_words(maker: Any) -> str:
    """Such as ``SGD(lr=0.1)``, for loggers."""
    function, keywords = getattr(maker, "func", maker), getattr(maker, "keywords", {})
    arguments = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    return f"{getattr(function, '__name__', type(function).__name__)}({arguments})"
