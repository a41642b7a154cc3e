"""What a device can do, and how much it holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Device = torch.device | str | None
TILE_SHARE = 1 / 16  # of a card's free memory; a few tiles are alive at a time
LEAST_TILE = 1 << 16  # values


def is_present(device: torch.device) -> bool:
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_available())


def present(device: Device) -> torch.device:
    """The device. For a missing CUDA card, torch would fail with a bare assertion."""
    if (device := torch.device(device or "cpu")).type == "cuda" and not is_present(device):
        raise ValueError(f"device={str(device)!r} is not available here; use device='cpu'")
    return device


def solver_device(device: Device) -> torch.device:
    """Where solvers run. Apple's GPUs lack float64, `take` and `eigh`, so there it is the CPU."""
    device = torch.device(device or "cpu")
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def as_current(device: torch.device) -> Iterator[torch.device]:
    """Make a CUDA card the current one for a while. Gives the device with its index."""
    if device.type != "cuda":
        yield device
        return
    before = torch.cuda.current_device()
    torch.cuda.set_device(index := before if device.index is None else device.index)
    try:
        yield torch.device("cuda", index)
    finally:
        torch.cuda.set_device(before)


def in_float64(tensor: Tensor) -> Tensor:
    """On the host, if its own device has no such type."""
    return tensor.to(solver_device(tensor.device)).double()


def free_bytes(device: torch.device) -> float:
    """Of a CUDA card, with what torch holds but does not use. Other devices state no limit."""
    if device.type != "cuda":
        return float("inf")
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (
        stats[f"{x}_bytes"]["all"]["current"] if stats else 0 for x in ("reserved", "allocated")
    )
    return torch.cuda.mem_get_info(device)[0] + reserved - used


def tile_values(like: Tensor, on_cpu: int, on_gpu: int) -> int:
    """How many to compute at once. A power of two, so that it seldom differs between runs."""
    if like.is_cpu:
        return on_cpu
    room = TILE_SHARE * free_bytes(like.device) / like.element_size()
    return on_gpu if room >= on_gpu else max(1 << int(room).bit_length() >> 1, LEAST_TILE)
