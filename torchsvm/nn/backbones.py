"""Running a backbone for its features."""

import inspect
from annotationlib import Format
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def features_of(backbone: nn.Module, x: Any) -> Tensor:
    """``(rows, features)`` for a tensor, or for a mapping of keyword arguments."""
    output = backbone(**x) if isinstance(x, Mapping) else backbone(x)
    if hasattr(output, "last_hidden_state"):
        return pooled(output, x.get("attention_mask") if isinstance(x, Mapping) else None)
    if not isinstance(output, Tensor):
        raise ValueError(
            f"the backbone must return a tensor of features, not {type(output).__name__}; "
            "wrap it in a module that picks one"
        )
    return output.flatten(1)


def pooled(output: Any, attention_mask: Tensor | None) -> Tensor:
    """A row's features from a transformers model: the mean over a text, or an image's summary."""
    states = output.last_hidden_state
    if attention_mask is not None:
        weight = attention_mask.unsqueeze(-1).to(states.dtype)
        return (states * weight).sum(1) / weight.sum(1).clamp_min(1)
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    return states[:, 0] if states.ndim == 3 else states.flatten(2).mean(2)


def as_pair(backbone: nn.Module, batch: Any) -> Any:
    """A dict batch as ``(inputs, targets)``, or ``(inputs,)`` if it has none. Others stay."""
    if not isinstance(batch, Mapping):
        return batch if isinstance(batch, tuple | list) else (batch,)
    if len(targets := [name for name in batch if name in TARGET_KEYS]) > 1:
        raise ValueError(f"a batch must have one entry of targets, but this has {targets}")
    tensors = {k: v for k, v in batch.items() if isinstance(v, Tensor) and k not in targets}
    named = inspect.signature(backbone.forward, annotation_format=Format.STRING).parameters
    inputs: Any = {name: value for name, value in tensors.items() if name in named}
    if not inputs and any(part.kind == part.VAR_KEYWORD for part in named.values()):
        inputs = tensors
    if not inputs:
        if len(matrices := [value for value in tensors.values() if value.ndim > 1]) != 1:
            raise ValueError(
                f"cannot tell which of {list(batch)} the backbone takes; name the entries after "
                f"its arguments, {list(named)}"
            )
        inputs = matrices[0]
    return inputs, *(batch[name] for name in targets)


def extract(backbone: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """The batches, each with its input replaced by the frozen backbone's features."""
    like = next(chain(backbone.parameters(), backbone.buffers()), torch.zeros(0))
    for x, *rest in batches:
        if isinstance(x, Mapping):
            x = {name: value.to(like.device) for name, value in x.items()}
        else:
            x = torch.as_tensor(x.toarray() if hasattr(x, "toarray") else x, device=like.device)
            x = x.to(like.dtype) if x.is_floating_point() and like.is_floating_point() else x
        with torch.no_grad(), evaluating(backbone):
            features = features_of(backbone, x).float()
        yield (features, *(part for part in rest if part is not None))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode
