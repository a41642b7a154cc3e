"""Support vector machines as PyTorch modules.

Names load on first use, so a head user never pays for Lightning or scikit-learn.
"""

from typing import Any

from torchsvm.importing import import_quickly
from torchsvm.moved import register_old_modules

register_old_modules()

__version__ = "0.6.2"

_HOMES = {
    "LaplacianKernel": "nn.kernels",
    "LinearKernel": "nn.kernels",
    "PolynomialKernel": "nn.kernels",
    "RBFKernel": "nn.kernels",
    "SigmoidKernel": "nn.kernels",
    "NystromFeatures": "nn.features",
    "RandomFourierFeatures": "nn.features",
    "SVMHead": "nn.head",
    "Calibration": "nn.calibration",
    "SVMModule": "training.module",
    "SVMDataModule": "training.datamodule",
    "NetworkModule": "training.network",
    "fit_head": "training.frozen",
    "SVC": "estimators.svc",
    "NuSVC": "estimators.svc",
    "SVR": "estimators.svr",
    "NuSVR": "estimators.svr",
    "LinearSVC": "estimators.linear",
    "LinearSVR": "estimators.linear",
    "OneClassSVM": "estimators.one_class",
    "load": "estimators.loading",
    "load_head": "model.head",
    "load_network": "runs",
    "tune": "estimators.tuning",
    "HingeLoss": "nn.loss",
    "MultilabelHingeLoss": "nn.task_losses",
    "EpsilonInsensitiveLoss": "nn.task_losses",
    "replace_head": "nn.replace",
    "TrainerLoss": "nn.trainer_loss",
}
__all__ = [*_HOMES, "functional"]


def __getattr__(name: str) -> Any:
    if name in ("functional", "nn", "data", "plots"):
        return import_quickly(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_quickly(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
