"""Each task's metrics, beside those of the best guess that ignores the input."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchsvm.tasks.tally import (
    STANDARD_ERRORS,
    Tally,
    area_under_curve,
    figure,
    label_entries,
    lines_of,
)

MAX_REPORTED_MATRIX = 200  # classes; a larger matrix would swell the report beyond reading
Ranking = Callable[[Tensor], Tensor]


class ClassTally(Tally):
    """Rows with a label that training never saw count as wrong.

    Attributes:
        counts: True (rows) against predicted classes. A last row holds the unknown labels.
    """

    def __init__(self, classes: Sequence[Any]) -> None:
        super().__init__()
        self.classes = classes
        self.counts = torch.zeros(len(classes) + 1, len(classes), dtype=torch.int64)

    def add(self, predicted: Tensor, y: Tensor, ranking: Ranking) -> None:
        from torchmetrics.functional.classification import multiclass_confusion_matrix

        count = len(self.classes)
        truth = y.where((y >= 0) & (y < count), count)
        matrix = multiclass_confusion_matrix(predicted, truth, count + 1, validate_args=False)
        self.counts += matrix[:, :-1]
        self.rows += len(y)
        self.sample.add(ranking, truth)

    def report(self) -> dict[str, Any]:
        counts, rows = self.counts, max(self.rows, 1)
        hits, true = counts.diagonal(), counts[:-1].sum(1)
        present = (true > 0).nonzero()[:, 0]
        result = {
            "accuracy": int(hits.sum()) / rows,
            "balanced_accuracy": float((hits.double() / true)[present].mean().nan_to_num()),
            "roc_auc": self._area(present.tolist()),
            "guessing": {
                "accuracy": int(true.max()) / rows,
                "balanced_accuracy": 1 / max(len(present), 1),
                "roc_auc": 0.5,
            },
            "rows": self.rows,
            "rows_with_unknown_labels": int(counts[-1].sum()),
            "classes": label_entries(self.classes, hits, true, counts.sum(0)),
        }
        if len(self.classes) <= MAX_REPORTED_MATRIX:
            result["confusion_matrix"] = counts[:-1].tolist()
        return result

    def details(self, report: dict[str, Any]) -> list[str]:
        lines = lines_of("class", report["classes"])
        if count := report["rows_with_unknown_labels"]:
            lines.append(
                f"{count:,} rows have a label that training never saw; they count as wrong"
            )
        return lines

    def guess(self) -> str | None:
        if beats_guessing(self.counts):
            return None
        sizes = self.counts[:-1].sum(1)
        label, share = self.classes[int(sizes.argmax())], sizes.max() / self.rows
        return f"always answering {label!r} scores {share:.4f}"

    def _area(self, present: list[int]) -> float | None:
        """The mean over the classes, of each against the rest."""
        if len(present) < 2:
            return None
        scores, y = self.sample.rows()
        present = present[1:] if len(self.classes) == 2 else present
        found = (area_under_curve(scores[:, index], y == index) for index in present)
        areas = [area for area in found if area is not None]
        return sum(areas) / len(areas) if areas else None


def beats_guessing(counts: Tensor) -> bool:
    """Whether a confusion matrix shows more than luck, in accuracy or in the classes' mean recall.

    Class weights give up accuracy for recall, and so may finding a rare class. A model that
    ignores its input has neither. Rows of a single class can show nothing against the model.
    """
    known = counts[:-1].double()
    hits, true, rows = known.diagonal(), known.sum(1), known.sum()
    if (present := true > 0).sum() < 2:
        return True
    commonest = true.max() / rows
    accuracy = hits.sum() / rows, commonest, commonest * (1 - commonest) / rows
    # Guessing each class as often as the model predicts it would recall that share of it.
    share, sizes = (known.sum(0) / rows)[present], true[present]
    variance = (share * (1 - share) / sizes).mean() / len(sizes)
    recall = (hits[present] / sizes).mean(), share.mean(), variance
    # On a handful of rows nothing is beyond luck, so there it is enough to halve the errors.
    return any(
        score - guess > min(STANDARD_ERRORS * spread.sqrt(), (1 - guess) / 2)
        for score, guess, spread in (accuracy, recall)
    )


class RegressionTally(Tally):
    """The guess is the training rows' `mean`. Several targets' figures are averaged."""

    def __init__(self, names: Sequence[Any], mean: list[float], deviation: list[float]) -> None:
        from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, R2Score

        super().__init__()
        self.names = names
        self.mean, self.deviation = torch.tensor([mean, deviation], dtype=torch.float64)
        options: dict[str, Any] = {"num_outputs": len(names), "sync_on_compute": False}
        metrics: dict[str, Any] = {
            "r2": R2Score(multioutput="raw_values", sync_on_compute=False),
            "rmse": MeanSquaredError(squared=False, **options),
            "mae": MeanAbsoluteError(**options),
        }
        self.model = MetricCollection(metrics, compute_groups=False).set_dtype(torch.float64)
        self.constant = self.model.clone()

    def add(self, predicted: Tensor, y: Tensor, ranking: Ranking) -> None:
        self.rows += len(y)
        self.sample.add(predicted.__getitem__, y)
        # torchmetrics sums raw squares, and takes small sums for zero.
        predicted, y = ((values - self.mean) / self.deviation for values in (predicted, y))
        self.model.update(predicted, y)
        self.constant.update(torch.zeros_like(y), y)

    def report(self) -> dict[str, Any]:
        own, guessed = self._figures(self.model), self._figures(self.constant)
        means = [
            {key: None if None in each else sum(each) / len(each) for key, each in found.items()}
            for found in (own, guessed)
        ]
        targets = [
            {"label": name} | {key: values[i] for key, values in own.items()}
            for i, name in enumerate(self.names)
        ]
        return means[0] | {"guessing": means[1], "rows": self.rows, "targets": targets}

    def details(self, report: dict[str, Any]) -> list[str]:
        return lines_of("target", report["targets"]) if len(self.names) > 1 else []

    def guess(self) -> str | None:
        predicted, y = ((values - self.mean) / self.deviation for values in self.sample.rows())
        gains = (y.square() - (y - predicted).square()).mean(1)
        luck = STANDARD_ERRORS * gains.std(correction=0) / len(gains) ** 0.5
        if gains.mean() >= luck.minimum(y.square().mean() / 2):
            return None
        return f"always answering the mean scores {figure(self.report()['guessing']['r2'])}"

    def _figures(self, metrics: Any) -> dict[str, list[Any]]:
        errors = {
            key: (metrics[key].compute() * self.deviation).tolist() for key in ("rmse", "mae")
        }
        r2 = metrics["r2"].compute().reshape(-1).tolist() if self.rows > 1 else None
        return {"r2": r2 or [None] * len(self.names)} | errors


class MultilabelTally(Tally):
    """The guess gives every row the same labels: those of the commonest that score best."""

    def __init__(self, labels: Sequence[Any]) -> None:
        super().__init__()
        self.labels, self.exact = labels, 0
        self.counts = torch.zeros(len(labels), 5, dtype=torch.int64)

    def add(self, predicted: Tensor, y: Tensor, ranking: Ranking) -> None:
        from torchmetrics.functional.classification import multilabel_stat_scores

        self.counts += multilabel_stat_scores(
            predicted, y.long(), len(self.labels), average=None, validate_args=False
        )
        self.exact += int((predicted == y).all(1).sum())
        self.rows += len(y)

    def report(self) -> dict[str, Any]:
        hits, false, _, _, true = self.counts.T
        entries = label_entries(self.labels, hits, true, hits + false)
        commonest = true.sort(descending=True).values.double().cumsum(0)
        named = self.rows * torch.arange(1, len(true) + 1)
        guessing = {
            "f1_micro": float((2 * commonest / (named + true.sum())).max()),
            "f1_macro": float((2 * true.double() / (self.rows + true)).mean()),
        }
        return {
            "f1_micro": 2 * int(hits.sum()) / max(int((hits + false + true).sum()), 1),
            "f1_macro": sum(entry["f1"] for entry in entries) / len(entries),
            "exact_match": self.exact / self.rows,
            "guessing": guessing,
            "rows": self.rows,
            "labels": entries,
        }

    def details(self, report: dict[str, Any]) -> list[str]:
        return lines_of("label", report["labels"])

    def guess(self) -> str | None:
        """Guessing each label as often as the model gives it would hit in proportion."""
        hits, false, _, _, true = self.counts.T.double()
        share, given = true / self.rows, hits + false
        variance = (given * (1 - given / self.rows) * share * (1 - share)).sum()
        is_beyond_luck = (hits - given * share).sum() > STANDARD_ERRORS * variance.sqrt()
        if is_beyond_luck or self.exact == self.rows:
            return None
        score = self.report()["guessing"]["f1_micro"]
        return f"always answering the commonest labels scores {figure(score)}"


class OneClassTally(Tally):
    """Rows whose code is not the normal one are anomalies. Unless it `knows_normal` to be 0, that
    is the commonest code.
    """

    def __init__(self, knows_normal: bool) -> None:
        super().__init__()
        self.knows_normal, self.outliers = knows_normal, 0
        self.codes: Counter[int] = Counter()

    def add(self, predicted: Tensor, y: Tensor, ranking: Ranking) -> None:
        self.rows += len(y)
        self.outliers += int(predicted.sum())
        self.codes.update(y[:, 0].tolist())
        self.sample.add(ranking, y)

    def scores(self) -> tuple[Tensor, Tensor]:
        """Some rows' decision scores, and whether each is an anomaly."""
        scores, y = self.sample.rows()
        return scores[:, 0], y[:, 0] != self._normal

    def report(self) -> dict[str, Any]:
        scores, is_anomaly = self.scores()
        return {
            "roc_auc": area_under_curve(-scores, is_anomaly),
            "outliers": self.outliers / self.rows,
            "guessing": {"roc_auc": 0.5},
            "rows": self.rows,
            "anomalies": self.rows - self.codes[self._normal],
        }

    def details(self, report: dict[str, Any]) -> list[str]:
        line = f"{report['outliers']:.2%} of {self.rows:,} rows are outliers"
        return [line + f"; {report['anomalies']:,} are labelled so" * bool(report["anomalies"])]

    def guess(self) -> str | None:
        area = self.report()["roc_auc"]
        return "random scores have a roc_auc of 0.5" if area is not None and area <= 0.5 else None

    @property
    def _normal(self) -> int:
        return 0 if self.knows_normal else self.codes.most_common(1)[0][0]
