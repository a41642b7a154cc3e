"""A fitted model and all that predicting needs, which is neither Lightning nor scikit-learn."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchsvm.data.schema import Schema
from torchsvm.functional.strategies import vote
from torchsvm.linalg import chunks, full_precision
from torchsvm.nn.calibration import Calibration
from torchsvm.nn.svm import SVM
from torchsvm.tiles.scorer import Scorer

MAX_COUNTED_CLASSES = 128  # the product that counts votes grows with their cube
CALIBRATION_ROWS, CALIBRATION_SCORES = 20_000, 1 << 24
UNCALIBRATED = (
    "this model has no probabilities: it was converted from one that had none, or its training "
    "has not ended. Fit them to new rows with classifier_.calibrate([(X, class_indices)])"
)


@dataclass(eq=False)
class Classifier:
    """Scores encoded rows (arrays, tensors or SciPy rows) in bounded memory.

    Attributes:
        svm: The module.
        classes: The labels, in the order of the class indices.
        calibration: Turns scores into probabilities. A converted model may have none.
        schema: How a file's rows are encoded, if training read files.
        support: For an exact model, the training rows that are its support vectors.
        about: Plain JSON facts about the fit: its settings, steps and convergence.
    """

    svm: SVM
    classes: list[Any]
    calibration: Calibration | None = None
    schema: Schema | None = None
    support: Tensor | None = None
    about: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._scorer: Scorer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scorer": None}

    def column_scores(self, x: Any) -> Tensor:
        """Pair scores for one-vs-one, else class scores."""
        return _join(list(self._column_chunks(x)))

    def class_scores(self, x: Any) -> Tensor:
        return _join([self.to_class_scores(columns) for columns in self._column_chunks(x)])

    def predict(self, x: Any) -> Tensor:
        """Class indices."""
        return _join([self._decide(columns) for columns in self._column_chunks(x)])

    def probabilities(self, x: Any) -> Tensor:
        return self.predict_with_probabilities(x)[1]

    def predict_with_probabilities(self, x: Any) -> tuple[Tensor, Tensor]:
        """Class indices and probabilities, from one scoring of the rows."""
        if self.calibration is None:
            raise ValueError(UNCALIBRATED)
        calibration = self.calibration.to(self.svm.coef.device)
        indices, shares = [], []
        for columns in self._column_chunks(x):
            pair_scores = columns if self.svm.strategy == "ovo" else None
            indices.append(self._decide(columns))
            shares.append(calibration(self.to_class_scores(columns), pair_scores))
        return _join(indices), _join(shares)

    def calibrate(self, batches: Iterable[Any], follows_scores: bool = True) -> None:
        """Fit the probabilities to batches of new rows, class indices and perhaps weights.

        Args:
            batches: Only so many are read as the fit needs.
            follows_scores: See `Calibration`.
        """
        parts: list[tuple[Tensor, ...]] = []
        for x, y, *weight in batches:
            labels = torch.as_tensor(y).cpu()
            weights = torch.ones(len(y)) if not weight or weight[0] is None else weight[0]
            kept = slice(None, None, 1 + len(y) * len(self.svm.bias) // CALIBRATION_SCORES)
            part = self.column_scores(x[kept]), labels[kept], torch.as_tensor(weights)[kept]
            parts.append(tuple(values.cpu()[labels[kept] >= 0] for values in part))
            seen = torch.cat([part[1] for part in parts])
            # Rows sorted by class would otherwise show only the first ones.
            is_varied = len(seen.unique()) == len(self.classes)
            if len(seen) >= CALIBRATION_ROWS * (1 if is_varied else 50):
                break
        if not parts:
            raise ValueError("calibration needs at least one batch")
        calibration = Calibration(follows_scores=follows_scores)
        self.fit_calibration(calibration, *map(torch.cat, zip(*parts, strict=True)))
        self.calibration = calibration

    def fit_calibration(
        self,
        calibration: Calibration,
        columns: Tensor,
        labels: Tensor,
        weight: Tensor,
        totals: Any = None,
    ) -> None:
        """`Calibration.fit` on column scores."""
        columns = columns.to(self.svm.coef.device)
        pair_scores = columns if self.svm.strategy == "ovo" else None
        calibration.to(columns.device)
        calibration.fit(self.to_class_scores(columns), labels, pair_scores, weight, totals)

    def to_class_scores(self, columns: Tensor) -> Tensor:
        svm = self.svm
        if svm.strategy != "ovo":
            return columns
        return vote(columns, svm.pairs, svm.num_classes, svm.ties)

    def _decide(self, columns: Tensor) -> Tensor:
        if self.svm.ties != "defeats":
            return self.to_class_scores(columns).argmax(1)
        if columns.shape[1] == 1:
            return (columns[:, 0] < 0).long()
        if self.svm.strategy != "ovo" or self.svm.num_classes > MAX_COUNTED_CLASSES:
            return self.to_class_scores(columns).max(1).indices
        # One product counts the votes; only close calls need `vote` in full.
        assert self._scorer is not None
        best, classes = (columns.sign() @ self._scorer.sides).topk(2)
        is_close = best[:, 0] - best[:, 1] < 2
        if is_close.any():
            classes[is_close, 0] = self.to_class_scores(columns[is_close]).argmax(1)
        return classes[:, 0]

    def _column_chunks(self, x: Any) -> Iterator[Tensor]:
        if x.shape[1] != self.svm.in_features:
            raise ValueError(
                f"the input has {x.shape[1]} features, but the model expects {self.svm.in_features}"
            )
        if self._scorer is None or not self._scorer.is_current(self.svm):
            self._scorer = Scorer(self.svm)
        for chunk in chunks(x, self._scorer.chunk_rows):
            with full_precision(self._scorer.coef.device):
                columns = self._scorer(chunk)
            yield columns


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
