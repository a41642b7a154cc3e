"""Running a backbone for its features."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn


def features_of(backbone: nn.Module, x: Any) -> Tensor:
    """``(rows, features)`` for a tensor, or for a mapping of keyword arguments."""
    output = backbone(**x) if isinstance(x, Mapping) else backbone(x)
    if not isinstance(output, Tensor):
        raise ValueError(
            f"the backbone must return a tensor of features, not {type(output).__name__}; "
            "wrap it in a module that picks one"
        )
    return output.flatten(1)


def extract(backbone: nn.Module, batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """The batches, each with its input replaced by the frozen backbone's features."""
    like = next(chain(backbone.parameters(), backbone.buffers()), torch.zeros(0))
    for x, *rest in batches:
        if isinstance(x, Mapping):
            x = {name: value.to(like.device) for name, value in x.items()}
        else:
            x = torch.as_tensor(x.toarray() if hasattr(x, "toarray") else x, device=like.device)
            x = x.to(like.dtype) if x.is_floating_point() and like.is_floating_point() else x
        with torch.no_grad(), _evaluating(backbone):
            features = features_of(backbone, x).float()
        yield (features, *(part for part in rest if part is not None))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes:
            part.training = mode
