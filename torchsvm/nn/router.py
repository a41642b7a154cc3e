"""Which cell of the input space a row lies in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchsvm.functional.kernels import without_overflow
from torchsvm.linalg import dense_like, product

PIECE_VALUES = 1 << 20  # stay in a CPU's cache
TURN_VALUES = 1 << 17  # gathered in the time that one turn of a Python loop takes


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def by_group(
    x: Any,
    group: Tensor,
    together: Callable[[Any, int], Tensor],
    apart: Callable[[Tensor, Tensor], Tensor] | None = None,
    row_values: int = 1,
) -> Tensor:
    """A result for each row, from its group's own tensors.

    Args:
        x: Dense or SciPy rows.
        group: Each row's group.
        together: Takes rows of one group, and its number.
        apart: Takes any rows, and their groups. It needs no loop, so it can be traced, and it is
            faster where groups have few rows.
        row_values: How many values `apart` gathers for a row.
    """
    if apart and is_traced():
        return apart(x, group)
    if not len(group):
        return together(x, 0)
    order = group.argsort(stable=True)
    groups, sizes = group[order].unique_consecutive(return_counts=True)
    if apart and len(group) * row_values < len(groups) * TURN_VALUES:
        size = 1 + PIECE_VALUES // row_values
        return torch.cat(list(map(apart, x.split(size), group.split(size), strict=True)))
    members = order.split(sizes.tolist())
    parts = (x[rows if isinstance(x, Tensor) else rows.cpu().numpy()] for rows in members)
    return torch.cat(list(map(together, parts, groups.tolist(), strict=True)))[order.argsort()]


def nearest(x: Tensor, centres: Tensor, count: int = 1) -> Tensor:
    """``(rows, count)``: each row's nearest centres, in order."""
    halves = centres.square().sum(1) / 2
    if is_traced():
        return (x @ centres.T - halves).argmax(1, keepdim=True)
    found = x.new_empty(len(x), count, dtype=torch.int64)
    size = max(32, PIECE_VALUES // len(centres) // 32 * 32)
    for piece, places in zip(x.split(size), found.split(size), strict=True):
        nearness = product(piece, centres).sub_(halves)
        for place in places.split(1, 1):  # several times faster than `topk`
            nearness.scatter_(1, place.copy_(nearness.max(1, keepdim=True).indices), -torch.inf)
    return found


class Router(nn.Module):
    """A row goes to the nearest hub, and from there to the nearest of that hub's cells.

    Args:
        columns: The features that it looks at.
        origin: Hubs and centres are measured from here, which keeps their digits.
        hubs: ``(hubs, columns)``.
        centres: ``(cells, columns)``.
        choices: ``(hubs, k)``: the cells around each hub.
    """

    columns: Tensor
    origin: Tensor
    hubs: Tensor
    centres: Tensor
    choices: Tensor

    def __init__(
        self, columns: Tensor, origin: Tensor, hubs: Tensor, centres: Tensor, choices: Tensor
    ) -> None:
        super().__init__()
        self.register_buffer("columns", columns)
        for name, values in {"origin": origin, "hubs": hubs, "centres": centres}.items():
            self.register_buffer(name, values)
        self.register_buffer("choices", choices)

    @torch.no_grad()
    def forward(self, x: Any) -> Tensor:
        """In float64, so that no runtime or batch size rounds a row across a border."""
        return self.nearest_cells(self.offsets(x).double())[:, 0]

    def offsets(self, x: Any) -> Tensor:
        """Dense or SciPy rows in the centres' coordinates."""
        if isinstance(x, Tensor):
            x = x.to(self.origin).index_select(1, self.columns)
        else:
            is_whole = len(self.columns) == x.shape[1]
            x = dense_like(x if is_whole else x[:, self.columns.cpu().numpy()], self.origin)
        return without_overflow(x - self.origin)

    def nearest_cells(self, offsets: Tensor, count: int = 1) -> Tensor:
        """``(rows, count)``"""

        def of_hub(x: Tensor, hub: int) -> Tensor:
            cells = self.choices[hub]
            return cells[nearest(x, self.centres[cells].to(x), count)]

        def of_hubs(x: Tensor, hubs: Tensor) -> Tensor:
            cells = self.choices[hubs]
            squares = (self.centres[cells].to(x) - x[:, None]).square().sum(2)
            return cells.gather(1, squares.argmin(1, keepdim=True))

        if len(self.hubs) == 1:
            return of_hub(offsets, 0)
        hub = nearest(offsets, self.hubs.to(offsets))[:, 0]
        row_values = self.choices.shape[1] * len(self.origin)
        return by_group(offsets, hub, of_hub, of_hubs if count == 1 else None, row_values)
