"""Kernels as modules: ``kernel(x, z)`` gives the Gram matrix.

Any module with that call is a kernel too; it need not derive from these classes, or have `Traits`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchsvm.devices import Device
from torchsvm.functional import kernels

Gamma = float | Literal["scale", "auto"]


@dataclass(frozen=True)
class Traits:
    """What a kernel says of itself in its `traits`, so that faster code can stand in for it.

    Attributes:
        form: ``"linear"`` is ``x.z``. ``"dots"`` is its method ``of_dots_(x.z)``, which works in
            place. ``"gaussian"`` is ``exp(-gamma |x - z|^2)``. ``"table"`` looks row numbers up in
            its ``values``.
        is_definite: Whether every Gram matrix is positive semidefinite.
        falls_with_distance: Whether only rows near each other have large values.
        ignores_empty_columns: Whether columns that are zero in both rows can be left out.
        spectrum: The distribution of its Fourier frequencies, if it has one.
        degree: The power of a row's squared length that values can grow with.
    """

    form: Literal["linear", "dots", "gaussian", "table", "other"] = "other"
    is_definite: bool = False
    falls_with_distance: bool = False
    ignores_empty_columns: bool = False
    spectrum: Literal["normal", "cauchy"] | None = None
    degree: int = 1


def traits_of(kernel: nn.Module) -> Traits:
    """A subclass may change the formula, so it inherits no trait that would bypass its code."""
    traits = getattr(kernel, "traits", None)
    if not isinstance(traits, Traits):
        return Traits()
    if "traits" in vars(type(kernel)):
        return traits
    return Traits(falls_with_distance=traits.falls_with_distance, spectrum=traits.spectrum)


def adapt_gammas(kernel: nn.Module, num_features: int, variance: Callable[[], float]) -> None:
    """Fix every gamma in `kernel` that is still a rule. Only then is the variance asked for."""
    for part in kernel.modules():
        if isinstance(part, GammaKernel) and not part.is_set:
            part.double().adapt(num_features, torch.tensor(variance(), dtype=torch.float64))


class LinearKernel(nn.Module):
    """``x.z``"""

    traits = Traits("linear", is_definite=True)

    def of_dots_(self, dots: Tensor) -> Tensor:
        return dots

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return kernels.linear_kernel(x, z)


class TableKernel(nn.Module):
    """A Gram matrix that is already computed. Each row is its own number, in a single column."""

    traits = Traits("table")

    def __init__(self, values: Any) -> None:
        super().__init__()
        self.values = values

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        rows, columns = (part.long().numpy(force=True) for part in (x, z))
        return torch.from_numpy(self.values[rows, columns.T]).to(x)

    def __deepcopy__(self, memo: dict[int, Any]) -> TableKernel:
        """The values never change, and may fill most of the memory."""
        return TableKernel(self.values)


class GammaKernel(nn.Module):
    """A kernel with a scale ``gamma`` that is fixed, taken from the data, or learned.

    Args:
        gamma: A positive number, ``"scale"`` for ``1 / (features * variance)``, or ``"auto"`` for
            ``1 / features``. A rule is applied to ``z`` in each call until `adapt` fixes it.
        learn_gamma: Make gamma a parameter. It is stored as a logarithm, so it stays positive.
    """

    log_gamma: Tensor
    is_set: Tensor

    def __init__(
        self,
        gamma: Gamma = "scale",
        *,
        learn_gamma: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.rule = gamma if isinstance(gamma, str) else None
        if gamma not in ("scale", "auto") and (isinstance(gamma, str) or not 0 < gamma < math.inf):
            raise ValueError(f"gamma must be positive, 'scale' or 'auto', got {gamma!r}")
        start = 0.0 if isinstance(gamma, str) else math.log(gamma)
        log_gamma = torch.tensor(start, device=device, dtype=dtype)
        if learn_gamma:
            self.log_gamma = nn.Parameter(log_gamma)
        else:
            self.register_buffer("log_gamma", log_gamma)
        self.register_buffer("is_set", torch.tensor(self.rule is None, device=device))

    @property
    def gamma(self) -> Tensor:
        return self.log_gamma.exp()

    def gamma_by_rule(self, num_features: int, variance: Tensor) -> Tensor:
        """What the rule gives for data whose entries have this variance."""
        if self.rule == "auto":
            return torch.full_like(variance, 1 / num_features)
        return torch.where(variance > 0, 1 / (num_features * variance), 1.0)

    @torch.no_grad()
    def adapt(self, num_features: int, variance: Tensor | float) -> None:
        """Fix a gamma that was given as a rule. A gamma that is already set stays as it is."""
        variance = torch.as_tensor(variance).to(self.log_gamma)
        by_rule = self.gamma_by_rule(num_features, variance).log()
        self.log_gamma.copy_(torch.where(self.is_set, self.log_gamma, by_rule))
        self.is_set.fill_(True)

    def _gamma_for(self, z: Tensor) -> Tensor:
        if self.rule is None or not z.numel():
            return self.gamma
        by_rule = self.gamma_by_rule(z.shape[-1], z.detach().var(correction=0))
        return self.gamma * torch.where(self.is_set, 1.0, by_rule)


class RBFKernel(GammaKernel):
    """``exp(-gamma |x - z|^2)``"""

    traits = Traits("gaussian", True, True, ignores_empty_columns=True, spectrum="normal")

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return kernels.rbf_kernel(x, z, self._gamma_for(z))


class LaplacianKernel(GammaKernel):
    """``exp(-gamma |x - z|_1)``. Its ``"scale"`` is ``1 / (features * standard deviation)``."""

    traits = Traits("other", True, True, ignores_empty_columns=True, spectrum="cauchy")

    def gamma_by_rule(self, num_features: int, variance: Tensor) -> Tensor:
        return super().gamma_by_rule(num_features, variance.sqrt())

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return kernels.laplacian_kernel(x, z, self._gamma_for(z))


class SigmoidKernel(GammaKernel):
    """``tanh(gamma x.z + coef0)``, which is not positive definite."""

    traits = Traits("dots")

    def __init__(
        self,
        gamma: Gamma = "scale",
        coef0: float = 0.0,
        *,
        learn_gamma: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(gamma, learn_gamma=learn_gamma, device=device, dtype=dtype)
        self.coef0 = float(coef0)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return kernels.sigmoid_kernel(x, z, self._gamma_for(z), self.coef0)

    def of_dots_(self, dots: Tensor) -> Tensor:
        return dots.mul_(self.gamma).add_(self.coef0).tanh_()


class PolynomialKernel(GammaKernel):
    """``(gamma x.z + coef0)^degree``"""

    def __init__(
        self,
        gamma: Gamma = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        *,
        learn_gamma: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(gamma, learn_gamma=learn_gamma, device=device, dtype=dtype)
        if degree != int(degree) or degree < 0:
            raise ValueError(f"degree must be a whole number of at least 0, got {degree!r}")
        self.degree = int(degree)
        self.coef0 = float(coef0)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return kernels.polynomial_kernel(x, z, self._gamma_for(z), self.degree, self.coef0)

    @property
    def traits(self) -> Traits:
        return Traits("dots", is_definite=self.coef0 >= 0, degree=self.degree)

    def of_dots_(self, dots: Tensor) -> Tensor:
        return dots.mul_(self.gamma).add_(self.coef0).pow_(self.degree)
