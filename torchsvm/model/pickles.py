"""What a pickled estimator holds in place of its model: plain values and bytes."""

import copy
import io
from typing import Any

import torch

from torchsvm import devices
from torchsvm.model.fitted import Model
from torchsvm.model.packing import pack, unpack

VERSION = 2  # 0.2.0 pickled its objects as they were


def store(model: Model, memory: dict[str, Any] | None) -> dict[str, Any]:
    """`memory` is what `partial_fit` needs: tensors and plain values."""
    models = [model] if model.expansion is None else [model, Model(model.task, model.expansion)]
    descriptions, tensors = zip(*map(pack, models), strict=True)
    buffer = io.BytesIO()
    torch.save([tensors, memory], buffer)
    is_custom = "custom" in (descriptions[0]["kernel"] or {})
    kernel = getattr(model.svm.basis, "kernel", None)
    return {
        "version": VERSION,
        "descriptions": descriptions,
        "tensors": buffer.getvalue(),
        "kernel": copy.deepcopy(kernel).cpu() if is_custom and kernel is not None else None,
        "device": str(model.svm.coef.device),
    }


@torch.inference_mode(False)
def restore(stored: dict[str, Any]) -> tuple[Model, dict[str, Any] | None]:
    """The inverse of `store`. A model from a GPU stays on the CPU where there is none."""
    if stored["version"] > VERSION:
        raise ValueError("this pickle is from a newer torchsvm; upgrade torchsvm")
    tensors, memory = torch.load(io.BytesIO(stored["tensors"]), "cpu", weights_only=True)
    parts = zip(stored["descriptions"], tensors, strict=True)
    model, *expansion = (unpack(*part, stored["kernel"]) for part in parts)
    model.expansion = expansion[0].svm if expansion else None
    if devices.is_present(device := torch.device(stored["device"])):
        model.to(device)
    return model, memory
