"""`torchsvm.load`: a stored model in the estimator that suits it."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchsvm.estimators.base import Estimator
from torchsvm.estimators.linear import LinearSVC, LinearSVR
from torchsvm.estimators.one_class import OneClassSVM
from torchsvm.estimators.svc import SVC, NuSVC
from torchsvm.estimators.svr import SVR, NuSVR
from torchsvm.model.fitted import Model
from torchsvm.model.libsvm_file import is_libsvm_file, read_libsvm
from torchsvm.model.model_file import load_model


@torch.inference_mode(False)
def load(
    folder: str | os.PathLike[str],
    *,
    kernel: nn.Module | None = None,
    device: str | torch.device | None = None,
    n_features: int = 0,
) -> Any:
    """The estimator whose model `save` or ``torchsvm fit`` wrote. It takes rows as training did.

    Args:
        folder: A model folder, a run folder, or a model file of LIBSVM's.
        kernel: For a model with a custom kernel, an instance of that kernel.
        device: Where to predict.
        n_features: For LIBSVM's file, if the rows have more features than its highest index.
    """
    model = (
        read_libsvm(path, n_features)
        if is_libsvm_file(path := Path(folder))
        else load_model(path, kernel)
    )
    model.to(device)
    changes = {} if kernel is None else {"kernel": kernel}
    return estimator_class(model).from_model(model, device=device, **changes)


def estimator_class(model: Model) -> type[Estimator]:
    """The one that the model came from, or would have."""
    settings = model.about.get("settings", {})
    kinds: list[type[Estimator]] = [NuSVC, NuSVR] if settings.get("nu") else [SVC, SVR]
    if model.about.get("is_liblinears"):
        kinds = [LinearSVC, LinearSVR]
    return next((kind for kind in kinds if model.task.name in kind.TASKS), OneClassSVM)
