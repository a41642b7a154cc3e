"""A fitted model and all that predicting needs, which is neither Lightning nor scikit-learn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from torchsvm.data.schema import Schema
from torchsvm.devices import Device, solver_device
from torchsvm.linalg import chunks, full_precision
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.local import LocalSVM
from torchsvm.nn.svm import SVM
from torchsvm.strata import strata_of
from torchsvm.tasks import Task
from torchsvm.tasks.tally import Tally
from torchsvm.tasks.unseen import Unseen
from torchsvm.tiles.local_scorer import scorer_of
from torchsvm.tiles.scorer import Scorer

CALIBRATION_ROWS = 20_000  # more would not change the fit
SORTED_ROWS = 1_000_000  # read in search of every stratum, in case the rows are sorted by it
CALIBRATION_SCORES = 1 << 24  # kept of one batch; many classes have many pairs
UNCALIBRATED = (
    "this model has no probabilities: it is a LinearSVC's, or was converted from one that had "
    "none. Fit them to new rows with classifier_.calibrate([(X, class_indices)])"
)


class About(TypedDict, total=False):
    """A record of the fit, for people and for `get_params`. No prediction depends on it."""

    model: str
    steps: int
    converged: bool
    settings: dict[str, Any]
    support_sizes: list[int]  # in each stratum
    is_liblinears: bool  # whether it is of a LinearSVC or a LinearSVR
    inputs: dict[str, Any]  # the shape and type of a row of each, for a datamodule's backbone


@dataclass(eq=False)
class Model:
    """Scores encoded rows (arrays, tensors or SciPy rows) in bounded memory.

    Attributes:
        task: What the scores mean.
        svm: The module.
        calibration: Turns scores into probabilities. A converted model may have none.
        schema: How a file's rows are encoded, if training read files.
        support: For an exact model, the training rows that are its support vectors.
        expansion: The sum over them, if `svm` has summed it into weights. Folders leave it out.
        feature_names: Those of the DataFrame that it was trained on.
        is_sparse: Whether it was trained on sparse rows.
    """

    task: Task
    svm: SVM
    calibration: Calibration | None = None
    schema: Schema | None = None
    support: Tensor | None = None
    expansion: SVM | None = None
    feature_names: list[str] | None = None
    is_sparse: bool = False
    about: About = field(default_factory=About)
    _scorer: Scorer | None = field(default=None, init=False, repr=False)

    def to(self, device: Device) -> Model:
        """Move it. On Apple's GPUs, one that needs float64 or sparse tensors stays on the CPU."""
        tensors = *self.svm.parameters(), *self.svm.buffers()
        is_plain = not any(x.dtype == torch.float64 or x.is_sparse for x in tensors)
        is_plain &= not (
            isinstance(self.svm, LocalSVM) or (self.svm.units and self.svm.units.are_far)
        )
        if device is not None:
            self.svm.to(device if is_plain else solver_device(device))
        return self

    def scores(self, x: Any) -> Tensor:
        """``(rows, outputs)``: pair scores for one-vs-one, else the solver's own."""
        return _join(list(self.score_chunks(x)))

    def label_scores(self, x: Any) -> Tensor:
        return _join([self.task.label_scores(scores) for scores in self.score_chunks(x)])

    def predict(self, x: Any) -> Tensor:
        """Encoded as the task's targets are: for classes, indices into its labels."""
        parts = self._chunks(x, lambda scorer, chunk: scorer.decided(chunk, self.task.decide))
        return _join(list(parts))

    def answers(self, x: Any) -> np.ndarray:
        """Predictions in the form of a user's targets."""
        return self.task.answers(self.predict(x).numpy(force=True))

    def probabilities(self, x: Any) -> Tensor:
        calibration = self.checked_calibration()
        return _join([self.task.probabilities(calibration, s) for s in self.score_chunks(x)])

    def tally(self, batches: Iterable[Any], tally: Tally | None = None) -> Tally:
        """How it fares on batches of rows and encoded targets; added to `tally`, if given."""
        tally = tally or self.task.tally()
        calibration = self.calibration and self.checked_calibration()
        for x, targets, *weight in batches:
            if weight and weight[0] is not None and not weight[0].all():  # such rows are left out
                x, targets = (part[np.flatnonzero(weight[0])] for part in (x, targets))
            y, first = torch.as_tensor(targets).cpu(), 0
            for scores in self.score_chunks(x) if len(y) else ():
                own = y[first : (first := first + len(scores))]
                ranking = partial(self._ranking, calibration, scores)
                tally.add(self.task.decide(scores).cpu(), own, ranking)
        return tally

    def score_chunks(self, x: Any) -> Iterator[Tensor]:
        return self._chunks(x, lambda scorer, chunk: scorer(chunk))

    def unseen(self, scores: Tensor, y: np.ndarray, weight: Any, totals: Any = None) -> Unseen:
        """Its `scores` for rows that it was not trained on. By default they are all the data."""
        weight = np.ones(len(y)) if weight is None else weight
        totals = np.bincount(strata_of(y), weight, self.task.strata) if totals is None else totals
        values = self.task.in_slots(scores, torch.tensor(y, device=scores.device))
        return Unseen(values.numpy(force=True), y, weight, totals, scores)

    def calibrate(self, batches: Iterable[Any], is_weighted: bool = False) -> None:
        """Fit the probabilities to batches of new rows, class indices and perhaps weights.

        Args:
            batches: Only so many are read as the fit needs.
            is_weighted: Whether it was trained with class weights. If so, the most probable class
                may differ from the predicted one.
        """
        parts: list[tuple[Tensor, ...]] = []
        counts = torch.zeros(self.task.strata, dtype=torch.int64)
        for x, targets, *given in batches:
            y = torch.as_tensor(targets).cpu().long()
            if y.ndim == 1 and (y >= self.task.strata).any():
                raise ValueError(f"calibration needs class indices under {self.task.strata}")
            weight = torch.ones(len(y)) if not given or given[0] is None else given[0]
            kept = slice(None, None, 1 + len(y) * self.task.outputs // CALIBRATION_SCORES)
            part = self.scores(x[kept]), y[kept], torch.as_tensor(weight)[kept]
            parts.append(tuple(values.cpu()[strata_of(y[kept]) >= 0] for values in part))
            counts += strata_of(parts[-1][1]).bincount(minlength=self.task.strata)
            if counts.sum() >= (CALIBRATION_ROWS if counts.all() else SORTED_ROWS):
                break
        if not counts.any():
            raise ValueError("calibration needs at least one labelled row")
        scores, y, weight = map(torch.cat, zip(*parts, strict=True))
        unseen = self.unseen(scores, y.numpy(), weight.double().numpy())
        self.calibration = self.task.calibrate(unseen, is_weighted)

    def checked_calibration(self) -> Calibration:
        if not self.task.is_calibrated:
            raise ValueError(f"a model of the task {self.task.name} has no probabilities")
        if self.calibration is None:
            raise ValueError(UNCALIBRATED)
        return self.calibration.to(self.svm.coef.device)

    def _chunks(self, x: Any, work: Callable[[Scorer, Any], Tensor]) -> Iterator[Tensor]:
        if x.shape[1] != self.svm.in_features:
            raise ValueError(
                f"the input has {x.shape[1]} features, but the model expects {self.svm.in_features}"
            )
        if self._scorer is None or not self._scorer.is_current(self.svm):
            self._scorer = scorer_of(self.svm)
        for chunk in chunks(x, self._scorer.chunk_rows):
            with full_precision(self._scorer.coef.device):
                result = work(self._scorer, chunk)
            yield result

    def _ranking(self, calibration: Calibration | None, scores: Tensor, rows: Tensor) -> Tensor:
        return self.task.ranking(calibration, scores[rows.to(scores.device)])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None}


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
