"""A network's modules and optimiser in a checkpoint, so that it can be built again.

Each part is saved on its own, as bytes, so that a checkpoint still opens with ``weights_only``.
"""

import copy
import io
import pickle
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torchsvm.nn
from torchsvm.nn.moments import RunningMoments
from torchsvm.nn.svm import SVM, KernelBasis

UNSTORABLE = (pickle.PicklingError, AttributeError, TypeError, RuntimeError)  # such as a lambda


def store_part(part: Any) -> Tensor | None:
    """None if it cannot be pickled. Parameters keep only their shape; the state has them."""
    weights = part.parameters() if isinstance(part, nn.Module) else ()
    buffer = io.BytesIO()
    try:
        hollow = {
            id(p): nn.Parameter(p.new_zeros(()).expand_as(p), p.requires_grad) for p in weights
        }
        torch.save(copy.deepcopy(part, hollow), buffer)
    except UNSTORABLE:
        return None
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def restore_part(name: str, stored: Tensor | None, is_trusted: bool) -> Any:
    """Unless the checkpoint `is_trusted`, only classes of torch and torchsvm are built."""
    if stored is None:
        raise ValueError(f"the checkpoint does not hold the {name}; pass {name}=")
    buffer = io.BytesIO(stored.cpu().numpy().tobytes())
    try:
        with torch.serialization.safe_globals(_harmless_classes()):
            part = torch.load(buffer, "cpu", weights_only=not is_trusted)
    except pickle.UnpicklingError:
        raise ValueError(
            f"the checkpoint's {name} uses a class from outside torch and torchsvm; pass {name}=, "
            "or weights_only=False if you trust the file"
        ) from None
    for weight in part.parameters() if isinstance(part, nn.Module) else ():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return part


def _harmless_classes() -> list[Any]:
    """Those that are not allowed already, since leaving `safe_globals` would disallow them."""
    homes = torch.nn, torch.optim, torch.optim.lr_scheduler, torchsvm.nn
    kinds = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
    found = [value for home in homes for value in vars(home).values() if isinstance(value, type)]
    classes = [kind for kind in found if issubclass(kind, kinds)]
    allowed = torch.serialization.get_safe_globals()
    return [k for k in (*classes, partial, RunningMoments, SVM, KernelBasis) if k not in allowed]
