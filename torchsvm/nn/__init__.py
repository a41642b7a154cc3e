"""Kernels, feature maps, heads and losses as modules."""

from torchsvm.nn.backbones import features_of
from torchsvm.nn.features import NystromFeatures, RandomFourierFeatures
from torchsvm.nn.head import SVMHead
from torchsvm.nn.kernels import (
    LaplacianKernel,
    LinearKernel,
    PolynomialKernel,
    RBFKernel,
    SigmoidKernel,
)
from torchsvm.nn.loss import HingeLoss
from torchsvm.nn.replace import find_head, replace_head
from torchsvm.nn.task_losses import EpsilonInsensitiveLoss, MultilabelHingeLoss
from torchsvm.nn.trainer_loss import TrainerLoss

__all__ = [
    "EpsilonInsensitiveLoss",
    "HingeLoss",
    "LaplacianKernel",
    "LinearKernel",
    "MultilabelHingeLoss",
    "NystromFeatures",
    "PolynomialKernel",
    "RBFKernel",
    "RandomFourierFeatures",
    "SVMHead",
    "SigmoidKernel",
    "TrainerLoss",
    "features_of",
    "find_head",
    "replace_head",
]
