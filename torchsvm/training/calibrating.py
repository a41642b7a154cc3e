"""Scores of rows that a model was not trained on, and the probabilities that follow from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsvm.data import ArrayDataset, Dataset
from torchsvm.data.sampling import fold_numbers, stratified_sample
from torchsvm.functional.strategies import own_leads
from torchsvm.model.fitted import Classifier
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM

KEPT_VALUES = 1 << 17  # unseen scores that a fit's calibration looks at
RECENT_ROWS = 4096  # kept for `partial_fit`, whose model leaves older scores behind
HELD_SCORES = 1 << 24  # of one fold; many classes have many pairs
ALIGNED_ROWS = 2048  # they fix a mean and a deviation within a few percent


@dataclass(frozen=True)
class Effort:
    """Trials stop once they have held out `rows` in all, and `class_rows` of a typical class."""

    folds: int
    rows: int
    class_rows: int


BRIEF = Effort(4, 1000, 30)  # large data takes one trial, on three quarters of the rows
THOROUGH = Effort(5, 20_000, 1000)


@dataclass
class Unseen:
    """Rows' class scores, or their leads in their own class's pairs; NaN where unknown.

    `totals` is each class's weight in all the data, of which these rows may be an uneven sample.
    """

    values: np.ndarray
    labels: np.ndarray
    weight: np.ndarray
    totals: np.ndarray

    @classmethod
    def of_training_rows(cls, values: Tensor, data: Dataset, totals: np.ndarray) -> "Unseen":
        size = max(KEPT_VALUES // values.shape[1], 4 * data.num_classes)
        rows = stratified_sample(data, size, np.random.default_rng(0))
        weight = getattr(data, "weight", None)
        weight = np.ones(len(rows)) if weight is None else weight[rows]
        return cls(values.numpy(force=True)[rows], data.labels(rows), weight, totals)

    @classmethod
    def of_columns(
        cls, columns: Tensor, labels: np.ndarray, weight: Any, totals: np.ndarray, svm: SVM
    ) -> "Unseen":
        if svm.strategy == "ovo":
            columns = own_leads(columns, torch.from_numpy(labels), svm.num_classes)
        weight = np.ones(len(labels)) if weight is None else weight
        return cls(columns.numpy(force=True), labels, weight, totals)

    def then(self, later: "Unseen") -> "Unseen":
        """Both, with their totals summed."""
        parts = zip(self._rows(), later._rows(), strict=True)
        values, labels, weight = map(np.concatenate, parts)
        return Unseen(values, labels, weight, self.totals + later.totals)

    def recent(self) -> "Unseen":
        """The last few rows of each class."""
        order, counts = self.labels.argsort(kind="stable"), np.bincount(self.labels)
        from_end = counts.cumsum()[self.labels[order]] - np.arange(len(order))
        kept = np.sort(order[from_end <= max(RECENT_ROWS // len(self.totals), 2)])
        values, labels, weight = (part[kept] for part in self._rows())
        return Unseen(values, labels, weight, self.totals)

    def fit(self, calibration: Calibration) -> Calibration:
        return calibration.fit_leads(*self._rows(), self.totals)

    def _rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.values, self.labels, self.weight


def calibrate_by_trials(
    model: Classifier,
    calibration: Calibration,
    data: Dataset,
    totals: np.ndarray,
    train: Callable[[ArrayDataset], SVM],
    effort: Effort,
    most_rows: int,
    seed: int,
) -> Unseen:
    """Fit `calibration` to the scores that models like `model` give rows held out from them."""
    trials = list(_trials(model, data, totals, train, effort, most_rows, seed))
    if not trials:
        unseen = Unseen.of_columns(
            model.svm.bias[None][:0], np.zeros(0, int), None, totals, model.svm
        )
        unseen.fit(calibration)
        return unseen
    parts = list(zip(*trials, strict=True))
    columns, labels, weight = torch.cat(parts[0]), *map(np.concatenate, parts[1:])
    model.fit_calibration(calibration, columns, torch.tensor(labels), torch.tensor(weight), totals)
    return Unseen.of_columns(columns, labels, weight, totals, model.svm)


def _trials(
    model: Classifier,
    data: Dataset,
    totals: np.ndarray,
    train: Callable[[ArrayDataset], SVM],
    effort: Effort,
    most_rows: int,
    seed: int,
) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Each fold's column scores, labels and weights."""
    rng, classes = np.random.default_rng(seed), data.num_classes
    x, y, weight = data.take(stratified_sample(data, most_rows, rng))
    weight = np.ones(len(y)) if weight is None else weight
    fold_of = np.where(
        weight > 0, fold_numbers(np.where(weight > 0, y, classes), effort.folds, rng), -1
    )
    held_counts = np.zeros(classes, int)
    for fold in np.unique(fold_of[fold_of >= 0]):
        kept = np.flatnonzero(fold_of != fold)
        # Each class keeps its total weight, so that the trial solves the model's own problem.
        share = np.bincount(y[kept], weight[kept], classes).clip(1e-30)
        rows = ArrayDataset(x[kept], y[kept], classes, weight[kept] * (totals / share)[y[kept]])
        trial = Classifier(train(rows), model.classes)
        held = ArrayDataset(x, np.where(fold_of == fold, y, -1), classes)
        picked = stratified_sample(
            held, min(HELD_SCORES // len(model.svm.bias), THOROUGH.rows), rng
        )
        common = rows.x[:: 1 + len(rows) // ALIGNED_ROWS]
        yield _aligned(trial, model, common, x[picked]), y[picked], weight[picked]
        held_counts += np.bincount(y[picked], minlength=classes)
        typical = np.quantile(held_counts[totals > 0], 0.5, method="lower")
        if held_counts.sum() >= effort.rows and typical >= effort.class_rows:
            return


def _aligned(trial: Classifier, model: Classifier, common: Any, held: Any) -> Tensor:
    """The trial's scores for `held`, on the model's scale as rows that both trained on show it."""
    ours, theirs = model.column_scores(common), trial.column_scores(common)
    centres = [scores.median(0).values for scores in (ours, theirs)]
    sizes = [(s - c).abs().mean(0) for s, c in zip((ours, theirs), centres, strict=True)]
    return (trial.column_scores(held) - centres[1]) * (sizes[0] / (sizes[1] + 1e-30)) + centres[0]
