"""A backbone and an SVM head, trained end to end by any torch optimiser."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics.classification import MulticlassAccuracy

from torchsvm.nn.backbones import features_of
from torchsvm.nn.features import NystromFeatures
from torchsvm.nn.head import SVMHead
from torchsvm.nn.loss import HingeLoss
from torchsvm.nn.svm import SVM, KernelBasis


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
        self.accuracy = MulticlassAccuracy(head.num_classes, average="micro", validate_args=False)
        self.recent_loss = torch.zeros(())

    @property
    def progress(self) -> dict[str, float]:
        return {"loss": float(self.recent_loss)}

    def forward(self, x: Any) -> Tensor:
        return self.head(features_of(self.backbone, x))

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        x, y, *weight = batch
        loss = self.loss(self(x), y, *weight)
        self.recent_loss = loss.detach().lerp(
            self.recent_loss.to(loss), 0.9 * bool(self.global_step)
        )
        return loss

    def on_train_epoch_end(self) -> None:
        if not self.recent_loss.isfinite():
            raise ValueError("the loss is NaN or infinite: lower the learning rate")
        self.log("train_loss", self.recent_loss, sync_dist=True)

    def validation_step(self, batch: Any, batch_index: int) -> None:
        self.accuracy.update(self(batch[0]).argmax(-1), batch[1])
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer([p for p in self.parameters() if p.requires_grad])
        if self.make_scheduler is None:
            return optimizer
        scheduler = {"scheduler": self.make_scheduler(optimizer), "interval": self.interval}
        return {"optimizer": optimizer, "lr_scheduler": scheduler | {"monitor": "train_loss"}}

    @torch.no_grad()
    def head_as_svm(self) -> SVM:
        """The head in the form that model folders store."""
        head, basis = self.head, self.head.features
        coef: Tensor = head.effective_weight().T
        bias = coef.new_zeros(coef.shape[1]) if head.bias is None else head.bias.detach()
        if isinstance(basis, NystromFeatures):
            coef = basis.whitening @ coef
            basis = KernelBasis(basis.kernel, basis.landmarks)
        strategy = head.strategy or "crammer_singer"
        if head.num_classes == 2 and strategy != "ovo":
            strategy, coef, bias = "ovo", coef[:, :1] - coef[:, 1:], bias[:1] - bias[1:]
        return SVM(head.in_features, head.num_classes, strategy, basis, coef, bias).eval()
