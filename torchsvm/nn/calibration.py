"""Probabilities from SVM scores."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchsvm.devices import in_float64
from torchsvm.functional.strategies import own_leads
from torchsvm.nn.coupling import couple, couple_as_libsvm
from torchsvm.nn.logistic import fit_classes, fit_pairs
from torchsvm.nn.score_tags import read_tags
from torchsvm.precision import at_least_float32

LEAD = 1e-4  # in log probability, of the predicted class over any other
FIT_VALUES = 1 << 20  # scores that a fit looks at; more would not change it
OFFSETS = ("pair_offset", "offset")


class Calibration(nn.Module):
    """Turns the scores of an `SVMHead` or `SVM` into probabilities.

    Class scores get a softmax with a temperature and an offset for each class. For one-vs-one,
    each pair's score becomes log odds ``t = slope * score + pair_offset``, and

        p(class) ~ exp(offset) * (1 + sum over rivals of exp(-t)) ^ -power.

    Args:
        follows_scores: Keep the best-scored class the most probable one. Turn it off for scores
            that were trained with class weights, which favour some classes on purpose.
        is_libsvms: Combine the pairs by LIBSVM's method instead, as a converted model does.

    >>> scores = torch.tensor([[2.0, 0.0], [0.0, 1.0], [0.5, 0.0]])
    >>> Calibration().fit(scores, torch.tensor([0, 1, 1]))(scores).argmax(1)
    tensor([0, 1, 0])
    """

    slope: Tensor
    power: Tensor
    pair_offset: Tensor
    offset: Tensor

    def __init__(
        self,
        slope: Any = 1.0,
        power: Any = 1.0,
        pair_offset: Any = 0.0,
        offset: Any = 0.0,
        follows_scores: bool = True,
        is_libsvms: bool = False,
    ) -> None:
        super().__init__()
        self.follows_scores, self.is_libsvms = follows_scores, is_libsvms
        values = {"slope": slope, "power": power, "pair_offset": pair_offset, "offset": offset}
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def forward(self, scores: Tensor, pair_scores: Tensor | None = None) -> Tensor:
        """``(..., classes)`` probabilities. One-vs-one votes bring their pair scores with them."""
        logits = self.power * self._coupled(scores, pair_scores) + self.offset
        if not self.follows_scores:
            return logits.softmax(-1)
        predicted = scores.argmax(-1, keepdim=True)
        rival = logits.scatter(-1, predicted, -math.inf).amax(-1, keepdim=True)
        lead = torch.maximum(logits.gather(-1, predicted) - rival, torch.full_like(rival, LEAD))
        return (logits - rival).scatter(-1, predicted, lead).softmax(-1)

    def of_labels(self, scores: Tensor) -> Tensor:
        """For multilabel scores: each label's own probability, ``sigmoid(t)``."""
        odds = at_least_float32(scores) * self.slope + self.pair_offset
        if self.follows_scores:
            odds = torch.where(scores > 0, odds.clamp_min(LEAD), odds.clamp_max(-LEAD))
        return odds.sigmoid()

    @torch.no_grad()
    def fit(
        self,
        scores: Tensor,
        labels: Tensor,
        pair_scores: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Self:
        """Minimise the log loss of ``(n, classes)`` scores, on rows that were not trained on."""
        pair_scores = read_tags(scores)[1] if pair_scores is None else pair_scores
        count, classes = scores.shape
        if not count or labels.min() < 0 or labels.max() >= classes:
            raise ValueError(f"calibration needs rows with labels from 0 to {classes - 1}")
        if not scores.isfinite().all():
            raise ValueError("calibration needs finite scores")
        weights = np.ones(count) if weight is None else _array(weight)
        indices = labels.long().numpy(force=True)
        totals = np.bincount(indices, weights, classes)
        if pair_scores is None:
            return self.fit_leads(_array(scores), indices, weights, totals)
        self.fit_leads(_array(own_leads(pair_scores, labels, classes)), indices, weights, totals)
        return self.fit_coupling(scores, pair_scores, indices, weights, totals)

    @torch.no_grad()
    def fit_coupling(
        self,
        scores: Tensor,
        pair_scores: Tensor,
        labels: np.ndarray,
        weight: np.ndarray,
        totals: np.ndarray,
    ) -> Self:
        """Follows `fit_leads`. Coupling takes the pairs for independent, which they are not."""
        if len(totals) == 2:
            return self
        kept = slice(None, None, 1 + len(labels) * len(totals) ** 2 // (16 * FIT_VALUES))
        coupled = _array(self._coupled(scores[kept], pair_scores[kept]))
        power, offset = fit_classes(*_usable(coupled, labels[kept], weight[kept], totals))
        return self._set(power=power, offset=offset)

    def fit_leads(
        self, values: np.ndarray, labels: np.ndarray, weight: np.ndarray, totals: np.ndarray
    ) -> Self:
        """`fit` from class scores, or from each row's leads in its own class's pairs alone."""
        evidence = _usable(values, labels, weight, totals)
        if values.shape[1] == len(totals):
            slope, offset = fit_classes(*evidence)
            return self._set(slope=slope, power=1.0, pair_offset=0.0, offset=offset)
        slopes, offsets = fit_pairs(*evidence)
        return self._set(slope=slopes, power=1.0, pair_offset=offsets, offset=0.0)

    def arguments(self) -> dict[str, Any]:
        """JSON values from which the constructor makes the same calibration."""
        values = {name: value.tolist() for name, value in self.named_buffers()}
        return values | {"follows_scores": self.follows_scores, "is_libsvms": self.is_libsvms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.2.0 had no offsets."""
        super().__setstate__({"follows_scores": True, "is_libsvms": False} | state)
        for name in OFFSETS:
            self._buffers.setdefault(name, torch.zeros_like(self.power))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The buffers take their shapes from the fit, so they take them from a state too."""
        for name in OFFSETS:
            state.setdefault(prefix + name, torch.zeros(()))
        self._set(
            **{name: state[prefix + name] for name in self._buffers if prefix + name in state}
        )
        super()._load_from_state_dict(state, prefix, *rest)

    def _set(self, **values: Any) -> Self:
        with torch.inference_mode(False):
            for name, value in values.items():
                setattr(self, name, torch.as_tensor(value).to(self.power, copy=True))
        return self

    def _coupled(self, scores: Tensor, pair_scores: Tensor | None) -> Tensor:
        pair_scores = read_tags(scores)[1] if pair_scores is None else pair_scores
        if pair_scores is None:
            return at_least_float32(scores) * self.slope
        odds = at_least_float32(pair_scores) * self.slope + self.pair_offset
        return (couple_as_libsvm if self.is_libsvms else couple)(odds, scores.shape[-1])


def _array(values: Tensor) -> np.ndarray:
    return in_float64(values).numpy(force=True)


def _usable(
    values: np.ndarray, labels: np.ndarray, weight: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The rows that say something, and totals in which an absent class counts as half a row."""
    is_known = ~np.isnan(values)
    says = (is_known.all(1) if values.shape[1] == len(totals) else is_known.any(1)) & (weight > 0)
    rows = np.flatnonzero(says)[:: 1 + values.size // FIT_VALUES]
    least = weight[weight > 0].min(initial=totals[totals > 0].min(initial=1)) / 2
    return values[rows].astype(float), labels[rows], weight[rows], np.maximum(totals, least)
