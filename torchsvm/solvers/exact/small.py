"""Solves a stack of small problems at once, where `DualDescent`'s passes would cost the most.

Each round moves two coefficients of every problem, by equal and opposite amounts: that of the row
with the largest violation, and that of the partner with which it gains the most (Fan, Chen and Lin,
2005). A round needs two lines of each Gram matrix, and a problem about a round per support vector.
"""

from typing import Self

import torch
from torch import Tensor

from torchsvm.solvers.exact.problems import Duals
from torchsvm.solvers.exact.training_rows import TrainingRows
from torchsvm.tiles.dense import DotTiles, RBFTiles, Tiles
from torchsvm.tiles.indexed import GramTiles

MANY_PROBLEMS = 1000  # fewer can each afford a descent, and leave-one-out scores
ROUNDS_PER_ROW, MOST_ROUNDS = 4, 400  # a problem that needs more is one for preconditioned steps
REGATHER_AT = 0.6  # of the problems; dropping fewer would not repay copying the rest
LINE_VALUES = 1 << 14  # in a problem's rows; with more, reading them for each line is the slower
WIDE_ROWS, OTHER_ROWS = 256, 64  # a whole Gram matrix of more would outweigh the rows' own memory
TABLED_ROWS = 1024  # where lines are looked up; more would take over `MOST_ROUNDS`
SMALL_TOLERANCE = 0.5  # of the tolerance. That is a typical violation, but here the worst counts
BARRED = -1e30  # the priority of a move that a bound forbids


