"""Cuts the input space into cells of about equal rows, from a sample."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import Dataset
from torchsvm.linalg import tensor_like
from torchsvm.nn.router import Router, nearest
from torchsvm.solvers.local.sizing import dense_sample, routing_columns
from torchsvm.tiles.origin import mean_without_outliers

SAMPLE_ROWS_PER_CELL = 16, 64  # they fix a cell's size within a quarter, or an eighth
SAMPLE_VALUES, LEAST_SAMPLE_ROWS = 1 << 22, 4096
TURNS = 3  # of a cut's direction, and of k-means after the cuts; more changed no accuracy
LEAST_SHARE = 1 / 8  # of the usual cell's rows; a smaller cell would be nearly all border
FLAT_CELLS = 512  # so few are searched faster without hubs
HUBS_PER_ROOT, HUB_REACH = 2, 5  # a hub searches this many times its own cells
# A row is copied into the cells behind its nearest borders. Copies add from half to all of the
# rows: data that needs large cells gained 0.3 point by the latter, and other data nothing.
BORDERS, LEAST_OVERLAP, FULL_OVERLAP_ROWS = 2, 0.5, 4000


class Partition(NamedTuple):
    """Cells, numbered from the largest.

    Attributes:
        rows: About how many each cell has, copies included.
        reach: Rows this near a border are copied, in units of their distance from their centre.
    """

    router: Router
    rows: np.ndarray
    reach: float

    def members(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Row numbers and cells: each row in its own cell, and then the copies."""
        cells, gaps = _borders(self.router, self.router.offsets(x))
        rows, borders = (gaps < self.reach).nonzero().T
        both = torch.cat([cells[:, 0], cells[rows, borders + 1]])
        return np.r_[np.arange(len(cells)), rows.numpy(force=True)], both.numpy(force=True)


def partition(data: Dataset, cell_rows: int, seed: int, like: Tensor) -> Partition:
    """Sums on a GPU come in any order, so it is made on the CPU, where `like` must be."""
    cells, columns = max(1, round(len(data) / cell_rows)), routing_columns(data)
    each = int(np.clip(SAMPLE_VALUES // len(columns) // cells, *SAMPLE_ROWS_PER_CELL))
    sample = dense_sample(data, max(each * cells, LEAST_SAMPLE_ROWS), columns, seed)
    fixed = torch.from_numpy(columns), tensor_like(mean_without_outliers(sample), like)
    x = _tamed(tensor_like(sample, like) - fixed[1])
    generator = torch.Generator().manual_seed(seed)
    cell = _halved(x, min(cells, len(x)), generator)
    for _ in range(TURNS + 1):
        centres, counts = _means(x, cell)
        kept = counts.argsort(descending=True, stable=True)
        centres = centres[kept[counts[kept] >= LEAST_SHARE * len(x) / cells]]
        router = Router(*fixed, *_hubs(centres, generator))
        cell = router.nearest_cells(x)[:, 0]
    near, gaps = _borders(router, x)
    ranked = torch.cat([gaps.flatten().sort().values, x.new_tensor([torch.inf])])
    overlap = np.clip(cell_rows / FULL_OVERLAP_ROWS, LEAST_OVERLAP, 1)
    reach = float(ranked[min(int(overlap * len(x)), len(ranked) - 1)])
    counts = torch.cat([cell, near[:, 1:][gaps < reach]]).bincount(minlength=len(centres))
    return Partition(router, counts.numpy() * (len(data) / len(x)), reach)


def _tamed(x: Tensor) -> Tensor:
    """Outliers are drawn in, or each would carry its cell's centre away from the other rows."""
    lengths = x.abs().amax(1, keepdim=True)
    limit = 10 * lengths.flatten().kthvalue(math.ceil(0.99 * len(x))).values
    return x.mul_(torch.where(lengths > limit, limit / lengths, 1))


def _borders(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's nearest cells, and its distance from the border with each but the first."""
    cells = router.nearest_cells(x, min(BORDERS + 1, router.choices.shape[1]))
    own, gaps = router.centres[cells[:, 0]], x.new_empty(len(x), cells.shape[1] - 1)
    offset = x - own
    for gap, other in zip(gaps.T, cells.T[1:], strict=True):
        across = router.centres[other].sub_(own)
        width = across.norm(dim=1)
        gap.copy_(width / 2 - across.mul_(offset).sum(1) / width)
    return cells, gaps.div_(offset.norm(dim=1, keepdim=True)).nan_to_num_(torch.inf, torch.inf)


def _halved(x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Each row's part, of `count` equal ones. Every part is cut across its long side in turn."""
    part, shares = x.new_zeros(len(x), dtype=torch.int64), torch.tensor([count])
    while shares.max() > 1:
        means, sizes = _means(x, part)
        offsets, along = x - means[part], torch.randn(len(x), generator=generator).to(x)
        for _ in range(TURNS):
            axes = torch.zeros_like(means).index_add_(0, part, offsets * along.sign()[:, None])
            along = axes[part].mul_(offsets).sum(1)
        order = along.argsort(stable=True)
        rank = order[part[order].argsort(stable=True)].argsort() - (sizes.cumsum(0) - sizes)[part]
        first = (shares + 1) // 2
        is_second = rank * shares[part] >= (sizes * first)[part]
        shares = torch.stack([first, shares - first], 1).flatten()
        used, part = (2 * part + is_second).unique(return_inverse=True)
        shares = shares[used]
    return part


def _means(x: Tensor, part: Tensor) -> tuple[Tensor, Tensor]:
    counts = part.bincount()
    sums = x.new_zeros(len(counts), x.shape[1]).index_add_(0, part, x)
    return sums / counts.clamp_min(1)[:, None], counts


def _hubs(centres: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `Router`. A hub chooses among the cells nearest to its own region."""
    if len(centres) <= FLAT_CELLS:
        return centres[:1].clone(), centres, torch.arange(len(centres))[None]
    count = int(HUBS_PER_ROOT * math.sqrt(len(centres)))
    hubs = _means(centres, _halved(centres, count, generator))[0]
    own = (centres - hubs[nearest(centres, hubs)[:, 0]]).norm(dim=1)
    size = HUB_REACH * len(centres) // count
    detours = (torch.cdist(some, centres).sub_(own) for some in hubs.split(64))
    return hubs, centres, torch.cat([d.topk(size, largest=False).indices for d in detours])
