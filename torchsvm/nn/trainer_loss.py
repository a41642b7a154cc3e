"""The hinge loss in the form that transformers' Trainer calls."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsvm.nn.loss import HingeLoss
from torchsvm.nn.notes import reshape_with_notes


class TrainerLoss:
    """``Trainer(model, ..., compute_loss_func=TrainerLoss())``, for logits with classes last.

    The loss is the sum over labelled items, divided by their number: in all accumulated batches
    when the Trainer gives it, and otherwise in this one.

    Args:
        weight: A weight for each class.
        shift_labels: Score each position against the next label. By default this is done for the
            outputs of causal language models.
        options: The other options of `HingeLoss`, apart from ``reduction``.
    """

    def __init__(
        self,
        weight: Tensor | Sequence[float] | None = None,
        *,
        shift_labels: bool | None = None,
        **options: Any,
    ) -> None:
        self.loss = HingeLoss(weight, reduction="sum", **options)
        self.shift_labels = shift_labels

    def __call__(
        self, outputs: Any, labels: Tensor | None, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        if labels is None:
            raise ValueError("the batch has no 'labels'; rename the column that holds the classes")
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
        labels, ignored = labels.to(logits.device), self.loss.ignore_index
        is_causal = "CausalLM" in type(outputs).__name__
        if is_causal if self.shift_labels is None else self.shift_labels:
            labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
        count = (labels != ignored).sum() if num_items_in_batch is None else num_items_in_batch
        items = torch.as_tensor(count, device=logits.device)
        if labels.is_floating_point():  # each entry of a soft target was counted as an item
            target, items = labels.flatten(0, -2), items / labels.shape[-1]
        else:
            target = labels.flatten()
        scores = reshape_with_notes(logits, lambda tensor: tensor.flatten(0, -2))
        return self.loss.to(logits.device)(scores, target) / items.clamp_min(1).squeeze()