def most_rows(tiles: Tiles, width: int) -> int:
    """The size of the largest problem that is solved sooner this way."""
    if not tiles.traits.is_definite:  # only `DualDescent` notices local optima
        return 0
    if isinstance(tiles, GramTiles):
        return TABLED_ROWS
    return max(WIDE_ROWS, LINE_VALUES // width) if _has_quick_lines(tiles) else OTHER_ROWS


def _has_quick_lines(tiles: Tiles) -> bool:
    """Whether a line for every problem takes a single product."""
    return isinstance(tiles, DotTiles | RBFTiles)


class SmallProblems:
    """Problems with a bias and one output. Tensors are ``(problems, rows)``.

    Args:
        rows: ``(problems, rows, width)`` embedded rows.
        diagonal: Their kernel values with themselves.

    Attributes:
        slope: Of the dual, without the bias. It is one number wherever a row is on the margin.
        room: ``(2, problems, rows)``: how far each coefficient can still rise, and fall.
    """

    def __init__(self, duals: Duals, tiles: Tiles, rows: Tensor, diagonal: Tensor) -> None:
        self.duals, self.tiles, self.rows, self.gram = duals, tiles, rows, None
        # A Gram matrix that is smaller than its rows costs less than the lines that it saves.
        is_tabled = isinstance(tiles, GramTiles)
        if not is_tabled and (rows.shape[1] <= rows.shape[2] or not _has_quick_lines(tiles)):
            self.gram = tiles.tile(tiles.as_centres(rows), rows).flatten(0, 1)
        self.ridge = None if duals.ridge is None else duals.ridge[:, 0]
        self.diagonal = diagonal if self.ridge is None else diagonal + self.ridge
        slope = duals.target - duals.scores
        self.slope = (slope if duals.ridge is None else slope - duals.ridge * duals.coef)[:, 0]
        self.room = torch.stack([duals.upper - duals.coef, duals.coef - duals.lower])[:, :, 0]
        self.room.clamp_min_(0)

    @classmethod
    def of(cls, duals: Duals, rows: TrainingRows, numbers: Tensor) -> Self:
        """For ``(problems, rows)`` row numbers."""
        tiles, embedded = rows.exact
        own = embedded.index_select(0, numbers.flatten()).unflatten(0, numbers.shape)
        return cls(duals, tiles, own, rows.diagonal.take(numbers))

    def settle(self, tolerance: float, held_out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Go on until no two rows' violations sum to more than `tolerance`.

        Returns each problem's bias, and whether it got there. Rows `held_out` do not move.
        """
        problems, size = self.slope.shape
        every = left = torch.arange(problems, device=self.slope.device)
        slope, room, diagonal, rows = self.slope, self.room, self.diagonal, self.rows
        bars = self._bars(held_out)
        flattest = torch.finfo(slope.dtype).eps * diagonal.amax(1, keepdim=True) + 1e-30
        for _ in range(min(ROUNDS_PER_ROW * size, MOST_ROUNDS)):
            top, first = (slope + bars[0]).max(1, keepdim=True)
            gaps = (bars[1] - slope).add_(top).clamp_min_(0)
            is_open = gaps.amax(1) > tolerance
            if not (remaining := int(is_open.sum())):
                break
            if remaining <= REGATHER_AT * len(left):
                self._put_back(left, slope, room)
                kept = is_open.nonzero()[:, 0]
                parts = left, slope, diagonal, flattest, first, gaps
                left, slope, diagonal, flattest, first, gaps = (
                    part.index_select(0, kept) for part in parts
                )
                room, bars = room.index_select(1, kept), bars.index_select(1, kept)
                rows = rows if self.gram is not None else rows.index_select(0, kept)
            line = self._line(left, rows, first)
            curvature = diagonal.add(line, alpha=-2).add_(diagonal.gather(1, first))
            curvature.clamp_min_(flattest)
            second = gaps.square().div_(curvature).max(1, keepdim=True).indices
            step = gaps.gather(1, second) / curvature.gather(1, second)
            # The first row's room to rise and the second's to fall shrink, and the others grow.
            both = torch.cat([first, second], 1).add_(every[: len(left), None] * size).T
            places = torch.cat([both, both.flip(0) + slope.numel()])
            rooms = room.take(places)
            step = step[:, 0].minimum(rooms[0]).minimum(rooms[2])
            rooms[::2] -= step
            rooms[1::2] += step
            room.put_(places, rooms)
            bars.put_(places, bars.take(places).where(step == 0, (rooms == 0).to(bars) * BARRED))
            slope.addcmul_(line.sub_(self._line(left, rows, second)), step[:, None], value=-1)
        self._put_back(left, slope, room)
        # Room that is only rounding would pin the bias to one end of the range that it may take.
        largest = self.result()[0].abs().amax(2)
        bars = self._bars(held_out, torch.finfo(slope.dtype).eps * size * largest)
        top, bottom = (self.slope + bars[0]).amax(1), (self.slope - bars[1]).amin(1)
        # Where all rows are on one side, nothing limits the bias from the other.
        top, bottom = top.where(top > BARRED / 2, bottom), bottom.where(bottom < -BARRED / 2, top)
        bias = (top + bottom) / 2
        return bias.where(bias.abs() < -BARRED / 2, 0), top - bottom <= tolerance * 1.01

    def result(self) -> tuple[Tensor, Tensor]:
        """The coefficients, and the scores without the bias, shaped as in `Duals`."""
        duals, (rise, fall) = self.duals, self.room[:, :, None]
        coef = torch.where(rise < fall, duals.upper - rise, duals.lower + fall)
        scores = duals.target - self.slope[:, None]
        return coef, scores if duals.ridge is None else scores - duals.ridge * coef

    def _bars(self, held_out: Tensor | None, least_room: Tensor | float = 0) -> Tensor:
        is_barred = self.room <= least_room
        return (is_barred if held_out is None else is_barred | held_out).to(self.room) * BARRED

    def _put_back(self, problems: Tensor, slope: Tensor, room: Tensor) -> None:
        if slope is not self.slope:
            self.slope.index_copy_(0, problems, slope)
            self.room.index_copy_(1, problems, room)

    def _line(self, problems: Tensor, rows: Tensor, position: Tensor) -> Tensor:
        """Of each of these problems' Gram matrices, with the ridge on its diagonal."""
        size = self.slope.shape[1]
        places = problems * size + position[:, 0]
        if isinstance(self.tiles, GramTiles):
            line = self.tiles.entries(self.rows.take(places)[:, None], rows[..., 0])
        elif self.gram is None:
            centres = self.rows.flatten(0, 1).index_select(0, places)[:, None]
            line = self.tiles.tile(self.tiles.as_centres(centres), rows)[:, 0]
        else:
            line = self.gram.index_select(0, places)
        if self.ridge is not None:
            line.scatter_add_(1, position, self.ridge.take(places)[:, None])
        return line
