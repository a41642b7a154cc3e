"""A whole SVM as one module: what the solvers fit and what a model folder stores."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from torchsvm.functional.kernels import is_far, rbf_kernel_by_differences, typical_row
from torchsvm.functional.strategies import Strategy, Ties, class_pairs, pair_columns
from torchsvm.linalg import Rows, scipy_rows, tensor_like, times
from torchsvm.nn.features import NystromFeatures, check_width
from torchsvm.nn.head import SVMHead, class_scores
from torchsvm.nn.kernels import RBFKernel, traits_of
from torchsvm.nn.router import is_traced

FLOAT32_REACH = 1000  # deviations from 0; beyond, float32 blurs a column such as a timestamp
PIECE_VALUES = 1 << 20  # kernel values that stay in a CPU's cache


class KernelBasis(nn.Module):
    """``kernel(x, centres)``. The centres are support vectors or landmarks, dense or sparse COO."""

    centres: Tensor
    far: Sequence[int] = ()  # centres whose RBF values only differences get right

    def __init__(self, kernel: nn.Module, centres: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.register_buffer("centres", centres)
        if traits_of(kernel).form == "gaussian" and centres.dtype == torch.float64:
            offsets = centres if centres.is_sparse else centres - typical_row(centres)
            exponents = (
                cast(RBFKernel, kernel).gamma.detach() * (offsets * offsets).sum(1).to_dense()
            )
            self.far = is_far(exponents).nonzero()[:, 0].tolist()

    def forward(self, x: Tensor) -> Tensor:
        centres = self.centres.to_dense()
        values = self.kernel(x, centres)
        if not self.far:
            return values
        far = torch.tensor(self.far, device=x.device)
        gamma = cast(RBFKernel, self.kernel).gamma
        return values.index_copy(-1, far, rbf_kernel_by_differences(x, centres[far], gamma))

    def rows(self) -> Rows:
        """The centres, as SciPy rows if they are sparse."""
        return scipy_rows(self.centres) if self.centres.is_sparse else self.centres


def as_centres(rows: Rows, like: Tensor) -> Tensor:
    """Dense or SciPy rows as a tensor that a module can hold."""
    if isinstance(rows, Tensor):
        return rows
    entries = rows.tocoo()
    positions = torch.stack([torch.from_numpy(axis).long() for axis in entries.coords])
    values = tensor_like(entries.data, like)
    return torch.sparse_coo_tensor(
        positions.to(like.device),
        values,
        rows.shape,
        check_invariants=True,
        is_coalesced=bool(rows.has_canonical_format),
    ).coalesce()


class Units(NamedTuple):
    """``scale * scores + shift``, with an entry of each for every output."""

    scale: list[float]
    shift: list[float]

    @property
    def are_far(self) -> bool:
        """Whether float32 would blur the results."""
        return any(abs(shift) > FLOAT32_REACH * scale for scale, shift in zip(*self, strict=True))

    def applied_to(self, scores: Tensor) -> Tensor:
        scores = scores.double() if self.are_far else scores
        return scores * scores.new_tensor(self.scale) + scores.new_tensor(self.shift)


class SVM(nn.Module):
    """``basis(x) @ coef + bias``: ``(..., in_features)`` to ``(..., num_classes)`` scores.

    Args:
        in_features: Width of the input.
        num_classes: Number of classes, labels or targets.
        strategy: What the columns mean. Two classes are ``"ovo"`` with a single pair. With None,
            each column is a label, a target or a one-class score of its own.
        basis: A `KernelBasis`, `RandomFourierFeatures`, or None for a linear model.
        coef: ``(basis size, columns)``, or as `class_sizes` says.
        bias: ``(columns,)``.
        class_sizes: For one-vs-one over support vectors that are sorted by class, how many each
            class has. Then `coef` keeps one column for each rival class, not one for each pair.
        units: What `forward` converts such columns to.
    """

    pairs: Tensor
    pair_columns: Tensor
    ties: Ties = "defeats"  # see `vote`
    units: Units | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        strategy: Strategy | None,
        basis: nn.Module | None,
        coef: Tensor,
        bias: Tensor,
        class_sizes: list[int] | None = None,
        units: Units | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes, self.strategy = in_features, num_classes, strategy
        self.basis, self.class_sizes, self.units = basis, class_sizes, units
        self.coef, self.bias = nn.Parameter(coef.contiguous()), nn.Parameter(bias)
        paired = num_classes if strategy == "ovo" else 0
        self.register_buffer("pairs", class_pairs(paired, coef.device), persistent=False)
        self.register_buffer("pair_columns", pair_columns(paired, coef.device), persistent=False)

    @classmethod
    @torch.no_grad()
    def of_head(cls, head: SVMHead) -> SVM:
        """A head in the form that model folders store."""
        basis, coef = head.features, head.effective_weight().T
        bias = coef.new_zeros(coef.shape[1]) if head.bias is None else head.bias.detach()
        if isinstance(basis, NystromFeatures):
            coef = basis.whitening @ coef
            basis = KernelBasis(basis.kernel, basis.landmarks)
        strategy = head.strategy or "crammer_singer"
        if head.num_classes == 2 and strategy != "ovo":
            strategy, coef, bias = "ovo", coef[:, :1] - coef[:, 1:], bias[:1] - bias[1:]
        return cls(head.in_features, head.num_classes, strategy, basis, coef, bias).eval()

    def forward(self, x: Tensor) -> Tensor:
        scores = self.column_scores(x)
        if self.strategy is None:
            return scores if self.units is None else self.units.applied_to(scores)
        return class_scores(scores, self.strategy, self.pairs, self.num_classes, self.ties)

    def column_scores(self, x: Tensor) -> Tensor:
        """Pair scores for one-vs-one, where positive favours the first class; else class scores."""
        check_width(x, self.in_features)
        rows = x.reshape(-1, self.in_features).to(self.coef.dtype)
        scores = (rows @ self.coef if self.basis is None else self._expand(rows)) + self.bias
        return scores.reshape(*x.shape[:-1], len(self.bias))

    def penalty(self) -> Tensor:
        """``0.5 |w|^2``, with ``w`` in the kernel's feature space."""
        if not isinstance(self.basis, KernelBasis):
            return 0.5 * self.coef.square().sum()
        scores = self._combine(self.basis(self.basis.centres.to_dense()))
        return 0.5 * (scores * self.full_coef()).sum()

    def full_coef(self) -> Tensor:
        """``(basis size, columns)``, whichever way `coef` is kept."""
        if self.class_sizes is None:
            return self.coef
        sizes = torch.tensor(self.class_sizes, device=self.coef.device)
        columns = self.pair_columns.repeat_interleave(sizes, 0, output_size=len(self.coef))
        full = self.coef.new_zeros(len(self.coef), math.comb(self.num_classes, 2))
        return full.scatter(1, columns, self.coef)

    @torch.no_grad()
    def collapsed(self, origin: Tensor) -> SVM:
        """An expansion in the kernel ``(x - origin).(z - origin)`` as a linear model."""
        assert isinstance(self.basis, KernelBasis)
        centres, bias = self.basis.rows(), self.bias.detach()
        rows = centres - origin if isinstance(centres, Tensor) else centres  # never if sparse
        if self.class_sizes is None:
            weight = times(rows.T, self.coef)
        else:  # class by class, since `full_coef` grows with the rows times the pairs
            sums, first = self.coef.new_zeros(len(bias), self.in_features), 0
            for size, columns in zip(self.class_sizes, self.pair_columns, strict=True):
                block = slice(first, first := first + size)
                sums.index_add_(0, columns, times(rows[block].T, self.coef[block]).T)
            weight = sums.T
        if isinstance(centres, Tensor):
            bias = bias - origin @ weight
        svm = SVM(self.in_features, self.num_classes, self.strategy, None, weight, bias)
        svm.ties, svm.units = self.ties, self.units
        return svm

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, {self.strategy!r}, size={len(self.coef)}"

    def _expand(self, rows: Tensor) -> Tensor:
        """On a CPU, in pieces whose kernel values stay in the cache. A traced graph has no loop."""
        assert self.basis is not None
        if is_traced() or not rows.is_cpu:
            return self._combine(self.basis(rows))
        size = max(PIECE_VALUES // max(len(self.coef), 1), 2 * self.in_features, 64)
        return torch.cat([self._combine(self.basis(piece)) for piece in rows.split(size)])

    def _combine(self, values: Tensor) -> Tensor:
        if self.class_sizes is None:
            return values @ self.coef
        blocks = zip(
            values.split(self.class_sizes, 1), self.coef.split(self.class_sizes), strict=True
        )
        terms = torch.cat([block @ coef for block, coef in blocks], 1)
        halves = self.pair_columns.flatten().argsort().view(-1, 2)
        return terms[:, halves[:, 0]] + terms[:, halves[:, 1]]
