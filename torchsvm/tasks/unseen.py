"""Scores of rows that a model was not trained on, which calibration is fitted to."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchsvm.strata import strata_of

RECENT_ROWS = 4096  # enough to calibrate on; older scores are of a model that has moved on


@dataclass(frozen=True)
class Unseen:
    """The rows may be an uneven sample.

    Attributes:
        values: ``(rows, slots)`` scores, or NaN where they are unknown.
        y: The rows' encoded targets.
        weight: Their sample weights.
        totals: Each stratum's weight in all the data.
        scores: The model's own ``(rows, outputs)`` scores for the `scored` rows, if any.
    """

    values: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    totals: np.ndarray
    scores: Tensor | None = None
    scored: Any = field(default_factory=lambda: slice(None))

    def then(self, later: Unseen) -> Unseen:
        """Both, with their totals summed."""
        parts = zip(self._rows(), later._rows(), strict=True)
        values, y, weight = map(np.concatenate, parts)
        return Unseen(values, y, weight, self.totals + later.totals)

    def recent(self) -> Unseen:
        """The last rows of each stratum."""
        strata = strata_of(self.y)
        order, counts = strata.argsort(kind="stable"), np.bincount(strata)
        from_end = counts.cumsum()[strata[order]] - np.arange(len(order))
        kept = np.sort(order[from_end <= max(RECENT_ROWS // len(self.totals), 2)])
        values, y, weight = (part[kept] for part in self._rows())
        return Unseen(values, y, weight, self.totals)

    def scaled(self, factor: float) -> Self:
        return replace(self, values=self.values * factor, scores=None)

    def state_dict(self) -> dict[str, Tensor]:
        return {k: torch.tensor(v) for k, v in vars(self).items() if isinstance(v, np.ndarray)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{name: values.numpy() for name, values in state.items()})

    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.values, self.y, self.weight
