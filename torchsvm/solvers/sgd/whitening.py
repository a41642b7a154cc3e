"""Coordinates in which a fixed-size model's features are uncorrelated and of unit size.

There, one step size suits every direction, and the length of a vector is the size of the scores
that it gives. The penalty stays diagonal, so it can be applied exactly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.linalg import invert_factor, product, tensor_like
from torchsvm.nn.features import inverse_root

MAX_FULL_WIDTH = 8192  # beyond this the eigenvectors cost more than they save
PENALTY_WEIGHT = 10.0  # about one over the curvature of the loss


@dataclass
class Whitening:
    """``weight = matrix @ u``, on features less `mean`; ``|w|^2 = sum(penalty * u^2)``."""

    matrix: Tensor  # a vector stands for a diagonal
    mean: Tensor
    penalty: Tensor

    def to_weight(self, coordinates: Tensor) -> Tensor:
        """``(columns, size)`` coordinates as weights."""
        if self.matrix.ndim == 1:
            return coordinates * self.matrix
        return product(coordinates, self.matrix)

    def to_coordinates(self, gradient: Tensor) -> Tensor:
        """A ``(columns, size)`` gradient in the weights as one in the coordinates."""
        if self.matrix.ndim == 1:
            return gradient * self.matrix
        return product(gradient, self.matrix.T)


def full_whitening(
    tiles: Iterable[Tensor], root: Tensor | None, strength: float, centre: bool
) -> Whitening:
    """From ``(rows, size)`` tiles of a sample's features.

    Args:
        tiles: The sample.
        root: ``root.T @ root`` inverts the penalty's matrix, if that is not the identity.
        strength: The penalty's weight beside the mean loss.
        centre: Whether a bias is there to absorb the mean.
    """
    count, mean, moment = 0, None, None
    for tile in tiles:
        if mean is None or moment is None:
            mean = tile.mean(0) * centre
            moment = tile.new_zeros(len(mean), len(mean), dtype=torch.float64)
        features = (tile - mean).T.contiguous() if root is None else product(root, tile - mean)
        moment += product(features, features)
        count += len(tile)
    assert mean is not None
    assert moment is not None
    spread = moment.diagonal()
    # Raw features may differ in scale by more than single precision can tell apart.
    uneven = root is None and spread.max() > 1e3 * spread.median()
    values, vectors = torch.linalg.eigh((moment if uneven else moment.to(mean)) / count)
    # A sample says little about the directions beyond a fraction of its size.
    unseen = values[-1 - count // 4] if count // 4 < len(values) else 0.0
    floor = PENALTY_WEIGHT * strength + max(unseen, values[-1] * torch.finfo(values.dtype).eps)
    penalty = 1 / (values.clamp_min(0) + floor)
    matrix = (vectors * penalty.sqrt()).to(mean)
    return Whitening(
        matrix.contiguous() if root is None else product(root.T, matrix.T), mean, penalty.to(mean)
    )


def inverse_factor(gram: Tensor, is_definite: bool) -> Tensor:
    """A `root` for `full_whitening`. Cholesky's takes a fifth of the time of the symmetric one."""
    if is_definite:
        # About the most that rounded entries can lower an eigenvalue. More would cost accuracy.
        rounding = gram.amax() * len(gram) ** 0.5 * torch.finfo(gram.dtype).eps
        raised = gram.to(torch.float64, copy=True)
        raised.diagonal().add_(rounding.clamp_min(1e-12))
        root = torch.zeros_like(raised)
        if not invert_factor(raised[None], root[None]):
            return root.T.to(gram).contiguous()
    return inverse_root(gram)


def diagonal_whitening(sample: Any, like: Tensor, strength: float, centre: bool) -> Whitening:
    """For sparse or very wide rows: each column is only centred and scaled."""
    mean, moment = column_moments(sample, like, centre)
    # A rare column is about as large as the others when it does occur, so it gets no larger step.
    typical = moment.square().sum() / moment.sum().clamp_min(1e-30)
    penalty = 1 / (moment + typical + PENALTY_WEIGHT * strength)
    return Whitening(penalty.sqrt(), mean, penalty)


def column_moments(sample: Any, like: Tensor, centre: bool) -> tuple[Tensor, Tensor]:
    """Each column's mean, or zero unless `centre`, and its mean square about that."""
    if isinstance(sample, Tensor):
        mean = sample.mean(0) * centre
        return mean, (sample - mean).square_().mean(0)
    (rows, width), values = sample.shape, sample.data.astype(float)
    mean, square = (np.bincount(sample.indices, v, width) / rows for v in (values, values**2))
    mean *= centre
    return tensor_like(mean, like), tensor_like((square - mean**2).clip(0), like)
