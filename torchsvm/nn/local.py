"""An SVM for each cell of the input space, blended with one for all of it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from torchsvm.functional.kernels import without_overflow
from torchsvm.linalg import Rows, scipy_rows
from torchsvm.nn.kernels import traits_of
from torchsvm.nn.router import Router, by_group
from torchsvm.nn.svm import SVM, KernelBasis, as_centres


class Expansions(NamedTuple):
    """Sums over support vectors, for some cells. Each cell's vectors and terms follow the last's.

    A term adds ``coef * kernel(x, vector)`` to one output.

    Attributes:
        cells: ``(cells,)`` numbers.
        sizes: ``(cells, 2)``: how many vectors and terms each has.
        bias: ``(cells, outputs)``.
        vectors: Dense or sparse COO.
        terms: ``(terms, 2)`` int32: the vector within its cell, and the output, in rising order.
        coef: ``(terms,)``.
    """

    cells: Tensor
    sizes: Tensor
    bias: Tensor
    vectors: Tensor
    terms: Tensor
    coef: Tensor

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))

    def summed(self) -> Self:
        """With one entry for each cell, where several had the same number."""
        cells, place = self.cells.unique(return_inverse=True)
        of_vector, of_term = (place.repeat_interleave(counts) for counts in self.sizes.T)
        sizes, bias = (
            values.new_zeros(len(cells), values.shape[1]).index_add_(0, place, values)
            for values in (self.sizes, self.bias)
        )
        before, after = (counts[:, 0].cumsum(0) - counts[:, 0] for counts in (self.sizes, sizes))
        vectors = of_vector.argsort(stable=True)
        moved = vectors.argsort()[self.terms[:, 0] + before.repeat_interleave(self.sizes[:, 1])]
        terms = torch.stack([moved - after[of_term], self.terms[:, 1]], 1).int()
        order = (of_term * bias.shape[1] + terms[:, 1]).argsort(stable=True)
        parts = self.vectors.index_select(0, vectors), terms[order], self.coef[order]
        return type(self)(cells, sizes, bias, *parts)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(values.to(device) for values in self))


class LocalSVM(SVM):
    """``share * (the row's cell's SVM) + (1 - share) * (the whole space's SVM)``.

    A cell without an expansion takes the whole space's SVM alone.
    """

    share: Tensor
    cells: Tensor
    sizes: Tensor
    vectors: Tensor
    terms: Tensor
    places: Tensor  # of each of the router's cells among `cells`, or -1
    starts: Tensor  # beside `sizes`

    def __init__(self, whole: SVM, router: Router, parts: Expansions, share: float) -> None:
        shape = whole.in_features, whole.num_classes, whole.strategy
        super().__init__(*shape, whole.basis, whole.coef.detach(), whole.bias.detach())
        self.ties, self.units, self.router = whole.ties, whole.units, router
        self.cell_coef = nn.Parameter(parts.coef.clone())
        self.cell_bias = nn.Parameter(parts.bias.clone())
        self.register_buffer("share", self.bias.new_tensor(share))
        for name in ("cells", "sizes", "vectors"):
            self.register_buffer(name, getattr(parts, name))
        self.register_buffer("terms", parts.terms.T.contiguous().T)  # `summed` reads its columns
        places = parts.cells.new_full((len(router.centres),), -1)
        places[parts.cells] = torch.arange(len(parts.cells), device=places.device)
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("starts", parts.sizes.cumsum(0) - parts.sizes, persistent=False)
        self.most_vectors, self.most_terms = parts.sizes.amax(0).tolist()

    @property
    def kernel(self) -> nn.Module:
        assert isinstance(self.basis, KernelBasis)
        return self.basis.kernel

    @property
    def row_values(self) -> int:
        """How many values `apart` gathers for a row."""
        return 1 + self.most_vectors * self.in_features + 4 * self.most_terms + len(self.bias)

    def expansions(self) -> Expansions:
        parts = self.cell_bias, self.vectors, self.terms, self.cell_coef
        return Expansions(self.cells, self.sizes, *parts)

    def vector_rows(self) -> Rows:
        """The vectors, as SciPy rows if they are sparse."""
        return scipy_rows(self.vectors) if self.vectors.is_sparse else self.vectors

    def column_scores(self, x: Tensor) -> Tensor:
        whole = super().column_scores(x)
        rows, vectors = x.reshape(-1, self.in_features).to(whole.dtype), self.vector_rows()

        def together(some: Tensor, place: int) -> Tensor:
            return self.summed(self.basis_of(place, vectors)(some).T, place)

        places = self.places[self.router(rows)]
        apart = None if self.vectors.is_sparse else self.apart
        local = by_group(rows, places.clamp_min(0), together, apart, self.row_values)
        return self.blended(whole.reshape(-1, len(self.bias)), local, places).reshape(whole.shape)

    def penalty(self) -> Tensor:
        raise NotImplementedError("a local model is many SVMs, so it has no single penalty")

    def blended(self, whole: Tensor, local: Tensor, places: Tensor) -> Tensor:
        share = (self.share * (places >= 0))[:, None]
        return whole.lerp(local + self.cell_bias.index_select(0, places.clamp_min(0)), share)

    def basis_of(self, place: int, vectors: Rows) -> KernelBasis:
        """`vectors` are the `vector_rows`."""
        own = vectors[self._span(place, 0)]
        return KernelBasis(self.kernel, as_centres(own, self.bias))

    def summed(self, values: Tensor, place: int) -> Tensor:
        """``(rows, outputs)`` sums of one cell's terms, from ``(vectors, rows)`` kernel values."""
        if not values.numel():
            return values.new_zeros(values.shape[1], len(self.bias))
        span = self._span(place, 1)
        vector, output = (column.contiguous() for column in self.terms[span].T)
        every = torch.arange(len(self.bias), dtype=output.dtype, device=output.device)
        starts = torch.searchsorted(output, every, out_int32=True)
        return nn.functional.embedding_bag(
            vector, values.contiguous(), starts, mode="sum", per_sample_weights=self.cell_coef[span]
        ).T

    def apart(self, x: Tensor, places: Tensor) -> Tensor:
        """The sums for rows of any cells. Every cell is padded to the size of the largest."""
        sums = x.new_zeros(x.shape[0], len(self.bias))
        if not self.most_terms:
            return sums
        vectors = self.vectors[self._padded(places, 0, self.most_vectors, len(self.vectors))]
        if traits_of(self.kernel).form == "gaussian":
            squares = without_overflow(vectors - x[:, None]).square().sum(2)
            values = torch.exp(-self.kernel.gamma * squares)  # type: ignore[operator]
        else:
            values = torch.vmap(self.kernel)(x[:, None], vectors)[:, 0]
        terms = self._padded(places, 1, self.most_terms, len(self.terms))
        is_real = torch.arange(self.most_terms, device=x.device) < self.sizes[places, 1:]
        vector, output = self.terms[terms].long().unbind(2)
        added = torch.where(is_real, values.gather(1, vector) * self.cell_coef[terms], 0)
        if len(self.bias) == 1:
            return added.sum(1, keepdim=True)
        return sums.scatter_add(1, output, added)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cells={len(self.cells)}, vectors={len(self.vectors)}"

    def _span(self, place: int, kind: int) -> slice:
        start = int(self.starts[place, kind])
        return slice(start, start + int(self.sizes[place, kind]))

    def _padded(self, places: Tensor, kind: int, size: int, total: int) -> Tensor:
        offsets = torch.arange(size, device=places.device)
        return (self.starts[places, kind : kind + 1] + offsets).clamp_max(total - 1)
