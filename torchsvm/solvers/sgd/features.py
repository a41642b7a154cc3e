"""A fixed-size model's features, and the coordinates that its solvers step in."""

from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.linalg import Rows, chunks, rows_like
from torchsvm.nn.kernels import traits_of
from torchsvm.nn.svm import SVM, KernelBasis
from torchsvm.solvers.plan import Plan
from torchsvm.solvers.sgd import setup
from torchsvm.solvers.sgd.limits import REACH, value_limits, was_cut, within, without_outliers
from torchsvm.solvers.sgd.whitening import (
    MAX_FULL_WIDTH,
    Whitening,
    diagonal_whitening,
    full_whitening,
    inverse_factor,
)
from torchsvm.solvers.solver import State
from torchsvm.tiles.scorer import basis_tiles

WHITENED_ROWS = 2048  # at a time; each block's moments are summed in float64
WHITENING_BYTES = 40  # for each entry of the covariance matrix


class Features:
    """Empty until `fit` or `load_state_dict`.

    Attributes:
        basis: None for the inputs themselves.
        limits: What `tamed` cuts values to, if features grow with them.
    """

    basis: nn.Module | None
    whitening: Whitening
    limits: Tensor | None

    def __init__(self, plan: Plan, kernel: nn.Module, in_features: int, like: Tensor) -> None:
        self.plan, self.kernel, self.like = plan, kernel, like
        self.in_features, self.size = in_features, plan.size or in_features

    def fit(self, sample: Any, strength: float, widest: int = MAX_FULL_WIDTH) -> Any:
        """Returns the `sample` less its outliers. Inputs wider than `widest` are only scaled."""
        grows = traits_of(self.kernel).form in ("linear", "dots")
        self.limits = value_limits(sample, self.like) if grows else None
        sample = sample if self.limits is None else without_outliers(sample, self.limits)
        self._use(setup.new_basis(self.plan, self.kernel, sample, self.like))
        rows = rows_like(sample, self.like)
        self.whitening = self._whiten(rows, strength, widest)
        return rows

    def embed(self, x: Any) -> Rows:
        return rows_like(x, self.like) if self.basis is None else self.tiles.embed(x)

    def tile(self, rows: Rows) -> Any:
        """``(rows, size)`` features of embedded rows."""
        return rows if self.basis is None else self.tiles.tile(rows, self.centres)

    def tamed(self, x: Any, weight: Tensor) -> tuple[Any, Tensor]:
        """A power of an outlier is still huge once it is cut, so its row weighs that much less."""
        if self.limits is None:
            return x, weight
        cut, degree = within(x, self.limits), traits_of(self.kernel).degree
        if degree > 1:
            is_cut = torch.from_numpy(was_cut(x, cut)).to(weight.device)
            weight = torch.where(is_cut, weight / REACH**degree, weight)
        return cut, weight

    def weights(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the bias at an ``(outputs, size + 1)`` whitened point."""
        weight = self.whitening.to_weight(point[:, :-1].contiguous())
        return weight, point[:, -1:] - weight @ self.whitening.mean[:, None]

    def machine(self, weight: Tensor, bias: Tensor) -> SVM:
        return self.plan.task.machine(self.in_features, self.basis, weight.T, bias.flatten())

    def state_dict(self) -> State:
        basis = {} if self.basis is None else dict(self.basis.state_dict())
        return {"whitening": dict(vars(self.whitening)), "basis": basis, "limits": self.limits}

    def load_state_dict(self, state: State) -> None:
        like, limits = self.like, state.get("limits")  # version 1 has none
        self.limits = None if limits is None else limits.to(like)
        self.whitening = Whitening(**{k: v.to(like) for k, v in state["whitening"].items()})
        self._use(
            setup.stored_basis(self.plan, self.kernel, self.in_features, state["basis"], like)
        )

    def _use(self, basis: nn.Module | None) -> None:
        self.basis = basis
        if basis is not None:
            self.tiles, self.centres = basis_tiles(basis, self.like)

    def _whiten(self, sample: Rows, strength: float, widest: int) -> Whitening:
        settings = self.plan.settings
        is_wide = self.size > widest or WHITENING_BYTES * self.size**2 > settings.memory_mb * 2**20
        if self.basis is None and (is_wide or not isinstance(sample, Tensor)):
            return diagonal_whitening(sample, self.like, strength, settings.fit_intercept)
        root = None
        if isinstance(self.basis, KernelBasis):
            gram = self.tiles.tile(self.centres, self.tiles.embed(self.basis.rows()))
            root = inverse_factor(gram, self.tiles.traits.is_definite)
        tiles = (self.tile(chunk) for chunk in chunks(self.embed(sample), WHITENED_ROWS))
        return full_whitening(tiles, root, strength, centre=settings.fit_intercept)
