"""Shortens cells' expansions, by projecting each onto a few of its own support vectors.

In a small cell the kernel hardly varies, so a dozen vectors can often stand for hundreds.
"""

import copy
import math
from typing import Any

import torch
from torch import nn

from torchsvm.linalg import chunks, scipy_rows, tensor_like
from torchsvm.nn.local import Expansions
from torchsvm.nn.svm import KernelBasis, as_centres
from torchsvm.solvers.exact.splitting import damped_inverse
from torchsvm.tiles.scorer import basis_tiles

TRIED_VECTORS = 16, 64, 256  # more would cost as much as solving the cell did
LEAST_SAVING = 2  # in bytes; a smaller one is not worth any error
CHECKED_VECTORS = 64  # they give a typical error within a tenth
RIDGE = 1e-7  # of a kernel value; with less, weights grow until float32 rounds the scores away
TERM_BYTES = 8  # beside the coefficient


def size_in_bytes(parts: Expansions) -> int:
    vectors = parts.vectors
    stored = vectors._nnz() * (vectors.element_size() + 16) if vectors.is_sparse else vectors.nbytes
    return stored + parts.terms.nbytes + parts.coef.nbytes


def reduced(parts: Expansions, kernel: nn.Module, tolerance: float, share: float) -> Expansions:
    """Scores stay within `tolerance`, unless a cell would then keep over `share` of its size."""
    rows = scipy_rows(parts.vectors) if parts.vectors.is_sparse else parts.vectors
    precise, ends, cells = copy.deepcopy(kernel).double(), parts.sizes.cumsum(0), []
    for place, ((count, terms), (stop, last)) in enumerate(
        zip(parts.sizes.tolist(), ends.tolist(), strict=True)
    ):
        one, own = slice(place, place + 1), slice(last - terms, last)
        vectors = as_centres(rows[stop - count : stop], parts.coef)
        sums = vectors, parts.terms[own], parts.coef[own]
        cell = Expansions(parts.cells[one], parts.sizes[one], parts.bias[one], *sums)
        cells.append(_reduced(cell, precise, tolerance, share) if terms else cell)
    return Expansions.joined(cells)


def _reduced(cell: Expansions, kernel: nn.Module, tolerance: float, share: float) -> Expansions:
    count, size = len(cell.vectors), size_in_bytes(cell)
    outputs, column = cell.terms[:, 1].unique_consecutive(return_inverse=True)
    term_bytes = TERM_BYTES + cell.coef.element_size()
    vector_bytes = (size - len(cell.coef) * term_bytes) / count + len(outputs) * term_bytes
    most = min(size * min(share, 1 / LEAST_SAVING) / vector_bytes, count - CHECKED_VECTORS)
    tried = [few for few in TRIED_VECTORS if few <= most]
    allowed = min(count, math.ceil(share * size / vector_bytes))
    is_cut = share < 1 and allowed >= TRIED_VECTORS[0]  # fewer would leave nothing of the cell
    if not (tried or is_cut):
        return cell
    basis = KernelBasis(kernel, cell.vectors.double())
    tiles, centres = basis_tiles(basis, cell.coef.new_zeros((), dtype=torch.float64))
    places, shape = torch.stack([column, cell.terms[:, 0]]), (len(outputs), count)
    coef = torch.sparse_coo_tensor(places, cell.coef.double(), shape, check_invariants=False)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu").numpy()
    rows = tiles.embed(basis.rows())[order]
    checked = rows[-CHECKED_VECTORS:]

    def scores(some: Any) -> torch.Tensor:
        pieces = chunks(some, TRIED_VECTORS[-1])
        return torch.cat([coef @ tiles.tile(centres, piece) for piece in pieces], 1)

    wanted = scores(checked)

    def projected(few: int) -> tuple[Expansions, float]:
        kept = tiles.as_centres(rows[:few])
        gram = tiles.tile(kept, rows[:few])
        inverse = damped_inverse(gram[None], RIDGE * gram.abs().max().view(1, 1, 1) + 1e-300)[0][0]
        weights = scores(rows[:few]) @ inverse
        error = (tiles.expand(weights, kept, checked) - wanted).square().mean(1).max().sqrt()
        rounding = torch.finfo(cell.coef.dtype).eps * gram.abs().max() * weights.norm(dim=1).max()
        vectors = as_centres(basis.rows()[order[:few]], gram).to(cell.coef.dtype)
        numbers = torch.arange(few, dtype=outputs.dtype, device=outputs.device)
        terms = torch.cartesian_prod(outputs, numbers).flip(1)
        sums = vectors, terms, tensor_like(weights.flatten(), cell.coef)
        sizes = cell.sizes.new_tensor([[few, len(terms)]])
        return Expansions(cell.cells, sizes, cell.bias, *sums), float(error + rounding)

    for shorter, error in map(projected, tried):
        if error <= tolerance:
            return shorter
    return projected(allowed)[0] if is_cut else cell
