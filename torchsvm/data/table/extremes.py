"""Finding the few cells of a column, such as -9999, that lie absurdly far from all the rest.

A heavy tail thins out step by step, but such cells lie beyond an empty gap. Their distance from
the column's centre is many times the *reach*, which is that of the farthest usual cell.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

EXTREME = "extreme value"
# The gap, in reaches. Long tails have wider gaps by chance, so they must show a wider one.
_NARROWEST_GAP, WIDEST_GAP = 10, 100
_GAP_PER_TAIL = 3  # times the reach in median distances, which is about 5 for a bell curve
_MOST_SHARE = 0.1  # more cells are a group of their own
_FEWEST_USUAL = 8  # off the centre; fewer do not show what is usual


class Extremes(NamedTuple):
    """Of one column."""

    cells: int
    reach: float
    example: float

    def describe(self, origin: float, can_be_missing: bool) -> str:
        cells = f"{self.cells:,} {EXTREME}{'s' * (self.cells > 1)}"
        advice = (
            "name it in `missing`" if can_be_missing else "replace it; only tables have `missing`"
        )
        return (
            f"{cells}, such as {self.example + origin:.8g}, kept but left out of the scaling "
            f"(if it stands for no value, {advice})"
        )


def likely_gaps(distances: np.ndarray, farthest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the reach that a sample suggests (NaN for none) and the gap it needs."""
    ordered = np.sort(np.vstack([distances, farthest]), axis=0)  # NaN sorts last
    columns, filled = np.arange(ordered.shape[1]), (ordered >= 0).sum(axis=0)
    with np.errstate(all="ignore"):
        gaps = _GAP_PER_TAIL * ordered[:-1] / ordered[filled // 2, columns]
        gaps = gaps.clip(_NARROWEST_GAP, WIDEST_GAP)
        is_gap = ordered[1:] > gaps * ordered[:-1]
    # Cells at the centre do not count, so that a mostly zero column keeps its other values.
    usual = (ordered > 0).cumsum(axis=0, dtype=np.int32)
    is_gap &= usual[:-1] >= np.maximum((1 - 2 * _MOST_SHARE) * usual[-1], _FEWEST_USUAL)
    first = is_gap.argmax(axis=0), columns
    return np.where(is_gap[first], ordered[first], np.nan), gaps[first]


def confirm(
    cells: Iterable[tuple[np.ndarray, np.ndarray]], centre: np.ndarray, fence: np.ndarray, gap: Any
) -> dict[int, Extremes]:
    """The columns in which few cells are past the distance `fence`, and all of those past a gap.

    `cells` has blocks of column numbers and values.
    """
    usual, far, reach, example = np.zeros((4, len(fence)))
    nearest = np.full(len(fence), np.inf)
    for columns, values in cells:
        distances = np.abs(values - centre[columns])
        is_usual, is_far = distances <= fence[columns], distances > fence[columns]
        np.add.at(usual, columns[is_usual], 1.0)
        np.maximum.at(reach, columns[is_usual], distances[is_usual])
        np.add.at(far, columns[is_far], 1.0)
        np.minimum.at(nearest, columns[is_far], distances[is_far])
        example[columns[is_far]] = values[is_far]
    is_few = (far > 0) & (far <= _MOST_SHARE * (usual + far))
    found = np.flatnonzero(is_few & (reach > 0) & (nearest > gap * reach))
    return {int(i): Extremes(int(far[i]), float(reach[i]), float(example[i])) for i in found}
