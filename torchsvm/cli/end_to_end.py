"""Builds end-to-end training from a config."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from torchsvm.cli.config import NetworkSettings
from torchsvm.cli.sources import Sources
from torchsvm.data import Dataset
from torchsvm.linalg import dense_like
from torchsvm.nn.backbones import extract
from torchsvm.nn.features import NystromFeatures, RandomFourierFeatures
from torchsvm.nn.head import SVMHead
from torchsvm.nn.kernel_names import named_kernel
from torchsvm.nn.loss import HingeLoss
from torchsvm.settings import Settings
from torchsvm.training.network import NetworkModule

# With their default sizes. Landmarks are whitened again and again, so they are fewer.
FEATURE_MAPS = {"fourier": (RandomFourierFeatures, 2048), "nystrom": (NystromFeatures, 512)}
SOLVER_ONLY: tuple[str, ...] = ("C", "class_weight", "probability", "tol", "max_iter", "batch_size")
SOLVER_ONLY += ("nu", "penalty", "intercept_scaling")


def fitter(
    settings: Settings, network: NetworkSettings, rows: Sources, trainer: Trainer
) -> Callable[..., NetworkModule]:
    """Builds the module at once, so that bad options are refused before a checkpoint is blamed."""
    module = network_module(settings, network, rows.train)
    loaders = loader(rows.train, network, shuffle=True), loader(rows.validation, network) or []

    def fit(checkpoint: Path | None) -> NetworkModule:
        trainer.fit(module, *loaders, ckpt_path=checkpoint, weights_only=True)
        return module

    return fit


def loader(source: Any, network: NetworkSettings, shuffle: bool = False) -> Any:
    """Rows from files as a DataLoader. Anything else already is one."""
    if not isinstance(source, Dataset):
        return source
    rows: Any = range(len(source))
    # Batch normalisation cannot train on a last batch of one row.
    drop_last = shuffle and len(source) > network.batch_size
    collate = partial(_take, source)
    return DataLoader(rows, network.batch_size, shuffle, collate_fn=collate, drop_last=drop_last)


def network_module(settings: Settings, network: NetworkSettings, train: Any) -> NetworkModule:
    """A linear head, unless ``model.features`` names a feature map."""
    assert network.backbone is not None
    for name in SOLVER_ONLY:
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(f"model.{name} is for the solver; end to end, set network.* instead")
    is_linear = settings.features in ("auto", "linear")
    if settings.features == "exact" or (is_linear and settings.kernel not in ("rbf", "linear")):
        raise ValueError("end to end, a kernel needs model.features: fourier or nystrom")
    batches = loader(train, network)
    width = next(extract(network.backbone, batches))[0].shape[1]
    classes = getattr(train, "num_strata", None) or 1 + max(int(b[1].max()) for b in batches)
    features = None
    if not is_linear:
        kind, size = FEATURE_MAPS[settings.features]
        kernel = settings.kernel
        if isinstance(kernel, str):
            options = vars(settings) | {"learn_gamma": network.learn_gamma}
            kernel = named_kernel(kernel, torch.float32, **options)
        features = kind(width, settings.n_components or size, kernel)
    strategy = None if settings.strategy == "auto" else settings.strategy
    head = SVMHead(
        width, classes, features=features, strategy=strategy, bias=settings.fit_intercept
    )
    loss = network.loss or HingeLoss(strategy=strategy, squared=settings.loss == "squared_hinge")
    optimizer = network.optimizer or torch.optim.AdamW
    return NetworkModule(
        network.backbone, head, loss, optimizer, network.lr_scheduler, network.interval
    )


def _take(source: Dataset, indices: list[int]) -> tuple[Tensor, ...]:
    x, *rest = source.take(np.array(indices))
    return dense_like(x, torch.zeros(0)), *(torch.from_numpy(v) for v in rest if v is not None)
