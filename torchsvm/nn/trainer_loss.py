"""The hinge loss in the form that transformers' Trainer calls."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchsvm.nn.loss import HingeLoss
from torchsvm.nn.probes import shifts_labels
from torchsvm.nn.score_tags import reshape_with_tags

_SHIFTS_BY_MODEL: WeakKeyDictionary[nn.Module, bool | None] = WeakKeyDictionary()


class TrainerLoss:
    """``Trainer(model, ..., compute_loss_func=TrainerLoss())``, for logits with classes last.

    The loss is the sum over labelled items, divided by their number: in all accumulated batches
    when the Trainer gives it, and otherwise in this one.

    Args:
        weight: A weight for each class.
        shift_labels: Score each position against the next label. By default this is done if the
            Trainer's model does it in its own loss, as GPT-2 does and ``BartForCausalLM`` does not.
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
        if self._shifts(outputs, is_sequence=logits.ndim > 2):
            labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
        count = (labels != ignored).sum() if num_items_in_batch is None else num_items_in_batch
        items = torch.as_tensor(count, device=logits.device)
        if labels.shape == logits.shape:  # each entry of a soft target was counted as an item
            target, items = labels.flatten(0, -2), items / labels.shape[-1]
        else:
            target = labels.flatten()
        scores = reshape_with_tags(logits, lambda tensor: tensor.flatten(0, -2))
        return self.loss.to(logits.device)(scores, target) / items.clamp_min(1).squeeze()

    def _shifts(self, outputs: Any, is_sequence: bool) -> bool:
        if self.shift_labels is not None or not is_sequence:
            return bool(self.shift_labels)
        if (model := self._trainers_model()) is not None:
            if model not in _SHIFTS_BY_MODEL:
                _SHIFTS_BY_MODEL[model] = shifts_labels(model)
            if (shifts := _SHIFTS_BY_MODEL[model]) is not None:
                return shifts
        kind = type(outputs).__name__
        if kind == "CausalLMOutputWithCrossAttentions":
            raise ValueError(
                f"{kind} comes both from models that shift their labels, such as GPT-2, and from "
                "those that do not, such as BartForCausalLM; pass shift_labels=True or False"
            )
        return "CausalLM" in kind

    def _trainers_model(self) -> nn.Module | None:
        """The Trainer passes only the outputs, so it is looked for among the callers."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "compute_loss" else None
            if isinstance(model := getattr(caller, "model", None), nn.Module):
                return model
        return None
