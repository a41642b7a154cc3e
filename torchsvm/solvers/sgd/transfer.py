"""Getting batches onto the device without making the host wait."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Batch, Dataset
from torchsvm.devices import free_bytes

RESIDENT_SHARE = 0.5  # of the device's free memory; tiles and the whitening need the rest


def to_device(values: Any, device: torch.device) -> Any:
    """Arrays as tensors on `device`. Sparse rows and None pass through."""
    if not isinstance(values, np.ndarray | Tensor):
        return values
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # On a stream of its own, the copy overlaps the step that is still running.
    with torch.cuda.stream(_copy_stream(device)):
        tensor = tensor.pin_memory().to(device, non_blocking=True)
    torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
    tensor.record_stream(torch.cuda.current_stream(device))
    return tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class ResidentDataset(Dataset):
    """Dense rows kept on a device, so that only a batch's row numbers travel."""

    def __init__(self, data: Dataset, device: torch.device) -> None:
        self.device = device
        self.parts: list[Tensor] = []
        start = 0
        for block in data.blocks(1 + (1 << 24) // data.num_features):
            tensors = [torch.as_tensor(part) for part in block if part is not None]
            self.parts = self.parts or [
                part.new_empty(len(data), *part.shape[1:], device=device) for part in tensors
            ]
            for whole, part in zip(self.parts, tensors, strict=True):
                whole[start : start + len(part)] = part
            start += len(block.y)

    def __len__(self) -> int:
        return len(self.parts[0])

    def take(self, indices: np.ndarray) -> Batch:
        rows = to_device(np.ascontiguousarray(indices), self.device)
        tensors: list[Any] = [part[rows] for part in self.parts]
        return Batch(*tensors)


def resident_if_it_fits(data: Dataset, device: torch.device) -> Dataset:
    if device.type != "cuda" or data.is_sparse:
        return data
    fits = data.nbytes < RESIDENT_SHARE * free_bytes(device)
    return ResidentDataset(data, device) if fits else data
