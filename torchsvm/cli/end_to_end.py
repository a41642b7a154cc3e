"""Builds end-to-end training from a config."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchsvm.cli.config import NetworkSettings
from torchsvm.cli.sources import Sources
from torchsvm.data import Dataset
from torchsvm.data.store.dataset import StoredDataset
from torchsvm.devices import Device
from torchsvm.functional.smooth_hinge import SMOOTH_MARGIN
from torchsvm.linalg import dense_like
from torchsvm.nn.backbones import extract
from torchsvm.nn.features import NystromFeatures, RandomFourierFeatures
from torchsvm.nn.head import SVMHead
from torchsvm.nn.kernel_names import named_kernel
from torchsvm.nn.loss import HingeLoss
from torchsvm.pretrained import Pretrained
from torchsvm.settings import Settings
from torchsvm.training.datamodule import SVMDataModule
from torchsvm.training.fitting import fit
from torchsvm.training.network import NetworkModule

# With their default sizes. Landmarks are whitened again and again, so they are fewer.
FEATURE_MAPS = {"fourier": (RandomFourierFeatures, 2048), "nystrom": (NystromFeatures, 512)}
SOLVER_ONLY: tuple[str, ...] = ("C", "class_weight", "probability", "tol", "max_iter", "batch_size")
SOLVER_ONLY += ("nu", "penalty", "intercept_scaling")
TUNING_RATE = 2e-5  # AdamW's own would undo what a pretrained network has learned
SPREAD_ROWS = 1000


def loaders(network: NetworkSettings, rows: Sources) -> dict[str, Any]:
    """As arguments of `Trainer.fit`."""
    return {
        "train_dataloaders": loader(rows.train, network, shuffle=True),
        "val_dataloaders": loader(rows.validation, network) or [],
    }


def loader(source: Any, network: NetworkSettings, shuffle: bool = False) -> Any:
    """Rows from files as a DataLoader. Anything else already is one."""
    if not isinstance(source, Dataset):
        return source
    rows: Any = range(len(source))
    # Batch normalisation cannot train on a last batch of one row.
    drop_last = shuffle and not network.pretrained and len(source) > (network.batch_size or 0)
    collate: Any = partial(_take, source)
    if network.pretrained and isinstance(source, StoredDataset):
        augment = nn.Sequential(*network.augment) if shuffle and network.augment else None
        collate = partial(_take_cells, source, augment)
    return DataLoader(rows, network.batch_size, shuffle, collate_fn=collate, drop_last=drop_last)


def check_options(settings: Settings, network: NetworkSettings) -> None:
    for name in SOLVER_ONLY:
        if getattr(settings, name) != getattr(Settings, name):
            raise ValueError(f"model.{name} is for the solver; end to end, set network.* instead")
    is_linear = has_linear_head(settings)
    if settings.features == "exact" or (is_linear and settings.kernel not in ("rbf", "linear")):
        raise ValueError("end to end, a kernel needs model.features: fourier or nystrom")
    if network.warm_start and not is_linear:
        raise ValueError("network.warm_start needs a linear head, and no model.features")


def has_linear_head(settings: Settings) -> bool:
    return settings.features in ("auto", "linear")


def network_module(settings: Settings, network: NetworkSettings, rows: Sources) -> NetworkModule:
    """A linear head, unless ``model.features`` names a feature map."""
    backbone, train = cast(nn.Module, rows.embedder or network.backbone), rows.train
    batches = loader(train, network)
    width = next(extract(backbone, batches))[0].shape[1]
    classes = getattr(train, "num_strata", None) or 1 + max(int(b[1].max()) for b in batches)
    features = None
    if not has_linear_head(settings):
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
    usual: Any = (
        partial(torch.optim.AdamW, lr=TUNING_RATE) if network.pretrained else torch.optim.AdamW
    )
    return NetworkModule(
        backbone, head, loss, network.optimizer or usual, network.lr_scheduler, network.interval
    )


@torch.no_grad()
def warm_start(
    module: NetworkModule, settings: Settings, features: SVMDataModule, device: Device
) -> None:
    """Give the head the solver's weights, so that a random one does not spoil the backbone."""
    features.setup()
    head, rows = module.head, features.sets["train"]
    spread = float(rows.take(np.linspace(0, len(rows) - 1, SPREAD_ROWS, dtype=int)).x.var(0).sum())
    linear = Settings(
        C=1 / (spread or 1),
        kernel="linear",
        loss="squared_hinge",
        strategy="ovo" if hasattr(head, "pairs") else "ova",
        fit_intercept=settings.fit_intercept,
        memory_mb=settings.memory_mb,
    )
    task = features.task  # this opens the rows
    svm = fit(linear, features.sets["train"], task, device, is_trial=True).model.svm
    weights = torch.cat([svm.coef.T, svm.bias[:, None]], 1).cpu()
    if features.schema is not None and features.schema.embedded:
        weights[:, :-1] /= torch.tensor(features.schema.embedding_divisors)
    weights = weights if len(weights) == len(head.weight) else torch.cat([weights, -weights])
    loss = module.loss
    if isinstance(loss, HingeLoss):  # the solver's classes lie at 1 and -1
        weights *= (loss.margin or 1) if loss.strategy else (loss.margin or SMOOTH_MARGIN) / 2
    head.weight.copy_(weights[:, :-1])
    if head.bias is not None:
        head.bias.copy_(weights[:, -1])


def _take_cells(source: StoredDataset, augment: Any, indices: list[int]) -> tuple[Any, ...]:
    rows = np.array(indices)
    inputs = cast(Pretrained, source.strings.embedder).inputs(source.cells(rows), augment)
    weight = [] if source.weight is None else [source.weight[rows]]
    return inputs, *map(torch.from_numpy, (source.targets_of(rows), *weight))


def _take(source: Dataset, indices: list[int]) -> tuple[Tensor, ...]:
    x, *rest = source.take(np.array(indices))
    return dense_like(x, torch.zeros(0)), *(torch.from_numpy(v) for v in rest if v is not None)
