"""Small pieces for the example configs, and patterns for your own."""

from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Digits(LightningDataModule):
    """The 1,797 8x8 digits that come with scikit-learn (Alpaydin and Kaynak, UCI), split 3:1."""

    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        x, y = load_digits(return_X_y=True)
        x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
        train, test = train_test_split(range(len(y)), test_size=0.25, stratify=y, random_state=0)
        self.train, self.test = TensorDataset(x[train], y[train]), TensorDataset(x[test], y[test])
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.test, self.batch_size)


class MLP(nn.Sequential):
    """Linear layers of these widths, the input's first, each followed by a ReLU."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__(*(m for shape in pairwise(widths) for m in (nn.Linear(*shape), nn.ReLU())))
