"""A Trainer's processes, as the solvers see them."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from torchsvm.solvers import Ranks


def ranks_of(trainer: Trainer) -> Ranks:
    if trainer.world_size == 1:
        return Ranks()
    strategy = trainer.strategy
    summed = partial(strategy.reduce, reduce_op="sum")

    def from_first(value: Any) -> Any:
        return strategy.broadcast(on_host(value))

    return Ranks(trainer.global_rank, trainer.world_size, summed, from_first, _gathered)


def on_host(value: Any) -> Any:
    """A pickled tensor keeps its device, so every process would otherwise use the sender's GPU."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(on_host, value))
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    return value.cpu() if isinstance(value, Tensor) else value


def _gathered(value: Any) -> list[Any]:
    values: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, on_host(value))
    return values
